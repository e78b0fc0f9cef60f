"""Data that is not in memory: each run is a fresh process, after the files' pages were dropped."""

import itertools
import mmap
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import ladle
from benchmarks.effort import IS_FULL, IS_TRIAL, repeats, sized
from benchmarks.limits import (
    anonymous_bytes,
    bytes_from_disk,
    can_limit_page_cache,
    drop_cache,
    memory_limit,
)
from benchmarks.processes import in_fresh_process
from benchmarks.report import Targets, table
from benchmarks.rows import read_ahead
from benchmarks.scale import median_seconds
from benchmarks.workloads import IMAGES, TABULAR, Workload
from ladle._loader.prefetch_plan import PrefetchPlan
from ladle._native import tuning
from ladle._storage.local import LocalReader

SMALL_ROWS = replace(TABULAR, rows=sized(16_000_000), files=64)
LARGE_ROWS = replace(IMAGES, rows=sized(27_000), files=32)
LIMIT = 2**30  # a quarter of either
ROUNDS, SECONDS = repeats(3, 3), 0.2 if IS_TRIAL else 4.0

# Yields how many rows it has just delivered, and perhaps their batch.
Reader = Callable[[Workload, Path], Iterator[tuple[float, dict | None]]]


class Run(NamedTuple):
    rate: float
    amplification: float  # bytes from the disk over bytes delivered
    rates_by_eighth: list[float]
    private_by_eighth: list[int]
    cpu_seconds_per_gb: float


def in_sequence(workload: Workload, folder: Path, threads: int) -> Iterator[tuple[float, None]]:
    def read(path: Path) -> int:
        buffer = bytearray(2**20)
        with open(path, "rb", buffering=0) as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            return sum(iter(partial(stream.readinto, buffer), 0))

    with ThreadPoolExecutor(threads) as pool:
        for size in pool.map(read, sorted(folder.iterdir())):
            yield size / workload.row_bytes, None


