"""Tells the storage which blocks a block shuffle will want, a window before it does."""

import contextlib
import math
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ladle._errors import DataError, size_text
from ladle._memory import available_memory
from ladle._order.blocks import BlockShuffle
from ladle._order.epoch import EpochOrder
from ladle._order.schedule import Schedule
from ladle._processors import local_ranks
from ladle._types import Index

_SLICES = 16  # of a window, each announced at once
_LEAD_SLICES = 2  # by which a window is complete before it is wanted
_RESTS = 7  # slices that are passed over, after one that was in memory already
_WASTE_BYTES = 2**16  # read for other machines, for each row that this one wants

Expect = Callable[[Index, Index, bool], bool]


class Scout:
    """Several threads may share one: at worst they announce a slice twice."""

    def __init__(self, blocks: BlockShuffle, first: int, count: int, cycle: int) -> None:
        """This rank reads `count` lanes from `first` on, of each `cycle`."""
        self._blocks, self._first, self._count = blocks, first, count
        self._cycle = cycle
        self._slice = -(-blocks.lanes // _SLICES)
        self._share = min(count * local_ranks() / cycle, 1)  # of the blocks, on this machine
        self._announced = self._due = self._released = self._rests = 0
        self._thread: threading.Thread | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_thread": None}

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

    def announce(self, position: int, expect: Expect) -> None:
        """Waits for the window of this position, and goes on with the next in the background."""
        blocks = self._blocks
        window = min(position // blocks.window, blocks.windows - 1)
        due = position // blocks.block + blocks.lanes + _LEAD_SLICES * self._slice
        self._due = max(self._due, min(due, blocks.windows * blocks.lanes))
        self._announced = max(self._announced, window * blocks.lanes)
        if not (self._thread and self._thread.is_alive()) and not self._rest():
            thread = threading.Thread(None, self._work, "ladle-scout", [expect], daemon=True)
            thread.start()
            self._thread = thread
        if self._thread is not None and self._announced < (window + 1) * blocks.lanes:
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
        lanes = self._blocks.lanes
        while not self._rest():
            first = self._announced
            end = min(first + self._slice, self._blocks.windows * lanes)
            # A window is let go once the workers are well into the next.
            finished = ((self._due - (_LEAD_SLICES + 1) * self._slice) // lanes - 1) * lanes
            with contextlib.suppress(DataError, OSError):  # the read of those rows raises it too
                if self._released < finished:
                    self._released = finished
                    self._tell(expect, finished - lanes, finished, wanted=False)
                if not self._tell(expect, first, end, wanted=True):
                    self._rests = _RESTS
            self._announced = max(self._announced, first + self._slice)

    def _tell(self, expect: Expect, first: int, end: int, wanted: bool) -> bool:
        strips = np.arange(first, end, dtype=np.int64)
        strips = strips[(strips - self._first) % self._cycle < self._count]
        return not len(strips) or expect(*self._blocks.runs(strips), wanted)
