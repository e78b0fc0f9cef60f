"""Built-in transforms along the sequence axis, a row's first. Neighbours in a list share a copy."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arguments import constant_for, field_names
from ladle._dataset.fields import length_name
from ladle._order.epoch import ROW_KEYS
from ladle._transforms.fusion import FieldNames
from ladle._types import Allocate, Array, Batch


class _Draft(NamedTuple):
    """Sequences that are yet to be put together: some constants, and then the values."""

    constants: tuple[Array, ...]
    values: Array

    def finished(self, allocate: Allocate) -> Array:
        front, (rows, width, *rest) = len(self.constants), self.values.shape
        if not front and self.values.flags.c_contiguous:
            return self.values
        out = allocate((rows, front + width, *rest), self.values.dtype)
        for place, constant in enumerate(self.constants):
            out[:, place] = constant
        out[:, front:] = self.values
        return out


class SequenceEdit:
    def __init__(self, value: Any, field: FieldNames) -> None:
        if np.ndim(value) or value is None:
            raise TypeError(f"{type(self).__name__} takes a single value, not {value!r}.")
        self._value, self._names = value, None if field is None else field_names(field)
        self._constants: dict[Any, Array] = {}

    def __repr__(self) -> str:
        field = "" if self._names is None else f", field={self._names!r}"
        return f"{type(self).__name__}({self._value!r}{field})"

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        """A new batch. The arrays of the one given are left as they are."""
        return run_edits([self], dict(batch), np.empty)

    def _edit(self, drafts: dict[str, _Draft], batch: Batch) -> dict[str, _Draft]:
        """It may replace the batch's lengths."""
        raise NotImplementedError

    def _constant(self, name: str, draft: _Draft) -> Array:
        if (dtype := draft.values.dtype) not in self._constants:
            self._constants[dtype] = constant_for(f"In {self}, the value", self._value, name, dtype)
        return self._constants[dtype]

    def _targets(self, batch: Batch) -> Sequence[str]:
        usable = [n for n, one in batch.items() if isinstance(one, np.ndarray) and one.ndim > 1]
        if self._names is None and len(usable) != 1:
            raise ValueError(f"{self} cannot tell which field to work on. Pass field= of {usable}.")
        for name in self._names or ():
            if name not in usable:
                fields = [name for name in batch if name not in ROW_KEYS]
                raise ValueError(f"{self} needs a field {name!r} of sequences, among {fields}.")
        return self._names or usable


class Prepend(SequenceEdit):
    """Puts a constant before each row's sequence, and adds 1 to `<field>_length` if there is one.

    Args:
        field: The field or fields, unless there is only one whose rows are sequences.
    """

    __module__ = "ladle.transforms"

    def __init__(self, value: Any, field: FieldNames = None) -> None:
        super().__init__(value, field)

    def _edit(self, drafts: dict[str, _Draft], batch: Batch) -> dict[str, _Draft]:
        for name in map(length_name, drafts):
            if name in batch:
                lengths = np.asarray(batch[name])
                batch[name] = lengths + (1 if lengths.itemsize > 2 else np.ones(1, np.int32))
        return {
            name: draft._replace(constants=(self._constant(name, draft), *draft.constants))
            for name, draft in drafts.items()
        }


class TrimPadding(SequenceEdit):
    """Cuts off the last columns, as far as they are padding in every row of the batch.

    It leaves one column at least, and all that `<field>_length` counts if there is one.

    Args:
        field: The field, unless there is only one whose rows are sequences. Several fields, such
            as words and their characters, keep the same width.
    """

    __module__ = "ladle.transforms"

    def __init__(self, pad_value: Any = 0, field: FieldNames = None) -> None:
        super().__init__(pad_value, field)

    def _edit(self, drafts: dict[str, _Draft], batch: Batch) -> dict[str, _Draft]:
        width = 1
        # The smallest first: the others are then searched only beyond its end.
        for name, draft in sorted(drafts.items(), key=lambda item: item[1].values.size):
            front, pad = len(draft.constants), self._constant(name, draft)
            width = max(width, front, int(np.max(batch.get(length_name(name), 0), initial=0)))
            rest = draft.values[:, width - front :]
            real = rest != pad if pad == pad else rest == rest  # NaN is unequal to itself
            if real.any():
                columns = real.any(axis=0).reshape(real.shape[1], -1).any(axis=1)
                width += int(np.flatnonzero(columns)[-1]) + 1
        return {
            name: draft._replace(values=draft.values[:, : width - len(draft.constants)])
            for name, draft in drafts.items()
        }


def run_edits(edits: Sequence[SequenceEdit], batch: Batch, allocate: Allocate) -> Batch:
    batch, drafts = dict(batch), dict[str, _Draft]()
    for edit in edits:
        theirs = {n: drafts.get(n) or _Draft((), batch[n]) for n in edit._targets(batch)}
        drafts |= edit._edit(theirs, batch)
    return batch | {name: draft.finished(allocate) for name, draft in drafts.items()}
