"""Converts a decoded Arrow column to NumPy, with the same values as when it is read in place."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ladle._arrays import Array, Index, starts_of
from ladle._errors import DataError, argument
from ladle._formats.layouts import NO_FILL, Decoded, Target

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)

_RowOf = Callable[[int], int]  # from a position in an array to its row in the file


def decoded(parts: list[Any], path: str, first_row: int, target: Target) -> Decoded:
    """`parts` follow one another. `path` leads through their structs, as in "/child/leaf"."""
    found = []
    for part in parts:
        convert, row_of = _Converter(target), first_row.__add__
        if target.shape[:1] == (None,):
            found.append(convert.ragged(part, path, row_of))
        else:
            found.append(Decoded(convert.fixed(part, path, target.shape, row_of)))
        first_row += len(part)
    # A copy, so that pyarrow can reuse its own memory at once.
    shape = sum(len(one.values) for one in found), *found[0].values.shape[1:]
    values = np.concatenate([one.values for one in found], out=target.allocate(shape, target.dtype))
    lengths = [one.lengths for one in found if one.lengths is not None]
    return Decoded(values, np.concatenate(lengths) if lengths else None)


def _unwrapped(array: Any, path: str) -> tuple[Any, str, int]:
    """The next array that is no struct, the rest of the path, and its lists' number of axes."""
    axes = 1
    while isinstance(array, pa.ExtensionArray | pa.StructArray | pa.DictionaryArray):
        if isinstance(array, pa.ExtensionArray):
            axes = len(array.type.shape) if isinstance(array.type, pa.FixedShapeTensorType) else 1
            array = array.storage
        elif isinstance(array, pa.DictionaryArray):
            array = _without_views(array.dictionary).take(array.indices)
        else:
            names = [f"/{child.name}" for child in array.type]
            name = max((one for one in names if f"{path}/".startswith(f"{one}/")), key=len)
            array, path = array.flatten()[names.index(name)], path.removeprefix(name)
    return _without_views(array), path, axes


def _without_views(array: Any) -> Any:
    """pyarrow cannot take rows from string views."""
    plain = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    return array.cast(plain[str(array.type)]) if str(array.type) in plain else array


def _without_nulls(array: Any, row_of: _RowOf) -> tuple[Any, Array, _RowOf]:
    valid = array.is_valid().to_numpy(zero_copy_only=False)
    return array.drop_null(), valid, lambda at: row_of(int(np.flatnonzero(valid)[at]))


def _flattened(array: Any, row_of: _RowOf) -> tuple[Any, Index, _RowOf]:
    """The values and lengths of lists that have no nulls."""
    if isinstance(array.type, pa.FixedSizeListType):
        values, offsets = array.flatten(), np.arange(len(array) + 1) * array.type.list_size
    else:
        offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else starts_of([])
        values = array.values.slice(offsets[0], offsets[-1] - offsets[0])

    def outer_row(at: int) -> int:
        return row_of(int(np.searchsorted(offsets, offsets[0] + at, "right")) - 1)

    return values, np.diff(offsets), outer_row


class _Converter(NamedTuple):
    target: Target

    def ragged(self, array: Any, path: str, row_of: _RowOf) -> Decoded:
        array, path, _ = _unwrapped(array, path)
        lengths, valid = np.zeros(len(array), np.int64), np.ones(len(array), bool)
        if array.null_count:
            array, valid, row_of = _without_nulls(array, row_of)
        values, lengths[valid], row_of = _flattened(array, row_of)
        return Decoded(self.fixed(values, path, self.target.shape[1:], row_of), lengths)

    def fixed(self, array: Any, path: str, shape: Any, row_of: _RowOf) -> Array:
        (array, path, axes), dtype = _unwrapped(array, path), self.target.dtype
        if array.null_count:
            out = np.empty((len(array), *shape), dtype)
            array, valid, row_of_valid = _without_nulls(array, row_of)
            out[~valid] = self._fill(row_of(int(valid.argmin())))
            out[valid] = self.fixed(array, path, _merged(shape, axes), row_of_valid).reshape(
                len(array), *shape
            )
            return out
        if isinstance(array.type, _LISTS):
            values, lengths, inner_row_of = _flattened(array, row_of)
            if (wrong := lengths != math.prod(shape[:axes])).any():
                raise DataError(
                    f"{self.target.place} has a list of {lengths[wrong.argmax()]:,} values in row "
                    f"{row_of(int(wrong.argmax())):,}, where its first rows have {shape[0]:,}. "
                    "Only the outermost list of a row can be padded, and ladle tells whether it "
                    "must be from the first rows and the totals. Write the file again with a "
                    f"shorter row first, or leave the field out with {argument('fields')}."
                )
            return self.fixed(values, path, shape[axes:], inner_row_of).reshape(len(array), *shape)
        if dtype.kind in "Ob" or not len(array):
            return np.asarray(array.to_numpy(zero_copy_only=False) if len(array) else [], dtype)
        stored = np.dtype(np.int32) if pa.types.is_date32(array.type) else dtype
        found = np.frombuffer(
            array.buffers()[1], stored, len(array), array.offset * stored.itemsize
        )
        return found.astype(dtype, copy=False)

    def _fill(self, row: int) -> Any:
        if self.target.fill is NO_FILL:
            raise DataError(
                f"{self.target.place} has a null in row {row:,}, which {self.target.dtype} cannot "
                f"hold. Pass {argument('pad_value')} for what to serve instead, or leave the field "
                f"out with {argument('fields')}."
            )
        return self.target.fill


def _merged(shape: Any, axes: int) -> Any:
    """A tensor's axes are one list in its storage."""
    return (math.prod(shape[:axes]), *shape[axes:]) if axes > 1 else shape
