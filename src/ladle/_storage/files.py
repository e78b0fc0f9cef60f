"""The files behind a dataset: a description that pickles, and is opened in each process."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._native import twin
from ladle._storage import cache
from ladle._storage.leases import Lease
from ladle._storage.ranges import Table
from ladle._storage.remote.store import RemoteFile
from ladle._storage.remote.table import RemoteTable
from ladle._storage.table import FileTable, Stamp, changed
from ladle._storage.unpack import Packed
from ladle._types import Array, Index, PathFilter


class Plain(NamedTuple):
    """A file that is read in place."""

    path: str
    stamp: Stamp


# An Array is the bytes of an array in memory.
Special = Packed | RemoteFile | Array
Holder = Plain | Special


class _Opened(NamedTuple):
    process: int
    table: Table
    lease: Lease | None


class FileSet:
    def __init__(
        self, paths: list[str], stamps: Index, special: dict[int, Special], mmap: bool = True
    ) -> None:
        self.paths = paths  # "" for an array in memory
        self.stamps = stamps
        self.special = special  # what is not a plain file, by its number
        self.mmap = mmap
        self._opened: _Opened | None = None

    @classmethod
    def of(cls, holders: Sequence[Holder], mmap: bool = True) -> "FileSet":
        nowhere = Plain("", Stamp(0, 0, 0))
        places = [nowhere if isinstance(one, np.ndarray) else one for one in holders]
        return cls(
            [place.path for place in places],
            np.array([place.stamp for place in places], np.int64).reshape(-1, 3),
            {number: one for number, one in enumerate(holders) if not isinstance(one, Plain)},
            mmap,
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
        stamps = np.concatenate([files.stamps for files in sets])
        return cls(paths, stamps, special, all(files.mmap for files in sets)), firsts

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSet, (self.paths, self.stamps, self.special, self.mmap)

    def table(self) -> Table:
        """Unpacks whatever is not in the cache yet."""
        opened = self._opened
        # A forked child can use its parent's mappings, but needs a lease and threads of its own.
        if opened is None or (
            opened.process != os.getpid()
            and (opened.lease or isinstance(opened.table, RemoteTable))
        ):
            opened = self._opened = self._open()
        return opened.table

    def check(self, also: PathFilter | None) -> None:
        """`also` may be slow, so it is asked only about files that have changed."""
        self.table().sweep()
        if also is None:
            return
        for number, (path, stamp) in enumerate(zip(self.paths, self.stamps.tolist(), strict=True)):
            with contextlib.suppress(OSError):
                if number in self.special or Stamp.of(os.stat(path)) == tuple(stamp):
                    continue
            if also(path):
                raise changed(path, Stamp(*stamp))

    def _open(self) -> _Opened:
        sources: list[str | Array] = list(self.paths)
        stamps = np.column_stack([self.stamps, np.full(len(sources), twin.CHECK_ALL, np.int64)])
        packed, remote, lease = {}, {}, None
        for number, holder in self.special.items():
            if isinstance(holder, Packed):
                packed[number] = holder
            elif isinstance(holder, RemoteFile):
                remote[number], sources[number] = holder, np.empty(0, np.uint8)
                stamps[number] = 0
            else:
                sources[number] = holder
        if packed:
            entries, lease = cache.provide(list(packed.values()))
            for (number, array), entry in zip(packed.items(), entries, strict=True):
                sources[number] = entry
                stamps[number] = cache.HEADER_BYTES + array.nbytes, 0, 0, twin.CHECK_SIZE
            # Nothing reads the originals any more, but a change to one must still be noticed.
            local = [array for array in packed.values() if not array.remote]
            origins = {array.path: (*array.stamp, twin.CHECK_ALWAYS) for array in local}
            sources += origins
            more = np.array(list(origins.values()), np.int64).reshape(-1, 4)
            stamps = np.concatenate([stamps, more])
        table: Table = FileTable(sources, stamps, mmap=self.mmap)
        unpacked = [array.remote for array in packed.values() if array.remote]
        if remote or unpacked:
            table = RemoteTable(table, len(sources), remote, unpacked, self.mmap)
        return _Opened(os.getpid(), table, lease)
