"""Tells the storage which blocks a block shuffle will want, a window before it does."""

import functools
import math
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ladle._errors import size_text
from ladle._loader.backlog import Backlog
from ladle._memory import available_memory
from ladle._order.blocks import Draws
from ladle._order.epoch import EpochOrder
from ladle._order.schedule import Schedule
from ladle._processors import local_ranks
from ladle._types import Index

_SLICES = 8  # of a window, each announced at once
_EARLY_SLICES = 2  # which keep the disk busy until the window before last has been let go
_REST_BYTES = 2**28  # passed over, once a window was found to be in memory
_WASTE_BYTES = 2**16  # read for other machines, for each row that this one wants

Expect = Callable[[Index, Index, bool], bool]


class Lanes(NamedTuple):
    """A rank reads `taken` lanes from `first` on, of each `cycle`."""

    first: int
    taken: int
    cycle: int

    def among(self, first: int, end: int) -> Index:
        strips = np.arange(first, end, dtype=np.int64)
        return strips[(strips - self.first) % self.cycle < self.taken]


class Scout:
    """The workers of a process share one."""

    def __init__(self, order: EpochOrder, lanes: Lanes, row_bytes: int) -> None:
        self._order, self._lanes, self._row_bytes = order, lanes, row_bytes
        self._tours: dict[int, _Tour] = {}  # by process, since a fork copies no thread

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_tours": {}}

    @classmethod
    def worth_sending(cls, order: EpochOrder, schedule: Schedule, row_bytes: int) -> "Scout | None":
        """None if this machine's ranks want so little of each block that rows are better read."""
        first, count, period = schedule.own_first, schedule.usual_rows, schedule.size
        wanted = min(count * local_ranks(), period)
        cycle = math.gcd(period, order.lanes)
        sharers = min(wanted / cycle, 1) * period / wanted
        if (sharers - 1) * row_bytes > _WASTE_BYTES:
            return None
        return cls(order, Lanes(first, count, cycle), row_bytes)

    def has_room(self, warn: bool) -> bool:
        """Whether two windows of each source fit in memory, as far as this machine reads them."""
        shuffles = [draws.blocks for draws in self._order.draws(0, 0)]
        rows = sum(min(blocks.windows, 2) * blocks.window for blocks in shuffles)
        share = min(self._lanes.taken * local_ranks() / self._lanes.cycle, 1)
        needed, memory = rows * self._row_bytes * share, available_memory()
        if warn and needed > memory:
            warnings.warn(
                f'shuffle="block" keeps two windows in the page cache, {size_text(needed)} here, '
                f"but only {size_text(memory)} is available, so rows will be read one by one. "
                f"Pass a window_size below {max(blocks.window for blocks in shuffles):,}.",
                stacklevel=4,
            )
        return needed <= memory

    def announce(self, first: int, last: int, expect: Expect) -> bool:
        """Waits for the windows of these positions, and goes on with the next in the background.

        Returns False if one of them was passed over, so that the read must look after itself.
        """
        if (tour := self._tours.get(os.getpid())) is None:
            tour = self._tours.setdefault(os.getpid(), _Tour(self._lanes, self._row_bytes, expect))
        return tour.advance(self._order.draws(first, last))

    def stop(self) -> None:
        if tour := self._tours.pop(os.getpid(), None):
            tour.backlog.cancel()


@dataclass
class _Window:
    draws: Draws
    number: int
    is_passed_over: bool
    is_cold: bool | None = None  # going by the first slice that is looked at: a fair sample
    slices: int = 0  # that are announced, or in the backlog
    ticket: int = 0


class _Tour:
    """What one process has announced so far."""

    def __init__(self, lanes: Lanes, row_bytes: int, expect: Expect) -> None:
        self._lanes, self._row_bytes, self._expect = lanes, row_bytes, expect
        self.backlog, self._lock = Backlog(), threading.Lock()
        # For each source, windows by cycle and number; and the first of those that is not over.
        self._windows: dict[int, dict[tuple[int, int], _Window]] = {}
        self._current: dict[int, tuple[int, int]] = {}
        self._rest = 0

    def advance(self, sources: list[Draws]) -> bool:
        with self._lock:
            needed = [window for draws in sources for window in self._needed(draws)]
        self.backlog.wait(max((window.ticket for window in needed), default=0))
        with self._lock:
            for draws in sources:
                self._look_ahead(draws)
        return not any(window.is_passed_over for window in needed)

    def _needed(self, draws: Draws) -> list[_Window]:
        window_of = draws.blocks.window_of
        numbers = range(window_of(draws.first), window_of(draws.last) + 1)
        # Other workers may still be in the last window, until this one is well into the next.
        self._let_go(draws, window_of(max(draws.first - draws.blocks.window // _SLICES, 0)))
        return [self._announced(draws, number, _SLICES) for number in numbers]

    def _look_ahead(self, draws: Draws) -> None:
        if (number := draws.blocks.window_of(draws.last) + 1) < draws.blocks.windows:
            has_room = self._current[draws.source] >= (draws.cycle, number - 1)
            self._announced(draws, number, _SLICES if has_room else _EARLY_SLICES)

    def _let_go(self, draws: Draws, number: int) -> None:
        current, windows = (draws.cycle, number), self._windows.setdefault(draws.source, {})
        if current > self._current.setdefault(draws.source, current):
            self._current[draws.source] = current
            for window in [windows.pop(key) for key in sorted(windows) if key < current]:
                if not window.is_passed_over:
                    self.backlog.add(functools.partial(self._tell, window, range(_SLICES), False))

    def _announced(self, draws: Draws, number: int, slices: int) -> _Window:
        key, windows = (draws.cycle, number), self._windows[draws.source]
        if key < self._current[draws.source]:  # a slow worker asks for it
            return _Window(draws, number, True)
        if (window := windows.get(key)) is None:
            self._rest -= draws.blocks.window * self._row_bytes
            window = windows[key] = _Window(draws, number, self._rest > 0)
        while window.slices < slices and not window.is_passed_over and window.is_cold is not False:
            window.ticket = self.backlog.add(functools.partial(self._look, window, window.slices))
            window.slices += 1
        return window

    def _look(self, window: _Window, place: int) -> None:
        if window.is_cold is not False:
            is_cold = self._tell(window, range(place, place + 1), True)
            if window.is_cold is None and is_cold is not None:
                window.is_cold, self._rest = is_cold, 0 if is_cold else _REST_BYTES

    def _tell(self, window: _Window, slices: range, wanted: bool) -> bool | None:
        """Returns whether any block was missing, or None if this rank reads none of them."""
        blocks = window.draws.blocks
        first, end = (
            window.number * blocks.lanes + blocks.lanes * place // _SLICES
            for place in (slices.start, slices.stop)
        )
        if not len(strips := self._lanes.among(first, end)):
            return None
        firsts, lengths = blocks.runs(strips)
        return self._expect(firsts + window.draws.first_row, lengths, wanted)
