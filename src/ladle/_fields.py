"""The dtype and shape of a field, and the names of classes."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from ladle._arrays import Array, DType, Shape
from ladle._errors import DataError

# A class's name by its label: a list where the labels are 0, 1, 2..., else a dict.
Classes = list[str] | dict[int, str]


@dataclass(frozen=True)
class Field:
    """The dtype and shape of one row of a field."""

    dtype: DType
    shape: Shape
    # The mean size of each Python object, for sizing reads.
    _object_bytes: int = field(default=0, repr=False, compare=False, kw_only=True)
    _is_mask: bool = field(default=False, repr=False, compare=False, kw_only=True)
    # Decoded from image files, so channels first.
    _is_decoded: bool = field(default=False, repr=False, compare=False, kw_only=True)
    # Images that may differ in height and width. The shape is then that of the first.
    _is_unsized: bool = field(default=False, repr=False, compare=False, kw_only=True)
    # Of rows that are padded already: packs, and variable-length rows that have been read.
    _pad_value: Array | None = field(default=None, repr=False, compare=False, kw_only=True)
    _has_lengths: bool = field(default=False, repr=False, compare=False, kw_only=True)

    def __str__(self) -> str:
        padded = "" if self._pad_value is None else f" padded with {self._pad_value[()]}"
        return f"{self.dtype} {self.shape}{padded}"

    @property
    def _is_ragged(self) -> bool:
        return False


@dataclass(frozen=True)
class RaggedField(Field):
    """The first size of its shape is None, since that differs from row to row."""

    _pad: Any = field(repr=False)  # its bytes or, in a field of objects, itself
    _mean_length: int = field(repr=False, compare=False)

    @classmethod
    def of(cls, value: Field, pad: Array, mean_length: int) -> "RaggedField":
        stored = pad.item() if pad.dtype.hasobject else pad.tobytes()
        shape = cls.shape_of(value).shape
        return cls(value.dtype, shape, stored, mean_length, _object_bytes=value._object_bytes)

    @staticmethod
    def shape_of(value: Field) -> Field:
        return Field(value.dtype, cast(Shape, (None, *value.shape)))

    def __str__(self) -> str:
        return f"{super().__str__()} padded with {pad_of(self)[()]}"

    @property
    def _is_ragged(self) -> bool:
        return True


def pad_of(field: RaggedField) -> Array:
    if field.dtype.hasobject:
        return np.array(field._pad, object)
    return np.frombuffer(field._pad, field.dtype).reshape(())


def mean_shape(field: Field) -> Shape:
    return (field._mean_length, *field.shape[1:]) if isinstance(field, RaggedField) else field.shape


def length_name(field: str) -> str:
    return f"{field}_length"


def field_bytes(field: Field) -> int:
    return math.prod(mean_shape(field)) * (field.dtype.itemsize + field._object_bytes)


def value_bytes(field: Field) -> int:
    """The size of one element along a row's first axis."""
    return math.prod(field.shape[1:]) * field.dtype.itemsize


def common_field(one: Field, other: Field) -> Field | None:
    """The field that can hold the rows of both. They may differ in the width of strings, and in
    the size of images that have no fixed one."""
    if one._is_ragged or other._is_ragged:
        return one if one == other else None
    dtype = _widened(one.dtype, other.dtype)
    is_unsized = one._is_unsized or other._is_unsized
    axes = -2 if is_unsized else None
    if (
        dtype is None
        or one.shape[:axes] != other.shape[:axes]
        or len(one.shape) != len(other.shape)
    ):
        return None
    pads = [each._pad_value for each in (one, other) if each._pad_value is not None]
    if len({repr(pad) for pad in pads}) > 1:
        return None
    return Field(
        dtype,
        one.shape,
        _object_bytes=max(one._object_bytes, other._object_bytes),
        _is_mask=one._is_mask or other._is_mask,
        _is_decoded=one._is_decoded or other._is_decoded,
        _is_unsized=is_unsized,
        _pad_value=pads[0] if pads else None,
    )


def widest_field(fields: Sequence[Field]) -> Field:
    """The common field of fields that are known to have one."""
    return functools.reduce(lambda one, other: cast(Field, common_field(one, other)), fields)


def _widened(one: DType, other: DType) -> DType | None:
    if one == other:
        return one
    if one.kind == other.kind and one.kind in "SU":
        return max(one, other, key=lambda dtype: dtype.itemsize)
    if not one.names or one.names != other.names:
        return None
    parts = []
    for name in one.names:
        part = _widened(one[name].base, other[name].base)
        if part is None or one[name].shape != other[name].shape:
            return None
        parts.append((name, part, one[name].shape))
    return np.dtype(parts)


def by_label(classes: Classes) -> dict[int, str]:
    return classes if isinstance(classes, dict) else dict(enumerate(classes))


def common_classes(parts: Iterable[tuple[str, Classes | None]]) -> Classes | None:
    """The classes of named parts that are served together, whose labels must mean the same."""
    known = [(part, classes) for part, classes in parts if classes is not None]
    if all(classes == known[0][1] for _, classes in known):
        return known[0][1] if known else None
    names: dict[int, str] = {}
    labels: dict[str, int] = {}
    for part, classes in known:
        for label, name in by_label(classes).items():
            if names.setdefault(label, name) != name or labels.setdefault(name, label) != label:
                raise DataError(
                    f"{part} gives the class {name!r} the label {label}, but what comes before it "
                    "numbers the classes otherwise. Give open_images the same classes= for all."
                )
    return list(names.values()) if all(isinstance(one, list) for _, one in known) else names
