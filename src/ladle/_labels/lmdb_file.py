"""Transactions on one LMDB file, from any number of threads and processes.

LMDB's own locking is off. Its lock file lists process ids, so it goes stale when the database is
replaced, clashes between containers and cannot be created on a read-only volume. Locking the
database file itself avoids all that, and the system releases the lock when its holder dies.
"""

import errno
import os
import secrets
import shutil
import stat
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import lmdb

from ladle._errors import DataError, size_text
from ladle._labels.key_log import damaged_error, foreign_error, gone_error
from ladle._labels.lmdb_reader import Corrupt, Foreign, LmdbReader
from ladle._platform import MAPPING_LOCKS_FILE, lock_file, open_file, register_at_fork
from ladle._storage.local import FileVersion

Transaction: TypeAlias = Any  # an LmdbReader or, for writing, an lmdb.Transaction

_GROWTH_BYTES, _GROWTH_PER_KEY = 2**32, 2**15  # address space for the file to grow in one write
_MIN_GROWTH_BYTES = 2**24
_HEADER_BYTES = 8192
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class _Mapping:
    """LMDB allows one environment per file and process, so all LmdbFiles of a file share this."""

    def __init__(self) -> None:
        self._environment: lmdb.Environment | None = None
        self._size = 0

    def environment(self, path: str, size: int) -> lmdb.Environment:
        if size > self._size:
            self.close()
        if self._environment is None:
            self._size = size + size // 8
            self._environment = _open(path, self._size)
        return self._environment

    def close(self) -> None:
        if self._environment is not None:
            self._environment.close()
            self._environment = None

    __del__ = close


_mappings: "weakref.WeakValueDictionary[tuple[int, int], _Mapping]" = weakref.WeakValueDictionary()
# Look-ups release the GIL for every key, so threads are faster one at a time than concurrently.
_mutex = threading.RLock()


def _before_fork() -> None:
    """A child must not use its parent's LMDB state, so it inherits no mapping and no file lock."""
    _mutex.acquire()
    for mapping in list(_mappings.values()):
        mapping.close()


register_at_fork(before=_before_fork, after_in_parent=_mutex.release, after_in_child=_mutex.release)


