"""ladle.wrap: any map-style dataset as a ladle dataset."""

import operator
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ladle._arguments import wanted_fields
from ladle._arrays import Array, Batch, Index, PathFilter
from ladle._columns.column import Boundaries, Column, ReadContext, Traits
from ladle._columns.column_set import ColumnSet
from ladle._dataset.dataset import Dataset
from ladle._errors import DataError
from ladle._wrapping import generators, items

_LIVE_ITEMS = 256  # more would overflow the CPU cache, and trigger garbage collection


def wrap(dataset: Any, fields: str | Iterable[str] | Mapping[str, str] | None = None) -> Dataset:
    """Wrap any object with `len()` and `[i]` as a dataset. Reads row 0 now, to find the fields.

    In a loader, the global generators of Python, NumPy and PyTorch are seeded from each row's
    `_seed`, so the object's own random transforms are reproducible, and differ between epochs.

    >>> list(ladle.wrap([(0.5, 1), (1.5, 0)], fields=["x", "label"]).fields)
    ['x', 'label']

    Args:
        dataset: Its items can be tuples, dicts, arrays or tensors.
        fields: Names for a tuple's elements, or the keys of a dict to keep, or a dict from new
            names to those keys.
    """
    is_map_style = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map_style or isinstance(dataset, str | bytes):
        raise TypeError(f"wrap takes a dataset with len() and [i], not {type(dataset).__name__}.")
    if not len(dataset):
        raise DataError(f"This {type(dataset).__name__} is empty: it has no rows to wrap.")
    rows = _WrappedRows(dataset, wanted_fields(fields), isinstance(fields, Mapping))
    classes = getattr(dataset, "classes", None)
    are_names = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
    columns: dict[str, Column] = {name: WrappedColumn(rows, name) for name in rows.fields}
    return Dataset(ColumnSet(columns, classes if are_names else None))


class WrappedColumn(Column):
    def __init__(self, rows: "_WrappedRows", name: str) -> None:
        self._rows, self._name = rows, name
        self.field, self.length, self.traits = rows.fields[name], rows.length, rows.traits

    def read(self, context: ReadContext) -> Array:
        out = context.empty(self.field)
        context.request(_WrappedRows.fill, self._rows, (self._name, out))
        return out

    def boundaries(self) -> list[Boundaries]:
        return [Boundaries([""], np.array([0, self.length], np.int64))]


class _WrappedRows:
    """Fills all the columns at once, since one call to the user's dataset gives a whole row."""

    def __init__(self, dataset: Any, wanted: dict[str, str] | None, renames: bool) -> None:
        self._dataset, self.length = dataset, len(dataset)
        with generators.lock, generators.restored():
            (first, drew), (second, _) = (self._probe(seed) for seed in (0, 1))
        self._keys = items.find_keys(first, wanted, renames)
        self.fields = {
            n: items.field_of(first if k is None else first[k]) for n, k in self._keys.items()
        }
        # A dataset may restore a generator's state after drawing, so compare its results too.
        both = {name: np.empty((2, *one.shape), one.dtype) for name, one in self.fields.items()}
        self._store([first, second], np.zeros(2, np.int64), slice(2), both)
        self._draws = drew or any(map(_rows_differ, both.values()))
        self.traits = Traits(True, True, self._draws, (self,))

    def _probe(self, seed: int) -> tuple[Any, bool]:
        has_drawn = generators.watch(generators.seeds_for(np.array([seed]))[0])
        return self._dataset[0], has_drawn()

    def fill(self, context: ReadContext, outputs: list[tuple[str, Array]]) -> None:
        index, seeds, batch = context.index, context.seeds, dict(outputs)
        if seeds is None:  # outside a loader, fixed seeds would repeat the same augmentation
            seeds = secrets.randbits(62) + np.arange(len(index))
        draws = self._draws  # read once: if another thread changed it, both loops could be skipped
        with generators.lock, generators.restored():
            if len(index) and not draws:
                # Rows that use no randomness need no seeding, and can be fetched together.
                has_drawn = generators.watch(generators.seeds_for(seeds[:1])[0])
                for part in _parts(len(index)):
                    self._store(self._unseeded(index[part].tolist()), index, part, batch)
                draws = self._draws = has_drawn()
            for part in _parts(len(index)) if draws else ():
                self._store(self._seeded(index[part].tolist(), seeds[part]), index, part, batch)

    def _unseeded(self, rows: list[int]) -> list[Any]:
        if get_many := getattr(type(self._dataset), "__getitems__", None):
            found = get_many(self._dataset, rows)
            if isinstance(found, list) and len(found) == len(rows):  # and not collated already
                return found
        return list(map(self._dataset.__getitem__, rows))

    def _seeded(self, rows: list[int], seeds: Index) -> list[Any]:
        found = []
        for row, row_seeds in zip(rows, generators.seeds_for(seeds), strict=True):
            generators.seed(row_seeds)
            found.append(self._dataset[row])
        return found

    def _store(self, found: list[Any], index: Index, part: slice, batch: Batch) -> None:
        for name, out in batch.items():
            key = self._keys[name]
            values: list[Any] = []
            try:
                values.extend(found if key is None else map(operator.itemgetter(key), found))
            except (LookupError, TypeError):
                raise DataError(
                    f"Row {index[part][len(values)]:,} of the wrapped dataset lacks the field "
                    f"{name!r}, which row 0 has. Add it to every item, or leave it out of fields=."
                ) from None
            items.stack(name, self.fields[name], values, index[part], out[part])

    def check_unchanged(self, also: PathFilter | None) -> None:
        if len(self._dataset) != self.length:
            raise DataError(
                f"The wrapped dataset had {self.length:,} rows and now has "
                f"{len(self._dataset):,}. Wrap it again."
            )


def _parts(rows: int) -> Iterator[slice]:
    return (slice(first, first + _LIVE_ITEMS) for first in range(0, rows, _LIVE_ITEMS))


def _rows_differ(pair: Array) -> bool:
    if pair.dtype != object:
        return pair[:1].tobytes() != pair[1:].tobytes()
    return isinstance(pair[0], str | bytes) and pair[0] != pair[1]
