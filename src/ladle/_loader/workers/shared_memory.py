"""Passes batches between processes: their arrays through shared memory, and the rest by pipe.

Each task borrows one block. Arrays that are allocated in it are not copied again, and large
results are delivered as views of it.
"""

import io
import math
import pickle
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ladle._arrays import Allocate, Array, Batch, DType, Shape
from ladle._fork import fork_count
from ladle._loader.buffers import MIN_BYTES
from ladle._native import kernel, tuning

_ALIGNMENT = 64
# A new worker has none of a block's pages mapped. A write maps one, but a read maps this much.
_FAULT_AROUND_BYTES = 2**16
_BYTE = np.dtype(np.uint8)
NO_BLOCK = -1  # the number of a block of no bytes, so that everything goes by pipe


# Plain tuples, which pickle several times faster than named ones.
_Array = tuple[int, str, Shape]  # its start in the block, its dtype and its shape
_Pickle = tuple[bytes, list[_Array]]  # of any other value, with the bytes of the arrays in it
Packed = dict[str, _Array | _Pickle]


class Loan:
    """One task's use of a block. `memory` is alive for as long as any array in the block is."""

    def __init__(self, blocks: Sequence[memoryview], number: int) -> None:
        self.number, self.used = number, 0
        self.memory = np.frombuffer(bytearray() if number == NO_BLOCK else blocks[number], _BYTE)
        self._address = self.memory.ctypes.data

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_BYTES or dtype.hasobject or (start := self._reserve(size)) is None:
            return np.empty(shape, dtype)
        return self.memory[start : start + size].view(dtype).reshape(shape)

    def _reserve(self, size: int) -> int | None:
        start = self.used + -self.used % _ALIGNMENT
        if start + max(size, 1) > len(self.memory):
            return None
        self.used = start + size
        if size >= _FAULT_AROUND_BYTES:
            self.memory[start : self.used : _FAULT_AROUND_BYTES].copy()
        return start

    def pack(self, batch: Batch) -> Packed:
        packed: Packed = {}
        for name, value in batch.items():
            is_plain = type(value) is np.ndarray and value.dtype.kind in "biufc"
            place = self._place(value) if is_plain and value.dtype.isbuiltin == 1 else None
            packed[name] = place or self._pickle(value)
        return packed

    def _place(self, values: Array) -> _Array | None:
        """Copies the array into the block, unless it is there. None if it does not fit."""
        start: int | None = None
        if values.nbytes >= MIN_BYTES and values.flags.c_contiguous:
            start = values.ctypes.data - self._address
        if start is None or not 0 <= start < self.used:
            if (start := self._reserve(values.nbytes)) is None:
                return None
            if values.nbytes >= tuning.LARGE_OUTPUT and values.flags.c_contiguous:
                _copy_large(values.reshape(-1).view(_BYTE), self.memory[start : self.used])
            else:
                np.ndarray(values.shape, values.dtype, self.memory, start)[...] = values
        return start, values.dtype.str, values.shape

    def _pickle(self, value: object) -> _Pickle:
        places: list[_Array] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if place := self._place(np.frombuffer(buffer.raw(), _BYTE)):
                places.append(place)
            return place is None

        pickled = io.BytesIO()
        _Pickler(pickled, 5, buffer_callback=stays_in_pickle).dump(value)
        return pickled.getvalue(), places

    def unpack(self, packed: Packed, copy_into: Allocate | None = None) -> Batch:
        batch = {}
        for name, value in packed.items():
            if len(value) == 3:
                batch[name] = self._array(value, copy_into)
            else:
                pickled, places = value
                buffers = [self._array(place, copy_into) for place in places]
                batch[name] = pickle.loads(pickled, buffers=buffers)
        return batch

    def _array(self, place: _Array, copy_into: Allocate | None) -> Array:
        """Small arrays are always copied, so that keeping labels does not keep the block."""
        start, dtype, shape = place
        values: Array = np.ndarray(shape, dtype, self.memory, start)
        if values.nbytes < MIN_BYTES:
            return values.copy()
        if copy_into is None:
            return values
        out = copy_into(shape, values.dtype)
        out[...] = values
        return out


def _copy_large(source: Array, out: Array) -> None:
    """As one row for the kernel, which has faster ways to write what this core will not read."""
    files = kernel.open_files((source.data,), np.zeros((1, 4), np.int64), True, np.zeros(1, bool))
    request = np.arange(2), np.array([[0, 0, len(source)]]), len(source), out
    failure = tuning.gather(files, np.zeros(1, np.int64), [request], False)
    assert failure is None


class Blocks:
    """Lends the parent's blocks. It takes no lock, since freeing an array returns a block."""

    def __init__(self, blocks: list[memoryview], max_delivered: int) -> None:
        self.all, self._max_delivered = blocks, max_delivered
        self._free = list(reversed(range(len(blocks))))
        self._delivered: set[int] = set()
        self._withdrawn: set[int] = set()

    def take(self) -> Loan:
        try:
            loan = Loan(self.all, self._free.pop())
        except IndexError:
            return Loan(self.all, NO_BLOCK)
        weakref.finalize(loan.memory, self._take_back, loan.number, fork_count()).atexit = False
        return loan

    def may_deliver(self, loan: Loan) -> bool:
        """Whether the loop may get views of it. If the loop keeps many batches, it gets copies."""
        if len(self._delivered) >= self._max_delivered or loan.number in self._withdrawn:
            return False
        self._delivered.add(loan.number)
        return True

    def withdraw(self, loan: Loan) -> None:
        """For a block that a worker still refers to."""
        self._withdrawn.add(loan.number)

    def unused(self) -> list[memoryview]:
        """For other workers, once these have ended. The most recently used comes first."""
        return [self.all[number] for number in reversed(self._free)]

    def _take_back(self, number: int, forks: int) -> None:
        # A child that was forked meanwhile may have the batch, and would see it change.
        if number in self._withdrawn or (number in self._delivered and forks != fork_count()):
            return
        self._delivered.discard(number)
        self._free.append(number)


class _Pickler(pickle.Pickler):
    """PyTorch's own pickles copy a tensor's whole storage several times."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or not issubclass(type(value), torch.Tensor):
            return NotImplemented
        is_plain = type(value).__reduce_ex__ is torch.Tensor.__reduce_ex__ and (
            type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        )
        if not is_plain or not value.is_cpu or value.requires_grad:
            return NotImplemented
        try:
            array = torch.Tensor.as_subclass(value, torch.Tensor).numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, quantised or nested
            return NotImplemented
        if array.flags.c_contiguous:
            return _as_tensor, (array, None, type(value), vars(value))
        axes = np.argsort(np.negative(array.strides), kind="stable")  # to keep channels last
        in_order = np.ascontiguousarray(array.transpose(axes))
        return _as_tensor, (in_order, np.argsort(axes).tolist(), type(value), vars(value))


def _as_tensor(array: Array, axes: list[int] | None, kind: Any, attributes: dict[str, Any]) -> Any:
    import torch

    tensor = torch.from_numpy(array if axes is None else array.transpose(axes))
    if kind is not torch.Tensor:
        tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor
