"""How many processors there are to work on."""

import os
import sys


def default_workers() -> int:
    """The processors that are this rank's to use, up to the number that saturates memory."""
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    return min(max(usable // (int(neighbours) or 1 if neighbours.isdecimal() else 1), 1), 8)
