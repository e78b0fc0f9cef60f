"""How much is measured. It is in the environment, so that every process of a run agrees."""

import os
from typing import TypeVar

VARIABLE = "LADLE_BENCH_EFFORT"
# "default" or "full". With " trial" added, the same code runs on little data, only to try it.
EFFORT = os.environ.get(VARIABLE, "default")
IS_TRIAL = EFFORT.endswith("trial")
IS_FULL = EFFORT.startswith("full")

_T = TypeVar("_T")


def choose(default: _T, full: _T) -> _T:
    return full if IS_FULL else default


def sized(count: int) -> int:
    """A count of rows, files or steps, which a trial reduces."""
    return count // 20 if IS_TRIAL else count


def repeats(default: int, full: int) -> int:
    return 1 if IS_TRIAL else choose(default, full)
