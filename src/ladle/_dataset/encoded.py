"""The source that shows one field of another as a vocabulary's ids."""

from typing import Any, Protocol

import numpy as np

from ladle._arguments import unknown_id
from ladle._arrays import Batch, Index, PathFilter
from ladle._columns.column import Boundaries, ReadContext, Source, expect
from ladle._columns.fields import Field
from ladle._columns.fused_ops import apply_all_ops
from ladle._rowmaps import Runs

_ID = np.dtype(np.int64)


class Vocabulary(Protocol):
    @property
    def id_limit(self) -> int: ...

    def encode(self, keys: Any, unknown: int | None = None) -> Index: ...


def is_vocabulary(value: Any) -> bool:
    # Asked of the class, since reading an instance's id_limit goes to its store.
    return all(hasattr(type(value), name) for name in ("encode", "id_limit"))


class EncodedSource:
    def __init__(self, inner: Source, name: str, vocab: Vocabulary, unknown: int | None) -> None:
        self.inner, self._name, self._vocab, self._unknown = inner, name, vocab, unknown
        self.fields = {**inner.fields, name: Field(_ID, inner.fields[name].shape)}
        self.traits = inner.traits
        if _may_number_classes(name, inner.fields):  # their names would point at other ids
            self.traits = inner.traits._replace(classes=None)

    @property
    def encoding(self) -> tuple[Any, ...]:
        """Equal for sources that can be encoded as one."""
        return self._name, id(self._vocab), self._unknown

    def over(self, inner: Source) -> "EncodedSource":
        return EncodedSource(inner, self._name, self._vocab, self._unknown)

    def __len__(self) -> int:
        return len(self.inner)

    def read(self, index: Index, reading: ReadContext) -> Batch:
        theirs = {name: one for name, one in reading.field_ops.items() if name != self._name}
        ours = {name: one for name, one in reading.field_ops.items() if name == self._name}
        batch = self.inner.read(index, reading._replace(field_ops=theirs))
        if self._name in reading.names:
            keys = batch[self._name]
            ids = batch[self._name] = reading.allocate(keys.shape, _ID)
            ids[...] = self._vocab.encode(keys, self._unknown)
        return apply_all_ops(batch, ours, reading.allocate)

    def expect(self, rows: Runs, wanted: bool) -> bool:
        return expect(self.inner, rows, wanted)

    def boundaries(self) -> list[Boundaries]:
        return self.inner.boundaries()

    def check(self, also: PathFilter | None = None) -> None:
        self.inner.check(also)


def _may_number_classes(name: str, fields: dict[str, Field]) -> bool:
    """open_images calls that field "label", but a wrapped dataset may call it anything."""
    return name == "label" or ("label" not in fields and fields[name].dtype.kind in "iu")


def encoded_source(source: Source, field: str, vocab: Any, unknown: int | None = None) -> Source:
    if not isinstance(field, str):
        raise TypeError(f"The field to encode is named by a string, not by {field!r}.")
    if field not in source.fields:
        raise ValueError(f"There is no field {field!r}, only {list(source.fields)}.")
    if not is_vocabulary(vocab):
        raise TypeError(f"vocab must be a ladle.Vocab, not {type(vocab).__name__}.")
    if source.fields[field]._is_ragged:
        raise TypeError(f"The rows of {field!r} are padded, and padding is no key. Store its ids.")
    dtype = source.fields[field].dtype
    if dtype.kind not in "USOTiuV" or dtype.names:
        raise TypeError(
            f"The field {field!r} holds {dtype}, but a vocabulary's keys are strings, bytes, "
            "UUIDs or integers. Store the labels as one of those."
        )
    return EncodedSource(source, field, vocab, unknown_id(unknown))
