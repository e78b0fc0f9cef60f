"""For the block shuffle: prefetches the next window's blocks while the current one is read."""

import math
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ladle import _platform
from ladle._dataset.dataset import Dataset
from ladle._errors import size_text
from ladle._fork import delaying_forks
from ladle._order.blocks import WindowSpan
from ladle._order.order import Order
from ladle._order.schedule import Schedule
from ladle._rowmaps import Runs, runs_of
from ladle._storage.reader import Ranges, Reader
from ladle._threads import GRACE_SECONDS, Future, ThreadPool

_SLICES = 8  # a window is prefetched in this many parts
_PACE = 2  # slices of the next window per slice of this one, so that it is ready in time
_SKIP_BYTES = 2**28  # after a window is found in memory, this much more is assumed to be too
_MAX_WASTE_BYTES = 2**16  # of other machines' rows, read per row that this machine needs


class PrefetchPlan(NamedTuple):
    """Of every `period` lanes, this rank reads `lanes`, starting at `first_lane`."""

    first_lane: int
    lanes: int
    period: int
    row_bytes: int
    stride: int  # number of positions between two lookups of the current windows
    releases: bool  # whether to evict finished windows, since the data does not fit in memory
    groups: int  # batch groups that may be in flight
    is_complete: bool  # whether it covers every source of a mixture

    @classmethod
    def create(
        cls, order: Order, schedule: Schedule, dataset: Dataset, groups: int, may_warn: bool
    ) -> "PrefetchPlan | None":
        """None if this machine needs too little of each block, or has no room for the windows."""
        rows, size, row_bytes = schedule.usual_rows, schedule.size, dataset._row_bytes()
        period = math.gcd(size, order.lanes)
        machine_rows = min(rows * _platform.local_ranks(), size)
        share = min(machine_rows / period, 1)  # the fraction of blocks that this machine needs
        if (share * size / machine_rows - 1) * row_bytes > _MAX_WASTE_BYTES:
            return None
        spans, memory = order.windows(0, 0), _platform.available_memory()
        two_windows = sum(min(one.blocks.window_count, 2) * one.blocks.window for one in spans)
        needed, window = two_windows * row_bytes * share, max(one.blocks.window for one in spans)
        if needed <= memory:
            counts = [one.share for one in spans]
            # A source advances through its window in proportion to its share of the positions.
            stride = max(window * schedule.length // max(counts) // _SLICES, 1)
            releases = not _platform.fits_in_page_cache(len(dataset) * row_bytes)
            lanes, is_complete = (schedule.own_first, rows, period), sum(counts) == schedule.length
            return cls(*lanes, row_bytes, stride, releases, groups, is_complete)
        if may_warn:
            warnings.warn(
                f'shuffle="block" keeps two windows in the page cache, {size_text(needed)} here, '
                f"but only {size_text(memory)} is available, so rows will be read one by one. "
                f"Pass a window_size below {window:,}.",
                stacklevel=4,
            )
        return None


@dataclass
class _Window:
    span: WindowSpan
    number: int
    is_skipped: bool
    is_cold: bool | None = None  # judged by its first slice, which is a fair sample
    slices: list[Future[None]] = field(default_factory=list)  # those submitted so far


@dataclass
class _SourceState:
    oldest: tuple[int, int]  # the oldest key still in use. Keys are (cycle, window number).
    windows: dict[tuple[int, int], _Window] = field(default_factory=dict)
    skip_bytes: int = 0


class BlockPrefetcher:
    """Serves one pass in one process, and is shared by that process's worker threads."""

    def __init__(self, plan: PrefetchPlan, order: Order, dataset: Dataset) -> None:
        self._plan, self._order, self._dataset = plan, order, dataset
        self._pool, self._lock = ThreadPool(1, "ladle-prefetch"), threading.Lock()
        self._sources: dict[int, _SourceState] = {}
        self._settled = range(0), False  # positions already handled, and what `advance` returned

    def advance(self, first: int, last: int) -> bool:
        """Prefetch the windows of these positions, and start on the next in the background.

        Returns False if any was skipped, so that the read still needs its own read-ahead.
        """
        positions, is_prefetched = self._settled
        if first in positions and last in positions:
            return is_prefetched
        plan = self._plan
        positions = range(first, last - last % plan.stride + plan.stride)
        oldest = max(first - plan.groups * (last + 1 - first), 0)  # others may still read it
        with self._lock:
            for span in self._order.windows(oldest, oldest):
                self._release_before(span)
            spans = self._order.windows(first, positions[-1])
            needed = [self._submit(span, n, _SLICES) for span in spans for n in span.windows]
        for window in needed:
            for future in window.slices[-1:]:
                future.wait()  # an error is ignored, since reading the rows will raise it too
        with self._lock:
            for span in spans:
                blocks, number = span.blocks, span.windows.stop
                if number < blocks.window_count:
                    done = (span.first - (number - 1) * blocks.window) * _SLICES // blocks.window
                    self._submit(span, number, min(_PACE * max(done + 1, 1), _SLICES))
        is_prefetched = plan.is_complete and not any(window.is_skipped for window in needed)
        self._settled = positions, is_prefetched
        return is_prefetched

    def shutdown(self) -> None:
        self._pool.shutdown(time.monotonic() + GRACE_SECONDS / 2)

    def _release_before(self, span: WindowSpan) -> None:
        oldest = span.cycle, span.windows.start
        source = self._sources.setdefault(span.source, _SourceState(oldest))
        source.oldest = max(source.oldest, oldest)
        for window in [source.windows.pop(key) for key in [*source.windows] if key < oldest]:
            # The first window of a new cycle may have some of the same rows.
            if self._plan.releases and window.span.cycle == span.cycle and not window.is_skipped:
                self._pool.submit(self._apply, window, 0, _SLICES, lambda one, r: one.release(r))

    def _submit(self, span: WindowSpan, number: int, slices: int) -> _Window:
        key, source = (span.cycle, number), self._sources[span.source]
        if key < source.oldest:  # already released, but a slow worker still asks for it
            return _Window(span, number, True)
        if (window := source.windows.get(key)) is None:
            source.skip_bytes -= span.blocks.window * self._plan.row_bytes
            window = source.windows[key] = _Window(span, number, source.skip_bytes > 0)
        while len(window.slices) < slices and not window.is_skipped and window.is_cold is not False:
            window.slices.append(self._pool.submit(self._prefetch, window, len(window.slices)))
        return window

    def _prefetch(self, window: _Window, part: int) -> None:
        if window.is_cold is not False:
            is_cold = self._apply(window, part, part + 1, lambda one, r: one.prefetch(r))
            if window.is_cold is None and is_cold is not None:
                window.is_cold = is_cold
                self._sources[window.span.source].skip_bytes = 0 if is_cold else _SKIP_BYTES

    def _apply(
        self, window: _Window, first: int, end: int, call: Callable[[Reader, Ranges], object]
    ) -> bool | None:
        """Calls each reader with this rank's blocks in these slices. None if there are none."""
        plan, blocks, dataset = self._plan, window.span.blocks, self._dataset
        lanes = np.arange(blocks.lanes * first // _SLICES, blocks.lanes * end // _SLICES)
        turns = window.number * blocks.lanes + lanes - plan.first_lane
        if not len(lanes := lanes[turns % plan.period < plan.lanes]):
            return None
        with delaying_forks(is_urgent=True):
            firsts, lengths = blocks.runs(window.number, lanes)
            rows = runs_of(dataset._rows, Runs(firsts + window.span.first_row, lengths))
            results = [call(*each) for each in dataset._columns.byte_ranges(rows)]
        return any(results)
