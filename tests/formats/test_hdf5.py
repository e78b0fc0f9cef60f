import os
import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
from making import (
    assert_every_cut_is_refused,
    assert_same,
    column,
    numbered,
    run_python,
    unpadded,
    write_arrow,
)

import ladle
from ladle._cli import main
from ladle._columns.strided import StridedColumn


def write(path, arrays, file_options=None, **options):
    with h5py.File(path, "w", **file_options or {}) as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options)
    return path


def is_in_place(ds):
    return all(isinstance(one, StridedColumn) for one in ds._columns.by_name.values())


@pytest.mark.parametrize("options", [{}, {"userblock_size": 2048}, {"libver": "latest"}])
def test_contiguous_datasets_are_read_in_place(tmp_path, cache_dir, options):
    dtypes = ["?", "i1", "u2", "i8", "f2", "f8", "c8", "S3", [("a", "i2"), ("b", "f4", 2)]]
    arrays = {f"group/{n}": numbered(7, 2, dtype=np.dtype(dtype)) for n, dtype in enumerate(dtypes)}
    path = write(
        tmp_path / "no suffix", arrays | {"scalar": 1, "z": numbered(7, dtype=">i4")}, options
    )
    ds = ladle.open(path)
    assert_same(ds[:], arrays | {"z": numbered(7, dtype="i4")})
    assert is_in_place(ds)
    assert not os.listdir(cache_dir)


@pytest.mark.parametrize(
    "options", [{"chunks": (7, 2)}, {"compression": "gzip", "fletcher32": True}]
)
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_chunked_datasets_are_read_by_h5py(tmp_path, options, executor):
    values = numbered(3000, 5)
    write(tmp_path / "1.h5", {"x": values[:2000]}, **options)
    write(tmp_path / "2.h5", {"x": values[2000:]})
    ds = pickle.loads(pickle.dumps(ladle.open(tmp_path)))
    batches = list(ladle.Loader(ds, 1100, shuffle=True, executor=executor))
    assert np.array_equal(column(batches, "x"), values[column(batches)])
    assert [file.rows for file in ds.files] == [2000, 1000]
    assert np.array_equal(ds[[5, 1999, 5]]["x"], values[[5, 1999, 5]])


def test_what_hdf5_converts_or_never_stored_gives_h5pys_values(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512) as file:
        file.create_dataset("unwritten", (3, 2), "i4", fillvalue=7)
        file["enum"] = np.array([0, 1, 1], h5py.enum_dtype({"a": 0, "b": 1}, "u1"))
        spaces = h5py.h5t.C_S1.copy()
        spaces.set_size(4)
        spaces.set_strpad(h5py.h5t.STR_SPACEPAD)
        h5py.h5d.create(file.id, b"spaces", spaces, h5py.h5s.create_simple((3,)))
        file["spaces"][:] = [b"a", b"bc", b""]
        file["text"] = np.array(["a", "é", ""], h5py.string_dtype())
        file["bytes"] = np.array([b"a", b"\xff", b""], h5py.string_dtype("ascii"))
        expected = {name: file[name][:] for name in file} | {"text": file["text"].asstr()[:]}
    assert_same(ladle.open(path)[:], expected)
    ladle.open(path).save(tmp_path / "saved")
    assert_same(ladle.open(tmp_path / "saved")[:], expected)


def test_each_file_can_be_a_row(tmp_path):
    for number in range(3):
        write(tmp_path / f"{number}.h5", {"x": np.full((4, 2), number)}, compression="lzf")
        with h5py.File(tmp_path / f"{number}.h5", "a") as file:
            file["y"], file["name"] = number, f"n{number}"
    rows = ladle.open(tmp_path, row_per_file=True)[[2, 0]]
    assert (rows["x"].shape, rows["x"][:, 0, 0].tolist()) == ((2, 4, 2), [2, 0])
    assert (rows["y"].tolist(), rows["name"].tolist()) == ([2, 0], ["n2", "n0"])


