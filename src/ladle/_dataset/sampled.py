"""What a Loader reads besides a Dataset: rows that are drawn anew for each epoch."""

from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ladle._arguments import checked_int
from ladle._arrays import Array
from ladle._dataset.identity import Identity
from ladle._dtypes import kind_of
from ladle._errors import count_text
from ladle._fields import Classes, Field
from ladle._order.chunks import ChunkSource
from ladle._order.epoch import Shuffle, shuffled_order
from ladle._order.order import Order
from ladle._order.weighted import MAX_DRAWS, BalancedLine, Line, WeightedLine, WeightedOrder

if TYPE_CHECKING:
    from ladle._dataset.dataset import Dataset


class Sampled:
    """A mixture or a weighted sample. Its rows differ per epoch, so only a Loader reads it."""

    _dataset: "Dataset"
    _longest_source: int

    def __len__(self) -> int:
        raise NotImplementedError

    def _order(self, shuffle: Shuffle, seed: int, epoch: int) -> Order:
        raise NotImplementedError

    def _chunk_sources(self) -> list[ChunkSource]:
        return []

    def _identify(self) -> Identity:
        return self._dataset._identify()

    @property
    def fields(self) -> dict[str, Field]:
        """As for a Dataset.

        >>> list(ladle.mix([ladle.open({"x": np.ones(3)})], [1]).fields)
        ['x']
        """
        return self._dataset.fields

    @property
    def classes(self) -> Classes | Any:
        """As for a Dataset.

        >>> ladle.mix([ladle.open(np.ones(3))], [1]).classes is None
        True
        """
        return self._dataset.classes

    def __getitem__(self, key: Any) -> NoReturn:
        raise TypeError(
            f"{self} has different rows in each epoch, so it cannot be indexed. Give it to "
            "ladle.Loader, whose batches can be."
        )


class Weighted(Sampled):
    """What `weighted` and `balanced` return."""

    def __init__(self, dataset: "Dataset", line_for: "partial[Any]", length: Any) -> None:
        self._dataset, self._line_for, self._lines = dataset, line_for, dict[bool, Line]()
        self._longest_source = len(dataset) if length is None else checked_int("length", length, 1)
        if self._longest_source > MAX_DRAWS:
            raise ValueError(f"length must be at most 2**40, not {self._longest_source}.")

    def __len__(self) -> int:
        return self._longest_source

    def __repr__(self) -> str:
        kind = "weighted" if self._line_for.func is WeightedLine else "balanced"
        rows = count_text(len(self), "row")
        return f"<ladle {kind} sample: {rows} per epoch, of {len(self._dataset):,}>"

    def _order(self, shuffle: Shuffle, seed: int, epoch: int) -> Order:
        draws = shuffled_order(len(self), shuffle, seed, epoch, list)
        if (is_shuffled := shuffle is not False) not in self._lines:
            self._lines[is_shuffled] = self._line_for(is_shuffled)
        return WeightedOrder(self._lines[is_shuffled], len(self), draws, seed, epoch)


def weighted_line(dataset: "Dataset", weights: Any) -> "partial[Any]":
    values = _per_row(dataset, "weights", weights)
    if kind_of(values.dtype) not in "buif":
        raise TypeError(f"weights must be numbers, not {values.dtype}.")
    values = values.astype(np.float64)
    for row in np.flatnonzero(~((values >= 0) & (values < np.inf)))[:1]:
        raise ValueError(
            f"weights must be finite and not negative, but row {row:,} has {values[row]}."
        )
    if not values.any():
        raise ValueError("weights are all 0, so there is no row to draw.")
    return partial(WeightedLine, values)


def balanced_line(dataset: "Dataset", labels: Any) -> "partial[Any]":
    values = _per_row(dataset, "labels", labels)
    is_missing = list(map(_is_missing, values)) if values.dtype.hasobject else values != values
    for row in np.flatnonzero(is_missing)[:1]:
        raise ValueError(
            f"Row {row:,} has the label {values[row]}. Leave such rows out with ds.filter."
        )
    if values.dtype.kind in "iu" and int(values.max()) - int(values.min()) < 2**16:
        from_zero = values.astype(np.int64) - values.min().astype(np.int64)
        values = from_zero.astype(np.uint16)  # which NumPy sorts by radix
    in_order = values[by_class := np.argsort(values, kind="stable")]
    changes = np.flatnonzero(in_order[1:] != in_order[:-1]) + 1
    by_class = by_class.astype(np.min_scalar_type(len(values)))
    return partial(BalancedLine, by_class, np.concatenate([[0], changes, [len(values)]]))


def _is_missing(label: Any) -> bool:
    """None, NaN, or pandas' NA, which is neither equal nor unequal to itself."""
    return label is None or not isinstance(same := label == label, bool | np.bool_) or not same


def _per_row(dataset: "Dataset", name: str, given: Any) -> Array:
    if not len(dataset):
        raise ValueError("The dataset is empty: it is a view that selects no rows.")
    if not isinstance(given, str):
        if np.ma.is_masked(given):
            raise ValueError(f"{name} has masked entries. Give them values, with its filled().")
        if (values := np.asarray(given)).shape != (len(dataset),):
            raise ValueError(
                f"{name} must have shape {(len(dataset),)}, one per row, not {values.shape}."
            )
        return values
    if given not in dataset.fields:
        raise ValueError(f"There is no field {given!r}, only {list(dataset.fields)}.")
    if (field := dataset.fields[given]).shape not in ((), (1,)):
        raise ValueError(f"{name} must be one value per row, but {given!r} is {field}.")
    return dataset[given].reshape(-1)
