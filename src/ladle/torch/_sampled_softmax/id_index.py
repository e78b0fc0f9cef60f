"""From class ids to row numbers, in arrays, since a dict would take 100 bytes per class."""

import math

import numpy as np

from ladle._arrays import Index


class IdIndex:
    """Two sorted lists. New ids go into the short one, which is merged once it has grown."""

    def __init__(self, ids: Index) -> None:
        rows = np.argsort(ids)
        self._old, self._new = (ids[rows], rows), (ids[:0].copy(), rows[:0].copy())

    def __len__(self) -> int:
        return len(self._old[0]) + len(self._new[0])

    @property
    def has_repeats(self) -> bool:
        return bool((self._old[0][1:] == self._old[0][:-1]).any())

    def find(self, ids: Index) -> Index:
        """-1 for an id that it lacks."""
        found = np.full(len(ids), -1)
        for known, rows in (one for one in (self._old, self._new) if len(one[0])):
            places = np.searchsorted(known, ids).clip(max=len(known) - 1)
            found = np.where(known[places] == ids, rows[places], found)
        return found

    def add(self, ids: Index) -> None:
        """They must be new and ascending, and get the next rows."""
        self._new = _merged(self._new, (ids, len(self) + np.arange(len(ids))))
        # This size balances the cost of inserting against that of merging.
        if len(self._new[0]) > math.isqrt(2 * len(self) * len(ids)):
            self._old, self._new = _merged(self._old, self._new), (ids[:0].copy(), ids[:0].copy())


def _merged(one: tuple[Index, Index], other: tuple[Index, Index]) -> tuple[Index, Index]:
    places = np.searchsorted(one[0], other[0])
    return np.insert(one[0], places, other[0]), np.insert(one[1], places, other[1])
