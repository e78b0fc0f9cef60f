"""Converts the items of a map-style dataset to fields and arrays."""

import contextlib
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ladle._arrays import Array, is_masked
from ladle._columns.column import ReadContext
from ladle._dtypes import kind_of, tensor_as_array
from ladle._errors import RowError
from ladle._fields import Field, RaggedField
from ladle._formats.format import DEFAULT_FIELD

_OBJECT = np.dtype(object)
_DTYPE = operator.attrgetter("dtype")
_PYTHON_TYPES = {Field(np.dtype(np.int64), ()): int, Field(np.dtype(np.float64), ()): float}

Key = Any  # into an item: a dict's key or a tuple's position. None is the whole item.
# The error for a value that does not fit its field, from its slot and a description of it.
Misfit = Callable[[int, str], RowError]
MASKED = "masked values"  # such a description
MASKED_FIX = "A batch has no mask, so give them values with the array's filled()."


def find_keys(item: Any, wanted: dict[str, str] | None, renames: bool) -> dict[str, Key]:
    """Maps each field's name to the key of its value in an item."""
    parts: dict[str, Key]
    if isinstance(item, Mapping):
        parts = {str(key): key for key in item}
    elif isinstance(item, np.void) and item.dtype.names:
        parts = {name: name for name in item.dtype.names}
    elif hasattr(item, "_fields") and (not wanted or set(wanted.values()) <= set(item._fields)):
        parts = {name: place for place, name in enumerate(item._fields)}
    else:
        # A list of plain numbers is one value, unless it is given as many names as it has entries.
        is_parts = isinstance(item, tuple) or (
            isinstance(item, list)
            and (len(wanted) > 1 if wanted else not all(np.isscalar(one) for one in item))
        )
        parts = {f"item{n}": n for n in range(len(item))} if is_parts else {DEFAULT_FIELD: None}
        if wanted and not renames and not set(wanted) <= set(parts):
            if len(wanted) != len(parts):
                raise ValueError(f"fields= has {len(wanted)} names, but an item has {len(parts)}.")
            return dict(zip(wanted, parts.values(), strict=True))
    if unknown := [name for name in (wanted or {}).values() if name not in parts]:
        raise ValueError(f"fields= names {unknown[0]!r}, but an item has only {list(parts)}.")
    if not parts:
        raise ValueError("The dataset's items are empty, so it has no fields.")
    return {new: parts[name] for new, name in wanted.items()} if wanted else parts


def _as_array(value: Any) -> Array:
    if hasattr(value, "detach"):  # a tensor; np.asarray is several times slower
        return tensor_as_array(value)
    return np.asarray(value)


def hides_values(value: Any) -> bool:
    """Whether dropping a NumPy mask would show numbers. A NaN still says that it is missing."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], np.ndarray) and any(map(hides_values, value))
    if not is_masked(value):
        return False
    return value.dtype.kind != "f" or not np.isnan(value.data[value.mask]).all()


def field_of(value: Any) -> Field:
    """Text and other values without a fixed size are kept as Python objects."""
    try:
        array = _as_array(value)
    except (ValueError, TypeError, RuntimeError):  # a ragged list, or a sparse tensor
        return Field(_OBJECT, ())
    if array.dtype.kind in "OSUT":
        return Field(_OBJECT, ())
    return Field(array.dtype.newbyteorder("="), array.shape)


def is_list_of_tensors(value: Any) -> bool:
    """Such as an image's two views. A DataLoader makes a batch of each, and does not stack them."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(hasattr(one, "detach") and one.ndim for one in value)


def stack(field: Field, values: list[Any], out: Array, misfit: Misfit) -> None:
    if field.dtype == _OBJECT:
        out[:] = np.fromiter(values, _OBJECT, len(values))
        return
    if _stack_at_once(field, values, out):
        return
    _refuse_masks(values, misfit)
    for slot, value in enumerate(values):
        try:
            array = _as_array(value)
        except ValueError:  # a ragged list
            array = np.empty(len(value), _OBJECT)
        if array.shape != field.shape or (array.dtype != field.dtype and not _fits(array, field)):
            raise misfit(slot, f"{array.dtype} {array.shape}")
        out[slot] = array


def as_sequences(field: Field, values: list[Any], misfit: Misfit) -> list[Array]:
    """Arrays of the field's dtype, none of which keeps a larger array in memory."""
    _refuse_masks(values, misfit)
    sequences = []
    for slot, value in enumerate(values):
        try:
            array = _as_array(value)
        except ValueError:  # a ragged list
            raise misfit(slot, f"{value!r:.60}") from None
        if not array.ndim:
            raise misfit(slot, f"{value!r:.60}")
        if not len(array):
            array = np.empty((0, *field.shape[1:]), field.dtype)
        elif array.shape[1:] != field.shape[1:] or (
            array.dtype != field.dtype and not _fits(array, field)
        ):
            raise misfit(slot, f"{array.dtype} {array.shape}")
        sequences.append(array.astype(field.dtype, copy=array.base is not None))
    return sequences


def _refuse_masks(values: list[Any], misfit: Misfit) -> None:
    kinds = set(map(type, values))
    if kinds == {list}:  # such as tokens, which are not worth a call each
        kinds = {type(one[0]) for one in values if one}
    elif kinds == {np.ndarray}:
        return
    if any(issubclass(kind, np.ndarray | list | tuple) for kind in kinds):
        for slot, value in enumerate(values):
            if hides_values(value):
                raise misfit(slot, MASKED)


def padded(context: ReadContext, field: RaggedField, sequences: list[Array]) -> Array:
    out = context.padded(field, max(map(len, sequences), default=0))
    for slot, array in enumerate(sequences):
        out[slot, : len(array)] = array
    return out


def _stack_at_once(field: Field, values: list[Any], out: Array) -> bool:
    """The fast path. On False the caller loops over the rows, and so can report a bad one."""
    kinds, torch = set(map(type, values)), sys.modules.get("torch")
    if kinds == {_PYTHON_TYPES.get(field)} or (kinds == {field.dtype.type} and _is_number(field)):
        with contextlib.suppress(OverflowError):
            out[:] = values
            return True
    is_tensor = torch is not None and kinds == {torch.Tensor}
    if not (is_tensor or kinds == {np.ndarray}) or len(set(map(_DTYPE, values))) > 1:
        return False
    first = _as_array(values[0])
    if (first.dtype, first.shape) != (field.dtype, field.shape):
        return False
    try:
        if torch is not None and is_tensor:
            torch.stack(values, out=torch.from_numpy(out))
        elif field.shape and len(set(map(len, values))) == 1:
            np.concatenate(values, out=out.reshape(-1, *field.shape[1:]))
        else:
            return False
    except (ValueError, TypeError, RuntimeError):  # shapes differ, or tensors need detaching
        return False
    return True


def _is_number(field: Field) -> bool:
    return not field.shape and field.dtype.kind in "buifc"


def _fits(array: Array, field: Field) -> bool:
    """Whether the values survive the change of dtype, as a label of 0 does among floats."""
    if kind_of(array.dtype) not in "buif" or kind_of(field.dtype) not in "buif":
        return bool(np.can_cast(array.dtype, field.dtype))
    with np.errstate(all="ignore"):
        return np.array_equal(array.astype(field.dtype), array, equal_nan=True)
