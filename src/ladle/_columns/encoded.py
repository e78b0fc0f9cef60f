"""A column of keys, read as a vocabulary's ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ladle._arguments import unknown_id
from ladle._arrays import Array
from ladle._columns.column import ByteRanges, Column, ReadContext
from ladle._columns.column_set import ColumnSet
from ladle._columns.concat import Concatenator
from ladle._columns.fields import Field
from ladle._rowmaps import Runs


class EncodedColumn(Column):
    def __init__(self, keys: Column, vocab: Any, unknown: int | None) -> None:
        self._keys, self._vocab, self._unknown = keys, vocab, unknown
        self.field = Field(np.dtype(np.int64), keys.field.shape)
        self.length, self.traits = keys.length, keys.traits
        self.merge_key = keys.merge_key and (keys.merge_key, keys.field, vocab, unknown)

    def read(self, context: ReadContext) -> Array:
        keys, ids = self._keys.read(context), context.empty(self.field)
        context.after_fill(lambda: ids.__setitem__(..., self._vocab.encode(keys, self._unknown)))
        return ids

    def byte_ranges(self, rows: Runs) -> ByteRanges:
        return self._keys.byte_ranges(rows)

    def merge(self, columns: Sequence["EncodedColumn"], concatenator: Concatenator) -> Column:
        keys = concatenator.columns([column._keys for column in columns])
        return EncodedColumn(keys, self._vocab, self._unknown)


def is_vocabulary(value: Any) -> bool:
    # Checked on the class, since reading an instance's id_limit goes to its store.
    return all(hasattr(type(value), name) for name in ("encode", "id_limit"))


def encode_column(columns: ColumnSet, field: str, vocab: Any, unknown: int | None) -> ColumnSet:
    if not isinstance(field, str):
        raise TypeError(f"The field to encode is named by a string, not by {field!r}.")
    if field not in columns.fields:
        raise ValueError(f"There is no field {field!r}, only {list(columns.fields)}.")
    if not is_vocabulary(vocab):
        raise TypeError(f"vocab must be a ladle.Vocab, not {type(vocab).__name__}.")
    if columns.fields[field]._is_ragged:
        raise TypeError(
            f"The rows of {field!r} are padded, and padding is not a key. Store its ids."
        )
    dtype = columns.fields[field].dtype
    if dtype.kind not in "USOTiuV" or dtype.names:
        raise TypeError(
            f"The field {field!r} holds {dtype}, but a vocabulary's keys are strings, bytes, "
            "UUIDs or integers. Store the labels as one of those."
        )
    encoded = EncodedColumn(columns.by_name[field], vocab, unknown_id(unknown))
    # Encoding the labels makes the class names wrong. A wrapped dataset may call them anything.
    is_label = field == "label" or ("label" not in columns.fields and dtype.kind in "iu")
    classes = None if is_label else columns.classes
    return ColumnSet(columns.by_name | {field: encoded}, classes, columns.boundaries)
