"""For the block shuffle: prefetches the next window's blocks while the current one is read."""

import collections
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ladle._arrays import Index
from ladle._columns.decoded import DecodedRows
from ladle._columns.sources import ByteRanges, Readers
from ladle._dataset.dataset import Dataset
from ladle._fields import field_bytes
from ladle._fork import delaying_forks
from ladle._loader.buffers import BufferPool, Slabs
from ladle._loader.prefetch_plan import SLICES, PrefetchPlan
from ladle._order.epoch import step_positions
from ladle._order.order import Order, WindowSpan
from ladle._order.schedule import Schedule
from ladle._rowmaps import Runs, runs_of
from ladle._storage.extents import ExtentReader, HeldBytes
from ladle._storage.files import FileSet
from ladle._threads import GRACE_SECONDS, Future, ThreadPool

_PACE = 2  # slices of the next window per slice of this one, so that it is ready in time
_SKIP_BYTES = 2**28  # after a window is found in memory, this much more is assumed to be too
_PERIOD_STEPS = 1024  # after this many steps, a rank reads the same lanes of a chunk order again
_UNSETTLED = range(0), 0, Readers()


@dataclass(eq=False)
class _Window:
    span: WindowSpan
    number: int
    is_skipped: bool
    is_first: bool = False  # of the pass
    is_cold: bool | None = None  # judged by its first slice, which is a fair sample
    slices: list[Future[None]] = field(default_factory=list)  # those submitted so far
    # What is in private memory: Extents with their FileSet, and Pieces with their column.
    held: list[tuple[Any, Any]] = field(default_factory=list)


@dataclass
class _SourceState:
    oldest: tuple[int, int]  # the oldest key still in use. Keys are (cycle, window number).
    windows: dict[tuple[int, int], _Window] = field(default_factory=dict)
    skip_bytes: int = 0


