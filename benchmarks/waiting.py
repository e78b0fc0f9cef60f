"""How long a training step that holds the GIL waits for its batches, timed outside the loader."""

import itertools
import time
from dataclasses import dataclass

from benchmarks.effort import sized
from benchmarks.race import Build, Check

# A short step on a GPU, all of it spent in Python. Longer ones leave the loader more time.
STEP_SECONDS = 0.01
STEPS = sized(420)  # over two epochs of the image workloads, so that an epoch's start counts


@dataclass(frozen=True)
class Waiting:
    """Shares of the whole time."""

    between_steps: float
    within_steps: float  # off the processor, as when a loader's thread has taken the GIL


def _step() -> None:
    # Reading this clock keeps the GIL, and it stands still while another thread has it.
    end = time.thread_time() + STEP_SECONDS
    while time.thread_time() < end:
        sum(number * number for number in range(500))


def waiting(build: Build, check: Check) -> Waiting:
    epoch = build()
    stream = itertools.chain.from_iterable(epoch() for _ in itertools.count())
    batch = next(stream)  # its time is reported as that of the first batch
    stepping = working = 0.0
    began = time.perf_counter()
    for _ in range(STEPS):
        wall, processor = time.perf_counter(), time.thread_time()
        _step()
        working += time.thread_time() - processor
        stepping += time.perf_counter() - wall
        batch = next(stream)
    whole = time.perf_counter() - began
    check(batch)
    return Waiting(1 - stepping / whole, max(stepping - working, 0) / whole)
