"""Direct reads into the shuffle window. They need a temporary folder that is on a disk."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import assert_same, column, numbered, write_shards

import ladle
from ladle._native import fallback, kernel
from ladle._storage.extents import ExtentReader, HeldBytes
from ladle._storage.local import LocalReader
from ladle._storage.reader import Extents, row_ranges

SIZES = {"shuffle": "block", "block_size": 500, "window_size": 8000}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("direct")
    return folder, write_shards(folder, [40_001, 3, 50_000], 61, dtype="int32")


@pytest.fixture
def direct(monkeypatch):
    """Memory is short for the data. Collects the bytes of each direct read that works."""
    sizes, read = [], kernel.read_direct

    def counted(files, ranges, out):
        failure = read(files, ranges, out)
        sizes.extend([] if failure else [ranges[:, 2].sum()])
        return failure

    monkeypatch.setattr("ladle._platform.available_memory", lambda: 2**24)
    monkeypatch.setattr(kernel, "read_direct", counted)
    return sizes


@pytest.mark.parametrize("transform", [None, ladle.transforms.Cast("f8")])
def test_windows_are_read_once_past_the_page_cache_in_the_same_order(shards, direct, transform):
    folder, rows = shards
    ds = ladle.open({"x": folder, "y": np.arange(len(rows))})
    batches = list(
        ladle.Loader(ds, 100, transform=transform and ladle.transforms.Cast("f8", "x"), **SIZES)
    )
    assert np.array_equal(column(batches), column(ladle.Loader(ladle.open(rows), 100, **SIZES)))
    assert np.array_equal(column(batches, "x"), rows[column(batches, "y")])
    assert 0.99 < sum(direct) / rows.nbytes < 1.1


def test_variable_length_rows_come_from_the_window_too(tmp_path, direct):
    offsets = np.cumsum([0, *np.arange(50_000) * 7 % 200])
    np.save(tmp_path / "values.npy", values := numbered(offsets[-1], dtype="i4"))
    np.save(tmp_path / "offsets.npy", offsets)
    ds = ladle.open(tmp_path / "values.npy", offsets=tmp_path / "offsets.npy", pad_value=0)
    for batch in ladle.Loader(ds, 1000, **SIZES):
        assert np.array_equal(
            batch["data"].max(axis=1), offsets[batch["_index"] + 1] * (batch["data_length"] > 0)
        )
    assert sum(direct) > values.nbytes


@pytest.mark.parametrize("cause", ["fits", "no room", "unsupported", "processes"])
def test_the_page_cache_is_the_fallback(shards, direct, monkeypatch, cause):
    memory = {"fits": 2**40, "no room": 5_000_000}.get(cause, 2**24)
    monkeypatch.setattr("ladle._platform.available_memory", lambda: memory)
    if cause == "unsupported":
        monkeypatch.setattr(kernel, "read_direct", fallback.read_direct)
    executor = "process" if cause == "processes" else "thread"
    loader = ladle.Loader(ladle.open(shards[0]), 1000, executor=executor, **SIZES)
    plan = loader._pass_config(0, loader._schedule()).prefetch
    assert plan.holds_bytes == (cause in ("fits", "unsupported"))
    batches = list(loader)
    assert np.array_equal(column(batches, "data"), shards[1][column(batches)])
    assert not direct


def test_a_file_that_shrinks_gives_no_wrong_row(tmp_path, direct):
    rows = write_shards(tmp_path, [90_000], 61, dtype="int32")
    batches = iter(ladle.Loader(ladle.open(tmp_path), 100, workers=0, **SIZES))
    next(batches)
    os.truncate(tmp_path / "1.npy", rows.nbytes // 2)

    def read_on():
        for batch in batches:
            assert np.array_equal(batch["data"], rows[batch["_index"]])

    with pytest.raises(ladle.DataError, match="has shrunk"):
        read_on()


@pytest.mark.parametrize(
    "ranges", [[0, -4096, 4096, 0], [0, 2**30, 4096, 0], [1, 0, 4096, 0], [0, 0, 8192, 1]]
)
def test_the_kernel_refuses_ranges_that_are_out_of_bounds(shards, ranges):
    reader = ladle.open(shards[0] / "1.npy")._columns.by_name["data"].files.reader()
    out = np.empty(8192, "u1")
    assert kernel.read_direct(reader._unmapped(), np.array([ranges]), out) == (-1, 0)


SPANS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 99), st.integers(1, 60)), min_size=1)


@given(SPANS, SPANS, st.integers(1, 9), st.integers(0, 9), st.data())
def test_held_bytes_are_found_however_their_extents_overlap(first, second, size, stride, data):
    files = [np.random.default_rng(n).integers(0, 256, 160, "u1") for n in range(4)]
    parts = []
    for spans in (first, second):
        places = np.cumsum([0, *(span[2] for span in spans)])
        held = np.concatenate([files[file][at : at + count] for file, at, count in spans])
        parts.append(Extents(np.column_stack([spans, places[:-1]]), held))
    reader = ExtentReader(LocalReader(files, np.zeros((4, 4), np.int64)), HeldBytes(parts))
    starts = np.array([0, 9, 9, 20, 24])
    segments = np.array([[1, 7, stride], [2, 0, 1], [0, 30, stride], [3, 0, stride]])
    index = np.array(data.draw(st.lists(st.integers(0, 23), min_size=1, max_size=3)))
    ranges = row_ranges(index, starts, segments, size)
    expected = {"": np.stack([files[file][at : at + size] for file, at, _, _ in ranges])}
    if reader.gather(index, [(starts, segments, size, out := np.zeros((len(index), size), "u1"))]):
        assert_same({"": out}, expected)
    reader.copy(ranges, out := np.zeros_like(out))
    assert_same({"": out}, expected)
    known = {
        at for file, a, n in first + second if file == 1 for at in range(a, a + n) if 20 <= at < 150
    }
    assert [
        at for span in HeldBytes(parts).within(1, 20, 150) for at in range(*span[:2])
    ] == sorted(known)
