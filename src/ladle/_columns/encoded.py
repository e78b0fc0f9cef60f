"""A column of keys, read as a vocabulary's ids."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ladle._arguments import unknown_id
from ladle._arrays import Array, Index
from ladle._columns.class_names import ClassNameColumn
from ladle._columns.column import ByteRanges, Chunking, Column, ReadContext
from ladle._columns.column_set import ColumnSet
from ladle._columns.concat import Concatenator
from ladle._columns.spans import Spans
from ladle._dtypes import kind_of
from ladle._fields import Classes, Field, RaggedField, by_label, pad_of
from ladle._rowmaps import Runs

_SAMPLED_CLASSES = 1000


class EncodedColumn(Column):
    def __init__(self, keys: Column, vocab: Any, unknown: int | None) -> None:
        self._keys, self._vocab, self._unknown = keys, vocab, unknown
        self.field = Field(np.dtype(np.int64), keys.field.shape)
        self.length, self.traits = keys.length, keys.traits
        self.merge_key = keys.merge_key and (keys.merge_key, keys.field, vocab, unknown)
        if isinstance(field := keys.field, RaggedField):
            pad = pad_of(field)[()]  # padding is not looked up: an integer is kept, else it is -1
            pad = np.array(pad if isinstance(pad, int | np.integer) else -1).astype(np.int64)
            value = Field(self.field.dtype, field.shape[1:])
            self.field, self.lengths = RaggedField.of(value, pad, field._mean_length), keys.lengths

    def read(self, context: ReadContext) -> Array:
        keys = self._keys.read(context)
        if isinstance(self.field, RaggedField) and self.lengths:
            ids, lengths = context.padded(self.field, keys.shape[1]), self.lengths.read(context)
        else:
            ids, lengths = context.empty(self.field), None

        def encode() -> None:
            real = ... if lengths is None else np.arange(keys.shape[1]) < lengths[:, None]
            ids[real] = self._encoded(keys[real])

        context.after_fill(encode)
        return ids

    def _encoded(self, keys: Array) -> Any:
        """A null counts as an unknown key."""
        if not keys.dtype.hasobject or self._unknown is None:
            return self._vocab.encode(keys, self._unknown)
        ids, is_key = np.full(keys.shape, self._unknown), np.not_equal(keys, np.array(None))
        ids[is_key] = self._vocab.encode(keys[is_key], self._unknown)
        return ids

    def byte_ranges(self, rows: Runs) -> ByteRanges:
        return self._keys.byte_ranges(rows)

    def spans(self, index: Index) -> Spans:
        return self._keys.spans(index)

    def stored_bytes(self, index: Index, limit: int) -> list[bytes]:
        return self._keys.stored_bytes(index, limit)

    def chunking(self) -> Chunking | None:
        return self._keys.chunking()

    def merge(self, columns: Sequence["EncodedColumn"], concatenator: Concatenator) -> Column:
        keys = concatenator.columns([column._keys for column in columns])
        return EncodedColumn(keys, self._vocab, self._unknown)


def is_vocabulary(value: Any) -> bool:
    # Checked on the class, since reading an instance's id_limit goes to its store.
    return all(hasattr(type(value), name) for name in ("encode", "id_limit"))


def is_label(columns: ColumnSet, field: str) -> bool:
    """Whether the class names are this field's. A wrapped dataset may call its labels anything."""
    is_integer = columns.fields[field].dtype.kind in "iu"
    return field == "label" or ("label" not in columns.fields and is_integer)


def _has_only_labels(vocab: Any, classes: Classes) -> bool:
    """Whether the vocabulary's keys are the label numbers, and not the names."""
    labels, names = zip(*itertools.islice(by_label(classes).items(), _SAMPLED_CLASSES), strict=True)
    return bool(vocab.encode(names, -1).max() < 0 <= vocab.encode(labels, -1).max())


def encode_column(columns: ColumnSet, field: str, vocab: Any, unknown: int | None) -> ColumnSet:
    if not isinstance(field, str):
        raise TypeError(f"The field to encode is named by a string, not by {field!r}.")
    if field not in columns.fields:
        raise ValueError(f"There is no field {field!r}, only {list(columns.fields)}.")
    if not is_vocabulary(vocab):
        raise TypeError(f"vocab must be a ladle.Vocab, not {type(vocab).__name__}.")
    dtype = columns.fields[field].dtype
    if kind_of(dtype) not in "USOTiuV" or dtype.names:
        raise TypeError(
            f"The field {field!r} holds {dtype}, but a vocabulary's keys are strings, bytes, "
            "UUIDs or integers. Store the labels as one of those."
        )
    keys = columns.by_name[field]
    if columns.classes and is_label(columns, field) and dtype.kind in "iu":
        keys = (
            keys
            if _has_only_labels(vocab, columns.classes) or keys.lengths
            else ClassNameColumn(keys, columns.classes)
        )
    encoded = EncodedColumn(keys, vocab, unknown_id(unknown))
    classes = None if is_label(columns, field) else columns.classes  # they would now be wrong
    return ColumnSet(columns.by_name | {field: encoded}, classes, columns.boundaries)
