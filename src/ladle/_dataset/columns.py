"""One field of an array source: where each of its rows lies, and in what form."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ladle._arrays import Array, DType, Index, Shape
from ladle._columns.fields import Field
from ladle._rowmaps import Runs, locate, starts_of
from ladle._storage.ranges import Ranges, ranges_of


class RowFormat(NamedTuple):
    """How a row is stored."""

    dtype: DType
    shape: Shape
    name: str | None = None  # the part of a structured dtype that is wanted
    fortran: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def field(self) -> Field:
        dtype = self.dtype if self.name is None else self.dtype[self.name]
        return Field(dtype.base.newbyteorder("="), self.shape + dtype.shape)

    def decode(self, stored: Array) -> Array:
        """The field's values, as a view of rows that were copied byte for byte."""
        if self.fortran:
            axes = (0, *range(len(self.shape), 0, -1))
            stored = stored.reshape(len(stored), *self.shape[::-1]).transpose(axes)
        return stored if self.name is None else stored[self.name]


class Column(NamedTuple):
    """Segment s has the rows from starts[s] up to starts[s + 1], stored as forms[form_of[s]]."""

    field: Field
    starts: Index
    segments: Index  # file, offset, stride
    forms: tuple[RowFormat, ...]
    form_of: Index

    @property
    def length(self) -> int:
        return int(self.starts[-1])

    @property
    def is_plain(self) -> bool:
        """Whether a copy of the stored bytes is all that a read takes."""
        return self.forms == (RowFormat(self.field.dtype, self.field.shape),)

    @property
    def is_contiguous(self) -> bool:
        """Whether consecutive rows of a segment are one range of bytes, in C order."""
        sizes = np.array([-1 if form.fortran else form.nbytes for form in self.forms])
        return bool(
            ((self.segments[:, 2] == sizes[self.form_of]) | (np.diff(self.starts) == 0)).all()
        )

    def ranges(self, rows: Runs) -> Ranges:
        """The bytes that hold these rows."""
        firsts, lengths = rows.cut(self.starts)
        found = locate(self.starts, firsts)
        ranges = ranges_of(firsts, self.starts, self.segments, 0)
        last_rows = np.array([form.nbytes for form in self.forms])[self.form_of[found]]
        ranges[:, 2] = (lengths - 1) * self.segments[found, 2] + last_rows
        return ranges

    def renumbered(self, first_file: int) -> "Column":
        return self._replace(segments=self.segments + np.array([first_file, 0, 0]))


def common_field(one: Field, other: Field) -> Field | None:
    """The field that holds the rows of both without changing a value, if they differ only so."""
    if one._is_ragged or other._is_ragged:
        return one if one == other else None
    dtype = _widened(one.dtype, other.dtype)
    return Field(dtype, one.shape) if dtype is not None and one.shape == other.shape else None


def _widened(one: DType, other: DType) -> DType | None:
    if one == other:
        return one
    if one.kind == other.kind and one.kind in "SU":
        return max(one, other, key=lambda dtype: dtype.itemsize)
    if not one.names or one.names != other.names:
        return None
    parts = []
    for name in one.names:
        part = _widened(one[name].base, other[name].base)
        if part is None or one[name].shape != other[name].shape:
            return None
        parts.append((name, part, one[name].shape))
    return np.dtype(parts)


def join_columns(field: Field, columns: Sequence[Column]) -> Column:
    forms = list(dict.fromkeys(form for column in columns for form in column.forms))
    return Column(
        field,
        starts_of(np.concatenate([np.diff(column.starts) for column in columns])),
        np.concatenate([column.segments for column in columns]),
        tuple(forms),
        np.concatenate(
            [np.array([forms.index(form) for form in one.forms])[one.form_of] for one in columns]
        ),
    )
