"""Transactions on one LMDB file, from any number of threads and processes.

LMDB's own locking is off. Its lock file lists process ids, so it goes stale when the database is
replaced, clashes between containers and cannot be created on a read-only volume. Locking the
database file itself avoids all that, and the system releases the lock when its holder dies.
"""

import os
import secrets
import stat
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeAlias

import lmdb

from ladle._errors import size_text
from ladle._labels.key_log import damaged_error, foreign_error, gone_error
from ladle._platform import NO_BLOCK, lock_file, register_at_fork

Transaction: TypeAlias = "lmdb.Transaction[bytes]"

_GROWTH_BYTES = 2**32  # address space reserved for the file to grow during one transaction
_HEADER_BYTES = 8192


class _Mapping:
    """LMDB allows one environment per file and process, so all LmdbFiles of a file share this."""

    def __init__(self) -> None:
        self._environment: lmdb.Environment | None = None
        self._writable, self._size = False, 0

    def environment(self, path: str, file_size: int, write: bool) -> lmdb.Environment:
        if (write and not self._writable) or file_size + write * _GROWTH_BYTES > self._size:
            self.close()
        if self._environment is None:
            self._writable, self._size = write, 2 * file_size + write * _GROWTH_BYTES
            self._environment = _open(path, self._size, write)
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
        try:
            with _mutex, _open(temporary, _GROWTH_BYTES, True) as new, new.begin(write=True) as txn:
                txn.cursor().putmulti(items.items())
            with suppress(FileExistsError):
                os.link(temporary, self.path)
        finally:
            os.unlink(temporary)
        with ExitStack() as stack:
            os.fsync(_descriptor(stack, folder, os.O_RDONLY))

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Transaction]:
        with _mutex, ExitStack() as stack:
            descriptor = self._lock(stack, write)
            try:
                environment = self._environment(os.fstat(descriptor), write)
                with environment.begin(write=write) as txn:
                    yield txn
                # LMDB skips writing trailing pages that it freed, so the file would look truncated.
                if write and os.fstat(descriptor).st_size < _bytes_used(environment):
                    os.ftruncate(descriptor, _bytes_used(environment))
            except (lmdb.InvalidError, lmdb.VersionMismatchError):
                raise foreign_error(self.path) from None
            except (lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.BadTxnError) as error:
                raise damaged_error(self.path, str(error)) from None
            except lmdb.Error as error:
                self.release_memory()
                raise OSError(f"{self.path} could not be used: {error}.") from None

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
        # Readers could starve a writer, so everyone holds a second lock while waiting for the
        # first. Only fairness depends on that lock, so its file may be missing.
        with ExitStack() as waiting:
            with suppress(FileNotFoundError, PermissionError):
                flags = os.O_RDONLY | os.O_CREAT * write
                lock_file(_descriptor(waiting, f"{self.path}-gate", flags))
            lock_file(descriptor, shared=not write)
        return descriptor

    def _environment(self, status: os.stat_result, write: bool) -> lmdb.Environment:
        # Check sizes first, since reading a mapping past the end of its file kills the process.
        if not stat.S_ISREG(status.st_mode) or status.st_size < _HEADER_BYTES:
            raise (foreign_error(self.path) if self._mapping is None else gone_error(self.path))
        self._mapping = _mappings.setdefault((status.st_dev, status.st_ino), _Mapping())
        environment = self._mapping.environment(self.path, status.st_size, write)
        if status.st_size < (used := _bytes_used(environment)):
            how = f"it is cut short, at {size_text(status.st_size)} of {size_text(used)}"
            raise damaged_error(self.path, how)
        return environment


def _open(path: str, size: int, write: bool) -> lmdb.Environment:
    return lmdb.open(path, size, subdir=False, readonly=not write, lock=False, lib_version=0)


def _bytes_used(environment: lmdb.Environment) -> int:
    return (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]


def _descriptor(stack: ExitStack, path: str, flags: int) -> int:
    descriptor = os.open(path, flags | NO_BLOCK, 0o666)
    stack.callback(os.close, descriptor)
    return descriptor
