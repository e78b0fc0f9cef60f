"""Tells the storage which blocks a block shuffle will want, a window before it does."""

import functools
import math
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Index
from ladle._dataset.dataset import Dataset
from ladle._errors import size_text
from ladle._loader.backlog import Backlog
from ladle._memory import available_memory, can_stay_cached
from ladle._order.blocks import Draws
from ladle._order.epoch import EpochOrder
from ladle._order.schedule import Schedule
from ladle._processors import local_ranks

_SLICES = 8  # of a window, each announced at once
_PACE = 2  # slices of the next window for each of this one, so that the last is let go in time
_REST_BYTES = 2**28  # passed over, once a window was found to be in memory
_WASTE_BYTES = 2**16  # read for other machines, for each row that this one wants

Expect = Callable[[Index, Index, bool], bool]


class _Lanes(NamedTuple):
    """A rank reads `taken` lanes from `first` on, of each `cycle`."""

    first: int
    taken: int
    cycle: int

    def among(self, first: int, end: int) -> Index:
        """A strip is one lane of one window. Strips are numbered through the epoch."""
        strips = np.arange(first, end, dtype=np.int64)
        return strips[(strips - self.first) % self.cycle < self.taken]


class _Plan(NamedTuple):
    order: EpochOrder
    lanes: _Lanes
    row_bytes: int
    stride: int  # positions from one look at the order to the next
    lets_go: bool  # of finished windows, since the rows cannot all stay in memory
    chunks: int  # that may be in the making at once
    is_whole: bool  # whether it covers every source of a mixture


