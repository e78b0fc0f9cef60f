"""Fields whose rows differ in length: a file for each row, or flat values with offsets."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ladle._arguments import constant_for, wanted_fields
from ladle._arrays import Index
from ladle._columns.fields import RaggedField, length_name
from ladle._dataset.arrays import read_column
from ladle._dataset.columns import Column, RowFormat
from ladle._dataset.ragged import BOUNDS, Ragged, RaggedSource
from ladle._dataset.windows import windowed
from ladle._errors import DataError, count_text
from ladle._formats.raw import OpenOptions
from ladle._opening.builder import ColumnBuilder, Wanted
from ladle._opening.pairing import distinct, refuse_misnamed
from ladle._opening.shards import IN_MEMORY
from ladle._opening.specs import repeatable
from ladle._opening.stacking import Holders
from ladle._rowmaps import starts_of
from ladle._storage.files import FileSet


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

    def source(self, files: FileSet, columns: dict[str, Column | Ragged]) -> RaggedSource:
        ragged = [name for name, column in columns.items() if isinstance(column, Ragged)]
        named = list(self._given) if isinstance(self._given, Mapping) else []
        if not ragged or set(named) - set(ragged):
            raise ValueError(
                f"pad_value is for fields whose rows have a length, and those are {ragged} here, "
                f"among {list(columns)}. Correct it, or leave it out."
            )
        if taken := [length_name(name) for name in ragged if length_name(name) in columns]:
            raise DataError(
                f"The field {taken[0]!r} has the name under which ladle gives a padded field's "
                "lengths. Leave it out or rename it, with fields=."
            )
        return RaggedSource(files, columns)


def from_files(
    builder: ColumnBuilder, source: Any, wanted: Wanted | None, padding: Padding, mmap: bool
) -> RaggedSource:
    columns: dict[str, Column | Ragged] = {
        name: _by_file(name, column, padding, builder.holders)
        if name in builder.unequal
        else column
        for name, column in builder.columns(source, wanted).items()
    }
    return padding.source(FileSet.of(builder.holders, mmap), columns)


def from_offsets(
    builder: ColumnBuilder,
    source: Any,
    wanted: Wanted | None,
    offsets: Any,
    padding: Padding,
    mmap: bool,
) -> RaggedSource:
    flat: dict[str, tuple[Column, Column]] = {}
    columns: dict[str, Column | Ragged] = {}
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
        builder.open_options = OpenOptions()  # dtype= and shape= speak of the values
        starts = builder.columns({"offsets": offsets}, None, are_offsets=True)["offsets"]
        flat = {name: (values, starts) for name, values in every.items()}
    for one, other in itertools.combinations(distinct(builder.sides), 2):
        refuse_misnamed(one, other)
    files = FileSet.of(builder.holders, mmap)
    columns.update({name: _by_offsets(name, *pair, padding, files) for name, pair in flat.items()})
    _refuse_other_rows(columns, files)
    return padding.source(files, {name: columns[name] for name in wanted or columns})


def _refuse_other_rows(columns: dict[str, Column | Ragged], files: FileSet) -> None:
    by_row = {n: one.bounds if isinstance(one, Ragged) else one for n, one in columns.items()}
    for (name, one), (other_name, other) in itertools.pairwise(by_row.items()):
        sizes = np.diff(one.starts), np.diff(other.starts)
        if len(sizes[0]) != len(sizes[1]):
            sizes = one.starts[-1:], other.starts[-1:]
        for part in np.flatnonzero(sizes[0] != sizes[1])[:1]:
            paths = [files.paths[side.segments[part, 0]] or IN_MEMORY for side in (one, other)]
            raise DataError(
                f"Field {name!r} has {count_text(int(sizes[0][part]), 'row')} ({paths[0]}), but "
                f"field {other_name!r} has {sizes[1][part]:,} ({paths[1]}). Fields need the same "
                "rows, and offsets one entry more than that."
            )


def _by_file(name: str, values: Column, padding: Padding, holders: Holders) -> Ragged:
    """Each segment of the values is a row."""
    rows = len(values.segments)
    segment = np.array([[holders.number(values.starts.view(np.uint8)), 0, 8]], np.int64)
    form = RowFormat(BOUNDS.dtype, BOUNDS.shape)
    bounds = Column(BOUNDS, starts_of([rows]), segment, (form,), np.zeros(1, np.int64))
    field = padding.field(name, values, rows)
    return _ragged(field, values, bounds, starts_of([values.length]), np.arange(rows + 1))


def _by_offsets(
    name: str, values: Column, offsets: Column, padding: Padding, files: FileSet
) -> Ragged:
    """Each segment of the offsets counts within the same segment of the values."""
    value_paths, paths = (
        [files.paths[file] or IN_MEMORY for file in column.segments[:, 0].tolist()]
        for column in (values, offsets)
    )
    if offsets.field.shape or offsets.field.dtype.kind not in "iu" or not offsets.is_contiguous:
        raise DataError(
            f"{paths[0]} has rows of {offsets.field}, but offsets are a plain array of integers, "
            "with one more than there are rows. Save them so."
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
    ends = _at(files, offsets, np.column_stack([offsets.starts[:-1], offsets.starts[1:] - 1]))
    for part in np.flatnonzero((ends[:, 0] != 0) | (ends[:, 1] != sizes))[:1]:
        raise DataError(
            f"The offsets in {paths[part]} run from {ends[part, 0]:,} to {ends[part, 1]:,}, but "
            f"{value_paths[part]} has {count_text(int(sizes[part]), 'value')}. They must start at "
            "0 and end at that number, as np.cumsum([0, *lengths]) does."
        )
    starts = starts_of(entries - 1)
    if not starts[-1]:
        raise DataError(f"{paths[0]} is empty: it has no rows. Write it again with data in it.")
    bounds = windowed(offsets, offsets.starts[:-1], starts, 2, 1)
    field = padding.field(name, values, bounds.length)
    return _ragged(field, values, bounds, values.starts, starts)


def _ragged(
    field: RaggedField, values: Column, bounds: Column, parts: Index, starts: Index
) -> Ragged:
    return Ragged(field, values, bounds, parts, starts, values.is_plain and values.is_contiguous)


def _at(files: FileSet, column: Column, index: Index) -> Index:
    found = np.empty(index.size, column.field.dtype)
    read_column(files.table(), column, index.reshape(-1), found, False)
    return found.astype(np.int64).reshape(index.shape)
