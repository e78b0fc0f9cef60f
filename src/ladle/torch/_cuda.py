"""Copies batches to a GPU on a side stream, one batch group at a time and ahead of their use.

Workers make no CUDA call, since one from any thread can break the capture of a CUDA graph. They put
a group's arrays in a few ranges of host memory, and the iterating thread starts one copy per range.
"""

import collections
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ladle._arrays import Array, Batch, DType, Shape
from ladle._loader.buffers import MIN_BYTES, BufferPool
from ladle._loader.output import OutputConverter
from ladle.torch._pinned import Block, PinnedMemory
from ladle.torch._tensors import as_tensor, has_tensor_type, moved

# A tensor keeps its whole range alive on the GPU. So a field with this many bytes per group gets
# its own range. Otherwise, keeping the labels for a metric would keep the images too.
_OWN_RANGE_BYTES = 2**16
_MAX_IN_FLIGHT = 3  # groups whose copies may still be running


class _Value(NamedTuple):
    batch: int
    name: str
    array: Array


class _Range(NamedTuple):
    block: Block
    host: Array  # the values, which have one dtype, concatenated
    values: list[_Value]


class _Transfer(list[Batch]):
    """A group's batches, with each array replaced by the _Slot that it will have on the GPU."""

    ranges: list[_Range]  # until their copies have started
    copies: list[torch.Tensor]
    copied: Any = None  # the event that follows the copies
    has_tensors = False  # whether a transform or a collate_fn may have returned tensors


class _Slot(NamedTuple):
    copy: int
    offset: int
    shape: Shape


_InFlight = collections.deque[tuple[Any, list[_Range]]]


class CudaConverter(OutputConverter):
    def __init__(self, spare_bytes: int, device: torch.device) -> None:
        self._device, self._memory = device, PinnedMemory()
        super().__init__(BufferPool(spare_bytes, self._memory.obtain))
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._in_flight: _InFlight = collections.deque()  # stops the pool from reusing buffers
        closing = weakref.finalize(self, _close, os.getpid(), device, self._memory, self._in_flight)
        closing.atexit = False

    def prepare(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        transfer, fields = _Transfer(map(dict, batches)), collections.defaultdict(list)
        for number, batch in enumerate(batches):
            for name, values in batch.items():
                if has_tensor_type(values):
                    fields[name, values.dtype].append(_Value(number, name, values))
                elif not isinstance(values, np.ndarray):
                    transfer.has_tensors = True
        transfer.ranges, unplaced = [], collections.defaultdict(list)
        for (name, dtype), values in fields.items():
            is_large = sum(one.array.nbytes for one in values) >= _OWN_RANGE_BYTES
            if is_large and (in_place := self._in_place(values, dtype)):
                transfer.ranges += in_place
            else:  # by dtype, since torch.save refuses tensors of two dtypes in one storage
                unplaced[name if is_large else None, dtype].append(values)
        for (_, dtype), together in unplaced.items():
            transfer.ranges.append(self._packed([one for each in together for one in each], dtype))
        for copy, (_, _, values) in enumerate(transfer.ranges):
            offset = 0
            for number, name, array in values:
                transfer[number][name] = _Slot(copy, offset, array.shape)
                offset += array.size
        return transfer

    def _in_place(self, values: list[_Value], dtype: DType) -> list[_Range] | None:
        """None unless all values are in the pool's blocks, as they are straight after a read."""
        runs: list[tuple[Block, int, list[_Value]]] = []
        end = 0
        for value in values:
            address = value.array.ctypes.data
            if address != end or end == runs[-1][0].address + len(runs[-1][0].pages):
                if (block := self._memory.holding(address)) is None:
                    return None
                runs.append((block, address - block.address, []))
            runs[-1][2].append(value)
            end = address + value.array.nbytes
        return [
            _Range(block, np.frombuffer(block.pages, dtype, _size(run), offset), run)
            for block, offset, run in runs
        ]

    def _packed(self, values: list[_Value], dtype: DType) -> _Range:
        size = _size(values)
        memory = self.allocate((max(size, MIN_BYTES // dtype.itemsize),), dtype)
        block = self._memory.holding(memory.ctypes.data)
        assert block is not None
        host = np.concatenate([one.array for one in values], axis=None, out=memory[:size])
        return _Range(block, host, values)

    def start(self, *prepared: Sequence[Batch]) -> None:
        for transfer in prepared:
            assert isinstance(transfer, _Transfer)
            if transfer.copied is None:
                with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                    self._reclaim()
                    self._copy(transfer)

    def _reclaim(self) -> None:
        in_flight = self._in_flight
        while in_flight and (len(in_flight) >= _MAX_IN_FLIGHT or in_flight[0][0].query()):
            copied, _buffers = in_flight.popleft()
            copied.synchronize()
        self._memory.release()

    def _copy(self, transfer: _Transfer) -> None:
        copied = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._in_flight.append((copied, transfer.ranges))
        try:
            for one in transfer.ranges:
                one.block.pin()
            transfer.copies = [
                as_tensor(one.host).to(self._device, non_blocking=True) for one in transfer.ranges
            ]
        finally:
            copied.record(self._stream)
        transfer.copied, transfer.ranges = copied, []

    def deliver(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        assert isinstance(batches, _Transfer)
        self.start(batches)
        stream, storages = None, [(one, one.untyped_storage()) for one in batches.copies]
        for slots in batches:
            current = torch.cuda.current_stream(self._device)
            if stream is None or current != stream:  # `current != None` can be False
                stream = current
                stream.wait_event(batches.copied)
                # Or the allocator could give this memory to a later copy while the stream reads it.
                for copy in batches.copies:
                    copy.record_stream(stream)
            batch = dict(slots)
            for name, slot in slots.items():
                if type(slot) is _Slot:
                    # Not a view, or autograd would treat a change to one as a change to all.
                    copy, storage = storages[slot.copy]
                    tensor: Any = copy.new_empty(0)
                    batch[name] = tensor.set_(storage, slot.offset, slot.shape)
            yield moved(batch, self._device) if batches.has_tensors else batch


def _size(values: list[_Value]) -> int:
    return sum(one.array.size for one in values)


def _close(process: int, device: torch.device, memory: PinnedMemory, in_flight: _InFlight) -> None:
    if process == os.getpid():
        with torch.cuda.device(device):
            for copied, _ in in_flight:
                copied.synchronize()
            memory.release(everything=True)
