"""A picklable list of a dataset's files, from which each process opens its own Reader."""

import contextlib
import os
from array import array
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Array, Index, PathFilter
from ladle._native.interface import CHECK_ALL, CHECK_ALWAYS, CHECK_SIZE
from ladle._paths import Paths
from ladle._storage import cache
from ladle._storage.extents import ExtentReader, HeldBytes
from ladle._storage.leases import Lease
from ladle._storage.local import FileVersion, LocalFile, LocalReader, read_error
from ladle._storage.reader import Ranges, Reader, merged
from ladle._storage.remote.in_memory import download
from ladle._storage.remote.reader import RemoteReader
from ladle._storage.remote.store import CONNECTIONS, RemoteFile
from ladle._storage.unpack import CachedArray
from ladle._threads import ThreadPool

NonLocal = CachedArray | RemoteFile | Array  # an Array holds the bytes of an array in memory
Storage = LocalFile | NonLocal
_NO_VERSION = FileVersion(0, 0, 0)
_REQUEST_GAP = 2**16


class _Opened(NamedTuple):
    process: int
    reader: Reader
    lease: Lease | None


class FileSet:
    """Stores only a path and a version per local file, since there may be millions."""

    def __init__(self, mmap: bool) -> None:
        self.paths = Paths()  # "" for an array in memory
        self.others: dict[int, NonLocal] = {}
        self._mmap, self._versions = mmap, array("q")  # as LocalReader takes them
        self._ctimes, self.has_remote = array("q"), False
        self._opened: _Opened | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def add(self, file: Storage) -> int:
        """Returns the file's number. All files are added before the first read."""
        number = len(self._ctimes)
        if not isinstance(file, LocalFile):
            self.others[number] = file
            self.has_remote |= isinstance(file, RemoteFile)
            file = LocalFile("" if isinstance(file, np.ndarray) else file.path, _NO_VERSION, 0)
        self.paths.append(file.path)
        self._versions.extend((*file.version, CHECK_ALL))
        self._ctimes.append(file.ctime_ns)
        return number

    def add_local(self, paths: list[str], status: Index) -> int:
        """Many at once, each with its FileVersion and ctime. Returns the first one's number."""
        number, versions = len(self._ctimes), status.copy()
        versions[:, 3] = CHECK_ALL
        self.paths.extend(paths)
        self._versions.frombytes(versions.tobytes())
        self._ctimes.frombytes(status[:, 3].tobytes())
        return number

    def file(self, number: int) -> Any:
        if number in self.others:
            return self.others[number]
        version = FileVersion(*self._versions[4 * number : 4 * number + 3])
        return LocalFile(self.paths[number], version, self._ctimes[number])

    def identity(self, number: int) -> object:
        """Changes whenever the file's contents do."""
        return (
            file.identity()
            if isinstance(file := self.file(number), RemoteFile)
            else tuple(file[1:])
        )

    @classmethod
    def concat(cls, sets: Sequence["FileSet"]) -> "FileSet":
        joined = cls(all(files._mmap for files in sets))
        for files in sets:
            joined.others.update({len(joined.paths) + n: one for n, one in files.others.items()})
            joined.paths.extend(files.paths)
            joined._versions += files._versions
            joined._ctimes += files._ctimes
            joined.has_remote |= files.has_remote
        joined.reader()  # takes a lease on cache entries before the parts release theirs
        return joined

    def reader(self) -> Reader:
        """The first call unpacks whatever is not in the cache yet."""
        opened = self._opened
        # A forked child can use its parent's mappings, but needs a lease and threads of its own.
        if opened is None or (
            opened.process != os.getpid()
            and (opened.lease or isinstance(opened.reader, RemoteReader))
        ):
            opened = self._opened = self._open()
        return opened.reader

    def copy_sample(self, ranges: Ranges, out: Array) -> None:
        """As Reader.copy, but downloads only about these bytes, and none into the cache."""
        reader = self.reader().without_read_ahead()
        each = ((number, self.others.get(number)) for number in np.unique(ranges[:, 0]).tolist())
        if remote := {number: one for number, one in each if isinstance(one, RemoteFile)}:
            wanted = merged(ranges[np.isin(ranges[:, 0], list(remote))], _REQUEST_GAP)
            pool = ThreadPool(CONNECTIONS, "ladle-download")
            try:
                reader = ExtentReader(reader, HeldBytes([download(remote, wanted, np.empty, pool)]))
            finally:
                pool.cancel()
        reader.copy(ranges, out)

    def origin(self, number: int) -> tuple[Hashable, int]:
        """What a file's bytes are a part of, and where they begin, however often it is opened."""
        one = self.others.get(number)
        if isinstance(one, np.ndarray):
            return "memory", one.ctypes.data
        if isinstance(one, CachedArray):
            return one.key(), 0
        return self.paths[number] if one is None else one.identity(), 0

    def check_unchanged(self, also: PathFilter | None) -> None:
        """Checks the files that this process has read, and those that `also` accepts."""
        self.reader().check_unchanged()
        if also is None:
            return
        for number, path in enumerate(self.paths):
            if number in self.others:
                continue
            old = self.file(number).version
            with contextlib.suppress(OSError):
                if FileVersion.of(os.stat(path)) == old:
                    continue
            if also(path):  # last, since it may be slow
                raise read_error(path, old)

    def _open(self) -> _Opened:
        versions = np.frombuffer(self._versions, np.int64).reshape(-1, 4)
        sources: dict[int, str | Array] = {}  # where they differ from `paths`
        cached, remote, lease = {}, {}, None
        for number, one in self.others.items():
            if isinstance(one, CachedArray):
                cached[number] = one
            elif isinstance(one, RemoteFile):
                remote[number], sources[number] = one, np.empty(0, np.uint8)
            else:
                sources[number] = one
        # The originals of cached arrays are no longer read, but a change must still be noticed.
        originals = [one.file for one in cached.values()]
        if cached:
            versions = versions.copy()
            entries, lease = cache.ensure_unpacked(list(cached.values()))
            for (number, one), entry in zip(cached.items(), entries, strict=True):
                sources[number] = entry
                versions[number] = cache.HEADER_BYTES + one.nbytes, 0, 0, CHECK_SIZE
            local = {one.path: one.version for one in originals if isinstance(one, LocalFile)}
            sources.update(enumerate(local, len(self.paths)))
            versions = np.vstack([versions, *((*v, CHECK_ALWAYS) for v in local.values())])
        reader: Reader = LocalReader(self.paths, versions, self._mmap, sources)
        watched = [one for one in originals if isinstance(one, RemoteFile)]
        if remote or watched:
            reader = RemoteReader(reader, len(versions), remote, watched, self._mmap)
        return _Opened(os.getpid(), reader, lease)
