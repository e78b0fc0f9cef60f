"""Everything that depends on the operating system. For the C kernel, see _native/c/posix.c."""

import contextlib
import fcntl
import functools
import itertools
import multiprocessing
import os
import resource
import stat
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUPS = Path("/sys/fs/cgroup")
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_ADVICE_BYTES = 2**17  # Linux caps each fadvise at the device's read-ahead size, by default this

NO_BLOCK = os.O_NONBLOCK  # for os.open, so that a named pipe cannot hang it
NO_FOLLOW = os.O_NOFOLLOW
PROCESS_CONTEXT = multiprocessing.get_context("fork")
register_at_fork, user_id = os.register_at_fork, os.getuid
read_at, write_at, write_parts = os.pread, os.pwrite, os.writev


def default_workers() -> int:
    """This rank's share of the processors, up to the number that saturates memory bandwidth."""
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(max(usable // local_ranks(), 1), 8)


def local_ranks() -> int:
    """The number of ranks on this machine, according to the launcher."""
    value = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(value) or 1 if value.isdecimal() else 1


def available_memory() -> int:
    """Bytes that are free or reclaimable, within the limits of this process's cgroups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")]
    with contextlib.suppress(OSError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                limits.append(1024 * int(line.split()[1]))
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):  # version 2, or version 1
                # Above memory.high the system reclaims cached files, just as it does at memory.max.
                names = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
                inner = PurePosixPath(group.lstrip("/"))
                for folder, name in itertools.product((inner, *inner.parents), names):
                    with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                        limits.append(int((_CGROUPS / controllers / folder / name).read_text()))
    return min(limits)


def fits_in_page_cache(size: int) -> bool:
    return size < available_memory() * 3 // 4  # the rest is for the process itself


def disk_activity() -> int:
    """A counter that grows whenever this thread starts a disk read, or waits for one."""
    usage = resource.getrusage(_THIS_THREAD)
    return usage.ru_inblock + usage.ru_majflt


def advise(descriptor: int, offset: int, size: int, will_need: bool) -> None:
    """Start reading a byte range into the page cache, or evict it from there."""
    if sys.platform == "linux":
        step = _ADVICE_BYTES if will_need else size + 1
        advice = os.POSIX_FADV_WILLNEED if will_need else os.POSIX_FADV_DONTNEED
        for at in range(offset, offset + size, step):
            os.posix_fadvise(descriptor, at, min(step, offset + size - at), advice)


def mapped_inode(address: int) -> int | None:
    """The inode of the file that this process has mapped at an address, if it is known."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for span, _, _, _, inode, *_ in map(bytes.split, maps):
            low, high = (int(end, 16) for end in span.split(b"-"))
            if low <= address < high:
                return int(inode)
    return None


@functools.cache
def boot_id() -> str:
    """Changes whenever the machine restarts. It is empty if it is unknown."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


def is_private_folder(path: str) -> bool:
    status = os.lstat(path)
    is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == user_id()
    return is_ours and not status.st_mode & 0o022


def lock_file(descriptor: int, *, shared: bool = False, wait: bool = True) -> None:
    """Released when the process exits. Without `wait`, raises BlockingIOError if it is held."""
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    fcntl.flock(descriptor, kind | (0 if wait else fcntl.LOCK_NB))


def unlock_file(descriptor: int) -> None:
    """Closing the file is not enough: a child forked meanwhile would keep the lock."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def locked(path: str, wait: bool = True) -> Iterator[int]:
    """Hold the lock file `path`, which is created if it is missing."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        lock_file(descriptor, wait=wait)
        yield descriptor
    finally:
        unlock_file(descriptor)
        os.close(descriptor)


def try_lock_range(descriptor: int, start: int, size: int) -> bool:
    """Closing any descriptor of the file releases all of this process's range locks on it."""
    with contextlib.suppress(BlockingIOError, PermissionError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, size, start)
        return True
    return False


def unlock_range(descriptor: int, start: int, size: int) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_UN, size, start)
