"""Decodes a chunked column into the cache, so that any of its rows can be read in place.

An entry holds one file's values. For strings, their offsets and validity bits follow; for
variable-length rows, their offsets; and last a summary of three int64.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import IO

import numpy as np

from ladle._arrays import DType, starts_of
from ladle._columns.chunked import ChunkedColumn
from ladle._columns.chunked_array import ChunkedArray
from ladle._fields import Field, varies_in_length
from ladle._formats.layouts import (
    BYTE,
    ArrayLayout,
    BitLayout,
    Decoded,
    Layout,
    ListLayout,
    NullableLayout,
    StringLayout,
)
from ladle._opening.parts import Part
from ladle._platform import default_workers
from ladle._progress import Advance, progress
from ladle._storage.cache import HEADER_BYTES
from ladle._storage.derived import open_derived
from ladle._storage.unpack import CachedArray
from ladle._threads import parallel_map

_INT64 = np.dtype(np.int64)
_TASK_BYTES = 2**22
_SUMMARY_BYTES = 3 * _INT64.itemsize


class _Writer:
    """The Derive function of one array's entry."""

    def __init__(self, array: ChunkedArray, advance: Advance) -> None:
        self._array, self._advance = array, advance
        files = [(name, array.file_set.identity(n)) for name, (n, _) in array.files.items()]
        _, dtype, shape, fill, _ = array.target
        identity = ascii((dtype, shape, fill, array.member, array.identity, files)).encode()
        self.__name__ = f"decompressed_v1_{hashlib.sha256(identity).hexdigest()}"

    def __call__(self, stream: IO[bytes], path: str, out: IO[bytes]) -> None:
        sizes, valid, lengths, is_text = [], [], [], True
        for values, row_lengths in self._chunks():
            if row_lengths is not None:
                lengths.append(row_lengths)
            if values.dtype.hasobject:
                objects = values.reshape(-1).tolist()
                is_text &= not any(isinstance(one, bytes) for one in objects)
                strings = [one.encode() if isinstance(one, str) else one or b"" for one in objects]
                sizes.append(np.fromiter(map(len, strings), _INT64, len(strings)))
                valid.append(np.array([one is not None for one in objects], bool))
                values = np.frombuffer(b"".join(strings), BYTE)
            out.write(values.reshape(-1).view(BYTE).data)
        summary = [out.tell(), sum(map(len, sizes)) if sizes else -1, is_text]
        if sizes:
            out.write(starts_of(np.concatenate(sizes)).view(BYTE).data)
            out.write(np.packbits(np.concatenate(valid), bitorder="little").data)
        if lengths:
            out.write(starts_of(np.concatenate(lengths)).view(BYTE).data)
        out.write(np.array(summary, _INT64).tobytes())

    def _chunks(self) -> Iterator[Decoded]:
        array, count, threads = self._array, len(self._array.starts) - 1, default_workers()
        step = max(_TASK_BYTES * count // max(array.total, 1), 1)
        spans = (range(first, min(first + step, count)) for first in range(0, count, step))
        while several := list(itertools.islice(spans, threads)):
            yield from parallel_map(array.decode, several, threads)
            self._advance(array.total * sum(map(len, several)) // count)


def cached_parts(column: ChunkedColumn) -> list[Part[Layout]]:
    """Writes the entries that are missing."""
    arrays = [one for one in column.arrays if one.starts[-1]]
    with progress("ladle: decoding", sum(one.total for one in arrays)) as advance:
        return [Part(one.target.place, None, _layout(column.field, one, advance)) for one in arrays]


def _layout(field: Field, array: ChunkedArray, advance: Advance) -> Layout:
    file, writer = array.file_set.file(array.files[""][0]), _Writer(array, advance)
    cached = CachedArray(file, array.member, 0, 0, None, None, writer)
    with open_derived(cached) as (entry, stream):
        stream.seek(HEADER_BYTES + entry.nbytes - _SUMMARY_BYTES)
        size, strings, is_text = np.frombuffer(stream.read(_SUMMARY_BYTES), _INT64).tolist()
    at, rows, is_ragged = HEADER_BYTES, int(array.starts[-1]), varies_in_length(field)

    def next_array(dtype: DType, *sizes: int) -> ArrayLayout:
        nonlocal at
        found = ArrayLayout(dtype, sizes, at, source=entry)
        at += found.nbytes
        return found

    values: Layout
    shape = field.shape[1:] if is_ragged else field.shape
    per_value = max(math.prod(shape), 1)
    if strings < 0:
        count = size // (per_value * field.dtype.itemsize) if is_ragged else rows
        values = next_array(field.dtype, count, *shape)
    else:
        data, bounds = next_array(BYTE, size), next_array(_INT64, strings + 1).as_bounds()
        valid = BitLayout(strings, next_array(BYTE, -(-strings // 8)))
        values = NullableLayout(strings, StringLayout(strings, bounds, data, is_text, size), valid)
        values = ListLayout.fixed(values, strings // per_value if is_ragged else rows, shape)
    if not is_ragged:
        return values
    return ListLayout(rows, next_array(_INT64, rows + 1).as_bounds(), values, values.rows)
