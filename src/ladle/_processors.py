"""How many processors there are to work on."""

import os
import sys


def default_workers() -> int:
    """The processors that are this rank's to use, up to the number that saturates memory."""
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(max(usable // local_ranks(), 1), 8)


def local_ranks() -> int:
    """How many ranks share this machine, as far as the launcher has said."""
    said = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(said) or 1 if said.isdecimal() else 1
