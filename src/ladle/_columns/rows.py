"""Whole rows as dicts, for images that differ in size and so cannot be stacked."""

import numpy as np

from ladle._arrays import Array
from ladle._columns.column import Column, Input, ReadContext
from ladle._columns.column_set import ColumnSet
from ladle._fields import Field


class RowColumn(Column):
    field = Field(np.dtype(object), ())

    def __init__(self, columns: ColumnSet) -> None:
        self._columns, self.length = columns, len(columns)
        self.inputs = list(map(Input, columns.by_name.values()))

    def read(self, context: ReadContext) -> Array:
        rows = np.empty(len(context.index), object)
        for at in range(len(rows)):
            seeds = None if context.seeds is None else context.seeds[at : at + 1]
            one = ReadContext(context.index[at : at + 1], seeds, readers=context.readers)
            rows[at] = self._columns.read_row(one, self._columns.fields)
        return rows
