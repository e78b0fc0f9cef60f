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
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.asarray(lengths).cumsum(dtype=np.int64, out=starts[1:])
    return starts


def join_starts(each: Sequence[Index]) -> Index:
    """Concatenate several `starts_of` arrays into one."""
    return starts_of(np.concatenate([np.diff(starts) for starts in each]))


def joined_ranges(firsts: Index, sizes: Index) -> Index:
    """The numbers of the ranges that begin at `firsts`, end to end."""
    starts = starts_of(sizes)
    numbers = (firsts - starts[:-1]).repeat(sizes)
    numbers += np.arange(starts[-1])
    return numbers


def is_masked(value: Any) -> bool:
    """Like np.ma.is_masked, which fails on structured dtypes and is slow to import."""
    if type(value) is np.ndarray or not isinstance(value, np.ndarray):
        return False
    return bool(np.ascontiguousarray(np.ma.getmask(value)).view(bool).any())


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


def ranges_of_about(starts: Index, size: int) -> list[tuple[int, int]]:
    """Cuts items, which begin at `starts` if laid end to end, into ranges of about this size."""
    edges = []
    if starts[-1] > size:
        edges = (np.flatnonzero(np.diff(starts[:-1] // size)) + 1).tolist()
    return list(zip([0, *edges], [*edges, len(starts) - 1], strict=True))