class BlockPrefetcher:
    """The workers of a process share one."""

    def __init__(self, plan: _Plan) -> None:
        self._plan = plan
        self._tours: dict[int, _PrefetchState] = {}  # by process, since a fork copies no thread

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockPrefetcher, (self._plan,)

    @classmethod
    def create(
        cls, order: EpochOrder, schedule: Schedule, dataset: Dataset, chunks: int, may_warn: bool
    ) -> "BlockPrefetcher | None":
        """None if this machine wants too little of each block, or has no room for the windows."""
        count, period, row_bytes = schedule.usual_rows, schedule.size, dataset._row_bytes()
        lanes = _Lanes(schedule.own_first, count, math.gcd(period, order.lanes))
        wanted = min(count * local_ranks(), period)
        share = min(wanted / lanes.cycle, 1)  # of the blocks
        if (share * period / wanted - 1) * row_bytes > _WASTE_BYTES:
            return None
        shuffles, memory = [draws.blocks for draws in order.draws(0, 0)], available_memory()
        needed = sum(min(one.windows, 2) * one.window for one in shuffles) * row_bytes * share
        window = max(one.window for one in shuffles)
        if needed <= memory:
            lets_go = not can_stay_cached(len(dataset) * row_bytes, memory)
            counts = order.inputs.shares.counts if order.inputs.shares else (1,)
            # A source gets through its window only as fast as its share of the positions.
            stride = max(window * sum(counts) // max(counts) // _SLICES, 1)
            is_whole = len(shuffles) == len(counts) - counts.count(0)
            return cls(_Plan(order, lanes, row_bytes, stride, lets_go, chunks, is_whole))
        if may_warn:
            warnings.warn(
                f'shuffle="block" keeps two windows in the page cache, {size_text(needed)} here, '
                f"but only {size_text(memory)} is available, so rows will be read one by one. "
                f"Pass a window_size below {window:,}.",
                stacklevel=4,
            )
        return None

    def announce(self, first: int, last: int, expect: Expect) -> bool:
        """Waits for the windows of these positions, and goes on with the next in the background.

        Returns False if one of them was passed over, so that the read must look after itself.
        """
        if (tour := self._tours.get(os.getpid())) is None:
            tour = self._tours.setdefault(os.getpid(), _PrefetchState(self._plan, expect))
        return tour.advance(first, last)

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


@dataclass
class _Progress:
    """Through one source. Its windows go by their cycle and number."""

    oldest: tuple[int, int]  # that is not over
    windows: dict[tuple[int, int], _Window] = field(default_factory=dict)
    rest: int = 0  # bytes still to be passed over


class _PrefetchState:
    """What one process has announced so far."""

    def __init__(self, plan: _Plan, expect: Expect) -> None:
        self._plan, self._expect = plan, expect
        self.backlog, self._lock = Backlog(), threading.Lock()
        self._progress: dict[int, _Progress] = {}  # by source
        self._settled = range(0), False  # positions that need no other look, and the answer

    def advance(self, first: int, last: int) -> bool:
        positions, is_announced = self._settled
        if first in positions and last in positions:
            return is_announced
        order, stride = self._plan.order, self._plan.stride
        positions = range(first, last - last % stride + stride)
        # Other workers may still be reading from here on.
        oldest = max(first - self._plan.chunks * (last + 1 - first), 0)
        with self._lock:
            for draws in order.draws(oldest, oldest):
                self._let_go_before(draws)
            sources = order.draws(first, positions[-1])
            needed = [self._announced(one, n, _SLICES) for one in sources for n in one.windows]
        self.backlog.wait(max(window.ticket for window in needed))
        with self._lock:
            for draws in sources:
                self._look_ahead(draws)
        is_announced = self._plan.is_whole and not any(window.is_passed_over for window in needed)
        self._settled = positions, is_announced
        return is_announced

    def _look_ahead(self, draws: Draws) -> None:
        blocks, number = draws.blocks, draws.windows.stop
        if number < blocks.windows:
            done = (draws.first - (number - 1) * blocks.window) * _SLICES // blocks.window
            self._announced(draws, number, min(_PACE * max(done + 1, 1), _SLICES))

    def _let_go_before(self, draws: Draws) -> None:
        oldest = draws.cycle, draws.windows.start
        progress = self._progress.setdefault(draws.source, _Progress(oldest))
        progress.oldest = max(progress.oldest, oldest)
        for window in [progress.windows.pop(key) for key in [*progress.windows] if key < oldest]:
            # A new cycle's first window may have some of the same rows.
            is_spent = window.draws.cycle == draws.cycle and not window.is_passed_over
            if self._plan.lets_go and is_spent:
                self.backlog.add(functools.partial(self._tell, window, range(_SLICES), False))

    def _announced(self, draws: Draws, number: int, slices: int) -> _Window:
        key, progress = (draws.cycle, number), self._progress[draws.source]
        if key < progress.oldest:  # a slow worker asks for it
            return _Window(draws, number, True)
        if (window := progress.windows.get(key)) is None:
            progress.rest -= draws.blocks.window * self._plan.row_bytes
            window = progress.windows[key] = _Window(draws, number, progress.rest > 0)
        while window.slices < slices and not window.is_passed_over and window.is_cold is not False:
            window.ticket = self.backlog.add(functools.partial(self._look, window, window.slices))
            window.slices += 1
        return window

    def _look(self, window: _Window, place: int) -> None:
        if window.is_cold is not False:
            is_cold = self._tell(window, range(place, place + 1), True)
            if window.is_cold is None and is_cold is not None:
                window.is_cold = is_cold
                self._progress[window.draws.source].rest = 0 if is_cold else _REST_BYTES

    def _tell(self, window: _Window, slices: range, wanted: bool) -> bool | None:
        """Returns whether any block was missing, or None if this rank reads none of them."""
        blocks = window.draws.blocks
        base = window.number * blocks.lanes
        first, end = (base + blocks.lanes * at // _SLICES for at in (slices.start, slices.stop))
        if not len(strips := self._plan.lanes.among(first, end)):
            return None
        firsts, lengths = blocks.runs(window.number, strips - base)
        return self._expect(firsts + window.draws.first_row, lengths, wanted)
