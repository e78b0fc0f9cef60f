"""Orders that repeat and skip rows by systematic sampling. A stored format: see docs/formats.md.

The rows lie side by side on a line, each as wide as its weight. An epoch's draws are evenly spaced
points on that line, so a row is drawn its expected number of times, rounded down or up.
"""

import hashlib
from typing import Any, Protocol

import numpy as np

from ladle._arrays import Array, Index
from ladle._native import fallback, locate
from ladle._order.order import Order
from ladle._permutation import Purpose, derive_key

MAX_DRAWS = 2**40  # beyond this, float64 could not tell neighbouring points apart well enough


class Line(Protocol):
    width: float
    digest: str

    def rows_at(self, points: Array) -> Index:
        """The row under each point. May overwrite `points`."""


class WeightedLine(Line):
    def __init__(self, weights: Array) -> None:
        last = int(np.flatnonzero(weights)[-1])  # rounding must not reach the rows after it
        self._starts = np.append(0, np.cumsum(weights[: last + 1] / weights.max()))
        self.width, self.digest = float(self._starts[-1]), _digest(self._starts.astype("<f8"))

    def rows_at(self, points: Array) -> Index:
        # Floats of 0 or more have the same order as their bits.
        return locate(self._starts.view(np.int64), points.view(np.int64))


class BalancedLine(Line):
    """Class c lies from c to c + 1, and has the rows by_class[starts[c] : starts[c + 1]]."""

    def __init__(self, by_class: Index, starts: Index) -> None:
        self._by_class = by_class.astype(np.min_scalar_type(len(by_class)))
        self._starts, self._sizes = starts[:-1], np.diff(starts).astype(np.float64)
        self.width = float(len(self._sizes))
        self.digest = _digest(np.concatenate([starts, by_class]).astype("<i8"))

    def rows_at(self, points: Array) -> Index:
        classes = np.minimum(points, np.nextafter(self.width, 0), out=points).astype(np.int64)
        points -= classes
        points *= self._sizes.take(classes)
        places = self._starts.take(classes) + points.astype(np.int64)
        return self._by_class.take(places).astype(np.int64)


def _digest(values: Array) -> str:
    return hashlib.sha256(values.data).hexdigest()[:16]


class WeightedOrder(Order):
    """`draws` orders the epoch's points."""

    def __init__(self, line: Line, length: int, draws: Order, seed: int, epoch: int) -> None:
        self._line, self._draws, self._spacing = line, draws, line.width / length
        # Steps of the golden ratio spread the offsets evenly, so averages converge fast.
        bits = (derive_key(Purpose.OFFSETS, seed) + epoch * fallback.GAMMA) % 2**64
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
