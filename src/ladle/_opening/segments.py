"""Collects arrays' rows as segments of one strided column, and checks that they agree."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ladle._arrays import starts_of
from ladle._columns.strided import RowFormat, StridedColumn
from ladle._errors import DataError, argument
from ladle._fields import Field, RaggedField, common_field
from ladle._formats.format import OpenOptions
from ladle._formats.layouts import ArrayLayout
from ladle._storage.cache import HEADER_BYTES
from ladle._storage.files import FileSet, Storage
from ladle._storage.unpack import CachedArray

IN_MEMORY = "the array passed to ladle.open"

FileNumber = Callable[[Storage], int]
Common = Callable[[Field, Field], Field | None]


class Segment(NamedTuple):
    """Rows at regular offsets."""

    storage: Storage
    offset: int
    stride: int
    rows: int
    row_format: RowFormat


def segment_of(
    file: Storage | None, array: ArrayLayout, options: OpenOptions, member: str | None = None
) -> Segment:
    storage = file if array.source is None else array.source
    assert storage is not None
    # With row_per_file an array is read whole, so it can be transposed then.
    is_read_transposed = array.transposed and options.shape_is_whole
    row_format = RowFormat(array.dtype, array.shape, None, is_read_transposed, None, array.cast)
    row_format = row_format.with_strides(array.strides)
    rows, stride = 1, row_format.nbytes
    if not options.row_per_file:
        rows, (stride, row_format) = array.rows, row_format.split()
    fortran_shape = array.shape if array.transposed and not is_read_transposed else None
    if not array.nbytes or not (array.deflated or fortran_shape):
        return Segment(storage, array.offset, stride, rows, row_format)
    assert not isinstance(storage, np.ndarray | CachedArray)
    cached = CachedArray(storage, member, array.offset, array.nbytes, array.deflated, fortran_shape)
    return Segment(cached, HEADER_BYTES, stride, rows, row_format)


def common_offsets(one: Field, other: Field) -> Field | None:
    """Writers pick the width of offsets shard by shard, and users never see it."""
    are_integers = {one.dtype.kind, other.dtype.kind} <= {"i", "u"} and one.shape == other.shape
    return common_field(one, other) or (
        Field(np.dtype(np.int64), one.shape) if are_integers else None
    )


def disagreement(
    name: str, shard: str, field: Field, first: str, ours: Field, fix: str
) -> DataError:
    other = "an earlier array in it" if shard == first else first
    fix = fix or "Rows must agree in dtype and shape: convert it, or leave it out."
    return DataError(
        f"{shard} has rows of {field} in field {name!r}, but {other} has {ours}. {fix}"
    )


class SegmentList:
    def __init__(self, name: str, file_number: FileNumber, by_file: bool, common: Common) -> None:
        self._name, self._by_file = name, by_file
        self._file_number, self._common = file_number, common
        self._empty: RowFormat | None = None
        self._is_ragged = False
        self._field: Field | None = None
        self.first_name = ""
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
        stride, row_format = segment.row_format.split()
        self._is_ragged, values = True, Segment(*segment[:2], stride, length, row_format)
        if length:
            self.add(shard_name, values)
        else:
            self.add_empty(values)

    def add_empty(self, segment: Segment) -> None:
        """It gives the field only if no other segment has rows."""
        self._empty = self._empty or segment.row_format
        self.append(segment, 0)

    @property
    def has_rows(self) -> bool:
        return self._field is not None

    def append(self, segment: Segment, row_format: int) -> None:
        file = self._file_number(segment.storage)
        self._table.extend((file, segment.offset, segment.stride, segment.rows, row_format))

    def last_entry(self) -> bytes:
        return self._table[-5:].tobytes()

    def repeat(self, first_file: int, entries: list[bytes]) -> None:
        """Adds segments that differ from earlier `last_entry`s only in their files."""
        table = array("q", b"".join(entries))
        table[::5] = array("q", range(first_file, first_file + len(entries)))
        self._table += table

    def _widen_field(self, shard_name: str, field: Field) -> None:
        if self._field is None:
            self._field, self.first_name = field, shard_name
        elif common := self._common(self._field, field):
            self._field = common
        else:
            ours, fix = self._field, ""
            if self._is_ragged:
                field, ours = (RaggedField.shape_of(one) for one in (field, ours))
                fix = "Only a row's first axis is padded: convert or transpose it, or leave it out."
            elif self._by_file and _differ_in_length(field, ours):
                fix = f"To pad each batch to its longest row, pass {argument('pad_value', 0)}."
            raise disagreement(self._name, shard_name, field, self.first_name, ours, fix)

    def finished(self, files: FileSet) -> StridedColumn:
        if self._field is None and self._empty:
            self._field, self._formats = self._empty.field(), {self._empty: 0}
        assert self._field is not None
        table = np.frombuffer(self._table, np.int64).reshape(-1, 5)
        segments, format_of = table[:, :3].copy(), table[:, 4].copy()
        return StridedColumn(
            self._field, files, starts_of(table[:, 3]), segments, [*self._formats], format_of
        )


def _differ_in_length(one: Field, other: Field) -> bool:
    if not (one.shape and other.shape) or one.shape[0] == other.shape[0]:
        return False
    return one.shape[1:] == other.shape[1:] or 0 in (one.shape[0], other.shape[0])
