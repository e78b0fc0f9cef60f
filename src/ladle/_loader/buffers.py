"""Recycles batch memory, since fresh pages cost more than the copy that fills them."""

import collections
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ladle._types import Array, DType, Shape

_LEAST_BYTES = 2**15  # malloc recycles smaller blocks well by itself
_ALIGNMENT = 64


def _ordinary_memory(size: int) -> Array:
    return np.empty(size, np.uint8)


class BufferPool:
    """Allocates like np.empty. Memory comes back only when nothing can reach it any more."""

    def __init__(self, spare: int, obtain: Callable[[int], Array] = _ordinary_memory) -> None:
        self._spare, self._obtain = spare, obtain
        self._free: dict[int, collections.deque[Array]] = {}
        self._lent: dict[int, tuple[weakref.ref[Array], Array]] = {}
        self._take_back = _returner(weakref.ref(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._spare,)

    def __call__(self, shape: Shape, dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        grain = 1 << (size.bit_length() - 4)  # eight sizes to each doubling
        capacity = -(-size // grain) * grain
        try:
            block = self._free[capacity].pop()
        except LookupError:
            memory = self._obtain(capacity + _ALIGNMENT)
            block = memory[-memory.ctypes.data % _ALIGNMENT :][:capacity]
        # The buffer protocol keeps `loan` alive for as long as any array, view or tensor uses it.
        loan = block[:size]
        watch = weakref.ref(loan, self._take_back)
        self._lent[id(watch)] = watch, block
        return np.frombuffer(loan.data, dtype).reshape(shape)


def _returner(pool_ref: "weakref.ref[BufferPool]") -> Callable[[object], None]:
    # It runs wherever the last reference dies, so it takes no lock; nor does it keep the pool.
    def take_back(watch: object) -> None:
        if (pool := pool_ref()) is not None:
            _, block = pool._lent.pop(id(watch))
            free = pool._free.setdefault(len(block), collections.deque(maxlen=pool._spare))
            free.append(block)

    return take_back
