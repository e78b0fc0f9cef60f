"""Where each field is in a wrapped dataset's items."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ladle._arrays import Array, Batch, Index
from ladle._columns.padding import Padding
from ladle._errors import RowError
from ladle._fields import Field
from ladle._wrapping import items

_MAX_EMPTY_ROWS = 1000


class ItemLayout:
    """Found from one row. It refers to none of the user's values, so that it can be pickled."""

    def __init__(
        self, first: Any, first_row: int, wanted: dict[str, str] | None, renames: bool
    ) -> None:
        self._first_row = first_row
        self._keys = items.find_keys(first, wanted, renames)
        self.is_one_value = [*self._keys.values()] == [None]
        is_split = isinstance(first, tuple | list) and not self.is_one_value
        self._item_length = len(first) if is_split and not wanted else None
        values = {name: self._value(first, name) for name in self._keys}
        self.fields = {name: items.field_of(value) for name, value in values.items()}
        self.string_sizes = {n: len(v) for n, v in values.items() if isinstance(v, str | bytes)}
        self._lists = [name for name, value in values.items() if items.is_list_of_tensors(value)]

    def refuse_stacked_lists(self, names: Iterable[str]) -> None:
        """A loop written for a DataLoader would take `x[0]`, the first row, for the first view."""
        for name in names:
            if name in self._lists and self.fields[name].shape and not self.fields[name].is_ragged:
                raise TypeError(
                    f"The wrapped dataset has a list of tensors in {name!r}. A DataLoader gives a "
                    "list of batches for it, but ladle would give one tensor whose first axis is "
                    "the rows. For the list, give the loader "
                    "collate_fn=torch.utils.data.default_collate. For the tensor, return "
                    "torch.stack(tensors) from __getitem__."
                )

    def _value(self, item: Any, name: str) -> Any:
        return item if self._keys[name] is None else item[self._keys[name]]

    def pad(self, dataset: Any, first: Any, pad_value: Any) -> None:
        """Makes the fields that `pad_value` covers variable-length."""
        padding, padded = Padding(pad_value), dict[str, Field]()
        arrays = [name for name, one in self.fields.items() if one.shape]
        for name in filter(padding.covers, arrays):
            value, row = self._value(first, name), self._first_row + 1
            # An empty list has no dtype, and says nothing of the other axes.
            while not len(value) and row < min(len(dataset), self._first_row + _MAX_EMPTY_ROWS):
                with contextlib.suppress(Exception):  # a bad row raises when it is read
                    value = self.values([dataset[row]], np.array([row]), name)[0]
                row += 1
            field = items.field_of(value)
            padded[name] = padding.field(name, Field(field.dtype, field.shape[1:]), len(value))
        if not padded or (isinstance(pad_value, Mapping) and set(pad_value) - set(padded)):
            raise ValueError(
                f"pad_value is for fields of arrays, and those are {arrays} here, among "
                f"{list(self.fields)}. For other values, give the loader a collate_fn."
            )
        self.fields |= padded

    def values(self, found: list[Any], rows: Index, name: str) -> list[Any]:
        key, values = self._keys[name], list[Any]()
        try:
            values.extend(found if key is None else map(operator.itemgetter(key), found))
        except (LookupError, TypeError):
            raise RowError(
                f"Row {rows[len(values)]:,} of the wrapped dataset lacks the field {name!r}, "
                f"which row {self._first_row:,} has. Add it to every item, or leave it out of "
                "fields=."
            ) from None
        if key == 0 and self._item_length and max(map(len, found), default=0) > self._item_length:
            row = rows[np.argmax(list(map(len, found)))]
            raise RowError(
                f"Row {row:,} of the wrapped dataset has more than the {self._item_length} "
                f"elements of row {self._first_row:,}, each of which is a field. If a whole list "
                'is one value, pass fields=["x"] and a pad_value=. To leave the rest out, name '
                "them in fields=."
            )
        return values

    def store(self, found: list[Any], index: Index, part: slice, batch: Batch) -> None:
        """`found` has the items of the rows index[part]."""
        for name, out in batch.items():
            values = self.values(found, index[part], name)
            misfit = functools.partial(self._misfit, name, index[part])
            items.stack(self.fields[name], values, out[part], misfit)

    def sequences(self, found: list[Any], index: Index, name: str) -> list[Array]:
        misfit = functools.partial(self._misfit, name, index)
        return items.as_sequences(self.fields[name], self.values(found, index, name), misfit)

    def _misfit(self, name: str, rows: Index, slot: int, kind: str) -> RowError:
        start, field = f"Row {rows[slot]:,} of the wrapped dataset has {kind}", self.fields[name]
        if kind == items.MASKED:
            return RowError(f"{start} in field {name!r}. {items.MASKED_FIX}")
        if field.is_ragged:
            return RowError(
                f"{start} in the padded field {name!r}, which is {field}. Make it an array or a "
                "list. Only the first axis may vary: for more, give the loader a collate_fn=."
            )
        return RowError(
            f"{start} in field {name!r}, but row {self._first_row:,} has {field}. Give wrap a "
            "pad_value= if only their lengths differ. Otherwise make them agree, or give the "
            "loader a collate_fn= and leave this field out of weight_by= and bucket_by=."
        )
