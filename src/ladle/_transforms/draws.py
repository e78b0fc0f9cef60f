"""Gives each use of a random transform on a row draws of its own.

A row's draws follow from its seed and a place. The transforms in a loader's list have the first
places of their kind. Each call by hand, in a user's transform or after delivery, takes the next.
"""

import collections
import contextvars
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ladle._arrays import Index

Counts = Mapping[str, int]  # places that are taken, by the kind of transform


class Draws:
    """The places that a batch's rows have taken."""

    def __init__(self, taken: Counts) -> None:
        self._taken = taken
        # By the row's seed, so that a batch may be transformed in parts.
        self._calls: dict[str, collections.Counter[int]] = {}

    def take(self, kind: str, seeds: Index) -> Index:
        calls, rows = self._calls.setdefault(kind, collections.Counter()), seeds.tolist()
        places = np.array([calls[seed] for seed in rows], np.int64)
        calls.update(set(rows))
        return places + self._taken.get(kind, 0)

    def counts(self) -> Counts:
        called = {kind: max(calls.values(), default=0) for kind, calls in self._calls.items()}
        return {**self._taken, **{k: n + self._taken.get(k, 0) for k, n in called.items()}}


_in_loader: contextvars.ContextVar[Draws | None] = contextvars.ContextVar("draws", default=None)
_outside: dict[int, tuple[weakref.ref[Any], Draws]] = {}  # by the id of what holds the seeds


@contextmanager
def transforming(draws: Draws) -> Iterator[None]:
    """Inside, calls by hand count for one batch, whatever copies of it they are given."""
    token = _in_loader.set(draws)
    try:
        yield
    finally:
        _in_loader.reset(token)


def take_places(kind: str, seeds: Any) -> Index:
    return (_in_loader.get() or remember(seeds, {})).take(kind, np.asarray(seeds))


def remember(seeds: Any, taken: Counts) -> Draws:
    """The draws of a batch outside a loader. They last as long as the memory of its seeds."""
    while isinstance(seeds, np.ndarray) and hasattr(seeds.base, "dtype"):  # a view, of a tensor too
        seeds = seeds.base
    if hasattr(seeds, "untyped_storage"):
        seeds = seeds.untyped_storage()
    elif not isinstance(seeds, np.ndarray):
        return Draws(taken)
    key, forget = id(seeds), _outside.pop
    if key not in _outside:
        _outside[key] = weakref.ref(seeds, lambda _: forget(key, None)), Draws(taken)
    return _outside[key][1]
