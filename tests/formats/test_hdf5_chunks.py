"""Chunked HDF5, against h5py."""

import ctypes
import itertools
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import assert_chunks_decode_with_gaps, assert_same, numbered, run_python

import ladle
from ladle._cli import main
from ladle._formats.hdf5 import chunks as hdf5_chunks

OURS = {
    "none": {},
    "gzip": {"compression": "gzip"},
    "lzf": {"compression": "lzf"},
    "all": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "checksum": {"fletcher32": True},
    "zstd": {**hdf5plugin.Zstd(), "shuffle": True},
    "blosc": hdf5plugin.Blosc("zstd"),
    "lz4": hdf5plugin.LZ4(),
    "bzip2": hdf5plugin.BZip2(),
}
H5PYS = {
    "shuffle": {"shuffle": True},
    "scaleoffset": {"scaleoffset": 0},
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "blosc2": hdf5plugin.Blosc2(),
}


def write(path, rows, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=rows, **options)
    return path


@pytest.mark.parametrize("name", OURS | H5PYS)
@pytest.mark.parametrize("chunks", [(64, 5, 7), (50, 2, 3)])
def test_each_filter_gives_h5pys_values(tmp_path, monkeypatch, name, chunks):
    rows = numbered(300, 5, 7, dtype="i4")
    rows[100:200] = np.random.default_rng(0).integers(0, 2**31, (100, 5, 7))  # lzf gives up on it
    path = write(tmp_path / "a.h5", rows, chunks=chunks, **(OURS | H5PYS)[name])
    if name in OURS:
        monkeypatch.setattr(hdf5_chunks._ByLibrary, "decode", None)
    assert_same(ladle.open(path)[::-1], {"x": rows[::-1]})


@pytest.mark.parametrize("row_per_file", [False, True])
def test_a_plug_in_is_loaded_when_it_is_needed(tmp_path, row_per_file):
    path = write(tmp_path / "a.h5", numbered(99, dtype="i4"), **H5PYS["bitshuffle"])
    code = f"import ladle, sys; print(ladle.open(sys.argv[1], {row_per_file=})['x'].sum())"
    assert run_python(code, path).stdout == "4950\n"


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 11)), min_size=1, max_size=4),
    st.sampled_from(["u1", ">i2", "f8", "?", "S3", "c8", [("a", ">u2"), ("b", "f4", (2,))]]),
    st.integers(0, 9),
)
def test_any_chunk_shape_and_unwritten_chunks(tmp_path_factory, axes, dtype, written):
    (shape, chunks), path = zip(*axes, strict=True), tmp_path_factory.mktemp("h5") / "a.h5"
    values = numbered(*shape, dtype=np.dtype(dtype))
    with h5py.File(path, "w") as file:
        options = {"maxshape": [None] * len(shape), "fillvalue": values.flat[-1]}
        stored = file.create_dataset("x", shape, dtype, chunks=chunks, **OURS["all"], **options)
        stored[:written] = values[:written]
        expected = stored[()]
    found = ladle.open(path)["x"]
    assert found.dtype.isnative
    assert np.array_equal(found, expected)
    assert_chunks_decode_with_gaps(ladle.open(path), expected)


def test_a_dataset_that_was_made_smaller_and_chunked_text(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=numbered(40, 9), chunks=(7, 4)).resize((20, 5))
        file.create_dataset("t", data=[f"é{n}" for n in range(20)], chunks=(3,), compression="gzip")
    text = np.array([f"é{n}" for n in range(20)], object)
    assert_same(ladle.open(path)[:], {"t": text, "x": numbered(40, 9)[:20, :5]})


@pytest.mark.parametrize("name", ["gzip", "all", "checksum", "blosc", "zstd"])
def test_a_damaged_chunk_fails_its_own_rows_and_names_the_file_and_field(tmp_path, name, capsys):
    rows = numbered(400, 50)
    with h5py.File(path := write(tmp_path / "a.h5", rows, chunks=(100, 50), **OURS[name])) as file:
        offset = file["x"].id.get_chunk_info(2).byte_offset
    with open(path, "r+b") as out:
        out.seek(offset)
        out.write(b"\x55" * 40)
    ds, seen = ladle.open(path), []
    with pytest.raises(ladle.DataError, match=r"a\.h5, field 'x', has a damaged chunk .* row 200"):
        seen.extend(ladle.Loader(ds, 10))
    assert len(seen) == 20
    for shuffle in ("block", True):
        with pytest.raises(ladle.DataError, match=r"damaged chunk .* row 200"):
            list(ladle.Loader(ds, 10, shuffle=shuffle))
    assert_same(ds[300:], {"x": rows[300:]})
    assert main(["check", str(path)]) == 1
    assert "damaged chunk" in capsys.readouterr().out


