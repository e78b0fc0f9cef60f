"""The files behind a dataset: a description that pickles, and is opened in each process."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Array, Index, PathFilter
from ladle._native import fallback
from ladle._storage import cache
from ladle._storage.leases import Lease
from ladle._storage.local import FileVersion, LocalReader, changed
from ladle._storage.ranges import Reader
from ladle._storage.remote.reader import RemoteReader
from ladle._storage.remote.store import RemoteFile
from ladle._storage.unpack import CachedArray


class LocalFile(NamedTuple):
    """A file that is read in place."""

    path: str
    file_version: FileVersion


# An Array is the bytes of an array in memory.
Special = CachedArray | RemoteFile | Array
Holder = LocalFile | Special


class _Opened(NamedTuple):
    process: int
    table: Reader
    lease: Lease | None


class FileSet:
    def __init__(
        self, paths: list[str], file_versions: Index, special: dict[int, Special], mmap: bool = True
    ) -> None:
        self.paths = paths  # "" for an array in memory
        self.file_versions = file_versions
        self.special = special  # what is not a plain file, by its number
        self.mmap = mmap
        self._opened: _Opened | None = None

    @classmethod
    def of(cls, holders: Sequence[Holder], mmap: bool = True) -> "FileSet":
        nowhere = LocalFile("", FileVersion(0, 0, 0))
        places = [nowhere if isinstance(one, np.ndarray) else one for one in holders]
        return cls(
            [place.path for place in places],
            np.array([place.file_version for place in places], np.int64).reshape(-1, 3),
            {number: one for number, one in enumerate(holders) if not isinstance(one, LocalFile)},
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
        file_versions = np.concatenate([files.file_versions for files in sets])
        return cls(paths, file_versions, special, all(files.mmap for files in sets)), firsts

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSet, (self.paths, self.file_versions, self.special, self.mmap)

    def table(self) -> Reader:
        """Unpacks whatever is not in the cache yet."""
        opened = self._opened
        # A forked child can use its parent's mappings, but needs a lease and threads of its own.
        if opened is None or (
            opened.process != os.getpid()
            and (opened.lease or isinstance(opened.table, RemoteReader))
        ):
            opened = self._opened = self._open()
        return opened.table

    def check(self, also: PathFilter | None) -> None:
        """`also` may be slow, so it is asked only about files that have changed."""
        self.table().check_unchanged()
        if also is None:
            return
        for number, (path, file_version) in enumerate(
            zip(self.paths, self.file_versions.tolist(), strict=True)
        ):
            with contextlib.suppress(OSError):
                if number in self.special or FileVersion.of(os.stat(path)) == tuple(file_version):
                    continue
            if also(path):
                raise changed(path, FileVersion(*file_version))

    def _open(self) -> _Opened:
        sources: list[str | Array] = list(self.paths)
        file_versions = np.column_stack(
            [self.file_versions, np.full(len(sources), fallback.CHECK_ALL, np.int64)]
        )
        packed, remote, lease = {}, {}, None
        for number, holder in self.special.items():
            if isinstance(holder, CachedArray):
                packed[number] = holder
            elif isinstance(holder, RemoteFile):
                remote[number], sources[number] = holder, np.empty(0, np.uint8)
                file_versions[number] = 0
            else:
                sources[number] = holder
        if packed:
            entries, lease = cache.provide(list(packed.values()))
            for (number, array), entry in zip(packed.items(), entries, strict=True):
                sources[number] = entry
                file_versions[number] = cache.HEADER_BYTES + array.nbytes, 0, 0, fallback.CHECK_SIZE
            # Nothing reads the originals any more, but a change to one must still be noticed.
            local = [array for array in packed.values() if not array.remote]
            origins = {array.path: (*array.file_version, fallback.CHECK_ALWAYS) for array in local}
            sources += origins
            more = np.array(list(origins.values()), np.int64).reshape(-1, 4)
            file_versions = np.concatenate([file_versions, more])
        table: Reader = LocalReader(sources, file_versions, mmap=self.mmap)
        unpacked = [array.remote for array in packed.values() if array.remote]
        if remote or unpacked:
            table = RemoteReader(table, len(sources), remote, unpacked, self.mmap)
        return _Opened(os.getpid(), table, lease)
