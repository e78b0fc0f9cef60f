"""Times loaders against one another: each in a process of its own, taking turns."""

import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

# Sets a loader up, converting the data if it must. The result gives one epoch each call.
Build = Callable[[], Callable[[], Iterable[dict]]]
Check = Callable[[dict], np.ndarray]

ROUNDS, TURN_SECONDS, CHECK_SECONDS = 5, 1.0, 4.0


@dataclass
class Result:
    first_batch_seconds: float
    rates: list[float] = field(default_factory=list)
    cpu_seconds_a_row: list[float] = field(default_factory=list)
    peak_private_bytes: int = 0

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def _family(process: int) -> Iterator[int]:
    yield process
    for children in Path(f"/proc/{process}/task").glob("*/children"):
        try:
            for child in children.read_text().split():
                yield from _family(int(child))
        except OSError:  # it has just ended
            continue


def _read_family(process: int, file: str) -> Iterator[str]:
    for member in _family(process):
        try:
            yield Path(f"/proc/{member}/{file}").read_text()
        except OSError:
            continue


def private_bytes(process: int) -> int:
    """Anonymous memory of a process and its workers, with shared pages counted once."""
    lines = "".join(_read_family(process, "smaps_rollup")).splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:"))


def _cpu_seconds(process: int) -> float:
    fields = (text.rpartition(")")[2].split() for text in _read_family(process, "stat"))
    return sum(sum(map(int, one[11:15])) for one in fields) / os.sysconf("SC_CLK_TCK")


def _rows(batch: dict | list) -> int:
    return len(next(iter(batch.values() if isinstance(batch, dict) else batch)))


def _verify(epoch: Iterable[dict], check: Check, rows: int | None) -> None:
    """Every value, for an epoch or as much of one as the time allows."""
    deadline, seen = time.perf_counter() + CHECK_SECONDS, []
    for batch in epoch:
        seen.append(check(batch))
        if time.perf_counter() > deadline:
            rows = None
            break
    numbers = np.concatenate(seen)
    if len(np.unique(numbers)) != len(numbers) or rows not in (None, len(numbers)):
        raise AssertionError("rows are repeated or missing")
    if np.all(np.diff(numbers) == 1):
        raise AssertionError("rows are not shuffled")


def _run(build: Build, check: Check, rows: int | None, pipe: Connection) -> None:
    import torch  # noqa: F401  (every loader needs it, so none is charged for it)

    multiprocessing.set_start_method("fork", force=True)  # Linux's default, not our spawn
    pipe.send(private_bytes(os.getpid()))
    began = time.perf_counter()
    epoch = build()
    stream = itertools.chain.from_iterable(epoch() for _ in itertools.count())
    next(stream)
    pipe.send(time.perf_counter() - began)
    while seconds := pipe.recv():
        count, began = 0, time.perf_counter()
        for batch in stream:
            count += _rows(batch)
            if (elapsed := time.perf_counter() - began) > seconds:
                break
        pipe.send((count, elapsed))
    del stream
    _verify(epoch(), check, rows)
    pipe.send(None)


def race(builds: dict[str, Build], check: Check, rows: int | None) -> dict[str, Result]:
    """A rate is the median of the turns after a first, warming one. Epochs run across turns."""
    context = multiprocessing.get_context("spawn")
    runners, results = {}, {}
    try:
        for name, build in builds.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_run, args=(build, check, rows, theirs))
            process.start()
            theirs.close()
            runners[name] = process, ours, ours.recv()
            results[name] = Result(ours.recv())
            _settle(process.pid)
        for turn in range(ROUNDS + 1):
            for name, (process, pipe, baseline) in runners.items():
                result, cpu = results[name], _cpu_seconds(process.pid)
                pipe.send(TURN_SECONDS)
                count, elapsed = pipe.recv()
                if turn:
                    result.rates.append(count / elapsed)
                    result.cpu_seconds_a_row.append((_cpu_seconds(process.pid) - cpu) / count)
                _settle(process.pid)
                held = private_bytes(process.pid) - baseline
                result.peak_private_bytes = max(result.peak_private_bytes, held)
        for process, pipe, _ in runners.values():
            pipe.send(0)
            pipe.recv()
            process.join(30)
    finally:
        for process, _, _ in runners.values():
            for member in list(_family(process.pid))[::-1] if process.is_alive() else ():
                os.kill(member, 9)
    return results


def _settle(process: int) -> None:
    """Waits for a loader's prefetching to stop, so that it does not slow the next one's turn."""
    for _ in range(200):
        before = _cpu_seconds(process)
        time.sleep(0.05)
        if _cpu_seconds(process) == before:
            return
