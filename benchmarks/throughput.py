"""The five workloads: shuffled epochs to torch tensors, from a warm cache."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import loaders
from benchmarks.race import Result, race
from benchmarks.report import Targets, table
from benchmarks.workloads import WORKLOADS, Workload

WORKER_COUNTS = sorted({0, 2, min(len(os.sched_getaffinity(0)), 8)})
LOADERS = {
    "ladle": loaders.with_ladle,
    "row loop": loaders.row_loop,
    "TensorDict": loaders.with_tensordict,
    **{f"usual recipe/{n}": partial(loaders.usual_recipe, workers=n) for n in WORKER_COUNTS},
}
TARGETS = {
    ("tabular", "row loop"): 6,
    ("small", "row loop"): 3,
    ("images", "row loop"): 1,
    ("images-f32", "row loop"): 2.5,
}


def best_of_each(results: dict[str, Result]) -> dict[str, Result]:
    """Of a loader's settings, named "loader/setting", keeps the fastest."""
    best: dict[str, Result] = {}
    for name, result in results.items():
        loader = name.partition("/")[0]
        best[loader] = max(best.get(loader, result), result, key=lambda one: one.rate)
    return best


def measure(workload: Workload, root: Path, entrants: dict[str, Callable]) -> dict[str, Result]:
    folder = workload.write(root)
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        builds = {
            name: partial(build, workload, folder, Path(tempfile.mkdtemp(dir=scratch)))
            for name, build in entrants.items()
        }
        return best_of_each(race(builds, workload.check, workload.rows))


def print_rates(title: str, results: dict[str, Result]) -> None:
    rows = [
        [
            name,
            f"{result.rate / 1e3:,.1f}",
            f"{min(result.rates) / 1e3:,.1f} to {max(result.rates) / 1e3:,.1f}",
            f"{results['ladle'].rate / result.rate:.2f}x",
            f"{result.first_batch_seconds:.2f}",
            f"{result.peak_private_bytes / 1e6:,.0f}",
        ]
        for name, result in results.items()
    ]
    table(title, ["", "k rows/s", "range", "ladle is", "first batch, s", "private MB"], rows)


def run(root: Path, targets: Targets) -> None:
    for workload in WORKLOADS:
        results = measure(workload, root, LOADERS)
        print_rates(workload.name, results)
        for (name, rival), least in TARGETS.items():
            if name == workload.name:
                ratio = results["ladle"].rate / results[rival].rate
                targets.at_least(f"{name} over {rival}", ratio, least)