class BlockPrefetcher:
    """Serves one pass in one process, and is shared by that process's worker threads."""

    def __init__(
        self,
        plan: PrefetchPlan,
        order: Order,
        dataset: Dataset,
        schedule: Schedule,
        buffers: BufferPool | None,
    ) -> None:
        self._plan, self._order, self._dataset, self._schedule = plan, order, dataset, schedule
        sources = dataset._columns.traits.sources
        # A second thread keeps the device busy between slices.
        is_bound = plan.releases or any(getattr(one, "has_remote", 0) for one in sources)
        threads = 2 if plan.holds_bytes and is_bound and not plan.is_chunked else 1
        self._pool, self._lock = ThreadPool(threads, "ladle-prefetch"), threading.Lock()
        self._slices = 1 if plan.is_chunked else SLICES
        self._buffers, self._is_shut_down = buffers or BufferPool(plan.window_bytes * 5 // 4), False
        self._largest: dict[object, int] = {}  # each chunked column's bytes in one window
        self._sources: dict[int, _SourceState] = {}
        self.delivered: int | None = None  # positions, if the training loop is in this process
        self._longest = 0  # of the reads so far
        self._settled = _UNSETTLED  # what `advance` last handled, and its result
        self._joined: tuple[list[_Window], dict[object, Any]] = [], {}

    def advance(self, first: int, last: int) -> Readers:
        """Prefetch the windows of these positions, and start on the next in the background."""
        plan, self._longest = self._plan, max(self._longest, last + 1 - first)
        oldest = max(first - plan.groups * self._longest, 0)  # that others may still read
        oldest = oldest if self.delivered is None else self.delivered
        positions, oldest_stride, readers = self._settled
        if first in positions and last in positions and oldest // plan.stride == oldest_stride:
            return readers
        del readers
        positions = range(first, last - last % plan.stride + plan.stride)
        with self._lock:
            for span in self._order.windows(oldest, oldest):
                self._release_before(span)
            spans = self._order.windows(first, positions[-1])
            needed = [self._submit(span, n, self._slices) for span in spans for n in span.windows]
            # Other threads may still be waiting for the earlier ones.
            windows = [
                window
                for span in spans
                for key, window in self._sources[span.source].windows.items()
                if key < (span.cycle, span.windows.stop)
            ]
        for future in (future for window in windows for future in window.slices):
            future.wait()  # an error is ignored, since reading the rows will raise it too
        with self._lock:
            is_prefetched = plan.is_complete and not any(window.is_skipped for window in needed)
            readers = Readers(
                self._held([one for one in windows if one.held]), reads_ahead=not is_prefetched
            )
            self._settled = positions, oldest // plan.stride, readers
            for span in spans:
                self._submit_next(span)
        return readers

    def shutdown(self) -> None:
        self._is_shut_down = True
        self._pool.shutdown(time.monotonic() + GRACE_SECONDS / 2)

    def _held(self, windows: list[_Window]) -> dict[object, Any]:
        """What these windows hold, joined so that a read is one gather."""
        if windows != self._joined[0]:
            parts: dict[Any, list[Any]] = collections.defaultdict(list)
            for source, part in (one for window in windows for one in window.held):
                parts[source].append(part)
            self._joined = (
                windows,
                {
                    source: ExtentReader(source.reader(), HeldBytes(some))
                    if isinstance(source, FileSet)
                    else DecodedRows(source.field, some)
                    for source, some in parts.items()
                },
            )
        return self._joined[1]

    def _release_before(self, span: WindowSpan) -> None:
        oldest = span.cycle, span.windows.start
        source = self._sources.setdefault(span.source, _SourceState(oldest))
        source.oldest = max(source.oldest, oldest)
        for window in [source.windows.pop(key) for key in [*source.windows] if key < oldest]:
            self._settled, self._joined = _UNSETTLED, ([], {})
            # The first window of a new cycle may have some of the same rows.
            if self._plan.releases and window.span.cycle == span.cycle and not window.is_skipped:
                held = {one for one, _ in window.held}
                self._pool.submit(self._evict, _Window(window.span, window.number, False), held)

    def _submit_next(self, span: WindowSpan) -> None:
        blocks, number = span.blocks, span.windows.stop
        windows = self._sources[span.source].windows.items()
        # So that private memory holds no more than two windows.
        is_full = any(one.held and key < (span.cycle, number - 1) for key, one in windows)
        if number < blocks.window_count and not is_full:
            done = (span.first - blocks.window_start(number - 1)) * SLICES // blocks.window
            # Private memory is set aside already, but the page cache could evict what comes early.
            is_held = any(one.held for _, one in windows)
            self._submit(
                span, number, min(SLICES if is_held else _PACE * max(done + 1, 1), self._slices)
            )

    def _submit(self, span: WindowSpan, number: int, slices: int) -> _Window:
        key, source = (span.cycle, number), self._sources[span.source]
        if key < source.oldest:  # already released, but a slow worker still asks for it
            return _Window(span, number, True)
        if (window := source.windows.get(key)) is None:
            source.skip_bytes -= span.blocks.window * self._plan.row_bytes
            window = _Window(span, number, source.skip_bytes > 0, is_first=not source.windows)
            source.windows[key] = window
        while len(window.slices) < slices and not window.is_skipped and window.is_cold is not False:
            window.slices.append(self._pool.submit(self._prefetch, window, len(window.slices)))
        return window

    def _prefetch(self, window: _Window, part: int) -> None:
        if window.is_cold is False:
            return
        with delaying_forks(is_urgent=True):
            found = [self._fetch(window, *one) for one in self._ranges(window, part, part + 1)]
        # If the data does not fit in memory, one slice being there says nothing of the others.
        if window.is_cold is None and found and not self._plan.releases:
            window.is_cold = any(found)
            self._sources[window.span.source].skip_bytes = 0 if any(found) else _SKIP_BYTES

    def _fetch(self, window: _Window, source: Any, ranges: Index) -> bool:
        """Returns whether anything was missing from memory."""
        if not isinstance(source, FileSet):
            # A short window takes slabs of the usual size, and so reuses those of the others.
            size = int(ranges[:, 2].sum()) * field_bytes(source.field)
            self._largest[source] = max(self._largest.get(source, 0), size)
            slabs = Slabs(self._buffers, self._largest[source])
            pieces = source.decode_ahead(ranges, slabs, lambda: self._is_shut_down)
            window.held += [(source, piece) for piece in pieces]
            return True
        reader, schedule = source.reader(), self._schedule
        # Other ranks download what this one holds again, so it must be a small part of the data.
        is_alone = schedule.usual_rows == schedule.size or window.span.blocks.window_count >= 16
        is_first = window.is_first and is_alone and window.span.blocks.window_count > 1
        if self._plan.holds_bytes and (extents := reader.load(ranges, self._buffers, is_first)):
            window.held.append((source, extents))
            return True
        return reader.prefetch(ranges)

    def _evict(self, window: _Window, held: set[Any]) -> None:
        with delaying_forks(is_urgent=True):
            for source, ranges in self._ranges(window, 0, self._slices):
                if isinstance(source, FileSet) and source not in held:
                    source.reader().release(ranges)

    def _ranges(self, window: _Window, first: int, end: int) -> ByteRanges:
        """Those of this rank's blocks in these slices."""
        blocks, dataset = window.span.blocks, self._dataset
        if not len(lanes := self._lanes(window, first, end)):
            return ()
        firsts, lengths = blocks.runs(window.number, lanes)
        rows = runs_of(dataset._rows, Runs(firsts + window.span.first_row, lengths))
        return dataset._columns.byte_ranges(rows)

    def _lanes(self, window: _Window, first: int, end: int) -> Index:
        plan, blocks, schedule = self._plan, window.span.blocks, self._schedule
        if not plan.is_chunked or plan.lanes >= plan.period:
            lanes = np.arange(
                blocks.lanes * first // self._slices, blocks.lanes * end // self._slices
            )
            turns = window.number * blocks.lanes + lanes - plan.first_lane
            return lanes[turns % plan.period < plan.lanes]
        low, high = (blocks.window_start(window.number + n) for n in (0, 1))
        steps = range(max(low // schedule.size, schedule.first_step), -(-high // schedule.size))
        steps = range(min(steps.start, schedule.steps - 1), min(steps.stop, schedule.steps))
        is_read = np.zeros(blocks.lanes, bool)
        for some in filter(None, (steps[: _PERIOD_STEPS + 1], steps[-1:])):
            positions = step_positions(self._order, 0, schedule, some)[0]
            is_read[positions[(low <= positions) & (positions < high)] % blocks.lanes] = True
        return np.flatnonzero(is_read)
