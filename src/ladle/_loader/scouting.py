"""Tells the storage which blocks a block shuffle will want, a window before it does."""

import contextlib
import math
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ladle._errors import size_text
from ladle._memory import available_memory
from ladle._order.blocks import BlockShuffle
from ladle._order.epoch import EpochOrder
from ladle._order.schedule import Schedule
from ladle._processors import local_ranks
from ladle._types import Index

_SLICES = 16  # of a window, each announced at once
_LEAD_SLICES = 2  # by which a window is complete before it is wanted
_MOST_RESTS = 15  # slices that are passed over, once many were in memory already
_WASTE_BYTES = 2**16  # read for other machines, for each row that this one wants

Expect = Callable[[Index, Index, bool], bool]


class Scout:
    """The workers share one. It has a thread of its own, for as long as there is work."""

    def __init__(self, blocks: BlockShuffle, first: int, count: int, cycle: int) -> None:
        """This rank reads `count` lanes from `first` on, of each `cycle`."""
        self._blocks, self._first, self._count = blocks, first, count
        self._cycle = cycle
        self._slice = -(-blocks.lanes // _SLICES)
        self._share = min(count * local_ranks() / cycle, 1)  # of the blocks, on this machine
        self._announced = self._due = self._released = self._finished = 0  # counted in strips
        self._rests = self._warm_slices = 0
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy one that is held
        self._thread: threading.Thread | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_thread": None, "_locks": {}}

    @classmethod
    def worth_sending(cls, order: EpochOrder, schedule: Schedule, row_bytes: int) -> "Scout | None":
        """None if this machine's ranks want so little of each block that rows are better read."""
        if (blocks := order.blocks) is None:
            return None
        first, count, period = schedule.own_first, schedule.usual_rows, schedule.size
        wanted = min(count * local_ranks(), period)
        # This rank's lanes recur with this cycle, unless sorting by length has moved the rows.
        cycle = math.gcd(period, blocks.lanes) if order.inputs.bucket_by is None else 1
        sharers = min(wanted / cycle, 1) * period / wanted
        if (sharers - 1) * row_bytes > _WASTE_BYTES:
            return None
        return cls(blocks, first, count, cycle)

    def warn_if_too_large(self, row_bytes: int) -> None:
        blocks = self._blocks
        needed = min(blocks.windows, 2) * blocks.window * row_bytes * self._share
        if needed > (memory := available_memory()):
            warnings.warn(
                f'shuffle="block" keeps two windows in the page cache, {size_text(needed)} here, '
                f"but only {size_text(memory)} is available, so blocks will be read many times. "
                f"Pass a window_size below {blocks.window:,}.",
                stacklevel=4,
            )

    def announce(self, first: int, last: int, expect: Expect) -> None:
        """Waits for the windows of these positions, and goes on with the next in the background."""
        blocks, lanes = self._blocks, self._blocks.lanes
        begins, ends = (
            min(at // blocks.window, blocks.windows - 1) * lanes for at in (first, last)
        )
        if self._announced < begins:  # a resumed pass, or a worker that was given other steps
            self._announced = self._released = begins
        due = last // blocks.block + lanes + _LEAD_SLICES * self._slice
        self._due = max(self._due, min(due, blocks.windows * lanes))
        # A window is let go once the workers are well into the next.
        self._finished = min((first // blocks.block - self._slice) // lanes * lanes, begins)
        while True:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if not (self._thread and self._thread.is_alive()) and not self._rest():
                    thread = threading.Thread(
                        None, self._work, "ladle-scout", [expect], daemon=True
                    )
                    thread.start()
                    self._thread = thread
            if self._thread is None or self._announced >= min(ends + lanes, self._due):
                return
            self._thread.join()

    def stop(self) -> None:
        self._due = 0
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _rest(self) -> bool:
        """Passes over the slices that need no look. Returns whether that was all that is due."""
        while self._rests > 0 and self._announced < self._due:
            self._rests -= 1
            self._announced += self._slice
        return self._announced >= self._due

    def _work(self, expect: Expect) -> None:
        while not self._rest():
            first, released, finished = self._announced, self._released, self._finished
            end = min(first + self._slice, self._blocks.windows * self._blocks.lanes)
            with contextlib.suppress(Exception):  # only a hint: the read of the rows raises it too
                self._released = max(released, finished)
                if len(strips := self._own(released, finished)):
                    expect(*self._blocks.runs(strips), False)
                if len(strips := self._own(first, end)):
                    was_cold = expect(*self._blocks.runs(strips), True)
                    self._warm_slices = 0 if was_cold else self._warm_slices + 1
                    self._rests = min(self._warm_slices // 2, _MOST_RESTS)
            self._announced = max(self._announced, first + self._slice)

    def _own(self, first: int, end: int) -> Index:
        strips = np.arange(first, end, dtype=np.int64)
        return strips[(strips - self._first) % self._cycle < self._count]
