"""Finds the fastest copy method for this machine, by timing reads that are made anyway.

No fixed choice works: the best method on one processor ran at half the rate on another.
"""

import itertools
import statistics
from typing import Any

from ladle._arrays import Index
from ladle._native import kernel
from ladle._native.interface import COPY_METHODS, LONG_ROW, GatherRequest, ReadFailure
from ladle._platform import copy_clock

LARGE_OUTPUT = 2**21  # smaller outputs use plain stores, since they can stay in the CPU cache
# In a trial, the methods take turns of several reads. The first read of a turn is not timed, since
# plain stores look fast until the CPU cache is full of lines to write back.
_READS_PER_TURN = 3
_ROUNDS = 3
# Trials are repeated, since the first reads also map pages, and since the machine's load changes.
_FIRST_PERIOD, _LONGEST_PERIOD = 128, 4096  # reads from the start of one trial to that of the next
_MIN_SPEEDUP = 1.03


class Tuner:
    """Tunes one kind of row. Threads share it without a lock: a race can only lose a timing."""

    def __init__(self, methods: int) -> None:
        self._methods = methods
        self.best = min(methods - 1, 2)  # method 2 was near the best on every CPU measured
        self._reads = itertools.count()
        self._trial_start, self._period = 0, _FIRST_PERIOD
        self._costs: dict[int, list[float]] = {}

    def next_read(self) -> tuple[int, bool]:
        """The method to use, and whether to `record` its cost."""
        read = next(self._reads) - self._trial_start
        turn, within = divmod(read, _READS_PER_TURN)
        if read >= 0 and turn < _ROUNDS * self._methods:
            return (self.best + turn) % self._methods, within > 0
        if read >= 0:
            self._choose()
        return self.best, False

    def record(self, method: int, cost: float) -> None:
        self._costs.setdefault(method, []).append(cost)

    def _choose(self) -> None:
        self._trial_start += self._period
        self._period = min(2 * self._period, _LONGEST_PERIOD)
        timed, self._costs = self._costs.copy(), {}
        costs = {method: statistics.median(each) for method, each in timed.items() if each}
        fastest = min(costs, key=costs.__getitem__, default=self.best)
        if self.best in costs and costs[fastest] * _MIN_SPEEDUP < costs[self.best]:
            self.best = fastest


_tuners: dict[tuple[int, bool], Tuner] = {}  # by (row_bytes.bit_length(), has fused ops)


def gather(
    files: Any, index: Index, columns: list[GatherRequest], detect_cold: bool
) -> ReadFailure | None:
    """`kernel.gather`, using the best copy method for the largest column."""
    largest = max(columns, key=lambda column: column[3].nbytes, default=None)
    if largest is None or largest[3].nbytes < LARGE_OUTPUT:
        return kernel.gather(files, index, columns, detect_cold)
    tuner = tuner_for(largest[2], has_ops=len(largest) > 4)
    method, is_timed = tuner.next_read()
    began = copy_clock() if is_timed else 0
    failure = kernel.gather(files, index, columns, detect_cold, method)
    if is_timed and not failure:
        tuner.record(method, (copy_clock() - began) / largest[3].nbytes)
    return failure


def tuner_for(row_bytes: int, has_ops: bool) -> Tuner:
    kind = row_bytes.bit_length(), has_ops
    if kind not in _tuners:
        distinct = 3 if row_bytes < LONG_ROW else len(COPY_METHODS)
        _tuners[kind] = Tuner(min(kernel.copy_methods(), 2 if has_ops else distinct))
    return _tuners[kind]


def chosen_methods() -> list[str]:
    """The names of the methods that this process has settled on."""
    chosen = {tuner.best for tuner in list(_tuners.values())} or {0}
    return [COPY_METHODS[method] for method in sorted(chosen)]
