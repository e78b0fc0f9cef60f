"""The files behind a dataset: a description that pickles, and is opened in each process."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._native import twin
from ladle._storage import cache
from ladle._storage.leases import Lease
from ladle._storage.table import FileTable, Stamp
from ladle._storage.unpack import Packed
from ladle._types import Array, Index


class Plain(NamedTuple):
    """A file that is read in place."""

    path: str
    stamp: Stamp


# An Array is the bytes of an array in memory.
Holder = Plain | Packed | Array


class _Opened(NamedTuple):
    process: int
    table: FileTable
    lease: Lease | None


class FileSet:
    def __init__(self, paths: list[str], stamps: Index, special: dict[int, Packed | Array]) -> None:
        self.paths = paths  # "" for an array in memory
        self.stamps = stamps
        self.special = special  # what is not a plain file, by its number
        self._opened: _Opened | None = None

    @classmethod
    def of(cls, holders: Sequence[Holder]) -> "FileSet":
        nowhere = Plain("", Stamp(0, 0, 0))
        places = [nowhere if isinstance(one, np.ndarray) else one for one in holders]
        return cls(
            [place.path for place in places],
            np.array([place.stamp for place in places], np.int64).reshape(-1, 3),
            {number: one for number, one in enumerate(holders) if not isinstance(one, Plain)},
        )

    @classmethod
    def joined(cls, sets: Sequence["FileSet"]) -> tuple["FileSet", list[int]]:
        """All the sets as one, and the number at which each begins."""
        paths: list[str] = []
        special, firsts = {}, []
        for files in sets:
            firsts.append(len(paths))
            special.update({len(paths) + number: one for number, one in files.special.items()})
            paths += files.paths
        return cls(paths, np.concatenate([files.stamps for files in sets]), special), firsts

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSet, (self.paths, self.stamps, self.special)

    def table(self) -> FileTable:
        """Unpacks whatever is not in the cache yet."""
        opened = self._opened
        # A forked child can use its parent's mappings, but needs a lease of its own.
        if opened is None or (opened.lease and opened.process != os.getpid()):
            opened = self._opened = self._open()
        return opened.table

    def _open(self) -> _Opened:
        sources: list[str | Array] = list(self.paths)
        stamps = np.column_stack([self.stamps, np.full(len(sources), twin.CHECK_ALL, np.int64)])
        packed = {}
        for number, holder in self.special.items():
            if isinstance(holder, Packed):
                packed[number] = holder
            else:
                sources[number] = holder
        if not packed:
            return _Opened(os.getpid(), FileTable(sources, stamps), None)
        entries, lease = cache.provide(list(packed.values()))
        for (number, array), entry in zip(packed.items(), entries, strict=True):
            sources[number] = entry
            stamps[number] = cache.HEADER_BYTES + array.nbytes, 0, 0, twin.CHECK_SIZE
        # Nothing reads the originals any more, but a change to one must still be noticed.
        origins = {array.path: (*array.stamp, twin.CHECK_ALWAYS) for array in packed.values()}
        stamps = np.concatenate([stamps, np.array(list(origins.values()), np.int64)])
        return _Opened(os.getpid(), FileTable([*sources, *origins], stamps), lease)
