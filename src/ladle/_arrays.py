"""Type aliases for arrays, and functions on arrays of row numbers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Index = NDArray[np.int64]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Batch = dict[str, Any]
Allocate = Callable[[Shape, DType], Array]
PathFilter = Callable[[str], bool]


def starts_of(lengths: Sequence[int] | Array) -> Index:
    """0, followed by the cumulative sum."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def join_starts(each: Sequence[Index]) -> Index:
    """Concatenate several `starts_of` arrays into one."""
    return starts_of(np.concatenate([np.diff(starts) for starts in each]))


def groups(labels: Index) -> Iterator[tuple[int, Index]]:
    """Yield each distinct label with its indices, so that callers loop per group, not per row."""
    if len(labels):
        order = np.argsort(labels, kind="stable")
        for slots in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            yield int(labels[slots[0]]), slots


def span_bytes(shape: Sequence[int], strides: Sequence[int], dtype: DType) -> int:
    """From the first byte of a strided array to the end of its last value."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return last + dtype.itemsize if all(shape) else 0
