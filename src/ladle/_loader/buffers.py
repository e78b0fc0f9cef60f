"""Recycles batch memory, since fresh pages cost more than the copy that fills them."""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ladle._arrays import Allocate, Array, DType, Shape
from ladle._fork import reset_in_child

MIN_BYTES = 2**15  # malloc recycles smaller blocks well by itself
_ALIGNMENT = 64
_SLAB_BYTES = 2**25


def _ordinary_memory(size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


class BufferPool:
    """Allocates like np.empty. A block is reused only when nothing refers to it any more.

    It keeps spare blocks of up to `spare_bytes` in all, or twice the largest block if that is more.
    A block is returned by whichever code drops its last reference, so taking a lock could deadlock.
    """

    def __init__(self, spare_bytes: int, obtain: Callable[[int], Array] = _ordinary_memory) -> None:
        self._spare_bytes, self._obtain = spare_bytes, obtain
        self._free: dict[int, list[Array]] = {}  # by capacity
        self._free_bytes = 0
        self._last_used: dict[int, float] = {}
        self._lent: dict[int, tuple[weakref.ref[Array], Array]] = {}
        self._on_return = functools.partial(_take_back, weakref.ref(self))
        reset_in_child(self, BufferPool._forget)  # pinned blocks are shared with the parent

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._spare_bytes,)

    def __call__(self, shape: Shape, dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        block = self._block(size)
        # The buffer protocol keeps `loan` alive for as long as any array, view or tensor uses it.
        loan = block[:size]
        watch = weakref.ref(loan, self._on_return)
        self._lent[id(watch)] = watch, block
        return np.frombuffer(loan.data, dtype).reshape(shape)

    def _block(self, size: int) -> Array:
        capacity = _capacity(size)
        while capacity < 2 * size:  # padded batches seldom have the same size twice
            try:
                block = self._free[capacity].pop()
            except LookupError:
                capacity = _capacity(capacity + 1)
            else:
                self._free_bytes -= capacity
                return block
        self._spare_bytes = max(self._spare_bytes, 2 * _capacity(size))
        return self._obtain(_capacity(size))

    def take_back(self, watch: object) -> None:
        """`watch` is the weak reference to a loan that has ended."""
        _, block = self._lent.pop(id(watch))
        capacity = len(block)
        self._last_used[capacity] = time.monotonic()
        self._free.setdefault(capacity, []).append(block)
        self._free_bytes += capacity
        if self._free_bytes > self._spare_bytes:
            self._trim()

    def _trim(self) -> None:
        """Frees blocks of the least recently used sizes first."""
        for capacity in sorted(self._free.copy(), key=self._last_used.__getitem__):
            with contextlib.suppress(IndexError):
                while self._free_bytes > self._spare_bytes:
                    self._free[capacity].pop()
                    self._free_bytes -= capacity

    def _forget(self) -> None:
        self._free.clear()
        self._free_bytes = 0
        self._lent.clear()


class Slabs:
    """Cuts arrays that are freed together from large blocks, for which NumPy asks for huge pages.

    Small pages took a third of the time of an epoch over compressed chunks.
    """

    def __init__(self, allocate: Allocate, total_bytes: int) -> None:
        self._allocate, self._slab_bytes = allocate, min(total_bytes // 4, _SLAB_BYTES)
        self._left, self._lock = np.empty(0, np.uint8), threading.Lock()

    def __call__(self, shape: Shape, dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if not 0 < size <= self._slab_bytes // 8 or dtype.hasobject:
            return self._allocate(shape, dtype)
        with self._lock:
            if size > len(self._left):
                self._left = self._allocate((self._slab_bytes,), np.dtype(np.uint8))
            padding = -size % _ALIGNMENT
            block, self._left = self._left[:size], self._left[size + padding :]
        return block.view(dtype).reshape(shape)


def _capacity(size: int) -> int:
    grain = 1 << (size.bit_length() - 4)  # eight size classes per power of two
    return -(-size // grain) * grain


def _take_back(pool_ref: "weakref.ref[BufferPool]", watch: object) -> None:
    if (pool := pool_ref()) is not None:  # weak, so that a batch does not keep the pool alive
        pool.take_back(watch)
