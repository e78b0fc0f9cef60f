"""The cache of unpacked arrays and remote files: private, capped, and filled by rename."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ladle._errors import DataError, size_text
from ladle._progress import Advance, progress
from ladle._storage.leases import Lease, leased_keys
from ladle._storage.locks import locked
from ladle._storage.unpack import CachedArray, unpack

HEADER_BYTES = 4096  # an entry begins with where it came from, for `ladle cache list`
TRAILER_BYTES = 256  # and a piece ends with it
PIECES = "pieces"
_SUFFIX = ".rows"
_BLOCK = 4096
_DEFAULT_CAP_GB = 200


class Entry(NamedTuple):
    path: str
    size: int
    last_used: float

    @property
    def key(self) -> str:
        """The pieces of one remote file share theirs."""
        return os.path.basename(self.path).partition(".")[0]

    @property
    def is_piece(self) -> bool:
        return not self.path.endswith(_SUFFIX)

    def origin(self) -> str:
        with open(self.path, "rb") as stream:
            if self.is_piece:
                stream.seek(max(stream.seek(0, os.SEEK_END) - TRAILER_BYTES, 0))
            return os.fsdecode(stream.read(HEADER_BYTES).rstrip(b"\0"))


class Usage:
    """The cache's size, which spares each new piece a scan. `used` is None if it is unknown."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        count = os.pread(descriptor, 8, 0)
        self.used = int.from_bytes(count, "little") if count else None

    def set(self, used: int) -> None:
        self.used = max(used, 0)
        os.pwrite(self._descriptor, self.used.to_bytes(8, "little"), 0)

    def add(self, size: int) -> None:
        self.set((self.used or 0) + size)

    def forget(self) -> None:
        os.ftruncate(self._descriptor, 0)


@contextlib.contextmanager
def ledger(folder: str) -> Iterator[Usage]:
    """No other thread or process stores a piece while the caller is inside."""
    with locked(os.path.join(folder, "ledger.lock")) as descriptor:
        yield Usage(descriptor)


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def cap() -> int:
    text = os.environ.get("LADLE_CACHE_MAX_GB") or str(_DEFAULT_CAP_GB)
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 1e9)
    raise ValueError(f"LADLE_CACHE_MAX_GB must be a number of gigabytes, not {text!r}.")


def location() -> str:
    """A folder of our own, even where LADLE_CACHE_DIR names one that others share."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("LADLE_CACHE_DIR") or os.path.join(user_cache, "ladle")
    return os.path.join(os.path.abspath(os.path.expanduser(root)), f"unpacked-v1-{os.getuid()}")


def private_folder() -> str:
    folder = location()
    os.makedirs(os.path.dirname(folder), mode=0o700, exist_ok=True)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(errno.EACCES, "another user can write there")
    return folder


def provide(arrays: Sequence[CachedArray]) -> tuple[list[str], Lease]:
    """The path of each array's entry, unpacking those that have none, and a lease on them."""
    keys = [array.key() for array in arrays]
    try:
        folder = private_folder()
        paths = [os.path.join(folder, key + _SUFFIX) for key in keys]
        wanted = dict(zip(paths, arrays, strict=True))
        lease = Lease(folder, keys)
        try:
            if _missing(wanted):
                with _filling(folder):
                    _fill(folder, _missing(wanted))  # another process may have been first
        except BaseException:
            lease.end()
            raise
    except OSError as error:
        if error.errno is None:  # a remote store's failure, which is in words already
            raise
        raise OSError(
            error.errno,
            f"{arrays[0].label} could not be unpacked into the cache at {location()}: "
            f"{error.strerror}. Mend that, or set LADLE_CACHE_DIR to another folder.",
        ) from None
    return paths, lease


def entries() -> list[Entry]:
    return everything(location())


def everything(folder: str) -> list[Entry]:
    """Least recently used first."""
    unpacked = _scan(folder, _SUFFIX)
    pieces = [one._replace(size=on_disk(one.size)) for one in _scan(os.path.join(folder, PIECES))]
    return sorted([*unpacked, *pieces], key=lambda entry: entry.last_used)


def _scan(folder: str, suffix: str = "") -> Iterator[Entry]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as listing:
        for item in listing:
            if item.name.endswith(suffix):
                with contextlib.suppress(FileNotFoundError):
                    yield Entry(item.path, item.stat().st_size, item.stat().st_mtime)


def clear() -> None:
    """Remove every piece, and every unpacked array that no live process is reading."""
    folder = private_folder()
    with _filling(folder), leased_keys(folder) as leased:
        for entry in entries():
            if entry.key not in leased:
                _remove(entry.path)


def _missing(wanted: dict[str, CachedArray]) -> dict[str, CachedArray]:
    missing = {}
    for path, array in wanted.items():
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
            if os.stat(path).st_size == HEADER_BYTES + array.nbytes:
                continue
        missing[path] = array
    return missing


@contextlib.contextmanager
def _filling(folder: str) -> Iterator[None]:
    """One process at a time changes the cache, so any partial file found is a dead one's."""
    with locked(os.path.join(folder, "fill.lock")):
        _remove_partial_files(folder)
        try:
            yield
        finally:
            _remove_partial_files(folder)
            with ledger(folder) as count:
                count.forget()


def _partial_files(folder: str) -> tuple[str, str]:
    return os.path.join(folder, "entry.partial"), os.path.join(folder, "scratch.partial")


def _remove_partial_files(folder: str) -> None:
    for path in _partial_files(folder):
        _remove(path)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _fill(folder: str, missing: dict[str, CachedArray]) -> None:
    if not missing:
        return
    _make_room(folder, list(missing.values()))
    work = sum(array.nbytes + array.scratch_bytes for array in missing.values())
    with progress("ladle: unpacking", work) as advance:
        for path, array in missing.items():
            _write_entry(folder, path, array, advance)


def _write_entry(folder: str, path: str, array: CachedArray, advance: Advance) -> None:
    partial, scratch = _partial_files(folder)
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as out:
        out.write(os.fsencode(array.label.rstrip(","))[:HEADER_BYTES].ljust(HEADER_BYTES, b"\0"))
        unpack(array, out, scratch, advance)
        out.flush()
        os.fsync(out.fileno())
    os.replace(partial, path)


def _make_room(folder: str, arrays: list[CachedArray]) -> None:
    needed = sum(HEADER_BYTES + array.nbytes for array in arrays)
    scratch = max(array.scratch_bytes for array in arrays)
    with leased_keys(folder) as leased:
        present = entries()
        idle = [entry for entry in present if entry.key not in leased]
        total, evictable = (sum(entry.size for entry in some) for some in (present, idle))
        over_cap = total + needed - cap()
        over_disk = needed + scratch - shutil.disk_usage(folder).free
        if over_cap > evictable:
            largest = max(arrays, key=lambda array: array.nbytes)
            others = f" with {len(arrays) - 1:,} more" if len(arrays) > 1 else ""
            raise DataError(
                f"{largest.label}{others} unpacks to {size_text(needed)}, but the cache's size "
                f"limit is {size_text(cap())}, of which {size_text(total - evictable)} is being "
                "read. Raise LADLE_CACHE_MAX_GB, or save the data uncompressed and in C order, "
                "which needs no cache."
            )
        if over_disk > evictable:
            raise OSError(errno.ENOSPC, f"the disk has no space for {size_text(needed + scratch)}")
        excess = max(over_cap, over_disk)
        for entry in idle:
            if excess > 0:
                _remove(entry.path)
                excess -= entry.size
