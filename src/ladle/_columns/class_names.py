"""A field of labels, read as the names of their classes."""

import numpy as np

from ladle._arrays import Array, Index
from ladle._columns.column import ByteRanges, Chunking, Column, ReadContext
from ladle._columns.spans import Spans
from ladle._fields import Classes, Field, by_label
from ladle._rowmaps import Runs


class ClassNameColumn(Column):
    def __init__(self, labels: Column, classes: Classes) -> None:
        self._labels, self._names = labels, by_label(classes)
        self.field = Field(np.dtype(object), labels.field.shape)
        self.length, self.traits = labels.length, labels.traits

    def read(self, context: ReadContext) -> Array:
        labels, out = self._labels.read(context), context.empty(self.field)

        def look_up() -> None:
            out.flat[:] = [
                self._names.get(one, f"(label {one})") for one in labels.ravel().tolist()
            ]

        context.after_fill(look_up)
        return out

    def byte_ranges(self, rows: Runs) -> ByteRanges:
        return self._labels.byte_ranges(rows)

    def spans(self, index: Index) -> Spans:
        return self._labels.spans(index)

    def stored_bytes(self, index: Index, limit: int) -> list[bytes]:
        return self._labels.stored_bytes(index, limit)

    def chunking(self) -> Chunking | None:
        return self._labels.chunking()
