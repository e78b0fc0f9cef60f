"""The source for rows of unequal length, which are padded to the longest in each read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ladle._arrays import Array, Batch, Index, PathFilter
from ladle._columns.column import Boundaries, ReadContext, Traits
from ladle._columns.fields import Field, RaggedField, field_bytes, length_name, padding
from ladle._dataset.arrays import ArraySource, read_column
from ladle._dataset.columns import Column, join_columns
from ladle._errors import DataError
from ladle._rowmaps import Runs, locate, starts_of
from ladle._storage.files import FileSet
from ladle._storage.ranges import ranges_of

BOUNDS = Field(np.dtype(np.int64), (2,))


class Ragged(NamedTuple):
    """Row i is the values from bounds[i][0] up to bounds[i][1], counted within one part.

    Part p is segment p of `bounds`, and has the values from parts[p] up to parts[p + 1].
    """

    field: RaggedField
    values: Column
    bounds: Column
    parts: Index
    starts: Index  # the first row in each segment of `values`
    is_copied: bool  # whether a row is one range of bytes that needs no converting

    def renumbered(self, first_file: int) -> "Ragged":
        values, bounds = (one.renumbered(first_file) for one in (self.values, self.bounds))
        return self._replace(values=values, bounds=bounds)


def _join_ragged(columns: Sequence[Ragged]) -> Ragged:
    first, bounds = columns[0], {one.bounds.field for one in columns}
    return Ragged(
        first.field,
        join_columns(first.values.field, [one.values for one in columns]),
        join_columns(bounds.pop() if len(bounds) == 1 else BOUNDS, [one.bounds for one in columns]),
        starts_of(np.concatenate([np.diff(one.parts) for one in columns])),
        starts_of(np.concatenate([np.diff(one.starts) for one in columns])),
        all(one.is_copied for one in columns),
    )


class RaggedSource:
    def __init__(self, files: FileSet, columns: dict[str, Column | Ragged]) -> None:
        self.files = files
        self._ragged = {name: one for name, one in columns.items() if isinstance(one, Ragged)}
        even = {name: one for name, one in columns.items() if isinstance(one, Column)}
        self._even = ArraySource(files, even, None)
        self.fields: dict[str, Field] = {}
        for name, column in columns.items():
            self.fields[name] = column.field
            if isinstance(column, Ragged):
                self.fields[length_name(name)] = Field(np.dtype(np.int64), ())
        self.traits = Traits()

    @classmethod
    def joined(cls, sources: Sequence["RaggedSource"]) -> "RaggedSource":
        """The rows of sources with equal fields, one after another."""
        files, firsts = FileSet.joined([source.files for source in sources])
        numbered = list(zip(sources, firsts, strict=True))
        columns: dict[str, Column | Ragged] = {
            name: _join_ragged([one._ragged[name].renumbered(at) for one, at in numbered])
            for name in sources[0]._ragged
        }
        for name in sources[0]._even.columns:
            even = [one._even.columns[name].renumbered(at) for one, at in numbered]
            columns[name] = join_columns(even[0].field, even)
        return cls(files, columns)

    @property
    def columns(self) -> dict[str, Column]:
        """The stored values of each field but the lengths."""
        return self._even.columns | {name: one.values for name, one in self._ragged.items()}

    def __len__(self) -> int:
        return next(iter(self._ragged.values())).bounds.length

    def read(self, index: Index, reading: ReadContext) -> Batch:
        even = [name for name in reading.names if name in self._even.columns]
        batch = self._even.read(index, reading._replace(names=even)) if even else {}
        wanted = set(reading.names)
        for name, ragged in self._ragged.items():
            if name in wanted or length_name(name) in wanted:
                firsts, batch[length_name(name)] = self._extents(ragged, index, reading.planned)
            if name in wanted:
                batch[name] = self._padded(ragged, firsts, batch[length_name(name)], reading)
        return {name: batch[name] for name in reading.names}

    def _extents(self, ragged: Ragged, index: Index, planned: bool) -> tuple[Index, Index]:
        """Each row's first value, counted through all the parts, and its length."""
        stored = np.empty((len(index), 2), ragged.bounds.field.dtype)
        read_column(self.files.table(), ragged.bounds, index, stored, planned)
        begins, ends = stored.astype(np.int64, copy=False).T
        part = locate(ragged.bounds.starts, index)
        firsts = ragged.parts[part] + begins
        wrong = (
            (begins < 0) | (ends < begins) | (ends > ragged.parts[part + 1] - ragged.parts[part])
        )
        if wrong.any():
            at = int(wrong.argmax())
            path = self.files.paths[ragged.bounds.segments[part[at], 0]] or "The array of offsets"
            raise DataError(
                f"{path} gives its row {index[at] - ragged.bounds.starts[part[at]]:,} the values "
                f"from {begins[at]:,} to {ends[at]:,}. Offsets must never fall, and must stay "
                "within the values. Write them again, as int64 if they overflowed."
            )
        return firsts, ends - begins

    def _padded(self, ragged: Ragged, firsts: Index, lengths: Index, reading: ReadContext) -> Array:
        values, table = ragged.values, self.files.table()
        out = padding(ragged.field, len(firsts), int(lengths.max(initial=0)), reading.allocate)
        slots = np.flatnonzero(lengths)
        if ragged.is_copied:
            ranges = ranges_of(firsts[slots], values.starts, values.segments, 0)
            ranges[:, 2] = lengths[slots] * field_bytes(values.field)
            ranges[:, 3] = slots * (out.nbytes // max(len(out), 1))
            table.copy(ranges, out, reading.planned)
        else:
            index = Runs(firsts, lengths)(np.arange(lengths.sum()))
            flat = np.empty((len(index), *values.field.shape), values.field.dtype)
            read_column(table, values, index, flat, reading.planned)
            out[np.arange(out.shape[1]) < lengths[:, None]] = flat
        return out

    def expect(self, rows: Runs, wanted: bool) -> bool:
        table = self.files.table()
        ranges = [column.ranges(rows) for column in self._even.columns.values()]
        for ragged in self._ragged.values():
            firsts, counts = rows.cut(ragged.bounds.starts)
            begins, _ = self._extents(ragged, firsts, False)
            lasts, lengths = self._extents(ragged, firsts + counts - 1, False)
            values = Runs(begins, lasts + lengths - begins)
            ranges += [ragged.bounds.ranges(rows), ragged.values.ranges(values)]
        return table.expect(np.concatenate(ranges), wanted)

    def boundaries(self) -> list[Boundaries]:
        found, paths = self._even.boundaries(), self.files.paths
        for ragged in self._ragged.values():
            for column, starts in ((ragged.values, ragged.starts), (ragged.bounds, None)):
                names = [paths[file] for file in column.segments[:, 0].tolist()]
                if any(names) or not found:
                    found.append(Boundaries(names, column.starts if starts is None else starts))
        return found

    def check(self, also: PathFilter | None = None) -> None:
        self._even.check(also)
