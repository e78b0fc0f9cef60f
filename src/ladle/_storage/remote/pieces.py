"""Pieces of objects in the cache.

A piece's name says which bytes of which version it holds, and it is written once, by rename. So
whatever a reader finds under a name is right, and eviction is an unlink that needs no lease.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ladle._storage import cache
from ladle._storage.leases import leased_keys
from ladle._storage.remote.store import RemoteFile

_SPARE_DISK = 2**30  # left free, or a twentieth of a small disk
_TURN_BYTES = 2**20
_POLL_SECONDS = 0.01
_WAIT_SECONDS = 120  # for another process's download, since that process may be stopped


@functools.cache
def _boot() -> str:
    """Pieces are not synced to disk, so those from before a crash may hold anything."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


@functools.cache
def _claims(folder: str) -> int:
    """Never closed, since closing any descriptor of it would end all this process's claims."""
    return os.open(os.path.join(folder, "claims.lock"), os.O_RDWR | os.O_CREAT, 0o600)


class PieceCache:
    def __init__(self) -> None:
        self._cap = cache.cap()
        self._oldest_last: list[cache.Entry] = []
        self._folder = cache.location()
        with self._explained():
            cache.private_folder()
            self._pieces = os.path.join(self._folder, cache.PIECES)
            os.makedirs(self._pieces, mode=0o700, exist_ok=True)
            disk = shutil.disk_usage(self._folder)
            self._spare = min(_SPARE_DISK, disk.total // 20)
            with cache.ledger(self._folder) as ledger:
                self.room = min(self._cap, (ledger.used or 0) + disk.free - self._spare)

    def stem(self, file: RemoteFile, piece_bytes: int) -> str:
        """A piece's path is this and its number."""
        name = hashlib.sha256(f"{file.identity()} {piece_bytes} {_boot()}".encode()).hexdigest()
        return os.path.join(self._pieces, f"{name[:32]}.")

    def has(self, path: str, size: int) -> bool:
        """Also marks the piece as used."""
        try:
            os.utime(path)
            return os.stat(path).st_size == size + cache.TRAILER_BYTES
        except FileNotFoundError:
            return False

    def load(self, path: str, size: int) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as stream:
            data = stream.read(size)
            if len(data) + len(stream.read()) == size + cache.TRAILER_BYTES:
                return data
        return None

    @contextlib.contextmanager
    def claimed(self, stem: str, first: int, count: int) -> Iterator[None]:
        """Waits while another process downloads any of these pieces. It only saves work."""
        descriptor, start = _claims(self._folder), int(stem[-16:-1], 16) + first
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            try:  # a blocking call would take two processes' many threads for a deadlock
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, count, start)
                break
            except (BlockingIOError, PermissionError):
                time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, count, start)

    def keep(self, pieces: Iterable[tuple[str, bytes]], origin: str) -> None:
        """Stores pieces by their paths as they come, unless no room can be made for them."""
        trailer = os.fsencode(origin)[-cache.TRAILER_BYTES :].ljust(cache.TRAILER_BYTES, b"\0")
        # Each system call costs a wait for the GIL, so small pieces share a turn at the ledger.
        waiting, size, most = [], 0, min(_TURN_BYTES, self.room // 16)
        for path, data in pieces:
            waiting.append((path, data))
            if (size := size + cache.on_disk(len(data) + len(trailer))) >= most:
                self._store(waiting, size, trailer)
                waiting, size = [], 0
        if waiting:
            self._store(waiting, size, trailer)

    def _store(self, pieces: list[tuple[str, bytes]], size: int, trailer: bytes) -> None:
        partial = os.path.join(self._folder, "piece.partial")
        with self._explained(), cache.ledger(self._folder) as ledger:
            if not self._make_room(ledger, size):
                return
            ledger.add(size)  # first, so that a crash can only leave it too high
            for path, data in pieces:
                descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                try:
                    written = os.writev(descriptor, [data, trailer])
                    if not _boot():
                        os.fsync(descriptor)
                finally:
                    os.close(descriptor)
                if written == len(data) + len(trailer):
                    os.replace(partial, path)

    def _make_room(self, ledger: cache.Usage, needed: int) -> bool:
        if needed > self._cap:
            return False
        short = needed + self._spare - shutil.disk_usage(self._folder).free
        is_counted = False
        while ledger.used is None or max(ledger.used + needed - self._cap, short) > 0:
            if ledger.used is not None and self._oldest_last:
                freed = self._evict(self._oldest_last.pop())
                ledger.add(-freed)
                short -= freed
            elif is_counted:
                return False
            else:  # a scan is slow, so it serves until all that it found has gone
                present = cache.everything(self._folder)
                self._oldest_last, is_counted = present[::-1], True
                ledger.set(sum(entry.size for entry in present))
        return True

    def _evict(self, entry: cache.Entry) -> int:
        guard = contextlib.nullcontext(set[str]()) if entry.is_piece else leased_keys(self._folder)
        with guard as leased, contextlib.suppress(FileNotFoundError):
            if entry.key not in leased and os.stat(entry.path).st_mtime == entry.last_used:
                os.unlink(entry.path)
                return entry.size
        return 0

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and hasattr(self, "room"):
                return  # the reader then holds the bytes in memory
            raise OSError(
                error.errno,
                f"Remote files cannot be kept in the cache at {self._folder}: {error.strerror}. "
                "Mend that, or set LADLE_CACHE_DIR to another folder.",
            ) from None
