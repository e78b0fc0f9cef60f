"""The block shuffle for compressed chunks. A stored format: see docs/formats.md.

A block is one or more whole chunks, and is in exactly one window, so it is decoded once per epoch.
A window takes one block from each group of neighbours, so it is a fair sample even of sorted files.
Its rows are divided into equal lanes, and consecutive positions take one row from each in turn.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Index, groups, starts_of
from ladle._native import locate
from ladle._order.blocks import power_of_two_below
from ladle._order.order import Order, WindowSpan
from ladle._permutation import permute, sorted_by_hash
from ladle._rowmaps import Runs
from ladle._splitmix import splitmix64

_LANE_BITS = 10
_MAX_LANES = 2**_LANE_BITS
_BIT_REVERSED = np.array([int(f"{n:0{_LANE_BITS}b}"[::-1], 2) for n in range(_MAX_LANES)], "u2")
_MAX_BLOCK_BYTES, _USUAL_BLOCKS = 2**20, 256
_MIN_WINDOW_BYTES, _MAX_WINDOW_BYTES = 2**26, 2**30
_SMALL_BYTES = 2**23


class ChunkSource(NamedTuple):
    """A dataset, or one source of a mixture, with its rows in their stored order."""

    starts: Index  # of its chunks
    rows: Index | None  # the row at each place in that order, if the view has another order
    row_bytes: int

    @property
    def is_small(self) -> bool:
        return int(self.starts[-1]) * self.row_bytes <= _SMALL_BYTES

    def block_starts(self, block_size: int) -> Index:
        """A block begins with the first chunk at or after each multiple of `block_size`."""
        firsts = self.starts[:-1]
        return np.append(firsts[np.diff(firsts // block_size, prepend=-1) > 0], self.starts[-1])


class ChunkSizes(NamedTuple):
    block_size: int  # in rows
    window_size: int  # in rows

    @classmethod
    def chosen(
        cls, sources: Sequence[ChunkSource], block: int | None, window: int | None
    ) -> "ChunkSizes":
        longest = max(sources, key=lambda one: int(one.starts[-1]))
        length, row_bytes = int(longest.starts[-1]), longest.row_bytes
        if block is None:
            block = max(min(_MAX_BLOCK_BYTES // row_bytes, length // (16 * _USUAL_BLOCKS)), 1)
            if window is not None:
                block = min(block, max(window // _USUAL_BLOCKS, 1))
        if window is None:
            size = _USUAL_BLOCKS * row_bytes * length // (len(longest.block_starts(block)) - 1)
            size = min(max(size, _MIN_WINDOW_BYTES), _MAX_WINDOW_BYTES) // len(sources)
            window = max(size // row_bytes, block)
            if window < length <= 2 * window:  # two windows would both be held, and mix less
                window = length
        return cls(block, window)

    def fingerprint(self, sources: Sequence[ChunkSource]) -> dict[str, Any]:
        digest = hashlib.sha256()
        for one in sources:
            numbers = np.append(one.block_starts(self.block_size), one.is_small)
            digest.update(numbers.astype("<i8").tobytes())
        return {"shuffle": "chunk", **self._asdict(), "chunks": digest.hexdigest()[:16]}

    def order(self, length: int, key: int, source: Callable[[], ChunkSource]) -> "ChunkShuffle":
        return ChunkShuffle(source(), self, key)


class ChunkShuffle(Order):
    def __init__(self, source: ChunkSource, sizes: ChunkSizes, key: int) -> None:
        self._source, self._sizes = source, sizes
        starts = source.block_starts(sizes.block_size)
        count, self._length = len(starts) - 1, int(starts[-1])
        self.window_count = windows = min(-(-self._length // sizes.window_size), count)
        self.window = -(-self._length // windows)  # on average
        self.lanes = min(power_of_two_below(count // windows), _MAX_LANES)
        deal_key, order_key, turn, self._row_key = splitmix64(key, np.arange(4)).tolist()
        slots = np.arange(-(-count // windows) * windows).reshape(-1, windows)
        slots = sorted_by_hash(sorted_by_hash(slots, deal_key).T, order_key)
        blocks = (slots[slots < count] + turn % count) % count
        lengths = np.diff(starts)[blocks]
        self._rows = Runs(starts[blocks], lengths)  # the blocks, window after window
        self._starts = starts_of(lengths)[starts_of((slots < count).sum(axis=1))]
        # With bit-reversed places, any run of positions is spread evenly over the window.
        places = np.arange(self.lanes) if source.is_small else _BIT_REVERSED[: self.lanes]
        self._lane_order = np.argsort(places)
        # The latest window, its key, and each of its lanes' shift and first place.
        self._latest: tuple[int, int, Index, Index] | None = None

    def rows_at(self, positions: Index) -> Index:
        first, last = self.window_at(int(positions.min())), self.window_at(int(positions.max()))
        if first == last:
            positions = self._in_window(first, positions)
        else:
            for window, slots in groups(locate(self._starts, positions)):
                positions[slots] = self._in_window(window, positions[slots])
        rows = self._rows(positions)
        return rows if self._source.rows is None else self._source.rows[rows]

    def fingerprint(self) -> dict[str, Any]:
        return self._sizes.fingerprint([self._source])

    def windows(self, first: int, last: int) -> list[WindowSpan]:
        return [WindowSpan.of_single_source(self, self._length, first, last)]

    def window_at(self, position: int) -> int:
        return min(int(np.searchsorted(self._starts, position, "right")), self.window_count) - 1

    def window_start(self, window: int) -> int:
        return int(self._starts[window])

    def share_out(self, positions: Index, boundaries: Iterable[int], ends: Sequence[int]) -> Index:
        """Each global batch is sorted by place, so that a rank's rows are in few of the chunks."""
        if self._source.is_small:
            return positions
        shared, at = np.empty_like(positions), 0
        for (first, end), stop in zip(itertools.pairwise(boundaries), ends, strict=True):
            order = _by_place(first % _MAX_LANES, end - first)
            np.add(order[positions[at:stop] - first], first, out=shared[at:stop], dtype=np.int64)
            at = stop
        return shared

    def runs(self, window: int, lanes: Index) -> tuple[Index, Index]:
        """The first rows and the lengths of the runs that these lanes read, in stored order."""
        firsts, sizes = (one[lanes] for one in self._lanes(window))
        runs = self._rows.runs_of(Runs(firsts, sizes))
        order = np.argsort(runs.firsts)
        runs = Runs(runs.firsts[order], np.diff(runs.starts)[order])
        if self._source.rows is None:
            return runs.firsts, np.diff(runs.starts)
        return self._source.rows[runs(np.arange(len(runs)))], np.ones(len(runs), np.int64)

    def _lanes(self, window: int) -> tuple[Index, Index]:
        """Where each lane begins among the blocks, and its size."""
        first, end = self._starts[window : window + 2].tolist()
        rounds, spare = divmod(end - first, self.lanes)
        sizes = rounds + ((np.arange(self.lanes) - first) % self.lanes < spare)
        firsts = np.empty_like(sizes)
        firsts[self._lane_order] = first + starts_of(sizes[self._lane_order])[:-1]
        return firsts, sizes

    def _in_window(self, window: int, positions: Index) -> Index:
        first, end = self._starts[window : window + 2].tolist()
        rounds = (end - first) // self.lanes
        lanes = positions & (self.lanes - 1)  # the remainder, as their number is a power of two
        if (latest := self._latest) is None or latest[0] != window:
            key = splitmix64(self._row_key, np.array([window])).item()
            drawn = splitmix64(key, np.arange(self.lanes)) % np.uint64(rounds)
            latest = self._latest = window, key, drawn.astype(np.int64), self._lanes(window)[0]
        _, key, shifts, firsts = latest
        turns = (positions - first) // self.lanes
        is_spare = turns == rounds
        turns += shifts[lanes]
        np.subtract(turns, rounds, out=turns, where=turns >= rounds)
        within = permute(turns, rounds, key)
        within[is_spare] = rounds
        return np.asarray(within + firsts[lanes])


@functools.lru_cache(maxsize=16)
def _by_place(first: int, count: int) -> Index:
    return np.argsort(_BIT_REVERSED[np.arange(first, first + count) % _MAX_LANES], kind="stable")
