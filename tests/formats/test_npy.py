import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from making import npy_bytes, numbered, with_header

import ladle

SCALARS = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()


def opened(tmp_path, data, **options):
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
    path.write_bytes(data)
    return ladle.open(path, **options)


def assert_holds(got, expected):
    """Bit for bit, which NaN and NaT need."""
    native = expected.astype(expected.dtype.newbyteorder("="))
    assert (got.dtype, got.shape) == (native.dtype, native.shape)
    assert got.tobytes() == native.tobytes()
    assert got.flags.c_contiguous
    assert got.flags.behaved


@given(
    arrays.arrays(SCALARS, arrays.array_shapes(max_dims=4)),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
    st.sampled_from(["npy", "stored", "deflated"]),
)
def test_any_array_reads_as_numpy_reads_it(tmp_path, either_kernel, array, order, version, kind):
    array = np.asarray(array, order=order)
    if kind == "npy":
        ds = opened(tmp_path, npy_bytes(array, version))
    else:
        (np.savez if kind == "stored" else np.savez_compressed)(tmp_path / "a.npz", data=array)
        ds = ladle.open(tmp_path / "a.npz")
    index = np.random.default_rng(0).integers(0, len(array), 20)
    assert_holds(ds[index]["data"], array[index])


@given(
    arrays.arrays(arrays.array_dtypes(SCALARS, allow_subarrays=True), arrays.array_shapes()),
    st.sampled_from("CF"),
)
def test_the_names_of_a_structured_dtype_are_fields(tmp_path, either_kernel, array, order):
    batch = opened(tmp_path, npy_bytes(np.asarray(array, order=order), (3, 0)))[::-1]
    assert tuple(batch) == array.dtype.names
    for name, values in batch.items():
        assert_holds(values, array[name][::-1])


def test_padded_and_nested_records_keep_their_values(tmp_path):
    inner = np.dtype([("u", ">i2"), ("v", "f8")], align=True)
    array = np.zeros(4, np.dtype([("a", "u1"), ("b", inner), ("数据", "f4", (2,))], align=True))
    array["b"]["u"], array["b"]["v"], array["数据"] = [1, 2, 3, 4], 0.5, numbered(4, 2)
    batch = opened(tmp_path, npy_bytes(array, (3, 0)))[:]
    assert batch["b"].tolist() == array["b"].tolist()
    np.testing.assert_array_equal(batch["数据"], array["数据"])


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<i4', 'fortran_order': False, 'shape': (2L, 3L), }  \n",
        "{u'descr': u'<i4', u'fortran_order': False, u'shape': (2L, 3L)}\n",
        '{"shape":(2,3,),"fortran_order":False,"descr":"<i4"}',
        " { 'descr' : '<i4' ,\n 'fortran_order' : False , 'shape' : ( 2 , 3 ) }\t \n",
    ],
)
def test_python_2_and_other_writers_headers_are_read(tmp_path, header):
    rows = numbered(2, 3, dtype="<i4")
    assert_holds(opened(tmp_path, with_header(header, rows.tobytes()))[:]["data"], rows)


@pytest.mark.parametrize("name", ["size_2L", "it's", "a \"b\" 'c' \\ \n", "(é, [1]): {"])
def test_a_field_may_have_any_name(tmp_path, name):
    assert list(opened(tmp_path, npy_bytes(np.zeros(2, [(name, "i4")]))).fields) == [name]


def test_a_header_with_thousands_of_fields_is_read(tmp_path):
    values = numbered(2, 5000, dtype="f8")
    array = values.view([(f"column_{n}", "f8") for n in range(5000)])[:, 0]
    assert list(opened(tmp_path, npy_bytes(array, (2, 0)))[1].values()) == values[1].tolist()


def test_several_arrays_saved_to_one_handle_are_all_rows(tmp_path, either_kernel):
    rows = numbered(9, 2, 3)
    parts = rows[:2], rows[2:2], np.asfortranarray(rows[2:6]), rows[6:].astype(">f4")
    ds = opened(tmp_path, b"".join(map(npy_bytes, parts)))
    assert_holds(ds[:]["data"], rows)
    assert [file.rows for file in ds.files] == [9]


