"""The columns of `ds.map`: one that calls the function, and one for each field that it returns."""

import functools
import hashlib
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Array, Index, PathFilter
from ladle._columns import walking
from ladle._columns.column import Boundaries, Column, Input, ReadContext, input_column
from ladle._columns.column_set import ColumnSet
from ladle._columns.links import Chunking
from ladle._columns.padding import with_lengths
from ladle._columns.sources import ONE_READ, Traits
from ladle._columns.spans import Spans
from ladle._columns.stored import StoredColumn
from ladle._columns.stored_bytes import joined
from ladle._errors import RowError
from ladle._fields import Field, RaggedField, field_bytes, length_name
from ladle._rowmaps import RowMap
from ladle._splitmix import mix64
from ladle._wrapping import items
from ladle._wrapping.calls import SeededCalls
from ladle._wrapping.isolation import Isolation, seeds_of
from ladle._wrapping.map_function import MapFunction, RowFunction, probe_function
from ladle._wrapping.map_inputs import input_bytes, input_rows

_MAX_IDENTIFYING_FIELDS = 32
_MAX_REMEMBERED = 16  # answers of stored_bytes


def mapped_columns(columns: ColumnSet, rows: RowMap, fn: RowFunction, pad_value: Any) -> ColumnSet:
    """They keep the numbers and the files of their inputs' rows. `rows` has the ones to probe."""
    if not len(rows):
        raise ValueError("The dataset is empty: it is a view that selects no rows.")
    results = _ResultColumn(columns, rows, fn, pad_value)
    return ColumnSet(
        with_lengths({name: _FieldColumn(results, name) for name in results.fields}),
        None,  # the function may have numbered the classes anew
        columns.boundaries,
        all_files=columns.all_files,
        stored_boundaries=columns.stored_boundaries,
        sorting=columns.sorting,
    )


def without_maps(columns: ColumnSet) -> ColumnSet:
    """With each map's inputs in place of its fields, as far as they have the same rows."""
    if not columns.traits.is_mapped:
        return columns
    by_name: dict[str, Column] = {}
    for name, column in columns.by_name.items():
        inner = column
        while not isinstance(inner, StoredColumn) and inner.inputs[0].link.keeps_numbers:
            inner = inner.inputs[0].column
        found = {name: column}
        if isinstance(inner, _ResultColumn):
            found = without_maps(inner.input_columns()).by_name
        for own, one in found.items():
            by_name[own if by_name.get(own, one) is one else f"{name}/{own}"] = one
    return ColumnSet(by_name, None, columns.boundaries)


class _Values(NamedTuple):
    """What the function gave for the rows of one read. A row that failed is zeros, or empty."""

    arrays: dict[str, Array]
    sequences: dict[str, list[Array]]
    taken: set[str]  # the arrays that are in a batch