class LmdbFile:
    _latest: tuple[FileVersion, LmdbReader] | None = None  # here, since old pickles lack it

    def __init__(self, path: str) -> None:
        self.path = path
        self._mapping: _Mapping | None = None

    def create(self, items: dict[bytes, bytes]) -> None:
        """Create the file atomically, unless another process creates it first."""
        folder, name = os.path.split(self.path)
        temporary = os.path.join(folder, f".{name}.{secrets.token_hex(8)}")
        try:
            os.close(os.open(temporary, os.O_CREAT | os.O_EXCL, 0o666))
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None
        with _mutex, ExitStack() as stack:
            stack.callback(Path(temporary).unlink, missing_ok=True)
            with self._explaining(), _open(temporary, _MIN_GROWTH_BYTES) as new:
                with new.begin(write=True) as txn:
                    txn.cursor().putmulti(items.items())
                size = _used_bytes(new)
            os.truncate(temporary, size)
            try:
                os.link(temporary, self.path)
            except OSError:  # it exists, or the file system has no hard links
                lock_file(_descriptor(stack, f"{self.path}-gate", os.O_RDWR | os.O_CREAT))
                if not os.path.lexists(self.path):
                    os.rename(temporary, self.path)
            with suppress(OSError):  # not every file system syncs folders
                os.fsync(_descriptor(stack, folder, os.O_RDONLY))

    @contextmanager
    def transaction(self, new_keys: int = 0) -> Iterator[Transaction]:
        """Without `new_keys`, it only reads."""
        with _mutex, ExitStack() as stack, self._explaining():
            descriptor = self._lock(stack, write=new_keys > 0)
            reader, version = self._reader(descriptor)
            if new_keys:
                with self._writing(descriptor, reader.size, new_keys) as txn:
                    yield txn
                return
            try:
                yield reader
            finally:  # whatever was read or raised then means nothing
                if FileVersion.of(os.fstat(descriptor)) != version:
                    raise DataError(
                        f"{self.path} was overwritten while it was being read. Wait for that to "
                        "finish, and try again. To restore a backup safely, rename it into place."
                    ) from None

    def _reader(self, descriptor: int) -> tuple[LmdbReader, FileVersion]:
        status = os.fstat(descriptor)
        version = FileVersion.of(status)
        if not stat.S_ISREG(status.st_mode) or version.size < _HEADER_BYTES:
            raise (foreign_error(self.path) if self._latest is None else gone_error(self.path))
        known, earlier = self._latest or (None, None)
        reader = LmdbReader(descriptor, earlier if known == version else None)
        if version.size < reader.size:
            how = f"it is cut short, at {size_text(version.size)} of {size_text(reader.size)}"
            raise damaged_error(self.path, how)
        self._latest = version, reader
        return reader, version

    @contextmanager
    def _writing(self, descriptor: int, size: int, new_keys: int) -> Iterator[Transaction]:
        status = os.fstat(descriptor)
        self._mapping = _mappings.setdefault((status.st_dev, status.st_ino), _Mapping())
        # No write can touch more pages than the file has, and it adds at most a kilobyte per key.
        growth = min(new_keys * _GROWTH_PER_KEY, size + new_keys * 2**12, _GROWTH_BYTES)
        environment = self._mapping.environment(self.path, size + growth + _MIN_GROWTH_BYTES)
        try:
            with environment.begin(write=True) as txn:
                yield txn
            size = _used_bytes(environment)
        finally:
            if MAPPING_LOCKS_FILE:  # there, LMDB also extends the file to the size of its mapping
                self._mapping.close()
                with suppress(OSError):
                    os.ftruncate(descriptor, LmdbReader(descriptor, None).size)
        # LMDB skips writing trailing pages that it freed, so the file would look truncated.
        if os.fstat(descriptor).st_size < size:
            os.ftruncate(descriptor, size)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (Foreign, lmdb.InvalidError, lmdb.VersionMismatchError):
            raise foreign_error(self.path) from None
        except (Corrupt, lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.BadTxnError):
            raise damaged_error(self.path, "some of its pages cannot be read") from None
        except lmdb.Error as error:
            self.release_memory()
            raise _write_error(self.path, error) from None

    def release_memory(self) -> None:
        """LMDB keeps the pages that its largest write needed until the file is closed."""
        with _mutex:
            if self._mapping is not None:
                self._mapping.close()

    def _lock(self, stack: ExitStack, write: bool) -> int:
        try:
            descriptor = _descriptor(stack, self.path, os.O_RDWR if write else os.O_RDONLY)
        except FileNotFoundError:
            raise gone_error(self.path) from None
        except IsADirectoryError:
            raise foreign_error(self.path) from None
        # Readers could starve a writer, so everyone holds a second lock while waiting for the
        # first. Only fairness depends on that lock, so its file may be missing.
        with ExitStack() as waiting:
            # NFS gives an exclusive lock only to a writable descriptor.
            flags = os.O_RDWR | os.O_CREAT if write else os.O_RDWR
            with suppress(OSError):
                lock_file(_descriptor(waiting, f"{self.path}-gate", flags))
            try:
                lock_file(descriptor, shared=not write)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                if write:  # a reader is safe, since a change is noticed
                    cause = (
                        "Its file system has no locks, so add labels on a local disk, or use Redis"
                    )
                    raise OSError(error.errno, cause, self.path) from None
        return descriptor


def _open(path: str, size: int) -> lmdb.Environment:
    # From version 3, the package would write LMDB 1.0's format by default.
    options: Any = {"lib_version": 0} if int(lmdb.__version__.partition(".")[0]) >= 3 else {}
    return lmdb.open(path, size, subdir=False, lock=False, **options)


def _used_bytes(environment: lmdb.Environment) -> int:
    return int((environment.info()["last_pgno"] + 1) * environment.stat()["psize"])


def _write_error(path: str, error: Exception) -> OSError:
    """LMDB reports a write that was cut short as an I/O error, whatever the cause."""
    text, code = str(error), errno.EIO
    cause = (
        f"LMDB failed ({text}). Check the disk, and any quota or limit on file sizes (ulimit -f)"
    )
    if isinstance(error, lmdb.MemoryError) or os.strerror(errno.ENOMEM) in text:
        code = errno.ENOMEM
        cause = "Memory or address space has run out. Raise ulimit -v, or add fewer keys at once"
    elif os.strerror(errno.ENOSPC) in text or shutil.disk_usage(os.path.dirname(path)).free < 2**20:
        code, cause = errno.ENOSPC, "The disk is full. Free some space"
    return OSError(code, f"{cause}. No earlier label is lost from", path)


def _descriptor(stack: ExitStack, path: str, flags: int) -> int:
    descriptor = open_file(path, flags, 0o666)
    stack.callback(os.close, descriptor)
    return descriptor
