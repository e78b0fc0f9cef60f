"""The global random generators of Python, NumPy and, once it is imported, PyTorch."""

import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ladle._arrays import Index
from ladle._fork import ForkSafeLock
from ladle._splitmix import GAMMA, mix64, splitmix64

# ruff: noqa: NPY002  (users' transforms draw from the global generator)

_PYTHON, _NUMPY, _TORCH = range(3)
ALL = frozenset(range(3))

# Held while the generators are seeded, since all the threads of a process share them.
lock = ForkSafeLock()


def seeds_for(row_seeds: Index) -> list[list[int]]:
    """Three seeds per row, since with the same seed the generators would draw the same numbers."""
    drawn = splitmix64(row_seeds.astype(np.uint64)[:, None], np.arange(3))
    drawn[:, 1] >>= np.uint64(32)  # NumPy's takes 32 bits
    seeds: list[list[int]] = drawn.tolist()
    return seeds


def seeds_of(row_seed: int) -> list[int]:
    """One row of `seeds_for`, in a tenth of the time."""
    seeds = [mix64(row_seed + number * GAMMA) for number in range(1, 4)]
    seeds[_NUMPY] >>= 32
    return seeds


def seed(seeds: list[int], which: Collection[int] = ALL) -> None:
    if _PYTHON in which:
        random.seed(seeds[_PYTHON])
    if _NUMPY in which:
        np.random.seed(seeds[_NUMPY])
    if _TORCH in which and (torch := sys.modules.get("torch")):
        torch.default_generator.manual_seed(seeds[_TORCH])  # torch.manual_seed reseeds GPUs too


def watch(seeds: list[int], which: Collection[int] = ALL) -> Callable[[], frozenset[int]]:
    """Seeds these generators. Call the result once, to learn which have been used since."""
    seed(seeds, which)
    untouched = _draw()  # cheaper than comparing their states
    seed(seeds, which)
    return lambda: frozenset(
        n for n, one in enumerate(_draw()) if n in which and one != untouched[n]
    )


def _draw() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    theirs = torch and torch.empty((), dtype=torch.int64, device="cpu").random_().item()
    return random.random(), np.random.random(), theirs


def isolate_dask() -> None:
    """Gives Dask its own generator: its threads draw from the global one for each message."""
    for name in ("dask.sizeof", "distributed.comm.core", "distributed.utils_comm"):
        names = getattr(sys.modules.get(name), "__dict__", {})
        if names.get("random") is random:
            names["random"] = random.Random()


@contextmanager
def restored() -> Iterator[None]:
    torch = sys.modules.get("torch")
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    theirs = torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch:
            torch.set_rng_state(theirs)
