"""Tells the storage which blocks a block shuffle will want, a window before it does."""

import math
import warnings
from collections.abc import Callable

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
_RESTS = 7  # slices that are passed over, after one that was in memory already
_WASTE_BYTES = 2**16  # read for other machines, for each row that this one wants

Expect = Callable[[Index, Index], bool]


class Scout:
    """Several threads may share one: at worst they announce a slice twice."""

    def __init__(self, blocks: BlockShuffle, first: int, count: int, cycle: int) -> None:
        """This rank reads `count` lanes from `first` on, of each `cycle`."""
        self._blocks, self._first, self._count = blocks, first, count
        self._cycle = cycle
        self._slice = -(-blocks.lanes // _SLICES)
        self._announced = self._rests = 0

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
        blocks, share = self._blocks, min(self._count * local_ranks() / self._cycle, 1)
        needed = min(blocks.windows, 2) * blocks.window * row_bytes * share
        if needed > (memory := available_memory()):
            warnings.warn(
                f'shuffle="block" keeps two windows in the page cache, {size_text(needed)} here, '
                f"but only {size_text(memory)} is available, so blocks will be read many times. "
                f"Pass a window_size below {blocks.window:,}.",
                stacklevel=4,
            )

    def announce(self, position: int, expect: Expect) -> None:
        """What the positions around this one need, and as much of the next window as is due."""
        blocks = self._blocks
        window = min(position // blocks.window, blocks.windows - 1)
        due = position // blocks.block + blocks.lanes + _LEAD_SLICES * self._slice
        due = min(due, blocks.windows * blocks.lanes)
        self._announced = max(self._announced, window * blocks.lanes)
        while (first := self._announced) < due:
            self._announced = end = min(first + self._slice, blocks.windows * blocks.lanes)
            strips = np.arange(first, end, dtype=np.int64)
            strips = strips[(strips - self._first) % self._cycle < self._count]
            if self._rests > 0:
                self._rests -= 1
            elif len(strips) and not expect(*blocks.runs(strips)):
                self._rests = _RESTS
