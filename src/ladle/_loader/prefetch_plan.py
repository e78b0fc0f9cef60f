"""Decides, once per pass, how the block shuffle's windows are prefetched."""

import math
import warnings
from typing import NamedTuple

from ladle import _platform
from ladle._errors import size_text
from ladle._loader.ordering import Loadable
from ladle._order.order import Order
from ladle._order.schedule import Schedule

SLICES = 8  # a window is prefetched in this many parts, unless it has compressed chunks
_MAX_WASTE_BYTES = 2**16  # of other machines' rows, read per row that this machine needs
_MODEST_BYTES = 2**30
_KEPT_BYTES = 640 * 2**20  # enough for the default windows over chunks of 1 MiB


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
    is_chunked: bool
    holds_bytes: bool  # whether files may be read into private memory, past any cache
    window_bytes: int  # of this rank's part of one window
    held_windows: int  # at once

    @property
    def kept_bytes(self) -> int:
        """Of window buffers, for the next pass. New pages took a third of a three-window epoch."""
        size = self.window_bytes * self.held_windows * 9 // 8
        return size if self.is_chunked and self.holds_bytes and size <= _KEPT_BYTES else 0

    @classmethod
    def create(
        cls,
        order: Order,
        schedule: Schedule,
        data: Loadable,
        groups: int,
        on_threads: bool,
        may_warn: bool,
        counts_tokens: bool,
    ) -> "PrefetchPlan | None":
        """None if this machine needs too little of each block, or has no room for the windows."""
        dataset, chunks, ranks = data._dataset, data._chunk_sources(), _platform.local_ranks()
        rows, size = schedule.usual_rows, schedule.size
        if chunks and counts_tokens:  # of all ranks' rows
            rows = size
        row_bytes = chunks[0].row_bytes if chunks else dataset._row_bytes()
        period = size if chunks and order.lanes > 1 else math.gcd(size, order.lanes)
        machine_rows = min(rows * ranks, size)
        share = min(machine_rows / period, 1)  # the fraction of blocks that this machine needs
        if (share * size / machine_rows - 1) * row_bytes > _MAX_WASTE_BYTES and not chunks:
            return None
        spans, memory = order.windows(0, 0), _platform.available_memory()
        two_windows = sum(min(one.blocks.window_count, 2) * one.blocks.window for one in spans)
        needed, window = two_windows * row_bytes * share, max(one.blocks.window for one in spans)
        if needed > memory and may_warn:
            outcome = "" if chunks else ", so rows will be read one by one"
            warnings.warn(
                f'shuffle="block" keeps two windows in {"memory" if chunks else "the page cache"}, '
                f"{size_text(needed)} here, but only {size_text(memory)} is available{outcome}. "
                f"Pass a window_size below {window:,}.",
                stacklevel=4,
            )
        if needed > memory and not chunks:
            return None
        counts = [one.share for one in spans]
        # A source advances through its window in proportion to its share of the positions.
        stride = max(window * schedule.length // max(counts) // SLICES, 1)
        releases = not _platform.fits_in_page_cache(len(dataset) * row_bytes)
        # The system cannot reclaim private memory, and processes do not share it.
        has_room = needed <= max(memory / 4, min(memory * 0.6, _MODEST_BYTES))
        holds_bytes = has_room and on_threads and (ranks == 1 or machine_rows <= period)
        lanes, is_complete = (schedule.own_first, rows, period), sum(counts) == schedule.length
        window_bytes = int(window * row_bytes * min(rows / period, 1))
        return cls(
            *lanes,
            row_bytes,
            stride,
            releases,
            groups,
            is_complete,
            bool(chunks),
            holds_bytes,
            window_bytes,
            min(max(one.blocks.window_count for one in spans) * len(spans), 2),
        )
