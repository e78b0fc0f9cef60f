"""Converts a decoded Arrow column to NumPy, with the same values as when it is read in place."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ladle._arrays import Array, Index, starts_of
from ladle._errors import DataError, argument
from ladle._formats.arrow.layouts import is_list
from ladle._formats.layouts import NO_FILL, Decoded, Target

_RowOf = Callable[[int], int]  # from a position in an array to its row in the file


def decoded(parts: Iterable[Any], path: str, rows: range, target: Target) -> Decoded:
    """`parts` hold these rows of the file. `path` leads through structs, as in "/child/leaf".

    The values are copied, so that pyarrow can reuse its own memory at once.
    """
    convert, done = _Converter(target), 0
    if target.shape[:1] == (None,):
        found = []
        for part in parts:
            found.append(convert.ragged(part, path, (rows.start + done).__add__))
            done += len(part)
        values, lengths = zip(*found, strict=True)
        out = target.allocate((sum(map(len, values)), *target.shape[1:]), target.dtype)
        return Decoded(np.concatenate(values, out=out), np.concatenate(lengths))
    out = target.allocate((len(rows), *target.shape), target.dtype)
    for part in parts:
        if done + len(part) > len(rows):
            raise ValueError("it decodes to more rows than its metadata gives")
        row_of = (rows.start + done).__add__
        out[done : done + len(part)] = convert.fixed(part, path, target.shape, row_of)
        done += len(part)
    return Decoded(out[:done])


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
            # A name may have a slash in it, so a prefix of the path does not tell the child.
            number = next(
                number
                for number, child in enumerate(array.type)
                if path in _paths(child.type, names[number])
            )
            array, path = array.flatten()[number], path.removeprefix(names[number])
    return _without_views(array), path, axes


def _paths(kind: Any, prefix: str) -> Iterator[str]:
    """The path of each field in a value of this type."""
    if isinstance(kind, pa.BaseExtensionType):
        yield from _paths(kind.storage_type, prefix)
    elif isinstance(kind, pa.StructType):
        for child in kind:
            yield from _paths(child.type, f"{prefix}/{child.name}")
    elif is_list(kind) or isinstance(kind, pa.DictionaryType):
        yield from _paths(kind.value_type, prefix)
    else:
        yield prefix


def _without_views(array: Any) -> Any:
    """pyarrow cannot take rows from string views."""
    plain = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    return array.cast(plain[str(array.type)]) if str(array.type) in plain else array


def _valid(array: Any) -> Array:
    valid: Array = array.is_valid().to_numpy(zero_copy_only=False)
    return valid


def _flattened(array: Any, row_of: _RowOf) -> tuple[Any, Index, _RowOf]:
    """The values of the lists that are not null, and the length of each list. A null has 0."""
    if isinstance(array.type, pa.FixedSizeListType):
        lengths = np.full(len(array), array.type.list_size, np.int64)
    else:
        lengths = np.diff(array.offsets.to_numpy() if len(array) else [0]).astype(np.int64)
    if array.null_count:
        lengths[~_valid(array)] = 0

    def outer_row(at: int) -> int:
        return row_of(int(np.searchsorted(starts_of(lengths), at, "right")) - 1)

    # drop_null fails on lists that have string views inside, as Polars writes them.
    return array.flatten(), lengths, outer_row


class _Converter(NamedTuple):
    target: Target

    def ragged(self, array: Any, path: str, row_of: _RowOf) -> Decoded:
        array, path, _ = _unwrapped(array, path)
        values, lengths, row_of = _flattened(array, row_of)
        return Decoded(self.fixed(values, path, self.target.shape[1:], row_of), lengths)

    def fixed(self, array: Any, path: str, shape: Any, row_of: _RowOf) -> Array:
        array, path, axes = _unwrapped(array, path)
        if not array.null_count:
            return self._not_null(array, path, shape, axes, row_of)
        out, valid = np.empty((len(array), *shape), self.target.dtype), _valid(array)
        out[~valid] = self._fill(row_of(int(valid.argmin())))
        out[valid] = self._not_null(array, path, shape, axes, row_of)
        return out

    def _not_null(self, array: Any, path: str, shape: Any, axes: int, row_of: _RowOf) -> Array:
        """The rows that are not null. A tensor's `axes` are one list in its storage."""
        if is_list(array.type):
            values, lengths, inner_row_of = _flattened(array, row_of)
            wrong = lengths != math.prod(shape[:axes])
            if array.null_count:
                wrong &= _valid(array)
            if wrong.any():
                raise DataError(
                    f"{self.target.place} has a list of {lengths[wrong.argmax()]:,} values in row "
                    f"{row_of(int(wrong.argmax())):,}, where its first rows have {shape[0]:,}. "
                    "Only the outermost list of a row can be padded, and ladle tells whether it "
                    "must be from the first rows and the totals. Write the file again with a "
                    f"shorter row first, or leave the field out with {argument('fields')}."
                )
            found = self.fixed(values, path, shape[axes:], inner_row_of)
            return found.reshape(len(array) - array.null_count, *shape)
        if array.null_count:
            array = array.drop_null()
        dtype = self.target.dtype
        if not len(array):
            return np.empty(0, dtype)
        if dtype.kind in "Ob":
            return np.asarray(array.to_numpy(zero_copy_only=False), dtype)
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
