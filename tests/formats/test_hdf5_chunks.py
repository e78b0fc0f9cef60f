"""Chunked HDF5, against h5py."""

import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import assert_same, numbered, run_python

import ladle
from ladle._cli import main
from ladle._formats import hdf5_chunks

OURS = {
    "none": {},
    "gzip": {"compression": "gzip"},
    "lzf": {"compression": "lzf"},
    "all": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "checksum": {"fletcher32": True},
    "shuffle": {"shuffle": True},
    "zstd": {**hdf5plugin.Zstd(), "shuffle": True},
    "blosc": hdf5plugin.Blosc("zstd"),
    "lz4": hdf5plugin.LZ4(),
    "bzip2": hdf5plugin.BZip2(),
}
H5PYS = {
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


def test_a_plug_in_is_loaded_when_it_is_needed(tmp_path):
    path = write(tmp_path / "a.h5", numbered(99, dtype="i4"), **H5PYS["bitshuffle"])
    code = "import ladle, sys; print(ladle.open(sys.argv[1])['x'].sum())"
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
    with pytest.raises(ladle.DataError, match="damaged chunk"):
        list(ladle.Loader(ds, 10, shuffle="block"))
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
