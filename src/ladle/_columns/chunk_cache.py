"""Keeps the latest decoded chunks, since neighbouring reads each need a part of the same ones."""

import collections
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from ladle._fork import ForkSafeLock, reset_in_child
from ladle._threads import Future

_MAX_BYTES = 2**24  # for the whole process
# Beyond that, a column that is being read keeps two chunks, however large they are.
_KEPT_CHUNKS, _RECENT_READS = 2, 16

T = TypeVar("T")


class ChunkCache(Generic[T]):
    """One column's chunks. Threads that ask for the same chunk share one decoding."""

    def __init__(self) -> None:
        self._futures: dict[Hashable, Future[T]] = {}
        self.last_read = 0  # the number of the latest read that used the column
        reset_in_child(self, ChunkCache._forget)

    def __reduce__(self) -> tuple[object, ...]:
        return ChunkCache, ()

    def get(self, key: Hashable, decode: Callable[[], T], size_of: Callable[[T], int]) -> T:
        future = self._futures.setdefault(key, Future(decode, ()))
        future.run()
        try:
            value = future.result()
        except BaseException:
            self._futures.pop(key, None)
            raise
        with _lock:
            _usage.touch(self, key, size_of(value))
        return value

    def _forget(self) -> None:
        """A forked child lacks the threads that were decoding."""
        self._futures = {key: one for key, one in self._futures.items() if one.value is not None}


class _Usage:
    def __init__(self) -> None:
        self._sizes = collections.OrderedDict[tuple[weakref.ref[ChunkCache[Any]], Hashable], int]()
        self._total = self._last_read = 0

    def touch(self, cache: ChunkCache[Any], key: Hashable, size: int) -> None:
        entry = weakref.ref(cache), key
        self._total += size - self._sizes.pop(entry, 0)
        self._sizes[entry], self._last_read = size, max(self._last_read, cache.last_read)
        evicted = []
        for (ref, key), size in self._sizes.items():  # the least recently used first
            if self._total <= _MAX_BYTES:
                break
            if (owner := ref()) is not None:
                is_being_read = owner.last_read > self._last_read - _RECENT_READS
                if is_being_read and len(owner._futures) <= _KEPT_CHUNKS:
                    continue
                owner._futures.pop(key, None)
            self._total -= size
            evicted.append((ref, key))
        for entry in evicted:
            del self._sizes[entry]


_lock, _usage = ForkSafeLock(), _Usage()
reset_in_child(_usage, lambda usage: setattr(usage, "_total", sum(usage._sizes.values())))
