"""The argument pad_value, and the fields of lengths that come with padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ladle._arguments import constant_for
from ladle._arrays import Array, DType
from ladle._columns.column import Column
from ladle._dtypes import kind_of
from ladle._errors import DataError, argument
from ladle._fields import Field, RaggedField, length_name
from ladle._formats.layouts import NO_FILL

_NULLS = {"f": np.nan, "c": np.nan, "M": "NaT", "m": "NaT", "O": None}  # by the kind of dtype


class Padding:
    """One value, or a dict that also says which fields are padded."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self.could_pad: set[str] = set()  # fields whose format has lists or nulls

    def covers(self, name: str) -> bool:
        if isinstance(self._given, Mapping):
            return name in self._given
        return self._given is not None

    def constant(self, name: str, dtype: DType) -> Array:
        given = self._given[name] if isinstance(self._given, Mapping) else self._given
        return constant_for(argument("pad_value").rstrip("="), given, name, dtype)

    def null_fill(self, name: str, dtype: DType) -> Any:
        """What is served for a null, or NO_FILL."""
        if kind_of(dtype) in _NULLS:
            return _NULLS[kind_of(dtype)]
        return self.constant(name, dtype) if self.covers(name) else NO_FILL

    def field(self, name: str, value: Field, mean_length: int) -> RaggedField:
        """For a field that it covers."""
        self.could_pad.add(name)
        return RaggedField.of(value, self.constant(name, value.dtype), mean_length)

    def refuse_unused(self, names: list[str], is_explained: bool) -> None:
        """`is_explained` if row_per_file or offsets was given."""
        if self._given is None:
            return
        if not self.could_pad and not is_explained:
            raise ValueError(
                f"Variable-length rows need either {argument('row_per_file', True)} or "
                f"{argument('offsets')}, in these files. Add one, or leave out the pad value."
            )
        named = set(self._given) if isinstance(self._given, Mapping) else set()
        if not self.could_pad or named - self.could_pad:
            raise ValueError(
                f"{argument('pad_value').rstrip('=')} is for fields that can vary in length or "
                f"hold nulls, and those are {[name for name in names if name in self.could_pad]} "
                f"here, among {names}. Correct it, or leave it out."
            )


def with_lengths(columns: Mapping[str, Column]) -> dict[str, Column]:
    by_name: dict[str, Column] = {}
    for name, column in columns.items():
        by_name[name] = column
        if column.lengths:
            if length_name(name) in columns:
                raise DataError(
                    f"The field {length_name(name)!r} has the name that ladle uses for a padded "
                    f"field's lengths. Leave it out or rename it, with {argument('fields')}."
                )
            by_name[length_name(name)] = column.lengths
    return by_name
