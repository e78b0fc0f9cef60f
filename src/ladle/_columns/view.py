"""A view's field as a column, so that datasets can be joined by row."""

from ladle._arrays import Array, Index, starts_of
from ladle._columns.column import Boundaries, ByteRanges, Chunking, Column, ReadContext
from ladle._columns.column_set import ColumnSet
from ladle._columns.spans import Spans
from ladle._columns.strided import StridedColumn
from ladle._fused.ops import FusedOps
from ladle._native import locate
from ladle._rowmaps import RowMap, Runs, digest_of, is_scattered, runs_of, starts_in_view


class ViewColumn(Column):
    def __init__(self, inner: Column, rows: RowMap) -> None:
        self._inner, self._rows = inner, rows
        self.field, self.length, self.traits = inner.field, len(rows), inner.traits
        self.lengths = inner.lengths and ViewColumn(inner.lengths, rows)
        self.pairing = "in order" if inner.pairing else None

    def _context(self, context: ReadContext) -> ReadContext:
        """Shared, so that a wrapped dataset is still asked once for all of a row's fields."""
        rows = self._rows
        return context.shared(
            id(rows), lambda: context.for_rows(rows(context.index), context.seeds)
        )

    def read(self, context: ReadContext) -> Array:
        return self._inner.read(self._context(context))

    def read_fused(self, context: ReadContext, ops: FusedOps) -> Array | None:
        return self._inner.read_fused(self._context(context), ops)

    def stored_rows(self, context: ReadContext) -> tuple[StridedColumn, Index, Index] | None:
        return self._inner.stored_rows(self._context(context))

    def byte_ranges(self, rows: Runs) -> ByteRanges:
        return self._inner.byte_ranges(runs_of(self._rows, rows))

    def paths_of(self, index: Index) -> list[str]:
        return self._inner.paths_of(self._rows(index))

    def spans(self, index: Index) -> Spans:
        return self._inner.spans(self._rows(index))

    def stored_bytes(self, index: Index, limit: int) -> list[bytes]:
        found, view = self._inner.stored_bytes(self._rows(index), limit), digest_of(self._rows)
        return [one and view + one for one in found]

    def chunking(self) -> Chunking | None:
        if (inner := self._inner.chunking()) is None or inner.starts is None:
            return inner
        rows = self._rows
        return inner._replace(
            starts=None if is_scattered(rows) else starts_in_view(inner.starts, rows)
        )


def view_column(column: Column, rows: RowMap) -> Column:
    is_whole = isinstance(rows, Runs) and len(rows.firsts) == 1 and len(rows) == column.length
    return column if is_whole else ViewColumn(column, rows)


def view_boundaries(columns: ColumnSet, rows: RowMap) -> list[Boundaries]:
    runs, found = runs_of(rows, Runs([0], [len(rows)])), []
    for one in columns.boundaries():
        firsts, lengths = runs.cut(one.starts)
        if (
            len(firsts) != len(one.paths)
            or (firsts != one.starts[:-1]).any()
            or len(rows) != len(columns)
        ):
            paths = [one.paths[number] for number in locate(one.starts, firsts).tolist()]
            one = Boundaries(paths, starts_of(lengths))
        found.append(one)
    return found
