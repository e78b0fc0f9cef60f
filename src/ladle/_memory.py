"""How much memory there is for cached files."""

import contextlib
import itertools
import os
from pathlib import Path, PurePosixPath

_CGROUPS = Path("/sys/fs/cgroup")


def available_memory() -> int:
    """What the system has free or can reclaim, within the limits of this process's cgroups."""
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


def can_stay_cached(size: int, memory: int) -> bool:
    """Leaves room for the process itself."""
    return size < memory * 3 // 4
