"""Concatenates shards into columns, and checks that their dtypes and shapes agree."""

from array import array
from collections.abc import Callable

import numpy as np

from ladle._arrays import starts_of
from ladle._columns.fields import Classes, Field, RaggedField, common_field
from ladle._columns.strided import RowFormat, StridedColumn
from ladle._errors import DataError
from ladle._formats.format import OpenOptions
from ladle._opening.shards import IN_MEMORY, Segment, Shard, rows_in
from ladle._permutation import MAX_ROWS
from ladle._storage.files import FileSet, Storage

FileNumber = Callable[[Storage], int]
Common = Callable[[Field, Field], Field | None]


class Stack:
    def __init__(
        self,
        file_number: FileNumber,
        open_options: OpenOptions,
        pads: Callable[[str], bool],
        are_offsets: bool,
    ) -> None:
        self._file_number, self._open_options, self._pads = file_number, open_options, pads
        self._common = _common_offsets if are_offsets else common_field
        self.ragged: set[str] = set()  # fields whose column has a segment for each row
        self._columns: dict[str, _SegmentList] = {}
        self._first_name = ""
        self._empty_segments: list[Segment] = []
        self._length = 0
        self.shard_rows: list[tuple[str, int]] = []
        self.classes: list[tuple[str, Classes]] = []

    def add(self, shard: Shard, fields: dict[str, list[Segment]]) -> None:
        shard_name, segments = shard.name, next(iter(fields.values()))
        if shard.classes is not None:
            self.classes.append((shard_name, shard.classes))
        rows = rows_in(segments)
        self.shard_rows.append((shard_name, rows))
        self._length += rows
        if self._length > MAX_ROWS:
            raise DataError(f"{shard_name} brings the rows over the limit of 2**62. Leave it out.")
        if not self._columns and not rows:
            self._empty_segments.append(segments[0])
            return
        if not self._columns:
            self._first_name = shard_name
            by_file = self._open_options.row_per_file and shard_name != IN_MEMORY
            self.ragged = {
                name
                for name in fields
                if by_file and self._pads(name) and fields[name][0].row_format.shape
            }
            self._columns = {
                name: _SegmentList(name, self._file_number, by_file, self._common)
                for name in fields
            }
            for segment in self._empty_segments:
                self._add_empty(segment)
        if not rows:  # np.save of an empty list gives float64 (0,), whatever the others hold
            self._add_empty(segments[0])
            return
        if fields.keys() != self._columns.keys():
            raise DataError(
                f"{shard_name} has the fields {list(fields)[:30]}, but {self._first_name} has "
                f"{list(self._columns)[:30]}. Pass fields= to pick those that they share, or open "
                "them separately."
            )
        for name, column in self._columns.items():
            for segment in fields[name]:
                (column.add_row if name in self.ragged else column.add)(shard_name, segment)

    def _add_empty(self, segment: Segment) -> None:
        for column in self._columns.values():
            column.append(segment, 0)

    def columns(self, files: FileSet, spec: str) -> dict[str, StridedColumn]:
        if not self._columns:
            where = self.shard_rows[0][0] if len(self.shard_rows) == 1 else spec
            raise DataError(f"{where} is empty: it has no rows. Write it again with data in it.")
        return {name: column.finished(files) for name, column in self._columns.items()}


class _SegmentList:
    def __init__(self, name: str, file_number: FileNumber, by_file: bool, common: Common) -> None:
        self._name, self._by_file = name, by_file
        self._file_number, self._common = file_number, common
        self._empty: RowFormat | None = None
        self._is_ragged = False
        self._field: Field | None = None
        self._first_name = ""
        self._formats: dict[RowFormat, int] = {}
        self._table = array("q")  # file, offset, stride, rows, format

    def add(self, shard_name: str, segment: Segment) -> None:
        if not segment.rows:
            return
        row_format = self._formats.get(segment.row_format)
        if row_format is None:
            self._widen_field(shard_name, segment.row_format.field())
            row_format = self._formats[segment.row_format] = len(self._formats)
        self.append(segment, row_format)

    def add_row(self, shard_name: str, segment: Segment) -> None:
        """The one row's first axis becomes the row axis."""
        if segment.rows != 1 or not segment.row_format.shape or shard_name == IN_MEMORY:
            raise DataError(
                f"{shard_name} has no sequence in field {self._name!r}, as the files before it "
                "have. Save it as an array with one axis or more, or leave it out."
            )
        length = segment.row_format.shape[0]
        row_format = segment.row_format._replace(shape=segment.row_format.shape[1:])
        self._is_ragged, self._empty = True, self._empty or row_format
        if length:
            values = Segment(segment.storage, segment.offset, row_format.nbytes, length, row_format)
            self.add(shard_name, values)
        else:
            self.append(segment._replace(rows=0), 0)

    def append(self, segment: Segment, row_format: int) -> None:
        file = self._file_number(segment.storage)
        self._table.extend((file, segment.offset, segment.stride, segment.rows, row_format))

    def _widen_field(self, shard_name: str, field: Field) -> None:
        if self._field is None:
            self._field, self._first_name = field, shard_name
        elif common := self._common(self._field, field):
            self._field = common
        else:
            other = "an earlier array in it" if shard_name == self._first_name else self._first_name
            ours = self._field
            fix = "Rows must agree in dtype and shape: convert it, or leave it out."
            if self._is_ragged:
                field, ours = (RaggedField.shape_of(one) for one in (field, ours))
                fix = "Only a row's first axis is padded: convert or transpose it, or leave it out."
            elif self._by_file and _differ_in_length(field, ours):
                fix = "To pad each batch to its longest row, pass pad_value=0, or another value."
            raise DataError(
                f"{shard_name} has rows of {field} in field {self._name!r}, but {other} has "
                f"{ours}. {fix}"
            )

    def finished(self, files: FileSet) -> StridedColumn:
        if self._field is None and self._empty:  # every row has the length 0
            self._field, self._formats = self._empty.field(), {self._empty: 0}
        assert self._field is not None
        table = np.array(self._table, np.int64).reshape(-1, 5)
        segments, format_of = table[:, :3].copy(), table[:, 4].copy()
        return StridedColumn(
            self._field, files, starts_of(table[:, 3]), segments, [*self._formats], format_of
        )


def _common_offsets(one: Field, other: Field) -> Field | None:
    """Writers pick the width of offsets shard by shard, and users never see it."""
    are_integers = {one.dtype.kind, other.dtype.kind} <= {"i", "u"} and one.shape == other.shape
    return common_field(one, other) or (
        Field(np.dtype(np.int64), one.shape) if are_integers else None
    )


def _differ_in_length(one: Field, other: Field) -> bool:
    if not (one.shape and other.shape) or one.shape[0] == other.shape[0]:
        return False
    return one.shape[1:] == other.shape[1:] or 0 in (one.shape[0], other.shape[0])
