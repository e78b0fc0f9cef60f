"""Datasets drawn from in fixed proportions."""

import math
import numbers
import warnings
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from typing import Any

import numpy as np

from ladle._arguments import checked_int
from ladle._dataset.concat import concat, listed_datasets
from ladle._dataset.dataset import Dataset
from ladle._dataset.epochs import Epochs
from ladle._dataset.sampled import Sampled
from ladle._dataset.table import Table
from ladle._errors import count_text, list_text
from ladle._order.chunks import ChunkSizes
from ladle._order.epoch import Shuffle
from ladle._order.mixture import MixtureOrder, apportion
from ladle._permutation import MAX_ROWS


class _MixtureEpochs(Epochs):
    def __init__(self, table: Table, lengths: list[int], counts: list[int]) -> None:
        super().__init__(table, lengths)
        self._lengths, self._counts, self.length = lengths, counts, sum(counts)

    def order(self, shuffle: Shuffle, seed: int, epoch: int) -> MixtureOrder:
        chunks = self.chunk_sources() if isinstance(shuffle, ChunkSizes) else ()
        return MixtureOrder(self._lengths, self._counts, shuffle, seed, epoch, chunks)

    def __str__(self) -> str:
        shares = zip(self._counts, self._lengths, strict=True)
        parts = list_text(f"{count:,} of {length:,}" for count, length in shares)
        return f"<ladle.mix: {count_text(len(self), 'row')} per epoch: {parts}>"


def mix(
    datasets: Iterable[Dataset], weights: Iterable[float], length: int | None = None
) -> Sampled:
    """For a Loader: epochs that take rows from the datasets in exactly these proportions.

    Each dataset continues from one epoch to the next, and repeats no row until all have been seen.
    A batch's `_index` counts through the datasets one after another.

    >>> mixed = ladle.mix([ladle.open(np.zeros(9)), ladle.open(np.ones(9))], [3, 1], length=4)
    >>> sorted(ladle.Loader(mixed, 4).batch(0)["data"].tolist())
    [0.0, 0.0, 0.0, 1.0]

    Args:
        datasets: They must have the same fields.
        weights: One for each dataset. They need not add up to 1.
        length: Number of rows per epoch. Defaults to the sum of the datasets' lengths.
    """
    parts = listed_datasets("mix", datasets)
    exact = _checked_weights(weights, len(parts))
    for number, (part, weight) in enumerate(zip(parts, exact, strict=True)):
        if weight and not len(part):
            raise ValueError(f"Dataset {number} has no rows. Leave it out, or give it weight 0.")
    length = sum(map(len, parts)) if length is None else checked_int("length", length, 1)
    if length > MAX_ROWS:
        raise ValueError(f"length must be at most 2**62, not {length}.")
    joined, counts = concat(parts), apportion(length, exact)
    if unused := [number for number, count in enumerate(counts) if exact[number] and not count]:
        warnings.warn(
            f"Dataset {unused[0]} gets none of an epoch's {count_text(length, 'row')}, so it is "
            "never seen. Raise its weight, or length.",
            stacklevel=2,
        )
    return Sampled(_MixtureEpochs(joined._table, [*map(len, parts)], counts))


def _checked_weights(weights: Any, datasets: int) -> list[Fraction]:
    is_listed = np.iterable(weights) and not isinstance(weights, Mapping | Set)
    given = list(weights) if is_listed else None
    if given is None or not all(isinstance(one, numbers.Real) for one in given):
        raise TypeError(f"weights must be a list of numbers, such as [3, 1], not {weights!r}.")
    if len(given) != datasets:
        raise ValueError(
            f"There are {count_text(datasets, 'dataset')}, but {count_text(len(given), 'weight')}."
        )
    if not all(0 <= one < math.inf for one in given) or not any(given):
        raise ValueError(f"weights must be finite, 0 or more and not all 0, not {given!r}.")
    # By their decimal digits, so that [0.7, 0.3] gives the same counts as [7, 3].
    return [Fraction(str(one + 0)) for one in given]
