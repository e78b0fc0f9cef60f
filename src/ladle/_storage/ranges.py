"""Byte ranges of numbered files, and what a dataset asks of the table that holds those files."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ladle._arrays import Array, Index
from ladle._errors import DataError
from ladle._native import fallback, kernel
from ladle._storage import tuning

# A row for each range: the file's number, the offset, the bytes, and their place in an output.
Ranges = Index


class Reader(Protocol):
    """`planned` says that `expect` was told of the bytes, so nothing need be read ahead now."""

    def gather(
        self, index: Index, columns: list[fallback.GatherRequest], planned: bool = False
    ) -> None:
        """Fill each column's output with the rows `index`."""

    def copy(self, ranges: Ranges, out: Array, planned: bool = False) -> None:
        """Fill `out` from ranges in any order."""

    def expect(self, ranges: Ranges, wanted: bool = True) -> bool:
        """Start to fetch bytes that will be wanted soon. Returns whether any was missing.

        Bytes that are not `wanted` have been read, and will not be again in this epoch.
        """

    def check_unchanged(self) -> None:
        """Raise DataError if a file has changed."""


def ranges_of(index: Index, starts: Index, segments: Index, row_bytes: int) -> Ranges:
    """Where rows lie, each with its place in an output of them all."""
    if len(index) and (index.min() < starts[0] or index.max() >= starts[-1]):
        raise IndexError("A row lies outside the dataset.")
    found = np.empty(len(index), np.int64)
    kernel.locate(starts[:-1], index, found)
    files, offsets, strides = segments.take(found, axis=0).T
    ranges = np.empty((len(index), 4), np.int64)
    ranges[:, 0] = files
    ranges[:, 1] = offsets + (index - starts[found]) * strides
    ranges[:, 2] = row_bytes
    ranges[:, 3] = np.arange(len(index)) * row_bytes
    return ranges


def column_ranges(index: Index, columns: Sequence[fallback.GatherRequest]) -> Ranges:
    each = [ranges_of(index, column[0], column[1], column[2]) for column in columns]
    return np.concatenate([np.empty((0, 4), np.int64), *each])


def in_file_order(ranges: Ranges) -> Ranges:
    # As floats, which cannot overflow. Only speed depends on this order being exact.
    places = ranges[:, 0] * (ranges[:, 1].max(initial=0) + 1.0) + ranges[:, 1]
    return ranges.take(np.argsort(places), axis=0)


def merged(ranges: Ranges, gap: int) -> Ranges:
    """The fewest ranges, in order, that cover these and leave out every longer gap."""
    if not ranges[:, 2].all():
        ranges = ranges[ranges[:, 2] > 0]
    if not len(ranges):
        return ranges
    files, offsets, sizes, _ = ranges.T
    # The files are laid end to end on one axis, since sorting plain numbers is fastest.
    low, high, width = int(files.min()), int(files.max()), int((offsets + sizes).max()) + gap + 1
    if (high - low + 1) * width >= 2**63:
        lower = files <= (low + high) // 2
        return np.concatenate([merged(ranges[lower], gap), merged(ranges[~lower], gap)])
    begins = (files - low) * width + offsets
    ends = np.sort(begins + sizes)
    begins.sort()
    apart = begins[1:] > ends[:-1] + gap
    begins, ends = begins[np.append(True, apart)], ends[np.append(apart, True)]
    files, offsets = np.divmod(begins, width)
    return np.column_stack([files + low, offsets, ends - begins, np.zeros_like(files)])


def gather_by_ranges(
    table: Reader, index: Index, columns: list[fallback.GatherRequest], planned: bool = False
) -> None:
    """`gather`, for a table that does better when it sees all the ranges at once."""
    for starts, segments, row_bytes, out, *field_ops in columns:
        if not row_bytes or not len(index):
            continue
        stored = np.empty(len(index) * row_bytes, np.uint8) if field_ops else out
        table.copy(ranges_of(index, starts, segments, row_bytes), stored, planned)
        for ops in field_ops:
            apply_ops(stored, row_bytes, ops, out)


def apply_ops(stored: Array, row_bytes: int, ops: fallback.KernelOps, out: Array) -> None:
    """Apply a recipe to the bytes of rows that lie in memory."""
    rows = len(stored) // row_bytes
    files = kernel.open_files((stored.data,), np.zeros((1, 4), np.int64), True, np.zeros(1, bool))
    column = np.array([0, rows]), np.array([[0, 0, row_bytes]]), row_bytes, out, ops
    fault = tuning.gather(files, np.arange(rows), [column], False)
    if fault and fault[1]:
        raise MemoryError
    if fault:
        raise DataError(
            "An array given to a built-in transform maps a file that has shrunk since. Write the "
            "file again."
        )
