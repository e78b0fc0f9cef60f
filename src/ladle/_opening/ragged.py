"""Opens variable-length fields: one file per row, or flat values with offsets."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ladle._arguments import wanted_fields
from ladle._arrays import starts_of
from ladle._columns.column import Column, read_now
from ladle._columns.column_set import boundaries_of
from ladle._columns.ragged import BOUNDS, LengthColumn, RaggedColumn
from ladle._columns.strided import RowFormat, StridedColumn
from ladle._errors import DataError, argument, count_text
from ladle._formats.format import OpenOptions
from ladle._opening.builder import ColumnBuilder
from ladle._opening.nested import boundaries_of_shards
from ladle._opening.padding import Padding
from ladle._opening.pairing import distinct, refuse_misnamed
from ladle._opening.segments import IN_MEMORY
from ladle._opening.shards import Wanted
from ladle._opening.specs import repeatable


def from_files(builder: ColumnBuilder, source: Any, wanted: Wanted | None) -> dict[str, Column]:
    columns = builder.columns(source, wanted)
    for name in builder.ragged:
        columns[name] = _by_file(name, _plain(name, columns[name]), builder.padding)
    return columns


def from_offsets(
    builder: ColumnBuilder, source: Any, wanted: Wanted | None, offsets: Any
) -> dict[str, Column]:
    flat: dict[str, tuple[Column, Column]] = {}
    columns: dict[str, Column] = {}
    if isinstance(offsets, Mapping):
        source, pairs = repeatable(source), wanted_fields(offsets) or {}
        of_offsets = set(pairs.values())
        names = [name for name in builder.field_names(source) if name not in of_offsets]
        wanted = wanted or {name: name for name in names}
        if unknown := pairs.keys() - wanted.keys():
            raise ValueError(
                f"{argument('offsets')} names {unknown.pop()!r}, but the fields are {list(wanted)}."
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
    for name, (values, starts) in flat.items():
        columns[name] = _by_offsets(
            name, _plain(name, values), _plain(name, starts), builder.padding
        )
    _check_row_counts({n: one for n, one in columns.items() if n not in builder.datasets}, columns)
    return {name: columns[name] for name in wanted or columns}


def _plain(name: str, column: Column) -> StridedColumn:
    if isinstance(column, StridedColumn) and (
        not column.file_rows or len(column.file_rows.paths) == len(column.segments)
    ):
        return column
    raise DataError(
        f"{argument('offsets')} needs the values and offsets of {name!r} as plain arrays, each in "
        "one piece. Save them with np.save, or as a list column in Arrow."
    )


def _check_row_counts(opened: dict[str, Column], columns: dict[str, Column]) -> None:
    """`opened` leaves out joined datasets, whose files need not line up."""
    by_row = {n: boundaries_of([one.lengths or one])[0] for n, one in opened.items()}
    for name in columns.keys() - opened.keys():
        by_row[name] = boundaries_of_shards([("a dataset", columns[name].length)])
    for (name, one), (other_name, other) in itertools.pairwise(by_row.items()):
        sizes = np.diff(one.starts), np.diff(other.starts)
        if len(sizes[0]) != len(sizes[1]):
            sizes = one.starts[-1:], other.starts[-1:]
        for part in np.flatnonzero(sizes[0] != sizes[1])[:1]:
            paths = [field.paths[part] or IN_MEMORY for field in (one, other)]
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
    lengths = LengthColumn(
        bounds, bounds.starts, starts_of([values.length]), bounds.boundaries()[0]
    )
    field = padding.field(name, values.field, -(-values.length // rows))
    return RaggedColumn(field, values, lengths, np.arange(rows + 1))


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
    bounds = offsets.windows(offsets.starts[:-1], starts, 2, 1)
    lengths = LengthColumn(bounds, starts, values.starts, bounds.boundaries()[0])
    field = padding.field(name, values.field, -(-values.length // lengths.length))
    return RaggedColumn(field, values, lengths, starts)


def _paths(column: StridedColumn) -> list[str]:
    return [path or IN_MEMORY for path in column.boundaries()[0].paths]
