"""These count bytes and calls, never time. They need a temporary folder that is on a disk."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from making import column, write_shards

import ladle
from ladle._native import kernel

ROWS, ROW_BYTES = 2**17, 256


def from_disk():
    return int(Path("/proc/self/io").read_text().partition("\nread_bytes:")[2].split()[0])


def drop(folder):
    for path in folder.iterdir():
        with open(path, "rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cold")
    return folder, write_shards(folder, [ROWS // 4] * 4, ROW_BYTES // 4, dtype="int32")


def cost_of(shards, read, **options):
    """Bytes from the disk, over the bytes of the rows, which are checked."""
    folder, rows = shards
    ds = ladle.open(folder, **options)
    drop(folder)
    before = from_disk()
    batches = read(ds)
    cost = (from_disk() - before) / (len(column(batches)) * ROW_BYTES)
    np.testing.assert_array_equal(column(batches, "data"), rows[column(batches)])
    return cost


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("memory", [2**40, 0], ids=["fits", "does not fit"])
def test_scattered_cold_rows_cost_a_page_or_two_each(
    shards, either_kernel, monkeypatch, mmap, memory
):
    monkeypatch.setattr("ladle._storage.readahead.available_memory", lambda: memory)
    assert 10 < cost_of(shards, lambda ds: [ladle.Loader(ds, 200, shuffle=True)[0]], mmap=mmap) < 64


@pytest.mark.parametrize("ragged", [False, True])
def test_data_that_turns_cold_is_noticed_within_a_read(shards, monkeypatch, ragged):
    folder, _ = shards
    offsets = {"offsets": [np.arange(ROWS // 4 + 1)] * 4, "pad_value": 0} if ragged else {}
    ds, advised, advise = ladle.open(folder, **offsets), [], kernel.advise
    ds[:2], ds[:2], ds[:2]
    monkeypatch.setattr(kernel, "advise", lambda *a: advised.append(len(a[1])) or advise(*a))
    ds[:2]
    assert not advised
    drop(folder)
    ds[np.random.default_rng(0).integers(0, ROWS, 600)]
    assert sum(advised) > 100


def test_consecutive_cold_rows_are_left_to_the_systems_read_ahead(shards, monkeypatch):
    advised, advise = [], kernel.advise
    monkeypatch.setattr(kernel, "advise", lambda *a: advised.append(a[1]) or advise(*a))
    cost_of(shards, lambda ds: [ladle.Loader(ds, 5000)[1]])
    assert not advised


def test_data_that_fits_is_read_whole_once_small_reads_have_cost_as_much(shards):
    def some_batches(ds):
        return [ladle.Loader(ds, 1024, shuffle=True).batch(step, epoch=0) for step in range(4)]

    assert cost_of(shards, some_batches) * 4096 == pytest.approx(ROWS, rel=0.03)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("memory", [2**40, 2**25], ids=["fits", "does not fit"])
def test_under_the_block_shuffle_a_machine_reads_about_its_own_share(
    shards, monkeypatch, mmap, memory
):
    monkeypatch.setattr("ladle._storage.readahead.available_memory", lambda: memory)
    options = {
        "shuffle": "block",
        "block_size": 1024,
        "window_size": 2**14,
        "rank": 1,
        "world_size": 4,
    }
    assert 0.95 < cost_of(shards, lambda ds: list(ladle.Loader(ds, 4, **options)), mmap=mmap) < 1.2


def test_blocks_are_announced_before_their_rows_are_read_and_the_scout_ends_with_the_pass(
    shards, monkeypatch
):
    ds = ladle.open(shards[0]).select(slice(5120, None))
    announced, read = np.zeros(ROWS, bool), ds._source.read

    def expect(rows, wanted):
        announced[rows(np.arange(len(rows)))] |= wanted
        return True

    def checked_read(index, reading):
        assert announced[index].all()
        assert reading.planned
        return read(index, reading)

    monkeypatch.setattr(ds._source, "expect", expect)
    monkeypatch.setattr(ds._source, "read", checked_read)
    loader = ladle.Loader(ds, 256, shuffle="block", block_size=64, window_size=2**13, workers=0)
    next(batches := iter(loader))
    batches.close()
    assert 2**13 <= announced.sum() <= 2**14
    assert not [thread for thread in threading.enumerate() if "scout" in thread.name]
    assert len(column(loader)) == announced.sum() == len(ds)


def test_plain_reads_map_nothing(tmp_path):
    rows = write_shards(tmp_path, [500, 700], 3)
    for mmap in (False, True):
        ds = ladle.open(tmp_path, mmap=mmap)
        (batch,) = ladle.Loader(ds, 1200, shuffle=True, transform=ladle.transforms.Cast("f8"))
        np.testing.assert_array_equal(
            batch["data"], rows[batch["_index"]].astype("f8"), strict=True
        )
        assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == mmap
