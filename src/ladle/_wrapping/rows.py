"""Calls a wrapped dataset, with the global random generators seeded for each row."""

import itertools
import operator
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ladle import _generators as generators
from ladle._arrays import Array, Batch, Index, PathFilter
from ladle._columns.column import ReadContext, Traits
from ladle._columns.fields import Field
from ladle._errors import DataError
from ladle._opening.padding import Padding
from ladle._wrapping import items, ranges

_LIVE_ITEMS = 256  # more would overflow the CPU cache, and trigger garbage collection
_MAX_EMPTY_ROWS = 1000
_TRIALS = 5


class WrappedRows:
    """Fills all the columns at once, since one call to the user's dataset gives a whole row."""

    def __init__(
        self, dataset: Any, wanted: dict[str, str] | None, renames: bool, pad_value: Any
    ) -> None:
        self._dataset, self.length = dataset, len(dataset)
        with generators.lock, generators.restored():
            (first, drew), (second, _) = (self._probe(seed) for seed in (0, 1))
            self._keys = items.find_keys(first, wanted, renames)
            is_split = isinstance(first, tuple | list) and None not in self._keys.values()
            self._item_length = len(first) if is_split and not wanted else None
            self.fields = {name: items.field_of(self._value(first, name)) for name in self._keys}
            # A dataset may restore a generator's state after drawing, so compare its results too.
            hides_draws = self._depends_on_others(drew) if drew else self._differ(first, second)
            self._used = generators.ALL if hides_draws else drew
            is_array = [*self._keys.values()] == [None] and not self._used and pad_value is None
            self._takes_slices = is_array and ranges.takes_slices(dataset, *self.fields.values())
            if pad_value is not None:
                self.fields |= self._padded_fields(first, pad_value)
        self._is_ragged = pad_value is not None
        self.traits = Traits(True, True, bool(self._used), (self,))

    def _probe(self, seed: int) -> tuple[Any, frozenset[int]]:
        has_drawn = generators.watch(generators.seeds_for(np.array([seed]))[0])
        return self._dataset[0], has_drawn()

    def _depends_on_others(self, used: frozenset[int]) -> bool:
        """Whether row 0 may change with the seeds of the generators that it seems not to use."""
        if used == generators.ALL or any(one.dtype.hasobject for one in self.fields.values()):
            return True
        seeds = generators.seeds_for(np.arange(_TRIALS))
        for own, others in itertools.pairwise(seeds):
            pair = []
            for theirs in (own, others):
                generators.seed(theirs)
                generators.seed(own, used)
                pair.append(self._dataset[0])
            if self._differ(*pair):
                return True
        return False

    def _value(self, item: Any, name: str) -> Any:
        return item if self._keys[name] is None else item[self._keys[name]]

    def _differ(self, first: Any, second: Any) -> bool:
        both = {name: np.empty((2, *one.shape), one.dtype) for name, one in self.fields.items()}
        try:
            self._store([first, second], np.zeros(2, np.int64), slice(2), both)
        except DataError:  # which is no fault if they are padded or collated
            return True
        return any(map(_rows_differ, both.values()))

    def _padded_fields(self, first: Any, pad_value: Any) -> dict[str, Field]:
        padding, fields = Padding(pad_value), dict[str, Field]()
        for name in (
            name for name, one in self.fields.items() if one.shape and padding.covers(name)
        ):
            value, row = self._value(first, name), 1
            # An empty list has no dtype, and says nothing of the other axes.
            while not len(value) and row < min(self.length, _MAX_EMPTY_ROWS):
                value, row = self._values([self._dataset[row]], np.array([row]), name)[0], row + 1
            field = items.field_of(value)
            fields[name] = padding.field(name, Field(field.dtype, field.shape[1:]), len(value))
        if not fields or (isinstance(pad_value, Mapping) and set(pad_value) - set(fields)):
            arrays = [name for name, one in self.fields.items() if one.shape]
            raise ValueError(
                f"pad_value is for fields of arrays, and those are {arrays} here, among "
                f"{list(self.fields)}. For other values, give the loader a collate_fn."
            )
        return fields

    def items(self, context: ReadContext) -> list[Any]:
        def read() -> list[Any]:
            found: list[Any] = [None] * len(context.index)
            self._fetch(context, lambda some, part: found.__setitem__(part, some))
            return found

        return context.shared(self, read)

    def sequences(self, context: ReadContext, name: str) -> list[Array]:
        def convert() -> list[Array]:
            values = self._values(self.items(context), context.index, name)
            return items.as_sequences(name, values, context.index)

        return context.shared((self, name), convert)

    def fill(self, context: ReadContext, outputs: list[tuple[str, Array]]) -> None:
        index, batch = context.index, dict(outputs)
        if self._takes_slices:
            for name, out in outputs:
                ranges.read_ranges(self._dataset, self.fields[name], index, out)
        elif self._is_ragged:  # so the items were needed earlier, for their lengths
            self._store(self.items(context), index, slice(None), batch)
        else:
            self._fetch(context, lambda found, part: self._store(found, index, part, batch))

    def _fetch(self, context: ReadContext, take: Callable[[list[Any], slice], object]) -> None:
        """`take` may get the same part twice, and then the second counts."""
        index, seeds = context.index, context.seeds
        if seeds is None:  # outside a loader, fixed seeds would repeat the same augmentation
            seeds = secrets.randbits(62) + np.arange(len(index))
        used = self._used
        with generators.lock, generators.restored():
            while len(index):
                # Seeding can cost more than a row, so the generators that have never been used are
                # only watched. If one turns out to be, the rows are fetched again.
                watched = generators.watch(
                    generators.seeds_for(seeds[:1])[0], generators.ALL - used
                )
                for part in _parts(len(index)):
                    rows = index[part].tolist()
                    take(
                        self._seeded(rows, seeds[part], used) if used else self._unseeded(rows),
                        part,
                    )
                if not (more := watched()):
                    return
                used = self._used = used | more

    def _unseeded(self, rows: list[int]) -> list[Any]:
        if get_many := getattr(type(self._dataset), "__getitems__", None):
            found = get_many(self._dataset, rows)
            if isinstance(found, list) and len(found) == len(rows):  # and not collated already
                return found
        return [self._dataset[row] for row in rows]  # map would end at a user's StopIteration

    def _seeded(self, rows: list[int], seeds: Index, used: frozenset[int]) -> list[Any]:
        found = []
        for row, row_seeds in zip(rows, generators.seeds_for(seeds), strict=True):
            generators.seed(row_seeds, used)
            found.append(self._dataset[row])
        return found

    def _values(self, found: list[Any], rows: Index, name: str) -> list[Any]:
        key, values = self._keys[name], list[Any]()
        try:
            values.extend(found if key is None else map(operator.itemgetter(key), found))
        except (LookupError, TypeError):
            raise DataError(
                f"Row {rows[len(values)]:,} of the wrapped dataset lacks the field {name!r}, "
                "which row 0 has. Add it to every item, or leave it out of fields=."
            ) from None
        if key == 0 and self._item_length and max(map(len, found), default=0) > self._item_length:
            row = rows[np.argmax(list(map(len, found)))]
            raise DataError(
                f"Row {row:,} of the wrapped dataset has more than the {self._item_length} "
                "elements of row 0, each of which is a field. If a whole list is one value, pass "
                'fields=["x"] and a pad_value=. To leave the rest out, name them in fields=.'
            )
        return values

    def _store(self, found: list[Any], index: Index, part: slice, batch: Batch) -> None:
        for name, out in batch.items():
            values = self._values(found, index[part], name)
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