def test_a_large_fortran_array_is_transposed_tile_by_tile(tmp_path, monkeypatch):
    monkeypatch.setattr("ladle._storage.unpack._TILE", 1000)
    monkeypatch.setattr("ladle._storage.unpack._STEP", 16)
    rows = numbered(103, 5, 7)
    np.savez_compressed(tmp_path / "a.npz", data=np.asfortranarray(rows))
    assert_holds(ladle.open(tmp_path / "a.npz")[:]["data"], rows)
    assert_holds(opened(tmp_path, npy_bytes(np.asfortranarray(rows)))[:]["data"], rows)


def test_rows_of_no_values_are_rows(tmp_path):
    assert opened(tmp_path, npy_bytes(np.zeros((5, 0))))[1:4]["data"].shape == (3, 0)


GOOD = npy_bytes(numbered(100, 4))
HEADER = "{{'descr': {}, 'fortran_order': False, 'shape': {}}}"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (GOOD[:7], "cut short inside its header"),
        (GOOD[:50], "cut short inside its header"),
        (GOOD[:-165], r"promises 100 rows \(1.6 kB\), but the file holds 89 "),
        (GOOD + b"x" * 32, "32 bytes after its array"),
        (GOOD + GOOD[:-1], "cut short"),
        (GOOD + npy_bytes(np.zeros(3)), "an earlier array in it"),
        (GOOD[:6] + b"\4\0" + GOOD[8:], "version 4.0"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (npy_bytes(np.float32(1)), "0-d"),
        (npy_bytes(np.zeros((0, 3))), "no rows"),
        (npy_bytes(np.array([{}, 1], object)), "never unpickles.*allow_pickle"),
        (npy_bytes(np.zeros(2, [("a", "O")])), "never unpickles"),
        (with_header("{'descr': '<f4'}"), "damaged .npy header"),
        (with_header("__import__('os').abort()"), "damaged .npy header"),
        (with_header("(" * 5000), "nested too deeply"),
        (with_header("1" + "+1" * 400_000, version=2), "damaged .npy header"),
        (with_header("'" + "\\'" * 400_000, version=2), "damaged .npy header"),
        (with_header(HEADER.format("'<f4'", "(-1,)")), "not a list of sizes"),
        (with_header(HEADER.format("'<f4'", (2**40, 2**40))), "impossibly large"),
        (with_header(HEADER.format("'<f4'", (1,) * 99)), "axes"),
        (with_header(HEADER.format("'what'", "(1,)")), "damaged .npy header"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "over the limit of 1 MiB"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:30],
)
def test_a_bad_file_is_refused_at_open_by_name_and_cause(tmp_path, data, cause):
    with pytest.raises(ladle.DataError, match=re.escape(str(tmp_path / "0.npy")) + f".*{cause}"):
        opened(tmp_path, data)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_are_never_run(tmp_path):
    array = np.array([Trap(tmp_path / "sprung")], object)
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", x=array)
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ladle.DataError, match="never unpickles"):
            ladle.open(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "shape",
    [
        "(np.int64(2), 3)",
        "(np.uint8(2), np.longlong(3))",
        "torch.Size([2, 3])",
        "array([2, 3])",
        "(tensor(2), 3)",
    ],
)
def test_a_shape_as_open_memmap_can_write_it_is_read(tmp_path, shape):
    header = f"{{'descr': '<f4', 'fortran_order': np.False_, 'shape': {shape}, }}"
    ds = opened(tmp_path, with_header(header, numbered(2, 3).tobytes()))
    assert_holds(ds[:]["data"], numbered(2, 3))


def test_a_file_from_open_memmap_with_a_computed_size_is_read(tmp_path):
    shape = (np.array([1, 1]).sum(), 3)
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f4", shape)[:] = numbered(2, 3)
    assert_holds(ladle.open(tmp_path)[:]["data"], numbered(2, 3))


@pytest.mark.parametrize("size", ["np.int64(2, 1)", "np.int64()", "np.float64(2.0)", "exit(2)"])
def test_any_other_call_in_a_header_is_damage(tmp_path, size):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({size},)}}"
    with pytest.raises(ladle.DataError, match="damaged"):
        opened(tmp_path, with_header(header, bytes(8)))
