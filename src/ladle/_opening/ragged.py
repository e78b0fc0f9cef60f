"""Opens variable-length fields: one file per row, or flat values with offsets."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ladle._arguments import constant_for, wanted_fields
from ladle._arrays import starts_of
from ladle._columns.column import Column, read_now
from ladle._columns.column_set import ColumnSet, boundaries_of
from ladle._columns.fields import RaggedField, length_name
from ladle._columns.ragged import BOUNDS, LengthColumn, RaggedColumn
from ladle._columns.strided import RowFormat, StridedColumn
from ladle._errors import DataError, count_text
from ladle._formats.format import OpenOptions
from ladle._opening.builder import ColumnBuilder, Wanted
from ladle._opening.pairing import distinct, refuse_misnamed
from ladle._opening.shards import IN_MEMORY
from ladle._opening.specs import repeatable

_Columns = dict[str, StridedColumn | RaggedColumn]


class Padding:
    """The argument pad_value: one value, or a dict that also says which fields are padded."""

    def __init__(self, given: Any) -> None:
        self._given = given

    def covers(self, name: str) -> bool:
        return name in self._given if isinstance(self._given, Mapping) else self._given is not None

    def field(self, name: str, values: Column, rows: int) -> RaggedField:
        if not self.covers(name):
            raise ValueError(f"The rows of {name!r} differ in length, so pass a pad_value for it.")
        given = self._given[name] if isinstance(self._given, Mapping) else self._given
        pad = constant_for("pad_value", given, name, values.field.dtype)
        return RaggedField.of(values.field, pad, -(-values.length // rows))

    def column_set(self, columns: _Columns) -> ColumnSet:
        ragged = [name for name, column in columns.items() if isinstance(column, RaggedColumn)]
        named = list(self._given) if isinstance(self._given, Mapping) else []
        if not ragged or set(named) - set(ragged):
            raise ValueError(
                f"pad_value is for fields whose rows have a length, and those are {ragged} here, "
                f"among {list(columns)}. Correct it, or leave it out."
            )
        if taken := [length_name(name) for name in ragged if length_name(name) in columns]:
            raise DataError(
                f"The field {taken[0]!r} has the name that ladle uses for a padded field's "
                "lengths. Leave it out or rename it, with fields=."
            )
        by_name: dict[str, Column] = {}
        for name, column in columns.items():
            by_name[name] = column
            if isinstance(column, RaggedColumn):
                by_name[length_name(name)] = column.lengths
        # On a tie, a fixed-shape field says which file a row is in.
        ranked = sorted(by_name.values(), key=lambda column: not isinstance(column, StridedColumn))
        return ColumnSet(by_name, boundaries=functools.partial(boundaries_of, ranked))


def from_files(
    builder: ColumnBuilder, source: Any, wanted: Wanted | None, padding: Padding
) -> ColumnSet:
    columns: _Columns = {
        name: _by_file(name, column, padding) if name in builder.ragged else column
        for name, column in builder.columns(source, wanted).items()
    }
    return padding.column_set(columns)


def from_offsets(
    builder: ColumnBuilder, source: Any, wanted: Wanted | None, offsets: Any, padding: Padding
) -> ColumnSet:
    flat: dict[str, tuple[StridedColumn, StridedColumn]] = {}
    columns: _Columns = {}
    if isinstance(offsets, Mapping):
        source, pairs = repeatable(source), wanted_fields(offsets) or {}
        of_offsets = set(pairs.values())
        names = [name for name in builder.field_names(source) if name not in of_offsets]
        wanted = wanted or {name: name for name in names}
        if unknown := pairs.keys() - wanted.keys():
            raise ValueError(
                f"offsets= names {unknown.pop()!r}, but the fields are {list(wanted)}."
            )
        for name, theirs in pairs.items():
            values = builder.columns(source, {name: wanted[name]})[name]
            flat[name] = values, builder.columns(source, {name: theirs}, are_offsets=True)[name]
        if others := {new: name for new, name in wanted.items() if new not in pairs}:
            columns.update(builder.columns(source, others))
    else:
        every = builder.columns(source, wanted)
        builder.open_options = OpenOptions()  # dtype= and shape= describe only the values
        starts = builder.columns({"offsets": offsets}, None, are_offsets=True)["offsets"]
        flat = {name: (values, starts) for name, values in every.items()}
    for one, other in itertools.combinations(distinct(builder.field_files), 2):
        refuse_misnamed(one, other)
    columns.update({name: _by_offsets(name, *pair, padding) for name, pair in flat.items()})
    _check_row_counts(columns)
    return padding.column_set({name: columns[name] for name in wanted or columns})


def _check_row_counts(columns: _Columns) -> None:
    by_row = {
        n: one.lengths.bounds if isinstance(one, RaggedColumn) else one
        for n, one in columns.items()
    }
    for (name, one), (other_name, other) in itertools.pairwise(by_row.items()):
        sizes = np.diff(one.starts), np.diff(other.starts)
        if len(sizes[0]) != len(sizes[1]):
            sizes = one.starts[-1:], other.starts[-1:]
        for part in np.flatnonzero(sizes[0] != sizes[1])[:1]:
            paths = [_paths(field)[part] for field in (one, other)]
            raise DataError(
                f"Field {name!r} has {count_text(int(sizes[0][part]), 'row')} ({paths[0]}), but "
                f"field {other_name!r} has {sizes[1][part]:,} ({paths[1]}). Fields need the same "
                "rows, and offsets one entry more than that."
            )


def _by_file(name: str, values: StridedColumn, padding: Padding) -> RaggedColumn:
    """Each segment of the values is a row."""
    rows, formats = len(values.segments), [RowFormat(BOUNDS.dtype, BOUNDS.shape)]
    segment = np.array([[values.files.add(values.starts.view(np.uint8)), 0, 8]], np.int64)
    bounds = StridedColumn(
        BOUNDS, values.files, starts_of([rows]), segment, formats, np.zeros(1, np.int64)
    )
    lengths = LengthColumn(bounds, starts_of([values.length]))
    return RaggedColumn(padding.field(name, values, rows), values, lengths, np.arange(rows + 1))


def _by_offsets(
    name: str, values: StridedColumn, offsets: StridedColumn, padding: Padding
) -> RaggedColumn:
    """Each segment of the offsets counts within the same segment of the values."""
    value_paths, paths = _paths(values), _paths(offsets)
    if offsets.field.shape or offsets.field.dtype.kind not in "iu" or not offsets.is_contiguous:
        raise DataError(
            f"{paths[0]} has rows of {offsets.field}, but offsets are a plain array of integers, "
            "with one more than there are rows. Save them like that."
        )
    if len(paths) != len(value_paths):
        raise DataError(
            f"The field {name!r} has {count_text(len(value_paths), 'file')} of values "
            f"({value_paths[0]}), but {len(paths):,} of offsets ({paths[0]}). Each file of values "
            "needs offsets of its own, which start at 0."
        )
    entries, sizes = np.diff(offsets.starts), np.diff(values.starts)
    for part in np.flatnonzero(entries == 0)[:1]:
        raise DataError(f"{paths[part]} is empty, but offsets start with a 0. Write it again.")
    first_and_last = np.column_stack([offsets.starts[:-1], offsets.starts[1:] - 1]).ravel()
    ends = read_now(offsets, first_and_last).astype(np.int64).reshape(-1, 2)
    for part in np.flatnonzero((ends[:, 0] != 0) | (ends[:, 1] != sizes))[:1]:
        raise DataError(
            f"The offsets in {paths[part]} run from {ends[part, 0]:,} to {ends[part, 1]:,}, but "
            f"{value_paths[part]} has {count_text(int(sizes[part]), 'value')}. They must start at "
            "0 and end at that number, as np.cumsum([0, *lengths]) does."
        )
    starts = starts_of(entries - 1)
    if not starts[-1]:
        raise DataError(f"{paths[0]} is empty: it has no rows. Write it again with data in it.")
    lengths = LengthColumn(offsets.windows(offsets.starts[:-1], starts, 2, 1), values.starts)
    return RaggedColumn(padding.field(name, values, lengths.length), values, lengths, starts)


def _paths(column: StridedColumn) -> list[str]:
    return [path or IN_MEMORY for path in column.boundaries()[0].paths]