@pytest.mark.parametrize("size", [10, 10**7])
def test_a_chunk_of_the_wrong_size_is_refused(tmp_path, size):
    path = write(tmp_path / "a.h5", numbered(10, 5), chunks=(5, 5), compression="gzip")
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((5, 0), zlib.compress(bytes(size)))
    with pytest.raises(ladle.DataError, match="damaged chunk"):
        ladle.open(path)[7]


def test_a_chunk_that_claims_too_much_is_refused_at_open(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**6, 10**4), "f4", chunks=(10**6, 1), compression="gzip")
    with pytest.raises(ladle.DataError, match=r"a\.h5, member 'x', .* claims 40\.0 GB"):
        ladle.open(path)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_any_axis_may_be_able_to_grow(tmp_path, libver):
    rows = numbered(10, 7, 5)
    limits = itertools.product(*[(size, size + 9, None) for size in rows.shape])
    with h5py.File(path := tmp_path / "a.h5", "w", libver=libver, userblock_size=512) as file:
        for limit in limits:
            file.create_dataset(str(limit), data=rows, chunks=(3, 2, 2), maxshape=limit)
        expected = {name: file[name][:] for name in file}
    assert_same(ladle.open(path)[:], expected)


def test_an_old_hdf5_reads_the_chunks_behind_a_user_block_itself(tmp_path, monkeypatch):
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        file.create_dataset("x", data=numbered(9), chunks=(3,))
    monkeypatch.setattr(h5py.version, "hdf5_version_tuple", (1, 14, 2))
    monkeypatch.delattr(hdf5_chunks, "_ByLadle")
    assert_same(ladle.open(path)[:], {"x": numbered(9)})


@pytest.mark.parametrize("name", ["shuffle", "gzip"])
@pytest.mark.parametrize("chunks", [(4, 6), (5, 4)])
def test_chunks_at_the_edge_may_be_stored_without_filters(tmp_path, name, chunks):
    properties, rows = h5py.h5p.create(h5py.h5p.DATASET_CREATE), numbered(10, 6)
    properties.set_chunk(chunks)
    if not (set_options := getattr(ctypes.CDLL(h5py.h5p.__file__), "H5Pset_chunk_opts", None)):
        pytest.skip("h5py has no such option, and HDF5's function cannot be reached here")
    assert set_options(ctypes.c_int64(properties.id), 2) == 0  # DONT_FILTER_PARTIAL_CHUNKS
    properties.set_shuffle() if name == "shuffle" else properties.set_deflate(4)
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(rows.shape)
        h5py.h5d.create(file.id, b"x", h5py.h5t.IEEE_F32LE, space, properties)
        file["x"][:] = rows
    assert_same(ladle.open(path)[:], {"x": rows})
    assert_chunks_decode_with_gaps(ladle.open(path), rows)


def test_a_fill_value_that_is_never_written_is_not_served(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (6,), "i4", chunks=(2,), fillvalue=7, fill_time="never")[:2] = 1
        expected = file["x"][:]
    assert_same(ladle.open(path)[:], {"x": expected})


def test_datasets_of_one_file_never_share_a_cache_entry(tmp_path):
    rows = {"x": numbered(9), "y": -numbered(9)}
    with h5py.File(tmp_path / "both.h5", "w") as file:
        for name, values in rows.items():
            file.create_dataset(name, data=values, chunks=(3,))
    for name, values in rows.items():
        with h5py.File(link := tmp_path / f"{name}.h5", "w") as file:
            file["data"] = h5py.ExternalLink("both.h5", name)
        with h5py.File(tmp_path / "both.h5") as file:
            for source in (link, file[name]):
                batch = ladle.Loader(ladle.open(source), 9, shuffle=True)[0]
                assert np.array_equal(batch["data"], values[batch["_index"]])
