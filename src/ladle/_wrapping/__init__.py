"""ladle.wrap: any map-style dataset as a source."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ladle._arguments import wanted_fields
from ladle._dataset.dataset import Dataset
from ladle._dataset.recipes import apply_recipes
from ladle._dataset.source import Partition, Reading, Traits
from ladle._errors import DataError
from ladle._types import Batch, Index
from ladle._wrapping import generators, items


def wrap(dataset: Any, fields: str | Iterable[str] | Mapping[str, str] | None = None) -> Dataset:
    """A ladle dataset over any object with `len()` and `[i]`. Row 0 is read now, for the fields.

    Under a loader, the global generators of Python, NumPy and PyTorch are seeded for each row from
    its `_seed`: the object's own random transforms are fresh each epoch, and reproducible.

    Args:
        dataset: Its items are tuples, dicts, arrays or tensors.
        fields: The names of a tuple's parts; or the keys of a dict to keep; or a dict from new
            names to those keys.
    """
    if isinstance(dataset, str | bytes) or not all(
        hasattr(dataset, name) for name in ("__len__", "__getitem__")
    ):
        raise TypeError(f"wrap takes a dataset with len() and [i], not {type(dataset).__name__}.")
    if not len(dataset):
        raise DataError(f"This {type(dataset).__name__} is empty: it has no rows to wrap.")
    return Dataset(WrappedSource(dataset, wanted_fields(fields), isinstance(fields, Mapping)))


class WrappedSource:
    def __init__(self, dataset: Any, wanted: dict[str, str] | None, renames: bool) -> None:
        self._dataset, self._length = dataset, len(dataset)
        with generators.restored():
            (first, drew), (second, _) = (self._probe(seed) for seed in (0, 1))
        self._keys = items.find_keys(first, wanted, renames)
        self.fields = {n: items.field_of(items.value_in(first, k)) for n, k in self._keys.items()}
        # Code that puts a generator's state back after drawing shows only in what it returns.
        one, other = (
            self._batch([item], [0], Reading(list(self.fields))) for item in (first, second)
        )
        self._draws = drew or any(_differ(one[name], other[name]) for name in one)
        classes = getattr(dataset, "classes", None)
        named = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
        self.traits = Traits(True, True, self._draws, classes if named else None)

    def _probe(self, seed: int) -> tuple[Any, bool]:
        generators.seed(generators.seeds_for(np.array([seed]))[0])
        before = generators.fingerprint()
        return self._dataset[0], generators.fingerprint() != before

    def __len__(self) -> int:
        return self._length

    def read(self, index: Index, reading: Reading) -> Batch:
        seeds = reading.seeds
        if seeds is None:  # with no loader to vary them, fixed seeds would freeze the augmentation
            seeds = secrets.randbits(62) + np.arange(len(index))
        rows = index.tolist()
        with generators.restored():
            found = None if self._draws or not rows else self._read_unless_it_draws(rows, seeds)
            if found is None:
                found = []
                for row, row_seeds in zip(rows, generators.seeds_for(seeds), strict=True):
                    generators.seed(row_seeds)
                    found.append(self._dataset[row])
        return apply_recipes(self._batch(found, rows, reading), reading.recipes, reading.allocate)

    def _read_unless_it_draws(self, rows: list[int], seeds: Index) -> list[Any] | None:
        """Rows that draw nothing need no seeds of their own, and can be asked for all at once."""
        generators.seed(generators.seeds_for(seeds[:1])[0])
        before = generators.fingerprint()
        if get_many := getattr(type(self._dataset), "__getitems__", None):
            found = get_many(self._dataset, rows)
        if not get_many or not isinstance(found, list) or len(found) != len(rows):
            found = [self._dataset[row] for row in rows]
        self._draws = generators.fingerprint() != before
        return None if self._draws else found

    def _batch(self, found: list[Any], rows: list[int], reading: Reading) -> Batch:
        batch = {}
        for name in reading.names:
            key, values = self._keys[name], []
            try:
                for item in found:
                    values.append(items.value_in(item, key))
            except (LookupError, TypeError):
                raise DataError(
                    f"Row {rows[len(values)]:,} of the wrapped dataset lacks the field {name!r}, "
                    "which row 0 has. Make every item alike, or leave the field out of fields=."
                ) from None
            batch[name] = items.stack(name, self.fields[name], values, rows, reading.allocate)
        return batch

    def partitions(self) -> list[Partition]:
        return [Partition([""], np.array([0, self._length], np.int64))]

    def check(self) -> None:
        if len(self._dataset) != self._length:
            raise DataError(
                f"The wrapped dataset had {self._length:,} rows and now has "
                f"{len(self._dataset):,}. Wrap it again."
            )


def _differ(one: Any, other: Any) -> bool:
    if one.dtype != object:
        return bool(one.tobytes() != other.tobytes())
    return isinstance(one[0], str | bytes) and one[0] != other[0]
