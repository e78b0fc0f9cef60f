"""Built-in transforms along the sequence axis, a row's first. Neighbours in a list share a copy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ladle._arguments import constant_for, field_names
from ladle._arrays import Allocate, Array, Batch, DType
from ladle._columns.fields import length_name
from ladle._native import kernel
from ladle._order.epoch import ROW_KEYS
from ladle._transforms.fusion import FieldNames


class _Sequences:
    """Sequences that are yet to be put together: `front` columns of constants, then the values."""

    __slots__ = ("column_items", "constants", "front", "values", "width")

    def __init__(self, values: Array) -> None:
        self.values = np.ascontiguousarray(values)
        self.column_items = math.prod(values.shape[2:])
        self.constants, self.front = b"", 0
        self.width = values.shape[1]  # with the front, and without what has been trimmed

    def used_width(self, pad: Array, minimum: int) -> int:
        """The front counts as used."""
        values, skipped = self.values, max(minimum - self.front, 0)
        if values.dtype.kind in "fc":  # which have two zeros, and many NaNs
            rest = values[:, skipped:]
            real = (rest != pad if pad == pad else rest == rest).any(axis=(0, *range(2, rest.ndim)))
            return self.front + skipped + int(np.flatnonzero(real).max(initial=-1)) + 1
        column = max(self.column_items * values.itemsize, values.itemsize)
        used = kernel.used_bytes(values, len(values), pad.tobytes(), skipped * column)
        return self.front - (-used // column)

    def finished(self, allocate: Allocate) -> Array:
        values = self.values
        if not self.front and self.width == values.shape[1]:
            return values
        out = allocate((len(values), self.width, *values.shape[2:]), values.dtype)
        kernel.prepend_rows(values, len(values), self.constants, out)
        return out


class SequenceEdit:
    def __init__(self, value: Any, field: FieldNames) -> None:
        by_field = isinstance(value, Mapping)
        if any(np.ndim(one) or one is None for one in (value.values() if by_field else [value])):
            raise TypeError(f"{type(self).__name__} takes a single value a field, not {value!r}.")
        if by_field and field is not None:
            raise ValueError("A dict of values names the fields already. Leave out field=.")
        self._value: Any = dict(value) if by_field else value
        field = list(value) if by_field else field
        self._names = None if field is None else field_names(field)
        self._constants: dict[tuple[str, DType], Array] = {}

    def __repr__(self) -> str:
        field = "" if self._names is None else f", field={self._names!r}"
        return f"{type(self).__name__}({self._value!r}{field})"

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        """A new batch. The arrays of the one given are left as they are."""
        return run_edits([self], batch, np.empty)

    def _edit(self, drafts: dict[str, _Sequences], batch: Batch) -> None:
        """Changes the drafts, and may replace the batch's lengths."""
        raise NotImplementedError

    def _constant(self, name: str, draft: _Sequences) -> Array:
        if (key := (name, draft.values.dtype)) not in self._constants:
            value = self._value[name] if isinstance(self._value, dict) else self._value
            self._constants[key] = constant_for(f"In {self}, the value", value, *key)
        return self._constants[key]

    def _targets(self, batch: Batch) -> Sequence[str]:
        names = self._names or [name for name in batch if _has_sequences(batch[name])]
        if len(names) != 1 and self._names is None:
            raise ValueError(f"{self} cannot tell which field to work on. Pass field= of {names}.")
        for name in names:
            if not _has_sequences(batch.get(name)):
                fields = [name for name in batch if name not in ROW_KEYS]
                raise ValueError(f"{self} needs a field {name!r} of sequences, among {fields}.")
        return names


def _has_sequences(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.ndim > 1 and not values.dtype.hasobject


class Prepend(SequenceEdit):
    """Puts a constant before each row's sequence, and adds 1 to `<field>_length` if there is one.

    Args:
        value: The constant, or a dict that gives each field its own.
        field: The field or fields, unless there is only one whose rows are sequences.
    """

    __module__ = "ladle.transforms"

    def __init__(self, value: Any, field: FieldNames = None) -> None:
        super().__init__(value, field)

    def _edit(self, drafts: dict[str, _Sequences], batch: Batch) -> None:
        for name in map(length_name, drafts):
            if name in batch:
                lengths = np.asarray(batch[name])
                batch[name] = lengths + (1 if lengths.itemsize > 2 else np.ones(1, np.int32))
        for name, draft in drafts.items():
            column = self._constant(name, draft).tobytes() * draft.column_items
            draft.constants = column + draft.constants
            draft.front += 1
            draft.width += 1


class TrimPadding(SequenceEdit):
    """Cuts off the last columns, as far as they are padding in every row of the batch.

    It leaves one column at least, and all that `<field>_length` counts if there is one.

    Args:
        pad_value: What padding is, or a dict that says so for each field.
        field: The field, unless there is only one whose rows are sequences. Several fields, such
            as words and their characters, keep the same width.
    """

    __module__ = "ladle.transforms"

    def __init__(self, pad_value: Any = 0, field: FieldNames = None) -> None:
        super().__init__(pad_value, field)

    def _edit(self, drafts: dict[str, _Sequences], batch: Batch) -> None:
        width = 1
        # The smallest first: the others are then searched only beyond its end.
        for name in sorted(drafts, key=lambda name: drafts[name].column_items):
            draft = drafts[name]
            if length_name(name) in batch:
                width = max(width, int(np.max(batch[length_name(name)], initial=0)))
            width = draft.used_width(self._constant(name, draft), width)
        for draft in drafts.values():
            draft.width = min(draft.width, width)


def run_edits(edits: Sequence[SequenceEdit], given: Mapping[str, Any], allocate: Allocate) -> Batch:
    batch, drafts = dict(given), dict[str, _Sequences]()
    for edit in edits:
        theirs = {}
        for name in edit._targets(batch):
            draft = drafts.get(name)
            if draft and draft.width < draft.front + draft.values.shape[1]:  # trimmed already
                batch[name], draft = draft.finished(allocate), None
            theirs[name] = drafts[name] = draft or _Sequences(batch[name])
        edit._edit(theirs, batch)
    for name, draft in drafts.items():
        batch[name] = draft.finished(allocate)
    return batch
