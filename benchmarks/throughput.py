"""The five workloads: shuffled epochs to torch tensors, from a warm cache."""

import shutil
import tempfile
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import loaders, memcpy, results
from benchmarks.conversion import disk_bytes
from benchmarks.effort import choose
from benchmarks.entrants import ENTRANTS, LIMIT
from benchmarks.processes import in_preloaded_process
from benchmarks.race import Plan, Result, best_of_each, race, time_alone
from benchmarks.report import Targets, table
from benchmarks.waiting import STEP_SECONDS, Waiting, waiting
from benchmarks.workloads import WORKLOAD_NAMES, WORKLOADS, Workload

PLAN = Plan(
    rounds=choose(7, 15), turn_seconds=choose(0.3, 0.5), heat_seconds=0.25, whole_epochs=True
)
LOADERS = {
    setting: build for name, one in ENTRANTS.items() for setting, build in one.builds(name).items()
}
TARGETS = {
    ("tabular", "row loop"): 10,
    ("tabular", "TensorDict"): 2,
    ("small", "row loop"): 4,
    ("small", "TensorDict"): 1.5,
    ("images", "row loop"): 1.2,
    ("images", "TensorDict"): 1.5,
    ("images-f32", "row loop"): 2.5,
    ("images-f32", "TensorDict"): 5,
    ("squad", "TensorDict"): 1.5,
    ("tabular-32", "row loop"): 3,
}
MOST_WAITING_PERCENT = 2


def _by_bytes_delivered(copied: Result) -> Result:
    """A float32 row has four times the bytes of the stored rows that memcpy counted."""
    return replace(
        copied,
        rates=[rate / 4 for rate in copied.rates],
        cpu_seconds_a_row=[seconds * 4 for seconds in copied.cpu_seconds_a_row],
    )


def measure(workload: Workload, root: Path, entrants: dict[str, Callable]) -> dict[str, Result]:
    folder = workload.write(root)
    with tempfile.TemporaryDirectory(dir=root) as parent:
        scratches = {name: Path(parent, name.partition("/")[0]) for name in entrants}
        conversions = {}
        for scratch in dict.fromkeys(scratches.values()):
            scratch.mkdir()
            if scratch.name in ENTRANTS and (convert := ENTRANTS[scratch.name].conversion):
                job = partial(convert, workload, folder, scratch)
                conversions[scratch.name] = time_alone(scratch.name, job, PLAN)
        builds = {
            name: partial(build, workload, folder, scratches[name])
            for name, build in entrants.items()
        }
        own_checks = {LIMIT: (partial(memcpy.check, workload), workload.rows)}
        best = best_of_each(race(builds, workload.check, workload.rows, PLAN, own_checks))
        for name, result in best.items():
            result.extra_disk_bytes = disk_bytes(Path(parent, name))
    for name, conversion in conversions.items():
        result = best[name]
        result.first_batch_seconds += conversion.first_batch_seconds
        result.peak_private_bytes = max(result.peak_private_bytes, conversion.peak_private_bytes)
    if workload.normalise and LIMIT in best:
        best[LIMIT] = _by_bytes_delivered(best[LIMIT])
    return best


def _waiting(workload: Workload, root: Path) -> Waiting:
    build = partial(loaders.with_ladle, workload, workload.write(root), root)
    return in_preloaded_process(waiting, build, workload.check)


def _score(workload: str, raced: dict[str, Result], targets: Targets) -> None:
    for rival, result in raced.items():
        if least := TARGETS.get((workload, rival)):
            targets.at_least(f"{workload} over {rival}", raced["ladle"].rate / result.rate, least)


def run(
    root: Path, targets: Targets, workloads: Collection[str], entrants: Collection[str], out: Path
) -> None:
    raced, waited = {}, {}
    later = list(workloads)
    while later:
        name = later.pop(0)
        workload = WORKLOAD_NAMES[name]
        is_main = workload in WORKLOADS  # the others are there for one target each
        running = [one for one in entrants if is_main or one == "ladle" or (name, one) in TARGETS]
        chosen = {one: build for one, build in LOADERS.items() if one.partition("/")[0] in running}
        if not chosen:
            continue
        raced[name] = measure(workload, root, chosen)
        table(name, *results.workload_table(raced[name]))
        if "ladle" in running:
            _score(name, raced[name], targets)
        if "ladle" in running and is_main:
            waited[name] = _waiting(workload, root)
            what = f"{name}: waiting between {STEP_SECONDS * 1e3:g} ms steps that hold the GIL"
            targets.under(what, 100 * waited[name].between_steps, MOST_WAITING_PERCENT, "%")
        # A tmpfs shares the RAM with the next workload's copies.
        if workload.folder(root) not in {WORKLOAD_NAMES[one].folder(root) for one in later}:
            shutil.rmtree(workload.folder(root))
        results.write(out, raced, waited)
