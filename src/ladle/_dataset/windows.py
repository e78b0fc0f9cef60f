"""Sliding windows over consecutive rows."""

import numpy as np

from ladle._arrays import Batch, Index, PathFilter
from ladle._columns.column import Boundaries, ReadContext, Source, expect
from ladle._columns.fields import Field
from ladle._columns.fused_ops import apply_all_ops
from ladle._dataset.arrays import ArraySource
from ladle._dataset.columns import Column
from ladle._errors import count_text
from ladle._rowmaps import (
    RowMap,
    Runs,
    is_scattered,
    locate,
    runs_of,
    share_in_runs,
    starts_of,
)
from ladle._storage.ranges import ranges_of

_SCANNED_ROWS = 2**18


def windows_source(source: Source, rows: RowMap, length: int, stride: int) -> Source:
    if ragged := [name for name, field in source.fields.items() if field._is_ragged]:
        raise ValueError(
            f"The rows of {ragged[0]!r} differ in length, so they make no windows. For windows "
            "within each file, open the files without row_per_file and pad_value."
        )
    # Finding the stretches of a computed view takes a look at every row, so a sample goes first.
    is_large = len(rows) > _SCANNED_ROWS and not isinstance(rows, Runs)
    if is_large and is_scattered(rows) and share_in_runs(rows, length) < 0.005:
        raise _scattered("hardly any", len(rows))
    ends = np.unique(np.concatenate([partition.starts for partition in source.boundaries()]))
    firsts, sizes = runs_of(rows, Runs([0], [len(rows)])).cut(ends)
    longest, covered = int(sizes.max(initial=0)), int(sizes[sizes >= length].sum())
    # A shuffle leaves a few neighbours together by chance, and those are no dataset.
    if covered and covered * 100 < len(rows) and is_scattered(rows):
        raise _scattered(f"only {covered:,}", len(rows))
    if length > longest:
        raise ValueError(
            f"No window of {count_text(length, 'row')} fits: windows cross no file's end and no "
            f"gap in a view, and the longest stretch here has {longest:,}. Take shorter windows, "
            "or take them before splitting or sampling."
        )
    stride = min(stride, longest)
    firsts, sizes = firsts[sizes >= length], sizes[sizes >= length]
    starts = starts_of((sizes - length) // stride + 1)
    if isinstance(source, ArraySource) and all(c.is_contiguous for c in source.columns.values()):
        columns = {
            name: windowed(column, firsts, starts, length, stride)
            for name, column in source.columns.items()
        }
        return ArraySource(source.files, columns, source.traits.classes)
    return _RowByRow(source, firsts, starts, length, stride)


def _scattered(covered: str, rows: int) -> ValueError:
    return ValueError(
        f"The rows of this view lie scattered, as after a split by row, so {covered} of {rows:,} "
        'would be in a window. Take windows before splitting, split with by="file", or select '
        "slices."
    )


def windowed(column: Column, firsts: Index, starts: Index, length: int, stride: int) -> Column:
    """A column whose rows are longer, and may overlap. Each stretch lies in one segment."""
    found = locate(column.starts, firsts)
    segments = ranges_of(firsts, column.starts, column.segments, 0)[:, :3].copy()
    segments[:, 2] = column.segments[found, 2] * stride
    forms = tuple(form._replace(shape=(length, *form.shape)) for form in column.forms)
    field = Field(column.field.dtype, (length, *column.field.shape))
    return Column(field, starts, segments, forms, column.form_of[found])


class _RowByRow:
    """Windows over rows that are no one range of bytes: computed, or a part of each record."""

    def __init__(
        self, inner: Source, firsts: Index, starts: Index, length: int, stride: int
    ) -> None:
        self._inner, self._firsts, self._starts = inner, firsts, starts
        self._length, self._stride = length, stride
        self.fields = {n: Field(one.dtype, (length, *one.shape)) for n, one in inner.fields.items()}
        self.traits = inner.traits

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _first_rows(self, index: Index) -> Index:
        stretch = locate(self._starts, index)
        return self._firsts[stretch] + (index - self._starts[stretch]) * self._stride

    def read(self, index: Index, reading: ReadContext) -> Batch:
        steps = np.arange(self._length)
        rows = (self._first_rows(index)[:, None] + steps).reshape(-1)
        seeds = None if reading.seeds is None else (reading.seeds[:, None] ^ steps).reshape(-1)
        flat = self._inner.read(rows, reading._replace(seeds=seeds, field_ops={}))
        batch = {n: one.reshape(len(index), *self.fields[n].shape) for n, one in flat.items()}
        return apply_all_ops(batch, reading.field_ops, reading.allocate)

    def expect(self, rows: Runs, wanted: bool) -> bool:
        firsts, counts = rows.cut(self._starts)
        theirs = Runs(self._first_rows(firsts), (counts - 1) * self._stride + self._length)
        return expect(self._inner, theirs, wanted)

    def boundaries(self) -> list[Boundaries]:
        return [
            Boundaries([paths[n] for n in locate(starts, self._firsts).tolist()], self._starts)
            for paths, starts, _ in self._inner.boundaries()
        ]

    def check(self, also: PathFilter | None = None) -> None:
        self._inner.check(also)
