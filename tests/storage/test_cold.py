"""These count bytes and calls, never time. They need a temporary folder that is on a disk."""

import gc
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from making import column, write_shards

import ladle
from ladle._native import kernel
from ladle._storage.local import LocalReader

ROWS, ROW_BYTES = 2**17, 256


def from_disk():
    return int(Path("/proc/self/io").read_text().partition("\nread_bytes:")[2].split()[0])


def drop(folder):
    gc.collect()  # a page stays while an earlier test's dataset maps it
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
    monkeypatch.setattr("ladle._platform.available_memory", lambda: memory)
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
    monkeypatch.setattr("ladle._platform.available_memory", lambda: memory)
    options = {
        "shuffle": "block",
        "block_size": 1024,
        "window_size": 2**14,
        "rank": 1,
        "world_size": 4,
    }
    assert 0.95 < cost_of(shards, lambda ds: list(ladle.Loader(ds, 4, **options)), mmap=mmap) < 1.2


def watch_reader(monkeypatch, is_cold=True):
    """Which rows are prefetched; and for each read, how many were not, and if it read ahead."""
    prefetched, reads, gather = np.zeros(ROWS, bool), [], LocalReader.gather

    def mark(ranges, value):
        for file, offset, size, _ in ranges.tolist():
            first = file * ROWS // 4 + offset // ROW_BYTES  # the header is shorter than a row
            prefetched[first : first + size // ROW_BYTES] = value
        return is_cold

    def watched_gather(reader, index, requests):
        reads.append((np.count_nonzero(~prefetched[index]), reader._reads_ahead))
        return gather(reader, index, requests)

    monkeypatch.setattr(LocalReader, "prefetch", lambda _, ranges: mark(ranges, True))
    monkeypatch.setattr(LocalReader, "release", lambda _, ranges: mark(ranges, False))
    monkeypatch.setattr(LocalReader, "gather", watched_gather)
    return prefetched, reads


def test_blocks_are_prefetched_before_their_rows_are_read_by_a_thread_that_ends_with_the_pass(
    shards, monkeypatch
):
    ds = ladle.open(shards[0]).select(slice(5120, None))
    prefetched, reads = watch_reader(monkeypatch)
    loader = ladle.Loader(ds, 256, shuffle="block", block_size=64, window_size=2**13, workers=0)
    next(batches := iter(loader))
    batches.close()
    assert 2**13 <= prefetched.sum() <= 2**14
    assert not [thread for thread in threading.enumerate() if "prefetch" in thread.name]
    assert len(column(loader)) == prefetched.sum() == len(ds)
    assert set(reads) == {(0, False)}


def test_a_mixtures_blocks_are_prefetched_before_their_rows_are_read(shards, monkeypatch):
    whole = ladle.open(shards[0])
    parts = [whole.select(slice(*ends)) for ends in ((0, 2**14), (2**15, 2**16), (2**16, 66_000))]
    prefetched, reads = watch_reader(monkeypatch)
    monkeypatch.setattr("ladle._loader.prefetch._MAX_GROUP_STEPS", 1)
    monkeypatch.setattr("ladle._platform.available_memory", lambda: 2**23)
    mixture = ladle.mix(parts, [4, 3, 1], length=2**16)
    loader = ladle.Loader(
        mixture, 256, shuffle="block", block_size=16, window_size=2**12, workers=0
    )
    batches = iter(loader)
    next(batches)
    assert prefetched.sum() <= 2 * 2 * 2**12 + len(parts[2])
    assert len(list(batches)) == len(loader) - 1
    assert sum(late for late, _ in reads) < 0.01 * len(
        mixture
    )  # where one cycle of a source meets the next


def test_blocks_in_memory_are_sampled_once_and_then_left_to_read_ahead(shards, monkeypatch):
    prefetched, reads = watch_reader(monkeypatch, is_cold=False)
    sizes = {"block_size": 64, "window_size": 2**13}
    list(ladle.Loader(ladle.open(shards[0]), 256, shuffle="block", workers=0, **sizes))
    assert prefetched.sum() == 2**13 // 8
    assert all(reads_ahead for _, reads_ahead in reads[1:])


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(("memory", "kept"), [(2**40, True), (2**25, False)])
def test_finished_windows_leave_the_page_cache_only_if_the_data_does_not_fit(
    shards, either_kernel, monkeypatch, mmap, memory, kept
):
    monkeypatch.setattr("ladle._platform.available_memory", lambda: memory)
    monkeypatch.setattr("ladle._loader.prefetch._MAX_GROUP_STEPS", 1)
    options = {"shuffle": "block", "block_size": 1024, "window_size": 2**13, "workers": 0}
    cost_of(shards, lambda ds: list(ladle.Loader(ds, 1024, **options)), mmap=mmap)
    before = from_disk()
    size = sum(len(path.read_bytes()) for path in shards[0].iterdir())
    assert ((from_disk() - before) / size < 0.5) == kept


def test_plain_reads_map_nothing(tmp_path):
    rows = write_shards(tmp_path, [500, 700], 3)
    for mmap in (False, True):
        ds = ladle.open(tmp_path, mmap=mmap)
        loader = ladle.Loader(ds, 1200, shuffle=True, transform=ladle.transforms.Cast("f8"))
        loader.set_epoch(0)
        (batch,) = loader
        np.testing.assert_array_equal(
            batch["data"], rows[batch["_index"]].astype("f8"), strict=True
        )
        assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == mmap


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_pass_that_evicts_its_windows_gives_the_batches_that_indexing_does(
    shards, monkeypatch, executor, mixed
):
    monkeypatch.setattr("ladle._platform.available_memory", lambda: 2**23)
    monkeypatch.setattr("ladle._loader.prefetch._MAX_GROUP_STEPS", 2)
    ds, rows = ladle.open(shards[0]), shards[1]
    if mixed:
        rows = np.concatenate([rows, rows[:3], rows[:5000]])
        ds = ladle.mix([ds, ds.select(slice(3)), ds.select(slice(5000))], [5, 1, 2], 40_000)
    options = {"shuffle": "block", "block_size": 16, "window_size": 2**10, "last_batch": "merge"}
    loader = ladle.Loader(ds, 700, executor=executor, workers=2, **options)
    drop(shards[0])
    batches = list(loader)
    np.testing.assert_array_equal(column(batches, "data"), rows[column(batches)])
    indexed = [loader.batch(step, epoch=0) for step in range(len(loader))]
    np.testing.assert_array_equal(column(batches), column(indexed))