class _ResultColumn(StoredColumn):
    """Its inputs stand side by side, so it answers for them all."""

    field = Field(np.dtype(object), ())

    def __init__(self, columns: ColumnSet, rows: RowMap, fn: RowFunction, pad_value: Any) -> None:
        self._names, self.length = list(columns.by_name), len(columns)
        self.inputs = list(map(Input, columns.by_name.values()))
        self._function = MapFunction(fn, columns)
        found, self.fields = probe_function(self._function, columns, rows, pad_value)
        self._keys = set(found.layout.fields)
        self._calls = SeededCalls(self._function, found.seeded)
        self._isolation = Isolation(found.ran_in_child)
        # With the same seeds, a map would draw the same numbers as the code before or after it.
        beneath = walking.all_columns(columns.by_name.values())
        self._salt = mix64(1 + sum(isinstance(one, _ResultColumn) for one in beneath)) >> 2
        self._identities: dict[tuple[bytes, int], list[bytes]] = {}
        self.pairing = walking.pairing_of(self._leading())
        self.traits = Traits(
            is_slow=True,
            is_wrapped=True,
            is_random=found.is_random,
            needs_child=found.ran_in_child,
            is_mapped=True,
            input_bytes=input_bytes(columns),
            sources=(self,),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_identities": {}}

    def input_columns(self) -> ColumnSet:
        """Not kept, since a copy of this column may have other inputs."""
        return ColumnSet({n: one.column for n, one in zip(self._names, self.inputs, strict=True)})

    def read(self, context: ReadContext) -> Array:
        raise NotImplementedError  # its fields' columns call `values`

    def values(self, context: ReadContext) -> _Values:
        return context.shared(self, functools.partial(self._once_per_read, context))

    def _once_per_read(self, context: ReadContext) -> _Values:
        known: dict[Hashable, _Values] = context.readers.held.get(ONE_READ, {})
        seeds = None if context.seeds is None else context.seeds.tobytes()
        if (key := (self, context.index.tobytes(), seeds)) not in known:
            known[key] = self._isolation.run(context, functools.partial(self._computed, context))
        return known[key]

    def _computed(self, context: ReadContext) -> _Values:
        values, count = _Values({}, {}, set()), len(context.index)
        for name, field in self.fields.items():
            if field.is_ragged:
                values.sequences[name] = [np.empty((0, *field.shape[1:]), field.dtype)] * count
            else:
                values.arrays[name] = context.empty(field)
                if context.skips_rows:
                    values.arrays[name][...] = None if field.dtype.hasobject else 0
        seeds = seeds_of(context) ^ self._salt
        for slots, rows in input_rows(self.input_columns(), context):
            numbers = context.index[slots]
            numbered = np.fromiter(zip(numbers.tolist(), rows, strict=True), object, len(rows))
            store = functools.partial(self._store, values, slots, numbers)
            failures = self._calls.fetch(numbered, seeds[slots], store, context.skips_rows)
            for at, error in failures.items():
                context.report(int(slots[at]), error)
        return values

    def _store(
        self, values: _Values, slots: Index, numbers: Index, found: list[Any], part: slice
    ) -> None:
        slots, numbers = slots[part], numbers[part]
        for result, number in zip(found, numbers.tolist(), strict=True):
            if result.keys() != self._keys:
                raise RowError(
                    f"map's function gave the keys {list(result)} for "
                    f"{self._function.place_of(number)}, but {sorted(self._keys)} for the first "
                    "row. Return the same keys for every row, and make them strings."
                )
        first, end = int(slots[0]), int(slots[-1]) + 1
        for name, field in self.fields.items():
            given = list(map(operator.itemgetter(name), found))
            misfit = functools.partial(self._misfit, name, numbers)
            if field.is_ragged:
                sequences = items.as_sequences(field, given, misfit)
                for slot, one in zip(slots.tolist(), sequences, strict=True):
                    values.sequences[name][slot] = one
            elif end - first == len(slots):
                items.stack(field, given, values.arrays[name][first:end], misfit)
            else:
                stacked = np.empty((len(slots), *field.shape), field.dtype)
                items.stack(field, given, stacked, misfit)
                values.arrays[name][slots] = stacked

    def _misfit(self, name: str, numbers: Index, at: int, kind: str) -> RowError:
        if kind == items.MASKED:
            place = self._function.place_of(numbers[at])
            return RowError(
                f"map's function gave {kind} in {name!r} for {place}. {items.MASKED_FIX}"
            )
        field = self.fields[name]
        advice = "Return the same type and shape for every row."
        if field.is_ragged:
            advice = "Return an array or a list of one type, in which only the first axis varies."
        elif field.shape:
            advice += " If only the first axis varies, give map a pad_value=."
        return RowError(
            f"map's function gave {kind} in {name!r} for {self._function.place_of(numbers[at])}, "
            f"but the first row made that field {field}. {advice}"
        )

    def check_unchanged(self, also: PathFilter | None) -> None:
        self._calls.begin_pass()

    def _own_inputs(self) -> dict[str, Column]:
        """Without the lengths that come with variable-length rows."""
        columns = self.input_columns()
        lengths = {length_name(name) for name, one in columns.fields.items() if one.is_ragged}
        return {name: one for name, one in sorted(columns.by_name.items()) if name not in lengths}

    def _leading(self) -> Column:
        columns = [one.column for one in self.inputs]
        return next(filter(walking.pairing_of, columns), columns[0])

    def boundaries(self) -> list[Boundaries]:
        return walking.boundaries_of(self._leading())

    def chunking(self) -> Chunking | None:
        each = [(walking.chunking_of(one), field_bytes(one.field)) for one, _ in self.inputs]
        if not (chunked := [one for one, _ in each if one]):
            return None
        leading = max(chunked, key=lambda one: (one.starts is None, one.row_bytes))
        return Chunking(leading.starts, sum(one.row_bytes if one else size for one, size in each))

    def spans(self, index: Index) -> Spans:
        """Rows that share one field are not the same, but they overlap if a field's windows do."""
        columns = list(self._own_inputs().values())[:_MAX_IDENTIFYING_FIELDS]
        each = [walking.spans_of(column, index) for column in columns]
        overlapping = (one for one in each if one.are_shared(np.arange(len(index))))
        return Spans.concat([*overlapping, Spans.concat(each).as_units(len(index))])

    def stored_bytes(self, index: Index, limit: int) -> list[bytes]:
        """Those of the inputs. They are remembered, since each new field asks for the same."""
        key = index.tobytes(), limit
        if (found := self._identities.get(key)) is None:
            if len(self._identities) >= _MAX_REMEMBERED:
                self._identities.clear()
            columns = list(self._own_inputs().values())[:_MAX_IDENTIFYING_FIELDS]
            each = [walking.stored_bytes(one, index, limit // len(columns) + 1) for one in columns]
            found = self._identities[key] = [
                hashlib.sha256(joined(row)).digest() if any(row) else b""
                for row in zip(*each, strict=True)
            ]
        return found


class _LengthColumn(Column):
    field = Field(np.dtype(np.int64), ())
    _results: _ResultColumn = input_column(0)

    def __init__(self, results: _ResultColumn, name: str) -> None:
        self.inputs, self.length, self._name = [Input(results)], results.length, name

    def read(self, context: ReadContext) -> Array:
        sequences = self._results.values(context).sequences[self._name]
        return np.fromiter(map(len, sequences), np.int64, len(sequences))


class _FieldColumn(Column):
    _results: _ResultColumn = input_column(0)

    def __init__(self, results: _ResultColumn, name: str) -> None:
        self.inputs, self.length, self._name = [Input(results)], results.length, name
        self.field = results.fields[name]
        self.lengths = _LengthColumn(results, name) if self.field.is_ragged else None

    def read(self, context: ReadContext) -> Array:
        values = self._results.values(context)
        if isinstance(self.field, RaggedField):
            return items.padded(context, self.field, values.sequences[self._name])
        if self._name in values.taken:  # as when a join has the field twice
            return values.arrays[self._name].copy()
        values.taken.add(self._name)
        return values.arrays[self._name]

    def read_unpadded(self, context: ReadContext) -> list[Array] | None:
        return self._results.values(context).sequences.get(self._name)
