"""Builds one field's column from layouts other than plain arrays: lists, text, nulls and so on."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Index, starts_of
from ladle._columns.chunked import ChunkedColumn
from ladle._columns.column import Boundaries, Column
from ladle._columns.concat import ConcatColumn
from ladle._columns.library import LibraryArray, LibraryColumn
from ladle._columns.nullable import BitColumn, DictionaryColumn, NullableColumn
from ladle._columns.ragged import LengthColumn, RaggedColumn
from ladle._columns.sparse import SparseColumn
from ladle._columns.strided import StridedColumn
from ladle._columns.strings import StringColumn, ViewBounds
from ladle._columns.windows import Windows
from ladle._errors import DataError, argument
from ladle._fields import Field, common_field, field_bytes, pad_of
from ladle._formats import layouts, sparse
from ladle._formats.format import OpenOptions
from ladle._formats.layouts import ANY_LENGTH, BYTE, ArrayLayout, BitLayout, Meaning
from ladle._opening.chunked import chunked_column
from ladle._opening.padding import Padding
from ladle._opening.segments import (
    IN_MEMORY,
    Common,
    FileNumber,
    SegmentList,
    common_offsets,
    disagreement,
    segment_of,
)
from ladle._opening.unpacking import cache_entries
from ladle._storage.files import FileSet

_ONES = np.full(1, 0xFF, BYTE)
_OBJECT_BYTES = 2**10  # a guess, where only the library knows


class Part(NamedTuple):
    """Some rows of a field. `file` holds the arrays that name no other source."""

    shard: str
    file: Any
    layout: Any
    is_one_row: bool = False
    member: str | None = None  # its name in the file
    meaning: Meaning = Meaning()  # of the whole member

    @property
    def rows(self) -> int:
        return 1 if self.is_one_row else int(self.layout.rows)


def boundaries_of_shards(shard_rows: Sequence[tuple[str, int]]) -> Boundaries:
    paths = ["" if name == IN_MEMORY else name for name, _ in shard_rows]
    return Boundaries(paths, starts_of([rows for _, rows in shard_rows]))


def concatenated(name: str, columns: Sequence[tuple[str, Column]]) -> Column:
    """Each column comes with the name of its first shard."""
    first, field = columns[0][0], columns[0][1].field
    for shard, column in columns:
        if (common := common_field(field, column.field)) is None:
            raise disagreement(name, shard, column.field, first, field, "")
        field = common
    return ConcatColumn([column for _, column in columns]) if columns[1:] else columns[0][1]


class NestedBuilder(NamedTuple):
    name: str
    files: FileSet
    file_number: FileNumber
    padding: Padding

    def column(self, parts: Sequence[Part]) -> Column:
        builders: dict[type, Callable[[Sequence[Part]], Column]] = {
            layouts.ArrayLayout: self._arrays,
            layouts.BitLayout: self._bits,
            layouts.StringLayout: self._strings,
            layouts.ListLayout: self._lists,
            layouts.NullableLayout: self._nullable,
            layouts.DictionaryLayout: self._dictionary,
            layouts.LibraryLayout: self._library,
            layouts.ChunkedLayout: lambda run: chunked_column(self, run, _unpacked),
            layouts.SparseLayout: self._sparse,
        }
        runs = [list(run) for _, run in itertools.groupby(parts, _kind)]
        columns = [(run[0].shard, builders[type(run[0].layout)](run)) for run in runs]
        return concatenated(self.name, columns)

    def _arrays(self, parts: Sequence[Part], common: Common = common_field) -> StridedColumn:
        segments = SegmentList(self.name, self.file_number, False, common)
        for part in parts:
            segments.add(part.shard, segment := segment_of(part.file, part.layout, OpenOptions()))
        if not segments.has_rows:
            segments.add_empty(segment)
        return segments.finished(self.files)

    def _bits(self, parts: Sequence[Part]) -> Column:
        data = _inner(parts, "data")
        first_bits = 8 * _starts(data)[:-1] + [part.layout.first_bit for part in parts]
        return BitColumn(self._arrays(data), _starts(parts), first_bits)

    def _extents(self, parts: Sequence[Part], values: Sequence[Part], unit: int) -> LengthColumn:
        stored, starts = _inner(parts, "bounds"), _starts(parts)
        bounds: Column
        if isinstance(stored[0].layout, ArrayLayout):
            bounds = self._arrays(stored, common_offsets)
        else:
            views = _inner(stored, "views")
            offsets = np.array([part.layout.offset for part in views], np.int64)
            buffers = [part.layout.buffers for part in stored]
            bounds = ViewBounds(self._arrays(views), starts, offsets, buffers)
        return LengthColumn(bounds, starts, _starts(values), _files(parts), unit)

    def _strings(self, parts: Sequence[Part]) -> Column:
        data = _inner(parts, "data")
        field = Field(np.dtype(object), (), _object_bytes=_mean_total(parts))
        extents = self._extents(parts, data, 1)
        return StringColumn(field, self._arrays(data), extents, parts[0].layout.is_text)

    def _lists(self, parts: Sequence[Part]) -> Column:
        self.padding.could_pad.add(self.name)
        each, inner = [part.layout for part in parts], _inner(parts, "values")
        lengths = {one.length for one in each} - {ANY_LENGTH} or {0}
        length = next(iter(lengths)) if len(lengths) == 1 else None
        if length is not None and all(one.as_array for one in each):
            return self._arrays(_inner(parts, "as_array"))
        values = self.column(inner)
        if length is not None and all(one.first is not None for one in each):
            firsts = _starts(inner)[:-1] + [one.first for one in each]
            return Windows(firsts, _starts(parts), length, length).of(values)
        if values.lengths or each[0].bounds is None:
            raise DataError(
                f"The lists in field {self.name!r} differ in size between {parts[0].shard} and the "
                "files after it, on an axis that cannot be padded. Leave it out with "
                f"{argument('fields')}, or write it again."
            )
        value = Field(*each[0].item) if each[0].item else values.field
        if length is not None:
            field = Field(value.dtype, (length, *value.shape), _object_bytes=value._object_bytes)
        elif self.padding.covers(self.name) or parts[0].meaning.pad is not None:
            self._refuse_different_pads(parts)
            field = self.padding.field(self.name, value, _mean_total(parts), parts[0].meaning.pad)
        else:
            odd = next(p for p in parts if p.layout.length not in ({each[0].length} - {None}))
            raise DataError(
                f"The rows of {self.name!r} differ in length ({odd.shard}). To pad each batch to "
                f"its longest row, pass {argument('pad_value', 0)}, or another value. To do "
                f"without that field, pass {argument('fields')}."
            )
        unit = max(field_bytes(value), 1) if each[0].item else 1
        extents = self._extents(parts, inner, unit)
        return RaggedColumn(field, values, extents, extents.starts, counts_bytes=bool(each[0].item))

    def _refuse_different_pads(self, parts: Sequence[Part]) -> None:
        """Saved datasets bring their own pad_value."""
        first = parts[0].meaning.pad
        for part in () if self.padding.covers(self.name) else parts:
            if part.meaning.pad is not None and repr(part.meaning.pad) != repr(first):
                raise DataError(
                    f"{part.shard} pads {self.name!r} with {part.meaning.pad}, but "
                    f"{parts[0].shard} with {first}. Pass {argument('pad_value')} to choose one."
                )

    def _nullable(self, parts: Sequence[Part]) -> Column:
        self.padding.could_pad.add(self.name)
        values = self.column(_inner(parts, "values"))
        if (first := next((part for part in parts if part.layout.valid), None)) is None:
            return values
        fill = None if values.lengths else self.padding.null_fill(self.name, values.field.dtype)
        if fill is layouts.NO_FILL:
            raise DataError(
                f"{first.shard} has a null in row {first.layout.first_null:,} of field "
                f"{self.name!r}, which {values.field.dtype} cannot hold. Pass "
                f"{argument('pad_value')} for what to serve instead, or leave the field out "
                f"with {argument('fields')}."
            )
        valid = [p._replace(layout=p.layout.valid or _all_valid(p.rows)) for p in parts]
        return NullableColumn(values, self._bits(valid), fill)

    def _dictionary(self, parts: Sequence[Part]) -> Column:
        values = _inner(parts, "values")
        distinct = {id(part.layout): part for part in values}
        ends = itertools.pairwise(_starts(list(distinct.values())).tolist())
        extent_of = dict(zip(distinct, ends, strict=True))
        extents = np.array([extent_of[id(part.layout)] for part in values], np.int64)
        codes = self._arrays(_inner(parts, "codes"), common_offsets)
        dictionaries = self.column(list(distinct.values()))
        return DictionaryColumn(codes, dictionaries, _starts(parts), extents, _files(parts))

    def _library(self, parts: Sequence[Part]) -> Column:
        arrays = []
        for shard, file, layout, *_ in parts:
            file = layout.source or file
            number, size = (self.file_number(file), file.size) if file else (0, 0)
            arrays.append(LibraryArray(f"{shard}, field {self.name!r},", number, size, layout))
        dtype, shape = _row_type(parts[0])
        field = Field(dtype.newbyteorder("="), shape, _object_bytes=_OBJECT_BYTES * dtype.hasobject)
        return LibraryColumn(field, self.files, arrays, parts[0].is_one_row)

    def _sparse(self, parts: Sequence[Part]) -> Column:
        (part,) = parts
        indptr, indices, data = (self.column(_inner(parts, name)) for name in sparse.PARTS)
        bounds = Windows(np.zeros(1, np.int64), _starts(parts), 2, 1).of(indptr)
        extents = LengthColumn(bounds, _starts(parts), starts_of([data.length]), _files(parts))
        return SparseColumn(part.layout.width, extents, indices, data)


def _unpacked(column: ChunkedColumn) -> Column:
    """The same rows, from the cache."""
    files, numbers = FileSet(True), dict[int, int]()

    def file_number(storage: Any) -> int:
        if id(storage) not in numbers:
            numbers[id(storage)] = files.add(storage)
        return numbers[id(storage)]

    meaning = Meaning(pad=pad_of(column.field) if column.lengths else None)
    parts = [Part(place, None, layout, meaning=meaning) for place, layout in cache_entries(column)]
    unpacked = NestedBuilder("", files, file_number, Padding(None)).column(parts)
    files.reader()
    return unpacked


def _kind(part: Part) -> Any:
    """Neighbouring parts of the same kind become one column."""
    layout = part.layout
    if isinstance(layout, layouts.ListLayout):
        return type(layout), layout.bounds is None, layout.item
    if isinstance(layout, layouts.SparseLayout):
        return id(layout)
    if isinstance(layout, layouts.StringLayout):
        return type(layout), type(layout.bounds), layout.is_text
    return _row_type(part) if isinstance(layout, layouts.LibraryLayout) else type(layout)


def _row_type(part: Part) -> tuple[Any, ...]:
    return part.layout.dtype, part.layout.shape[not part.is_one_row :]


def _inner(parts: Sequence[Part], name: str) -> list[Part]:
    return [p._replace(layout=getattr(p.layout, name), member=f"{p.member}/{name}") for p in parts]


def _starts(parts: Sequence[Part]) -> Index:
    return starts_of([part.rows for part in parts])


def _files(parts: Sequence[Part]) -> Boundaries:
    shards = itertools.groupby(parts, lambda part: part.shard)
    return boundaries_of_shards([(name, sum(one.rows for one in run)) for name, run in shards])


def _mean_total(parts: Sequence[Part]) -> int:
    return int(-(-sum(part.layout.total for part in parts) // max(_starts(parts)[-1], 1)))


def _all_valid(rows: int) -> BitLayout:
    return BitLayout(rows, ArrayLayout(BYTE, (-(-rows // 8),), 0, strides=(0,), source=_ONES))
