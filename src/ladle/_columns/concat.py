"""Concatenation of columns."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ladle._arrays import Array, Index, groups, join_starts, starts_of
from ladle._columns.column import (
    Boundaries,
    ByteRanges,
    Chunking,
    Column,
    ReadContext,
    Traits,
    file_count,
    read_now,
)
from ladle._columns.column_set import ColumnSet
from ladle._columns.spans import Spans
from ladle._columns.strided import StridedColumn
from ladle._errors import DataError
from ladle._fields import Classes, Field, RaggedField, field_bytes, widest_field
from ladle._fused.ops import FusedOps
from ladle._fused.resampling import SIZE_ADVICE, Resampling
from ladle._native import locate
from ladle._rowmaps import Runs
from ladle._storage.files import FileSet

_PLAIN_CHUNK_BYTES = 2**18  # for a part that is not compressed, beside others that are


class ConcatColumn(Column):
    """For columns that cannot be merged, such as images followed by arrays."""

    def __init__(self, parts: Sequence[Column]) -> None:
        self._parts, self._starts = parts, starts_of([part.length for part in parts])
        self.field = widest_field([part.field for part in parts])
        self.length, self.traits = int(self._starts[-1]), Traits.union(parts)
        if lengths := [part.lengths for part in parts if part.lengths]:
            self.lengths = ConcatColumn(lengths)
        self.pairing = "in order" if all(part.pairing for part in parts) else None

    def _split(self, context: ReadContext) -> Iterator[tuple[Column, Index, ReadContext]]:
        for part, slots in groups(locate(self._starts, context.index)):
            first, end = self._starts[part : part + 2].tolist()
            # Shared, so that a wrapped part is still asked once for all of a row's fields.
            inner = context.shared((first, end), functools.partial(_part, context, slots, first))
            yield self._parts[part], slots, inner

    def read(self, context: ReadContext) -> Array:
        found = [(slots, part.read(inner)) for part, slots, inner in self._split(context)]
        if self.field._is_unsized and context.is_single_row:
            return found[0][1]
        for _, values in found if self.field._is_unsized else ():
            self._check_size(values, self.field)
        if isinstance(self.field, RaggedField):
            out = context.padded(self.field, max((one.shape[1] for _, one in found), default=0))
        else:
            out = context.empty(self.field)
        for slots, values in found:
            place = (slots, *map(slice, values.shape[1:2]))
            context.after_fill(functools.partial(out.__setitem__, place, values))
        return out

    def read_fused(self, context: ReadContext, ops: FusedOps) -> Array | None:
        if not isinstance(ops.first, Resampling):
            return None
        out = context.empty(ops.stored)
        for part, slots, inner in self._split(context):
            rows = slots if ops.first.rows is None else ops.first.rows[slots]
            own = FusedOps(ops.stored, ops.stored, first=ops.first._replace(rows=rows))
            if (values := part.read_fused(inner, own)) is None:
                values = own.apply(
                    read_now(part, inner.index, inner.readers, inner.seeds), np.empty
                )
            out[slots] = values
        return ops._replace(first=None).apply(out, context.allocate)

    @staticmethod
    def _check_size(values: Array, field: Field) -> None:
        if values.shape[1:] != field.shape:
            raise DataError(
                f"One of the joined datasets has images of {values.shape[1:]}, but the first has "
                f"{field.shape}. {SIZE_ADVICE}"
            )

    def byte_ranges(self, rows: Runs) -> ByteRanges:
        firsts, lengths = rows.cut(self._starts)
        for part, slots in groups(locate(self._starts, firsts)):
            inner = Runs(firsts[slots] - self._starts[part], lengths[slots])
            yield from self._parts[part].byte_ranges(inner)

    def paths_of(self, index: Index) -> list[str]:
        paths = np.empty(len(index), object)
        for part, slots, inner in self._split(ReadContext(index)):
            paths[slots] = part.paths_of(inner.index)
        return list(paths)

    def spans(self, index: Index) -> Spans:
        each = self._split(ReadContext(index))
        return Spans.concat([part.spans(inner.index).at(slots) for part, slots, inner in each])

    def stored_bytes(self, index: Index, limit: int) -> list[bytes]:
        found = np.empty(len(index), object)
        for part, slots, inner in self._split(ReadContext(index)):
            found[slots] = np.fromiter(part.stored_bytes(inner.index, limit), object)
        return list(found)

    def chunking(self) -> Chunking | None:
        each = [part.chunking() for part in self._parts]
        if not (known := [one for one in each if one]):
            return None
        row_bytes = max(
            field_bytes(self.field) if None in each else 1, *(c.row_bytes for c in known)
        )
        starts, step = [], max(_PLAIN_CHUNK_BYTES // row_bytes, 1)
        for part, one in zip(self._parts, each, strict=True):
            own = one.starts if one else np.append(np.arange(0, part.length, step), part.length)
            if own is None:
                return Chunking(None, row_bytes)
            starts.append(own)
        return Chunking(join_starts(starts), row_bytes)


def _part(context: ReadContext, slots: Index, first: int) -> ReadContext:
    seeds = None if context.seeds is None else context.seeds[slots]
    return context.for_rows(context.index[slots] - first, seeds)


class Concatenator:
    """Remembers its results, so that what columns shared before, they still share after."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def files(self, sets: Sequence[FileSet]) -> Any:
        return self._once(FileSet.concat, sets)

    def columns(self, columns: Sequence[Column]) -> Any:
        return self._once(self._concat, columns)

    def _once(self, concat: Callable[[Any], Any], parts: Sequence[object]) -> Any:
        if (key := tuple(parts)) not in self._results:
            self._results[key] = concat(parts)
        return self._results[key]

    def _concat(self, columns: Sequence[Column]) -> Column:
        # A read costs Python time per part, so neighbours of the same kind become one part.
        runs = [
            list(run) for _, run in itertools.groupby(columns, lambda c: c.merge_key or object())
        ]
        parts = [run[0].merge(run, self) if len(run) > 1 else run[0] for run in runs]
        return parts[0] if len(parts) == 1 else ConcatColumn(parts)


def concat_columns(sets: Sequence[ColumnSet], classes: Classes | None) -> ColumnSet:
    """Their fields must agree."""
    parts = [part for one in sets for part in one.parts or [one]]  # flattens nested calls
    concatenator = Concatenator()
    by_name = {n: concatenator.columns([part.by_name[n] for part in parts]) for n in sets[0].fields}
    columns = (column for part in parts for column in part.by_name.values())
    if all(isinstance(column, StridedColumn) and not column.file_rows for column in columns):
        return ColumnSet(by_name, classes)
    joined = ColumnSet(by_name, classes, functools.partial(_joined_boundaries, parts))
    joined.parts = parts
    if len(items := [part.items for part in parts if part.items]) == len(parts):
        joined.items = concatenator.columns(items)
    return joined


def _joined_boundaries(parts: Sequence[ColumnSet]) -> list[Boundaries]:
    # The field with the most files says which file a row is in, and it may differ between parts.
    each = [sorted(part.boundaries(), key=file_count, reverse=True) for part in parts]
    joined = []
    for rank in range(max(map(len, each))):
        picked = [ranked[min(rank, len(ranked) - 1)] for ranked in each]
        joined.append(Boundaries.concat(picked))
    return joined
