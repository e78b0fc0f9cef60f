"""A field of labels, read as the names of their classes."""

import numpy as np

from ladle._arrays import Array
from ladle._columns.column import Column, Input, ReadContext, input_column
from ladle._fields import Classes, Field, by_label


class ClassNameColumn(Column):
    _labels: Column = input_column(0)

    def __init__(self, labels: Column, classes: Classes) -> None:
        self.inputs, self._names = [Input(labels)], by_label(classes)
        self.field = Field(np.dtype(object), labels.field.shape)
        self.length = labels.length

    def read(self, context: ReadContext) -> Array:
        labels, out = self._labels.read(context), context.empty(self.field)

        def look_up() -> None:
            out.flat[:] = [
                self._names.get(one, f"(label {one})") for one in labels.ravel().tolist()
            ]

        context.after_fill(look_up)
        return out
