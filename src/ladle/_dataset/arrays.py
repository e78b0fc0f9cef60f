"""The source for rows that lie in arrays: in files, in the cache or in memory."""

from collections.abc import Sequence

import numpy as np

from ladle._arrays import Array, Batch, Index, PathFilter
from ladle._columns.column import Boundaries, ReadContext, Traits
from ladle._columns.fields import Classes, Field, field_bytes
from ladle._columns.fused_ops import apply_all_ops
from ladle._dataset.columns import Column, join_columns
from ladle._grouping import groups
from ladle._native import fallback
from ladle._rowmaps import Runs, locate
from ladle._storage.files import FileSet
from ladle._storage.ranges import Reader


class ArraySource:
    def __init__(self, files: FileSet, columns: dict[str, Column], classes: Classes | None) -> None:
        self.files, self.columns = files, columns
        self.fields = {name: column.field for name, column in columns.items()}
        self.traits = Traits(classes=classes)
        self._plain_bytes = {
            name: field_bytes(column.field) for name, column in columns.items() if column.is_plain
        }

    @classmethod
    def joined(
        cls, sources: Sequence["ArraySource"], fields: dict[str, Field], classes: Classes | None
    ) -> "ArraySource":
        """The sources' rows one after another."""
        files, firsts = FileSet.joined([source.files for source in sources])
        numbered = list(zip(sources, firsts, strict=True))
        columns = {
            name: join_columns(field, [one.columns[name].renumbered(at) for one, at in numbered])
            for name, field in fields.items()
        }
        return cls(files, columns, classes)

    def __len__(self) -> int:
        return next(iter(self.columns.values())).length

    def read(self, index: Index, reading: ReadContext) -> Batch:
        table, allocate = self.files.table(), reading.allocate
        batch, unfused = {}, dict(reading.field_ops)
        requests: list[fallback.GatherRequest] = []
        for name in reading.names:
            column, ops = self.columns[name], unfused.get(name)
            row_bytes = self._plain_bytes.get(name)
            if ops is not None and ops.is_native and row_bytes is not None:
                out = allocate((len(index), *ops.result.shape), ops.result.dtype)
                requests.append((column.starts, column.segments, row_bytes, out, ops.plain()))
                del unfused[name]
            else:
                out = allocate((len(index), *column.field.shape), column.field.dtype)
                if row_bytes is None:
                    read_column(table, column, index, out, reading.planned)
                else:
                    requests.append((column.starts, column.segments, row_bytes, out))
            batch[name] = out
        table.gather(index, requests, reading.planned)
        return apply_all_ops(batch, unfused, allocate)

    def expect(self, rows: Runs, wanted: bool) -> bool:
        ranges = np.concatenate([column.ranges(rows) for column in self.columns.values()])
        return self.files.table().expect(ranges, wanted)

    def boundaries(self) -> list[Boundaries]:
        paths = self.files.paths
        return [
            Boundaries([paths[file] for file in column.segments[:, 0].tolist()], column.starts)
            for column in self.columns.values()
        ]

    def check(self, also: PathFilter | None = None) -> None:
        self.files.check(also)


def read_column(table: Reader, column: Column, index: Index, out: Array, planned: bool) -> None:
    if column.is_plain:
        request = (column.starts, column.segments, column.forms[0].nbytes, out)
        return table.gather(index, [request], planned)
    for number, slots in groups(column.form_of[locate(column.starts, index)]):
        form = column.forms[number]
        stored = np.empty((len(slots), *form.shape), form.dtype)
        table.gather(index[slots], [(column.starts, column.segments, form.nbytes, stored)], planned)
        out[slots] = form.decode(stored)