def plain_memmaps(
    workload: Workload, folder: Path, advice: int, threads: int
) -> Iterator[tuple[int, dict]]:
    maps = [np.load(path, mmap_mode="r") for path in sorted(folder.iterdir())]
    for one in maps:
        one.base.madvise(advice)
    shards, starts = list(map(np.asarray, maps)), np.cumsum([0, *map(len, maps)])

    def read(step: int) -> tuple[int, dict]:
        # A permutation would cost it memory.
        index = np.sort(np.random.default_rng().integers(0, workload.rows, workload.batch_size))
        parts = zip(
            shards, np.split(index, np.searchsorted(index, starts[1:-1])), starts, strict=False
        )
        taken = [shard.take(rows - start, 0) for shard, rows, start in parts]  # without the GIL
        return len(index), {"data": np.concatenate(taken)}

    return read_ahead(read, range(workload.rows // workload.batch_size), threads)


def with_ladle(
    workload: Workload, folder: Path, shuffle: bool | str, **options: bool
) -> Iterator[tuple[int, dict]]:
    for batch in ladle.Loader(ladle.open(folder, **options), workload.batch_size, shuffle=shuffle):
        yield len(batch["data"]), batch


def _run(read: Reader, workload: Workload, folder: Path, seconds: float, limit: int | None) -> Run:
    drop_cache(folder)
    marks, private, kept, rows = [0.0], [], [], 0.0
    with memory_limit(limit):
        before, cpu, began = bytes_from_disk(), time.process_time(), time.perf_counter()
        for count, batch in read(workload, folder):
            rows += count
            elapsed = time.perf_counter() - began
            if rows >= workload.rows * len(marks) / 8:
                marks.append(elapsed)
                private.append(anonymous_bytes())
                kept.append(batch and {"data": batch["data"][:8].copy()})
            if elapsed > seconds:
                break
        from_disk, cpu = bytes_from_disk() - before, time.process_time() - cpu
    for one in filter(None, [*kept, batch]):
        workload.check(one)
    if from_disk < 0.5 * rows * workload.row_bytes:
        raise AssertionError(f"{folder} was not read from a disk")
    rates = [workload.rows / 8 / (end - start) for start, end in itertools.pairwise(marks)]
    wanted = rows * workload.row_bytes
    return Run(rows / elapsed, from_disk / wanted, rates, private, cpu * 1e9 / wanted)


def _compare(
    title: str,
    readers: dict[str, Reader],
    workload: Workload,
    folder: Path,
    seconds: float,
    limit: int | None,
) -> dict[str, Run]:
    """The readers take turns, and each one's median run counts."""
    runs: dict[str, list[Run]] = {name: [] for name in readers}
    for _, (name, read) in itertools.product(range(ROUNDS), readers.items()):
        runs[name].append(in_fresh_process(_run, read, workload, folder, seconds, limit))
    medians = {name: sorted(each)[ROUNDS // 2] for name, each in runs.items()}
    rows = [
        [
            name,
            f"{run.rate / 1e3:,.1f}",
            " to ".join(f"{pick(runs[name]).rate / 1e3:,.1f}" for pick in (min, max)),
            f"{run.rate * workload.row_bytes / 1e6:,.0f}",
            f"{run.amplification:,.2f}x",
            f"{run.cpu_seconds_per_gb:,.2f}",
        ]
        for name, run in medians.items()
    ]
    table(title, ["", "k rows/s", "range", "MB/s", "read over wanted", "CPU s/GB"], rows)
    return medians


def _block_shuffle(folder: Path, limit: int | None, targets: Targets) -> None:
    readers = {f"in sequence, {n} at once": partial(in_sequence, threads=n) for n in (1, 2, 4)}
    readers["ladle"] = partial(with_ladle, shuffle="block")
    if IS_FULL:
        readers["ladle, plain reads"] = partial(with_ladle, shuffle="block", mmap=False)
    where = "1 GiB limit" if limit else "no limit"
    title = f"A block-shuffled epoch of 256-byte rows, {where}"
    runs = _compare(title, readers, SMALL_ROWS, folder, np.inf, limit)
    ours = runs["ladle"]
    fastest = max(run.rate for name, run in runs.items() if "sequence" in name)
    what = f"cold block shuffle over a sequential read, {where}"
    targets.at_least(what, ours.rate / fastest, 0.7)
    one_stream = runs["in sequence, 1 at once"].rate
    targets.at_least(f"cold block shuffle over one stream, {where}", ours.rate / one_stream, 1)
    targets.under(f"cold block shuffle's CPU time, {where}", ours.cpu_seconds_per_gb, 0.8, " s/GB")
    if limit:
        _report_steadiness("block", ours, targets)


def _report_steadiness(shuffle: str, run: Run, targets: Targets) -> None:
    rows = [
        ["k rows/s", *(f"{rate / 1e3:,.1f}" for rate in run.rates_by_eighth)],
        ["private MB", *(f"{size / 1e6:.0f}" for size in run.private_by_eighth)],
    ]
    table(f"By eighth of an epoch, {shuffle} shuffle, 1 GiB limit", ["", *"12345678"], rows)
    halves = [statistics.harmonic_mean(run.rates_by_eighth[n : n + 4]) for n in (0, 4)]
    # Not recorded as a ratio: a faster start would lower it.
    share = 100 * halves[1] / halves[0]
    targets.at_least(f"{shuffle} shuffle: second half's rate over first", share, 80, "%")
    growth = max(run.private_by_eighth[4:]) / max(run.private_by_eighth[:4])
    targets.under(f"{shuffle} shuffle: second half's private memory over first", growth, 1.2)


def _global_shuffle(workload: Workload, folder: Path, least: float, targets: Targets) -> None:
    rivals = {
        f"plain memmaps, {name}, {n} at once": partial(
            plain_memmaps, advice=getattr(mmap, name), threads=n
        )
        for name in ("MADV_NORMAL", "MADV_RANDOM")
        for n in (2, 16)
    }
    readers = rivals | {
        "ladle": partial(with_ladle, shuffle=True),
        "ladle, plain reads": partial(with_ladle, shuffle=True, mmap=False),
    }
    what = f"{workload.row_bytes:,}-byte rows"
    runs = _compare(
        f"Global shuffle of {what}, 1 GiB limit", readers, workload, folder, SECONDS, LIMIT
    )
    ratio = runs["ladle"].rate / max(runs[name].rate for name in rivals)
    targets.at_least(f"cold global shuffle over plain memmaps, {what}", ratio, least)


def _cost_when_warm(folder: Path, shuffle: bool | str) -> float:
    """The time of a run of batches, over that with no read-ahead at all."""
    loader = ladle.Loader(ladle.open(folder), SMALL_ROWS.batch_size, shuffle=shuffle)
    for _ in itertools.chain(loader, loader):
        pass
    before = bytes_from_disk()

    def batches() -> None:
        loader.set_epoch(loader.epoch + 1)
        for _ in itertools.islice(loader, 2500):
            pass

    def unwatched(self: LocalReader, index: np.ndarray, requests: list) -> bool:
        self._raise(tuning.gather(self._mapped.for_reading(), index, requests, False))
        return True

    def without() -> None:
        with (
            mock.patch.object(LocalReader, "gather", unwatched),
            mock.patch.object(PrefetchPlan, "create", return_value=None),
        ):
            batches()

    seconds = median_seconds({"with": batches, "without": without}, 41)
    if bytes_from_disk() - before > 2**24:
        raise AssertionError(f"{folder} did not stay in memory")
    return 100 * (seconds["with"] / seconds["without"] - 1)


def _small_rows_in_memory(folder: Path, targets: Targets) -> None:
    title = "A globally shuffled epoch of 256-byte rows that fit in memory, from cold"
    _compare(title, {"ladle": partial(with_ladle, shuffle=True)}, SMALL_ROWS, folder, np.inf, None)
    for shuffle in (True, "block"):
        cost = in_fresh_process(_cost_when_warm, folder, shuffle)
        targets.under(f"read-ahead's cost when warm, shuffle={shuffle}", cost, 5, "%")


def _large_rows(folder: Path, targets: Targets) -> None:
    _global_shuffle(LARGE_ROWS, folder, 3, targets)
    read = partial(with_ladle, shuffle=True)
    epoch = in_fresh_process(_run, read, LARGE_ROWS, folder, np.inf, LIMIT)
    _report_steadiness("global", epoch, targets)


def run(root: Path, targets: Targets) -> None:
    folder = SMALL_ROWS.write(root)
    if not IS_FULL:
        _block_shuffle(folder, LIMIT if can_limit_page_cache() else None, targets)
        return
    for limit in (None, LIMIT):
        _block_shuffle(folder, limit, targets)
    _global_shuffle(SMALL_ROWS, folder, 3, targets)
    _small_rows_in_memory(folder, targets)
    shutil.rmtree(folder)
    _large_rows(LARGE_ROWS.write(root), targets)
