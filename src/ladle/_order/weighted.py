"""Orders that repeat and skip rows by systematic sampling. A stored format: see docs/formats.md.

The rows lie side by side on a line, each as wide as its weight. An epoch's draws are evenly spaced
points on that line, so a row is drawn its expected number of times, rounded down or up. Under a
shuffle, rows are first mixed with their neighbours, or data with a period would give epochs of one
kind of row.
"""

import hashlib
from typing import Any, Protocol

import numpy as np

from ladle._arrays import Array, Index
from ladle._native import locate
from ladle._order.order import Order
from ladle._permutation import Purpose, derive_key, sorted_by_hash
from ladle._rowmaps import aranges
from ladle._splitmix import GAMMA

MAX_DRAWS = 2**40  # beyond this, float64 could not tell neighbouring points apart well enough
_NEIGHBOURS = 1024  # few, so that consecutive draws are still close together in their file


class Line(Protocol):
    width: float
    digest: str

    def rows_at(self, points: Array) -> Index:
        """The row under each point. May overwrite `points`."""


class WeightedLine(Line):
    def __init__(self, weights: Array, is_shuffled: bool) -> None:
        count = len(weights)
        if is_shuffled:
            rows = _locally_shuffled(count)
        else:
            rows = np.arange(count, dtype=np.min_scalar_type(count))
        self._rows = rows = rows[weights[rows] > 0]  # so that rounding cannot reach the others
        self._starts = np.append(0, np.cumsum(weights[rows] / weights.max()))
        self.width = float(self._starts[-1])
        self.digest = _digest(self._starts.astype("<f8"), rows.astype("<i8"))

    def rows_at(self, points: Array) -> Index:
        # Floats of 0 or more have the same order as their bits.
        places = locate(self._starts.view(np.int64), points.view(np.int64))
        return self._rows.take(places).astype(np.int64)


class BalancedLine(Line):
    """Class c lies from c to c + 1, and has the rows by_class[starts[c] : starts[c + 1]]."""

    def __init__(self, by_class: Array, starts: Index, is_shuffled: bool) -> None:
        self._by_class = by_class
        if is_shuffled:
            places, count = _locally_shuffled(len(by_class)), len(starts) - 1
            classes = np.arange(count, dtype=np.min_scalar_type(count)).repeat(np.diff(starts))
            self._by_class = by_class[places[np.argsort(classes[places], kind="stable")]]
        self._starts, self._sizes = starts[:-1], np.diff(starts).astype(np.float64)
        self.width = float(len(self._sizes))
        self.digest = _digest(starts.astype("<i8"), by_class.astype("<i8"))

    def rows_at(self, points: Array) -> Index:
        classes = np.minimum(points, np.nextafter(self.width, 0), out=points).astype(np.int64)
        points -= classes
        points *= self._sizes.take(classes)
        places = self._starts.take(classes) + points.astype(np.int64)
        return self._by_class.take(places).astype(np.int64)


def _locally_shuffled(count: int) -> Array:
    places = np.empty(count, np.min_scalar_type(count))
    for some in aranges(-(-count // _NEIGHBOURS), 256):
        groups = some[:, None] * _NEIGHBOURS + np.arange(_NEIGHBOURS)
        order = sorted_by_hash(groups, 0)
        places[groups[0, 0] : groups[-1, -1] + 1] = order[order < count]
    return places


def _digest(first: Array, second: Array) -> str:
    digest = hashlib.sha256(first.data)
    digest.update(second.data)
    return digest.hexdigest()[:16]


class WeightedOrder(Order):
    """`draws` orders the epoch's points."""

    def __init__(self, line: Line, length: int, draws: Order, seed: int, epoch: int) -> None:
        self._line, self._draws, self._spacing = line, draws, line.width / length
        # Steps of the golden ratio spread the offsets evenly, so averages converge fast.
        bits = (derive_key(Purpose.OFFSETS, seed) + epoch * GAMMA) % 2**64
        self._offset = ((bits >> 32) + 0.5) / 2**32

    def rows_at(self, positions: Index) -> Index:
        points = self._draws.rows_at(positions) + self._offset
        points *= self._spacing
        return self._line.rows_at(points)

    def fingerprint(self) -> dict[str, Any]:
        keys = self._draws.fingerprint()
        return keys | {
            "shuffle": "weighted",
            "draws": keys["shuffle"],
            "weights": self._line.digest,
        }
