"""Keeps credentials out of pickles, which end up in checkpoints, but lets workers have them."""

import contextlib
import contextvars
import multiprocessing.context
import secrets
import weakref
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_is_for_workers = contextvars.ContextVar("is_for_workers", default=False)
_known: "weakref.WeakValueDictionary[str, Secret[Any]]" = weakref.WeakValueDictionary()


@contextlib.contextmanager
def for_workers() -> Iterator[None]:
    """What this thread pickles in the block includes its secrets."""
    token = _is_for_workers.set(True)
    try:
        yield
    finally:
        _is_for_workers.reset(token)


def is_for_workers() -> bool:
    """Also true while multiprocessing starts a child, whichever pickler is used for a part."""
    return _is_for_workers.get() or multiprocessing.context.get_spawning_popen() is not None


class Secret(Generic[T]):
    """Its pickle has only a random name, by which a process that has the value finds it again.

    In any other process, `value` is None.
    """

    def __init__(self, value: T | None, name: str | None = None) -> None:
        self.value, self._name = value, name or secrets.token_hex(16)
        if value is not None:
            _known[self._name] = self

    def __deepcopy__(self, memo: object) -> "Secret[T]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduce_with_value() if is_for_workers() else (_restored, (self._name, None))

    def reduce_with_value(self) -> tuple[Any, ...]:
        return _restored, (self._name, self.value)


def _restored(name: str, value: Any) -> Secret[Any]:
    return _known.get(name) or Secret(value, name)


# Only multiprocessing uses this pickler: for its pools, queues and pipes.
ForkingPickler.register(Secret, Secret.reduce_with_value)