def test_links_lead_to_the_right_file(tmp_path):
    write(tmp_path / "other.h5", {"group/x": np.full(3, 2)})
    with h5py.File(write(path := tmp_path / "a.h5", {"group/x": np.full(3, 1)}), "a") as file:
        file["far"] = h5py.ExternalLink("other.h5", "/group")
        file["moved"] = h5py.ExternalLink("/where/it/was/other.h5", "/group/x")
        file["soft"], file["group/loop"] = h5py.SoftLink("/far/x"), h5py.SoftLink("/group")
    firsts = {name: values.item() for name, values in ladle.open(path)[0].items()}
    assert firsts == {"far/x": 2, "group/x": 1, "moved": 2, "soft": 2}
    (tmp_path / "other.h5").unlink()
    with pytest.raises(ladle.DataError, match=r"a\.h5.*other\.h5, which is missing"):
        ladle.open(path)
    assert len(ladle.open(path, fields=["group/x"])) == 3


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_virtual_dataset_never_serves_fill_values_for_a_missing_source(tmp_path, is_nested):
    layout = h5py.VirtualLayout((6,), "i8")
    for number in range(2):
        write(tmp_path / f"{number}.h5", {"x": np.full(3, number + 1)})
        layout[3 * number : 3 * number + 3] = h5py.VirtualSource(f"{number}.h5", "x", (3,))
    with h5py.File(path := tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    if is_nested:
        (layout := h5py.VirtualLayout((6,), "i8"))[:] = h5py.VirtualSource("all.h5", "x", (6,))
        with h5py.File(path := tmp_path / "outer.h5", "w") as file:
            file.create_virtual_dataset("x", layout)
    ds = ladle.open(path)
    assert ds["x"].tolist() == [1, 1, 1, 2, 2, 2]
    (tmp_path / "1.h5").unlink()
    for read in (lambda: ds["x"], lambda: ladle.open(path)):
        with pytest.raises(ladle.DataError, match=r"1\.h5"):
            read()


def test_values_in_a_raw_file_are_refused_with_advice(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (3,), "u1", external=[("values.raw", 0, 3)])
    with pytest.raises(ladle.DataError, match=r"values\.raw\. Open that"):
        ladle.open(path)


def test_references_are_left_out_with_a_warning(tmp_path):
    with h5py.File(write(path := tmp_path / "a.h5", {"x": np.ones(2)}), "a") as file:
        file.create_dataset("refs", (2,), h5py.ref_dtype)
    with pytest.warns(UserWarning, match="'refs', is made of references"):
        assert list(ladle.open(path).fields) == ["x"]


def test_damage_is_refused(tmp_path, capsys):
    assert_every_cut_is_refused(write(tmp_path / "cut.h5", {"x": numbered(50)}), step=37)
    path = write(tmp_path / "a.h5", {"x": numbered(50), "y": numbered(50)})
    with h5py.File(path) as file:
        x, y = (file[name].id.get_offset().to_bytes(8, "little") for name in "xy")
    whole = path.read_bytes()
    for address in (int.from_bytes(x, "little") + 8, 2**40):
        path.write_bytes(whole.replace(y, address.to_bytes(8, "little")))
        with pytest.raises(ladle.DataError, match=r"a\.h5"):
            ladle.open(path)
    write(path, {"x": numbered(5000)}, fletcher32=True)
    path.write_bytes(path.read_bytes().replace(np.float32(99).tobytes(), bytes(4)))
    with pytest.raises(ladle.DataError, match=r"a\.h5, field 'x'"):
        ladle.open(path)[:]
    assert main(["check", str(path)]) == 1
    assert "damaged" in capsys.readouterr().out


def test_a_file_that_h5py_reads_for_ladle_is_checked_for_changes(tmp_path):
    ds = ladle.open(write(path := tmp_path / "a.h5", {"x": np.ones(9)}, chunks=(3,)))
    write(path, {"x": np.zeros(90)}, chunks=(3,))
    with pytest.raises(ladle.DataError, match="since the dataset was opened"):
        ds[0]


@pytest.mark.parametrize("read", ["ds[0]", "list(ladle.Loader(ds, 3, shuffle='block'))"])
@pytest.mark.parametrize("options", ["chunks=(3,)", "chunks=(3,), scaleoffset=0"])
def test_python_exits_cleanly_after_a_read_has_failed_inside_h5py(tmp_path, options, read):
    code = f"""
import h5py, ladle
path = {str(tmp_path / "a.h5")!r}
with h5py.File(path, "w") as file:
    file.create_dataset("x", data=range(9), {options})
ds = ladle.open(path)
with open(path, "ab") as out:
    out.write(b"more")
try:
    {read}
except ladle.DataError:
    print("refused")
"""
    assert run_python(code).stdout.strip() == "refused"


def test_an_hdf5_file_among_another_formats_values_is_not_taken_for_the_whole(tmp_path):
    inner = write(tmp_path / "inner.h5", {"x": np.ones(3)}).read_bytes()
    start = write_arrow(path := tmp_path / "a.arrow", {"data": [inner]}).read_bytes().find(inner)
    rows = [bytes(1024 - start - 8), inner]  # a second row adds 8 bytes of offsets
    assert write_arrow(path, {"data": rows}).read_bytes().find(inner) == 1024
    assert ladle.open(path)["data"].tolist() == rows


def test_python_exits_cleanly_in_the_middle_of_a_pass_over_strings(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"] = np.array([f"row {row}" for row in range(50_000)], object)
    code = """
        import atexit, ladle, sys, threading
        ds = ladle.open(sys.argv[1])
        atexit.register(lambda: print(threading.active_count()))  # it runs just before h5py's
        next(batches := iter(ladle.Loader(ds, 256, shuffle=True, workers=4)))
    """
    done = run_python(code, tmp_path / "a.h5")
    assert (done.stdout, done.stderr) == ("1\n", "")


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_variable_length_numbers_are_padded(tmp_path, options, dtype):
    shards = [[[1, 2, 3], [], [4]], [[5, 6], [7, 8]]]
    for number, rows in enumerate(shards):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            lists = file.create_dataset("data", (len(rows),), h5py.vlen_dtype(dtype), **options)
            for row, values in enumerate(rows):
                lists[row] = np.array(values, dtype)
    with pytest.raises(ladle.DataError, match="pad_value"):
        ladle.open(tmp_path)
    ds, rows = pickle.loads(pickle.dumps(ladle.open(tmp_path, pad_value=0))), shards[0] + shards[1]
    assert (ds.fields["data"].dtype, unpadded(ds)) == (dtype, rows)
    for batch in ladle.Loader(ds, 1, shuffle=True):
        assert batch["data"][0].tolist() == rows[batch["_index"][0]]


@pytest.mark.parametrize(("is_text", "chunks"), [(False, None), (True, None), (False, (1,))])
def test_a_scan_of_large_rows_holds_only_a_few_of_them(tmp_path, monkeypatch, is_text, chunks):
    monkeypatch.setattr("ladle._dataset.table._SCAN_BYTES", 2**18)
    dtype = h5py.string_dtype() if is_text else h5py.vlen_dtype("u1")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        rows = file.create_dataset("x", (128,), dtype, chunks=chunks)
        for row in range(128):
            rows[row] = "a" * 2**17 if is_text else np.ones(2**17, "u1")
    ds = ladle.open(path)
    tracemalloc.start()
    try:
        ds.save(tmp_path / "saved")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2
