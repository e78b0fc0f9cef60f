"""The cache of unpacked arrays: private, capped in size, and filled by rename."""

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
from ladle._storage.unpack import Packed, unpack

HEADER_BYTES = 4096  # an entry begins with where it came from, for `ladle cache list`
_SUFFIX = ".rows"
_DEFAULT_CAP_GB = 200


class Entry(NamedTuple):
    path: str
    size: int
    last_used: float

    @property
    def key(self) -> str:
        return os.path.basename(self.path).removesuffix(_SUFFIX)

    def origin(self) -> str:
        with open(self.path, "rb") as stream:
            return os.fsdecode(stream.read(HEADER_BYTES).rstrip(b"\0"))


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


def _private_folder() -> str:
    folder = location()
    os.makedirs(os.path.dirname(folder), mode=0o700, exist_ok=True)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(errno.EACCES, "another user can write there")
    return folder


def provide(arrays: Sequence[Packed]) -> tuple[list[str], Lease]:
    """The path of each array's entry, unpacking those that have none, and a lease on them."""
    keys = [array.key() for array in arrays]
    try:
        folder = _private_folder()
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
        raise OSError(
            error.errno,
            f"{arrays[0].label} could not be unpacked into the cache at {location()}: "
            f"{error.strerror}. Mend that, or set LADLE_CACHE_DIR to another folder.",
        ) from None
    return paths, lease


def entries() -> list[Entry]:
    """Least recently used first."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(location()) as listing:
        for item in listing:
            if item.name.endswith(_SUFFIX):
                found.append(Entry(item.path, item.stat().st_size, item.stat().st_mtime))
    return sorted(found, key=lambda entry: entry.last_used)


def clear() -> None:
    """Remove every entry that no live process is reading."""
    folder = _private_folder()
    with _filling(folder), leased_keys(folder) as leased:
        for entry in entries():
            if entry.key not in leased:
                os.unlink(entry.path)


def _missing(wanted: dict[str, Packed]) -> dict[str, Packed]:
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


def _partial_files(folder: str) -> tuple[str, str]:
    return os.path.join(folder, "entry.partial"), os.path.join(folder, "scratch.partial")


def _remove_partial_files(folder: str) -> None:
    for path in _partial_files(folder):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _fill(folder: str, missing: dict[str, Packed]) -> None:
    if not missing:
        return
    _make_room(folder, list(missing.values()))
    work = sum(array.nbytes + array.scratch_bytes for array in missing.values())
    with progress("ladle: unpacking", work) as advance:
        for path, array in missing.items():
            _write_entry(folder, path, array, advance)


def _write_entry(folder: str, path: str, array: Packed, advance: Advance) -> None:
    partial, scratch = _partial_files(folder)
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as out:
        out.write(os.fsencode(array.label.rstrip(","))[:HEADER_BYTES].ljust(HEADER_BYTES, b"\0"))
        unpack(array, out, scratch, advance)
        out.flush()
        os.fsync(out.fileno())
    os.replace(partial, path)


def _make_room(folder: str, arrays: list[Packed]) -> None:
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
                os.unlink(entry.path)
                excess -= entry.size
