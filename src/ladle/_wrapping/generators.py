"""The global random generators of Python, NumPy and, once it is imported, PyTorch."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ladle._native.twin import stream
from ladle._types import Index

# ruff: noqa: NPY002  (the global generator is the very thing that users' transforms draw from)


def seeds_for(row_seeds: Index) -> list[list[int]]:
    """Three for each row: given one seed, the three generators would draw the same numbers."""
    drawn = stream(row_seeds.astype(np.uint64)[:, None], np.arange(3))
    drawn[:, 1] >>= np.uint64(32)  # NumPy's takes 32 bits
    seeds: list[list[int]] = drawn.tolist()
    return seeds


def seed(seeds: list[int]) -> None:
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seeds[2])  # torch.manual_seed would reseed GPUs too


def _states() -> list[Any]:
    torch = sys.modules.get("torch")
    return [random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state()]


def fingerprint() -> tuple[Any, ...]:
    """It changes whenever any of the generators is drawn from."""
    python, numpy, torch = _states()
    keys = {name: np.asarray(part).tolist() for name, part in numpy.pop("state").items()}
    return python, numpy, keys, None if torch is None else torch.numpy().tobytes()


@contextmanager
def restored() -> Iterator[None]:
    python, numpy, torch = _states()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch is not None:
            sys.modules["torch"].set_rng_state(torch)
