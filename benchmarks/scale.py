"""What must not grow with the data: memory, descriptors, and the cost of a batch."""

import itertools
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import ladle
from benchmarks.effort import choose, sized
from benchmarks.processes import in_fresh_process
from benchmarks.race import Plan, race
from benchmarks.report import Targets
from benchmarks.usage import private_bytes
from benchmarks.workloads import IMAGES, TABULAR, Workload

TEN_BILLION = 10**10


def median_seconds(calls: dict[str, Callable[[], object]], turns: int = 300) -> dict[str, float]:
    """The calls take turns, so that a noisy moment hits them all."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(turns), calls.items()):
        began = time.perf_counter()
        call()
        seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in seconds.items()}


def _peak_megabytes(loader: ladle.Loader, steps: int) -> float:
    """The whole process: Python, NumPy, ladle and the prefetched batches."""
    peak = 0
    for step, _ in zip(range(steps), loader, strict=False):
        if step % max(steps // 20, 1) == 0:
            peak = max(peak, private_bytes(os.getpid()))
    return peak / 1e6


def _epoch_memory(folder: Path, batch_size: int) -> float:
    loader = ladle.Loader(ladle.open(folder), batch_size, shuffle=True)
    return _peak_megabytes(loader, len(loader))


def _ten_billion_rows(root: Path) -> tuple[float, float]:
    # A 10 MB file, listed a thousand times, keeps the rows real without 10 GB of them.
    values = (np.arange(TEN_BILLION // 1000, dtype=np.uint32) % 251).astype(np.uint8)
    np.save(root / "ten-million.npy", values)
    del values
    loader = ladle.Loader(ladle.open([root / "ten-million.npy"] * 1000), 1024, shuffle=True)
    if len(loader.dataset) != TEN_BILLION:
        raise AssertionError("there are not ten billion rows")
    for batch in (loader.batch(0, epoch=0), loader.batch(-1, epoch=0)):
        np.testing.assert_array_equal(batch["data"], batch["_index"] % 10**7 % 251)
    seconds = median_seconds(
        {"first": lambda: loader.batch(0, epoch=0), "last": lambda: loader.batch(-1, epoch=0)}
    )
    return _peak_megabytes(loader, 2000), seconds["last"] / seconds["first"]


def _many_files(workload: Workload, folder: Path) -> float:
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    began = time.perf_counter()
    dataset = ladle.open(folder)
    seconds = time.perf_counter() - began
    loader = ladle.Loader(dataset, workload.batch_size, shuffle=True)
    numbers = np.concatenate([workload.check(batch) for batch in loader])
    np.testing.assert_array_equal(np.sort(numbers), np.arange(workload.rows))
    return seconds


def _cost_of_many_ranks(folder: Path) -> float:
    dataset, epochs = ladle.open(folder), itertools.count()
    loaders = {
        size: ladle.Loader(dataset, 1024, shuffle=True, rank=size - 1, world_size=size)
        for size in (1, 4096)
    }
    for _ in loaders[1]:  # maps every page
        pass
    # A new epoch each call, so that neither finds its rows in the processor's cache.
    seconds = median_seconds(
        {n: lambda one=one: one.batch(0, epoch=next(epochs)) for n, one in loaders.items()}, 2000
    )
    return seconds[4096] / seconds[1]


def _cost_of_growth(root: Path, targets: Targets) -> None:
    from benchmarks.loaders import with_ladle  # not above: torch would count as private memory

    start = replace(TABULAR, rows=sized(1_000_000))  # already far beyond the processor's cache
    sizes = {
        "start": start,
        "rows": replace(start, rows=10 * start.rows),
        "files": replace(start, files=10 * start.files),
    }
    with tempfile.TemporaryDirectory(dir=root) as folder:
        builds = {
            name: partial(with_ladle, size, size.write(Path(folder)), Path(folder))
            for name, size in sizes.items()
        }
        checks = {name: (size.check, size.rows) for name, size in sizes.items()}
        results = race(builds, start.check, start.rows, Plan(rounds=choose(5, 15)), checks)
    for name in ("rows", "files"):
        what = (
            f"cost of a row at {getattr(sizes[name], name):,} {name} over {getattr(start, name):,}"
        )
        targets.under(what, results["start"].rate / results[name].rate, 1.5)


def run(root: Path, targets: Targets) -> None:
    _cost_of_growth(root, targets)
    fewer_rows = replace(TABULAR, rows=TABULAR.rows // 10)
    for workload in choose([TABULAR], [fewer_rows, TABULAR, IMAGES]):
        megabytes = in_fresh_process(_epoch_memory, workload.write(root), workload.batch_size)
        what = f"private memory, {workload.name}, {workload.rows:,} rows"
        targets.under(what, megabytes, 100, " MB")
    megabytes, last_over_first = in_fresh_process(_ten_billion_rows, root)
    targets.under("private memory, ten billion rows", megabytes, 100, " MB")
    targets.under("ten billion rows: last batch over first", last_over_first, 1.05)
    many = replace(TABULAR, rows=sized(500_000), files=sized(10_000))
    seconds = in_fresh_process(_many_files, many, many.write(root))
    targets.under("open 10,000 files (then an epoch, under ulimit -n 64)", seconds, 2, " s")
    ratio = in_fresh_process(_cost_of_many_ranks, TABULAR.write(root))
    targets.under("a batch at world size 4,096 over 1", ratio, 1.05)
