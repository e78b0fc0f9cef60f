"""Sorts a Collector's outputs by row on disk, in memory that does not grow with their number.

They are divided by ranges of rows into files, and those again, until each can be sorted in memory.
"""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from ladle._arrays import Array, Index, joined_ranges, starts_of

_SORTED_BYTES, _DIVIDED_BYTES = 2**22, 2**21  # at once
_MOST_PARTS = 48  # each is an open file
_INDEX_BYTES = 16  # that it takes to move a row, or one value of a variable-length row


class Record(NamedTuple):
    """Some rows' outputs."""

    rows: Index
    values: dict[str, Array]  # of variable-length rows, end to end
    lengths: dict[str, Index]  # of those

    def nbytes(self) -> int:
        """With what it takes to reorder them."""
        arrays = [self.rows, *self.values.values(), *self.lengths.values()]
        moved = len(self.rows) + sum(len(self.values[name]) for name in self.lengths)
        return sum(one.nbytes for one in arrays) + _INDEX_BYTES * moved

    def parts(self, each: Sequence[Index]) -> Iterator["Record"]:
        """For each array of slots, the rows that are there."""
        starts = {name: starts_of(own) for name, own in self.lengths.items()}
        for slots in each:
            lengths = {name: own[slots] for name, own in self.lengths.items()}
            places = {
                name: joined_ranges(starts[name][slots], own) for name, own in lengths.items()
            }
            values = {name: one[places.get(name, slots)] for name, one in self.values.items()}
            yield Record(self.rows[slots], values, lengths)


def _joined(records: Sequence[Record]) -> Record:
    first = records[0]
    return Record(
        np.concatenate([one.rows for one in records]),
        {name: np.concatenate([one.values[name] for one in records]) for name in first.values},
        {name: np.concatenate([one.lengths[name] for one in records]) for name in first.lengths},
    )


class Bounds(NamedTuple):
    """The lowest and highest row of some records, and their size."""

    lowest: int = 2**63
    highest: int = -1
    nbytes: int = 0

    def union(self, other: "Bounds") -> "Bounds":
        lowest, highest = min(self.lowest, other.lowest), max(self.highest, other.highest)
        return Bounds(lowest, highest, self.nbytes + other.nbytes)


class Spool:
    """Records in a file that has no name, so a crash leaves nothing."""

    def __init__(self, folder: str) -> None:
        self.bounds, self._folder = Bounds(), folder
        self._file: IO[bytes] | None = None

    def add(self, record: Record) -> None:
        if self._file is None:
            os.makedirs(self._folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        pickle.dump(record, self._file, pickle.HIGHEST_PROTOCOL)
        self._file.flush()
        added = Bounds(int(record.rows.min()), int(record.rows.max()), record.nbytes())
        self.bounds = self.bounds.union(added)

    def drain(self) -> Iterator[Record]:
        """Frees the disk space after the last one."""
        if (file := self._file) is not None:
            end = file.tell()
            file.seek(0)
            while file.tell() < end:
                yield pickle.load(file)
            self.close()

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # a write that failed is tried again
                self._file.close()


class Sorter:
    def __init__(self, folder: str, bounds: Sequence[Bounds]) -> None:
        """`bounds` cover the records that will be added."""
        whole = Bounds()
        for one in bounds:
            whole = whole.union(one)
        count = min(2 * whole.nbytes // _SORTED_BYTES + 1, _MOST_PARTS)
        self._folder, self._lowest = folder, whole.lowest
        self._width = (whole.highest - whole.lowest) // count + 1
        self._parts = [Spool(folder) for _ in range(count)]
        self._waiting, self._waiting_bytes = list[Record](), 0

    def add(self, record: Record) -> None:
        self._waiting.append(record)
        self._waiting_bytes += record.nbytes()
        if self._waiting_bytes >= _DIVIDED_BYTES:
            self._divide()

    def _divide(self) -> None:
        record = _joined(self._waiting)
        self._waiting, self._waiting_bytes = [], 0
        numbers = ((record.rows - self._lowest) // self._width).astype(np.uint8)
        ends = np.bincount(numbers, minlength=len(self._parts)).cumsum()
        each = np.split(np.argsort(numbers, kind="stable"), ends[:-1])
        for spool, part in zip(self._parts, record.parts(each), strict=True):
            if len(part.rows):
                spool.add(part)

    def drain(self) -> Iterator[Record]:
        """All rows in ascending order. Equal ones are in the same record."""
        if self._waiting:
            self._divide()
        for spool in self._parts:
            lowest, highest, nbytes = spool.bounds
            if nbytes > _SORTED_BYTES and lowest < highest:
                with contextlib.closing(Sorter(self._folder, [spool.bounds])) as inner:
                    for record in spool.drain():
                        inner.add(record)
                    yield from inner.drain()
            elif nbytes:
                record = _joined(list(spool.drain()))
                yield from record.parts([np.argsort(record.rows)])

    def close(self) -> None:
        for spool in self._parts:
            spool.close()
