"""Finds which lanes of a shuffle window one rank reads, so that it prefetches only those."""

from typing import NamedTuple

import numpy as np

from ladle._arrays import Array
from ladle._order.epoch import step_positions
from ladle._order.order import Order, Windowed
from ladle._order.schedule import Schedule

_PERIOD_STEPS = 1024  # after this many steps, a rank reads the same lanes of a chunk order again


class PeriodicLanes(NamedTuple):
    """Of every `period` lanes, the rank reads `size`, starting at `first`."""

    first: int
    size: int
    period: int

    def are_read(self, order: Order, blocks: Windowed, window: int) -> Array:
        turns = window * blocks.lanes + np.arange(blocks.lanes) - self.first
        return turns % self.period < self.size


class LanesOfSteps(NamedTuple):
    """Looks at the positions that the rank takes."""

    schedule: Schedule

    def are_read(self, order: Order, blocks: Windowed, window: int) -> Array:
        schedule = self.schedule
        low, high = blocks.window_start(window), blocks.window_start(window + 1)
        first = min(max(low // schedule.size, schedule.first_step), schedule.steps - 1)
        steps = range(first, min(-(-high // schedule.size), schedule.steps))
        is_read = np.zeros(blocks.lanes, bool)
        if not steps:
            return is_read
        for some in (steps[: _PERIOD_STEPS + 1], steps[-1:]):  # the last step may be shorter
            positions, _, _ = step_positions(order, 0, schedule, some)
            is_read[positions[(low <= positions) & (positions < high)] % blocks.lanes] = True
        return is_read
