"""Holds the copy method that ladle chooses by itself to the best of them all, on each workload."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks.loaders import Epoch, with_ladle
from benchmarks.race import Plan, race
from benchmarks.report import Targets, figure, table
from benchmarks.workloads import WORKLOADS, Workload
from ladle._native import kernel
from ladle._native.interface import COPY_METHODS
from ladle._native.tuning import Tuner

CHOSEN = "chosen by ladle"
PLAN = Plan(rounds=21, turn_seconds=0.25, whole_epochs=True)


def _always(method: int, workload: Workload, folder: Path) -> Epoch:
    Tuner.next_read = lambda self: (method, False)  # each loader has a process of its own
    return with_ladle(workload, folder, folder)


def run(root: Path, targets: Targets) -> None:
    rates: dict[str, list[str]] = {}
    for workload in WORKLOADS:
        folder = workload.write(root)
        builds = {CHOSEN: partial(with_ladle, workload, folder, folder)} | {
            name: partial(_always, method, workload, folder)
            for method, name in enumerate(COPY_METHODS[: kernel.copy_methods()])
        }
        results = race(builds, workload.check, workload.rows, PLAN)
        shutil.rmtree(folder)
        for name, result in results.items():
            rates.setdefault(name, []).append(figure(result.rate / 1e3))
        chosen, best = results.pop(CHOSEN).rate, max(one.rate for one in results.values())
        what = f"{workload.name}: the chosen copy method over the best"
        targets.at_least(what, chosen / best, 0.9)
    header = ["", *(workload.name for workload in WORKLOADS)]
    table("Copy methods, k rows/s", header, [[name, *each] for name, each in rates.items()])
