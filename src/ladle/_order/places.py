"""Shares a global batch among ranks by where its rows are. A stored format: see docs/formats.md.

A row's place says in which of 1,024 equal parts of its shuffle window it is. If each global batch
is sorted by place, a rank's rows are always in the same few chunks of a window.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ladle._arrays import Array, Index
from ladle._order.order import Order
from ladle._splitmix import splitmix64

_BITS = 10
PLACES = 2**_BITS
_BIT_REVERSED = np.array([int(f"{n:0{_BITS}b}"[::-1], 2) for n in range(PLACES)], "u2")
_SAMPLED_ROWS, _MIN_STEPS, _MAX_STEPS = 2**18, 16, 2**11
_PLACED_ROWS = 2**16  # whose places are computed at once, unless a global batch has more
_UNUSUAL_STEPS = 100  # one in this many
_MARGIN = 2  # places, for the steps that were not sampled

PlacesAt = Callable[[Index], Array]  # of positions, which it may overwrite
# The offsets that sort a global batch by place, from its first position and its end.
SortBatch = Callable[[int, int], Index]


def places_of(draws: Index) -> Array:
    """Of positions in one source's order. With reversed bits, any run of them is spread evenly."""
    return np.asarray(_BIT_REVERSED[draws & (PLACES - 1)])


def by_own_place(first: int, end: int) -> Index:
    """The SortBatch of a single source."""
    return _by_own_place(first % PLACES, end - first)


@functools.lru_cache(maxsize=16)
def _by_own_place(first: int, count: int) -> Index:
    return np.argsort(places_of(np.arange(first, first + count)), kind="stable")


def shared_out(
    positions: Index, boundaries: Iterable[int], ends: Sequence[int], sort: SortBatch
) -> Index:
    """See `Order.share_out`."""
    shared, at = np.empty_like(positions), 0
    for (first, end), stop in zip(itertools.pairwise(boundaries), ends, strict=True):
        np.add(sort(first, end)[positions[at:stop] - first], first, out=shared[at:stop])
        at = stop
    return shared


def places_in_slots(places_at: PlacesAt, length: int, size: int, slots: range) -> range:
    """Where these slots of the sorted global batches read, going by a sample of the batches."""
    if length < size:
        return range(PLACES)
    count = min(max(_SAMPLED_ROWS // size, _MIN_STEPS), _MAX_STEPS)
    steps = np.unique(splitmix64(0, np.arange(count)) % np.uint64(length // size))
    positions = steps.astype(np.int64)[:, None] * size + np.arange(size)
    places = np.sort(places_at(positions.ravel()).reshape(-1, size))[:, slots.start : slots.stop]
    # A step at which a source starts a new cycle is less even, and decodes what it lacks itself.
    unusual = len(steps) // _UNUSUAL_STEPS
    low, high = int(np.sort(places[:, 0])[unusual]), int(np.sort(places[:, -1])[-1 - unusual])
    return range(max(low - _MARGIN, 0), min(high + 1 + _MARGIN, PLACES))


class InterleavedOrder(Order):
    """Of several sources. With places, each rank takes the same part of every source's windows."""

    def __init__(self, length: int, *, has_places: bool) -> None:
        self._length, self._has_places = length, has_places

    @abc.abstractmethod
    def _places_at(self, positions: Index) -> Array:
        """May overwrite `positions`."""

    def share_out(self, positions: Index, boundaries: Iterable[int], ends: Sequence[int]) -> Index:
        if not self._has_places:
            return positions
        boundaries = list(boundaries)
        known, places = range(0), np.empty(0, np.uint16)

        def by_place(first: int, end: int) -> Index:
            nonlocal known, places
            if end > known.stop:
                known = range(first, min(max(first + _PLACED_ROWS, end), boundaries[-1]))
                places = self._places_at(np.arange(known.start, known.stop))
            return np.argsort(places[first - known.start : end - known.start], kind="stable")

        return shared_out(positions, boundaries, ends, by_place)

    def places_in(self, size: int, slots: range) -> range | None:
        if not self._has_places:
            return None
        return places_in_slots(self._places_at, self._length, size, slots)
