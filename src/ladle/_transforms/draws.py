"""Counts the uses of random transforms, so that each use on a row draws different numbers.

A row's draws depend on its seed and a use index. The transforms in a loader's list get the first
indices of their kind. Each direct call, in a user's transform or after delivery, gets the next.
"""

import collections
import contextvars
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ladle._arrays import Index
from ladle._transforms.pairs import Pairs

Counts = Mapping[str, int]  # the number of uses so far, by kind of transform


class Draws:
    def __init__(self, taken: Counts, pairs: Pairs | None = None) -> None:
        self._taken, self.pairs = taken, pairs or Pairs()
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
_outside: dict[int, tuple[weakref.ref[Any], Draws]] = {}  # by id of the seeds' memory


@contextmanager
def transforming(draws: Draws, seeds: Index) -> Iterator[None]:
    """Counts all direct calls in this context as uses on one batch, even if they get copies.

    Other threads do not inherit the context, so they find the counter by the seeds' memory.
    """
    token, owner = _in_loader.set(draws), _owner(seeds)
    _outside[id(owner)] = weakref.ref(owner), draws
    try:
        yield
    finally:
        _in_loader.reset(token)
        del _outside[id(owner)]


def draws_of(seeds: Any) -> Draws:
    """The counter for a direct call on the batch that has these seeds."""
    return _in_loader.get() or remember(seeds, {})


def _owner(seeds: Any) -> Any:
    while isinstance(seeds, np.ndarray) and hasattr(seeds.base, "dtype"):  # array or tensor
        seeds = seeds.base
    return seeds


def remember(seeds: Any, taken: Counts) -> Draws:
    """The counter of a batch outside a loader. It lives as long as the memory of its seeds."""
    if hasattr(seeds := _owner(seeds), "untyped_storage"):
        seeds = seeds.untyped_storage()
    elif not isinstance(seeds, np.ndarray):
        return Draws(taken)
    key, forget = id(seeds), _outside.pop
    if key not in _outside:
        _outside[key] = weakref.ref(seeds, lambda _: forget(key, None)), Draws(taken)
    return _outside[key][1]
