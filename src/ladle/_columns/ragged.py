"""Columns for variable-length rows, which are padded to the longest in each read."""

from collections.abc import Callable, Sequence

import numpy as np

from ladle._arrays import Array, Index, join_starts
from ladle._columns.column import Boundaries, ByteRanges, Column, ReadContext, read_now
from ladle._columns.concat import Concatenator
from ladle._columns.fields import Field, RaggedField, field_bytes
from ladle._columns.strided import StridedColumn
from ladle._errors import DataError
from ladle._native import locate
from ladle._rowmaps import Runs
from ladle._storage.files import FileSet
from ladle._storage.reader import Reader, row_ranges

BOUNDS = Field(np.dtype(np.int64), (2,))


class LengthColumn(Column):
    """Row i has the values from bounds[i][0] up to bounds[i][1], counted within its shard.

    Shard s is segment s of `bounds`, and has the values from shards[s] up to shards[s + 1].
    """

    field, merge_key = Field(np.dtype(np.int64), ()), "lengths"

    def __init__(self, bounds: StridedColumn, shards: Index) -> None:
        self.bounds, self._shards = bounds, shards
        self.length, self.traits = bounds.length, bounds.traits

    def read(self, context: ReadContext) -> Array:
        return self.shared_extents(context)[1]

    def shared_extents(self, context: ReadContext) -> tuple[Index, Index]:
        return context.shared(self, lambda: self.extents(context.index, context.reader_of))

    def extents(
        self, index: Index, reader_of: Callable[[FileSet], Reader] = FileSet.reader
    ) -> tuple[Index, Index]:
        """Each row's first value, counted through all the shards, and its length."""
        bounds, shards = self.bounds, self._shards
        begins, ends = read_now(bounds, index, reader_of).astype(np.int64, copy=False).T
        shard = locate(bounds.starts, index)
        wrong = (begins < 0) | (ends < begins) | (ends > shards[shard + 1] - shards[shard])
        if wrong.any():
            at = int(wrong.argmax())
            path = bounds.files.paths[bounds.segments[shard[at], 0]] or "The array of offsets"
            raise DataError(
                f"{path} gives its row {index[at] - bounds.starts[shard[at]]:,} the values from "
                f"{begins[at]:,} to {ends[at]:,}. Offsets must never decrease, and must stay "
                "within the values. Write them again, as int64 if they overflowed."
            )
        return shards[shard] + begins, ends - begins

    def byte_ranges(self, rows: Runs) -> ByteRanges:
        return self.bounds.byte_ranges(rows)

    def boundaries(self) -> list[Boundaries]:
        return self.bounds.boundaries()

    def merge(self, columns: Sequence["LengthColumn"], concatenator: Concatenator) -> Column:
        each = [column.bounds for column in columns]
        field = BOUNDS if len({one.field for one in each}) > 1 else None
        shards = join_starts([column._shards for column in columns])
        return LengthColumn(self.bounds.merge(each, concatenator, field), shards)


class RaggedColumn(Column):
    """`values` has all rows' values end to end. Its segment s begins with the row starts[s]."""

    field: RaggedField
    merge_key = "ragged"

    def __init__(
        self, field: RaggedField, values: StridedColumn, lengths: LengthColumn, starts: Index
    ) -> None:
        self.field, self.values, self.lengths, self._starts = field, values, lengths, starts
        self.length, self.traits = lengths.length, values.traits
        self._is_copied = values.is_plain and values.is_contiguous  # so a row is one byte range

    def read(self, context: ReadContext) -> Array:
        (firsts, lengths), values = self.lengths.shared_extents(context), self.values
        longest = int(lengths.max(initial=0))
        out = context.empty(Field(self.field.dtype, (longest, *values.field.shape)))
        if any(self.field._pad):
            out[...] = np.frombuffer(self.field._pad, out.dtype)[0]
        else:
            out.reshape(-1).view(np.uint8).fill(0)
        if self._is_copied:
            slots = np.flatnonzero(lengths)
            ranges = row_ranges(firsts[slots], values.starts, values.segments, 0)
            ranges[:, 2] = lengths[slots] * field_bytes(values.field)
            ranges[:, 3] = slots * (out.nbytes // max(len(out), 1))
            context.reader_of(values.files).copy(ranges, out)
        else:
            index = Runs(firsts, lengths)(np.arange(lengths.sum()))
            out[np.arange(longest) < lengths[:, None]] = read_now(values, index, context.reader_of)
        return out

    def byte_ranges(self, rows: Runs) -> ByteRanges:
        firsts, counts = rows.cut(self.lengths.bounds.starts)
        begins, _ = self.lengths.extents(firsts)
        lasts, lengths = self.lengths.extents(firsts + counts - 1)
        return self.values.byte_ranges(Runs(begins, lasts + lengths - begins))

    def boundaries(self) -> list[Boundaries]:
        return [one._replace(starts=self._starts) for one in self.values.boundaries()]

    def merge(self, columns: Sequence["RaggedColumn"], concatenator: Concatenator) -> Column:
        values = concatenator.columns([column.values for column in columns])
        lengths = concatenator.columns([column.lengths for column in columns])
        return RaggedColumn(self.field, values, lengths, join_starts([c._starts for c in columns]))
