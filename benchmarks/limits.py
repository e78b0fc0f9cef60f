"""Takes memory away from a measurement: its files' cached pages, and all beyond a limit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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


@contextmanager
def memory_limit(limit: int | None) -> Iterator[None]:
    """Holds this process in a cgroup, which counts the page cache too. It needs root."""
    if limit is None:
        yield
        return
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    groups = {line.split(":")[1]: line.split(":", 2)[2].lstrip("/") for line in lines}
    if "memory" in groups:  # version 1
        home = parent = Path("/sys/fs/cgroup/memory", groups["memory"])
        name = "memory.limit_in_bytes"
    else:  # version 2 limits no child of a group that has processes, so this one is a sibling
        home, name = Path("/sys/fs/cgroup", groups[""]), "memory.max"
        parent = home.parent if groups[""] else home
    group = parent / f"ladle-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / name).write_text(str(limit))
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (home / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()
