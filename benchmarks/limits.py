"""Takes memory away from a measurement: its files' cached pages, and all beyond a limit."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol


def drop_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with open(path, "rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_disk() -> int:
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["read_bytes"])


def anonymous_bytes() -> int:
    """Private memory, from a counter: a walk of the page tables would slow the run."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def _own_cgroup() -> tuple[Path, bool]:
    """The folder of this process's memory cgroup, and whether it is of version 1."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    groups = {line.split(":")[1]: line.split(":", 2)[2].lstrip("/") for line in lines}
    if "memory" in groups:
        return Path("/sys/fs/cgroup/memory", groups["memory"]), True
    return Path("/sys/fs/cgroup", groups[""]), False


def _move_to(group: Path) -> None:
    (group / "cgroup.procs").write_text(str(os.getpid()))


class MemoryCap(Protocol):
    bytes: int

    def enter(self) -> None:
        """Puts this process, and those that it will start, under the cap."""

    def was_exceeded(self) -> bool: ...

    def close(self) -> None: ...


class _Cgroup:
    """It counts the page cache too, which is reclaimed before a process is killed."""

    def __init__(self, limit: int) -> None:
        self.bytes = limit
        parent, is_version_1 = _own_cgroup()
        # Version 2 limits no child of a group that has processes, so there this is a sibling.
        if not is_version_1 and parent != Path("/sys/fs/cgroup"):
            parent = parent.parent
        self._folder = parent / f"ladle-bench-{os.getpid()}"
        self._events = self._folder / ("memory.oom_control" if is_version_1 else "memory.events")
        self._folder.mkdir()
        try:
            name = "memory.limit_in_bytes" if is_version_1 else "memory.max"
            with open(self._folder / name, "r+") as setting:  # never a new, ordinary file
                setting.write(str(limit))
        except OSError:
            self._folder.rmdir()
            raise

    def enter(self) -> None:
        _move_to(self._folder)

    def was_exceeded(self) -> bool:
        return bool(re.search(r"^oom_kill [1-9]", self._events.read_text(), re.M))

    def close(self) -> None:
        """Killed processes take a moment to leave, and cannot remove the groups that they made."""
        for _ in range(100):
            with suppress(OSError):
                for group in [*self._folder.glob("ladle-bench-*"), self._folder]:
                    group.rmdir()
                return
            time.sleep(0.1)


def _unreclaimable_bytes() -> int:
    text = Path("/proc/meminfo").read_text()
    sizes = re.findall(r"^(?:AnonPages|Shmem|PageTables): +(\d+)", text, re.M)
    return 1024 * sum(map(int, sizes))


class _Watchdog:
    """Watches the whole machine's growth, since walking each process's pages would slow them."""

    def __init__(self, limit: int) -> None:
        self.bytes = limit
        self._before = self._peak = _unreclaimable_bytes()

    def enter(self) -> None:
        pass

    def was_exceeded(self) -> bool:
        self._peak = max(self._peak, _unreclaimable_bytes())
        return self._peak - self._before > self.bytes

    def close(self) -> None:
        pass


@contextmanager
def memory_cap(limit: int) -> Iterator[MemoryCap]:
    """A cgroup where that is permitted. The caller polls the cap, and ends what has exceeded it."""
    cap: MemoryCap
    try:
        cap = _Cgroup(limit)
    except OSError:
        cap = _Watchdog(limit)
    try:
        yield cap
    finally:
        cap.close()


def can_limit_page_cache() -> bool:
    try:
        _Cgroup(2**30).close()
    except OSError:
        return False
    return True


@contextmanager
def memory_limit(limit: int | None) -> Iterator[None]:
    """Holds this process and its page cache in a cgroup, which usually needs root."""
    if limit is None:
        yield
        return
    home, group = _own_cgroup()[0], _Cgroup(limit)
    try:
        group.enter()
        yield
    finally:
        _move_to(home)
        group.close()
