"""Sliding windows over consecutive rows."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from ladle._arrays import Array, Index, starts_of
from ladle._columns.column import Boundaries, ByteRanges, Chunking, Column, ReadContext
from ladle._columns.column_set import ColumnSet
from ladle._columns.spans import Spans
from ladle._columns.stored_bytes import number_bytes
from ladle._columns.strided import StridedColumn
from ladle._errors import count_text
from ladle._native import locate
from ladle._rowmaps import RowMap, Runs, is_scattered, runs_of, share_in_runs, starts_in_view

_SCANNED_ROWS, _MAX_RUNS = 2**18, 2**28


@dataclass(frozen=True, eq=False)
class Windows:
    """Run r of consecutive rows begins at row firsts[r], and has the windows from starts[r] on."""

    firsts: Index
    starts: Index
    length: int
    stride: int

    def first_rows(self, index: Index) -> Index:
        run = locate(self.starts, index)
        return self.firsts[run] + (index - self.starts[run]) * self.stride

    def context_of_rows(self, context: ReadContext) -> ReadContext:
        steps = np.arange(self.length)
        seeds = None if context.seeds is None else (context.seeds[:, None] ^ steps).reshape(-1)
        rows = context.for_rows((self.first_rows(context.index)[:, None] + steps).ravel(), seeds)
        rows.is_single_row = False
        return rows

    def of(self, column: Column) -> Column:
        """The column whose rows are these windows of another's."""
        counts = np.diff(self.starts)
        if (
            isinstance(column, StridedColumn)
            and column.is_contiguous
            and self.length
            and counts.any()
        ):
            firsts, counts = self.firsts[counts > 0], counts[counts > 0]
            lasts = firsts + (counts - 1) * self.stride + self.length - 1
            if (locate(column.starts, firsts) == locate(column.starts, lasts)).all():
                return column.windows(firsts, starts_of(counts), self.length, self.stride)
        return WindowColumn(column, self)

    def boundaries(self, inner: ColumnSet) -> list[Boundaries]:
        return [
            Boundaries([paths[n] for n in locate(starts, self.firsts).tolist()], self.starts)
            for paths, starts, _ in inner.boundaries()
        ]


class WindowColumn(Column):
    """Windows that are read row by row, since they are not one range of bytes."""

    def __init__(self, inner: Column, windows: Windows) -> None:
        self._inner, self._windows = inner, windows
        self.field = replace(inner.field, shape=(windows.length, *inner.field.shape))
        self.length, self.traits = int(windows.starts[-1]), inner.traits

    def read(self, context: ReadContext) -> Array:
        rows = context.shared(self._windows, lambda: self._windows.context_of_rows(context))
        return self._inner.read(rows).reshape(len(context.index), *self.field.shape)

    def byte_ranges(self, rows: Runs) -> ByteRanges:
        windows = self._windows
        firsts, counts = rows.cut(windows.starts)
        lengths = (counts - 1) * windows.stride + windows.length
        return self._inner.byte_ranges(Runs(windows.first_rows(firsts), lengths))

    def spans(self, index: Index) -> Spans:
        """The inner rows may overlap too, which shows at a window's two ends."""
        firsts, length = self._windows.first_rows(index), self._windows.length
        ends = [self._inner.spans(rows) for rows in (firsts, firsts + length - 1)]
        return Spans.concat([Spans.within(self._inner, firsts, length), *ends])

    def stored_bytes(self, index: Index, limit: int) -> list[bytes]:
        """Those of each window's first row."""
        found = self._inner.stored_bytes(self._windows.first_rows(index), limit)
        return [one and number_bytes(self._windows.length) + one for one in found]

    def chunking(self) -> Chunking | None:
        if (inner := self._inner.chunking()) is None or inner.starts is None:
            return inner
        stride = self._windows.stride
        covered = Runs(self._windows.firsts, np.diff(self._windows.starts) * stride)
        starts = np.unique(-(-starts_in_view(inner.starts, covered) // stride))
        return Chunking(starts, inner.row_bytes * stride)


def window_columns(columns: ColumnSet, rows: RowMap, length: int, stride: int) -> ColumnSet:
    if ragged := [name for name, field in columns.fields.items() if field._is_ragged]:
        raise ValueError(
            f"The rows of {ragged[0]!r} differ in length, so they cannot form windows. For windows "
            "within each file, open the files without row_per_file and pad_value."
        )
    # Finding the runs of a shuffled view visits every row, so a sample is checked first.
    is_large = len(rows) > _SCANNED_ROWS and not isinstance(rows, Runs)
    if is_large and is_scattered(rows) and share_in_runs(rows, length) < 0.005:
        raise _scattered("hardly any", len(rows))
    if is_large and (1 - share_in_runs(rows, 2)) * len(rows) > _MAX_RUNS:
        raise _scattered("only some", len(rows))
    ends = np.unique(np.concatenate([one.starts for one in columns.boundaries()]))
    firsts, sizes = runs_of(rows, Runs([0], [len(rows)])).cut(ends)
    longest, covered = int(sizes.max(initial=0)), int(sizes[sizes >= length].sum())
    # A shuffle leaves a few rows consecutive by chance. Windows of only those would mislead.
    if covered and covered * 100 < len(rows) and is_scattered(rows):
        raise _scattered(f"only {covered:,}", len(rows))
    if length > longest:
        raise ValueError(
            f"No window of {count_text(length, 'row')} fits: windows cross no file's end and no "
            f"gap in a view, and the longest run of rows has {longest:,}. Take shorter windows, "
            "or take them before splitting or sampling, or select slices."
        )
    stride = min(stride, longest)
    firsts, sizes = firsts[sizes >= length], sizes[sizes >= length]
    starts = starts_of((sizes - length) // stride + 1)
    windows = Windows(firsts, starts, length, stride)
    windowed = {name: windows.of(column) for name, column in columns.by_name.items()}
    return ColumnSet(windowed, columns.classes, functools.partial(windows.boundaries, columns))


def _scattered(covered: str, rows: int) -> ValueError:
    return ValueError(
        f"The rows of this view are scattered, as after a split by row, so {covered} of {rows:,} "
        'would be in a window. Split with by="file", select slices, or take windows that do not '
        "overlap before splitting."
    )
