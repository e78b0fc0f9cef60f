"""From arrays to tensors on a device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ladle._loader.handover import Handover
from ladle._types import Allocate, Array, Batch

_TENSOR_CHARS = frozenset("?bBhHiIlLqQefdFD")
# A chunk of more batches waits as arrays, which the garbage collector ignores. Thousands of waiting
# tensors would reach its oldest generation, and set off full collections of 0.1 s each.
_GROUP = 32


def as_tensors(batch: Batch) -> Batch:
    """Shares the arrays' memory. Strings, dates and records have no tensor, and stay arrays."""
    try:
        return dict(zip(batch, map(torch.from_numpy, batch.values()), strict=False))
    except (TypeError, ValueError):
        pass
    # PyTorch refuses NumPy's second name for uint64, ulonglong, which the view replaces.
    return {
        name: torch.from_numpy(values.view(values.dtype.str))
        if isinstance(values, np.ndarray) and values.dtype.char in _TENSOR_CHARS
        else values
        for name, values in batch.items()
    }


def moved(batch: Batch, device: torch.device, **options: Any) -> Batch:
    return {
        name: values.to(device, **options) if isinstance(values, torch.Tensor) else values
        for name, values in batch.items()
    }


class TensorHandover(Handover):
    def __init__(self, allocate: Allocate, device: torch.device | None) -> None:
        super().__init__(allocate)
        self._device = device

    def prepare(self, batches: list[Batch]) -> list[Batch]:
        return batches if len(batches) > _GROUP else list(map(as_tensors, batches))

    def deliver(self, batches: list[Batch]) -> Iterator[Batch]:
        tensors = _converted_in_groups(batches) if len(batches) > _GROUP else iter(batches)
        if (device := self._device) is None:
            return tensors
        return (moved(batch, device) for batch in tensors)


def _converted_in_groups(batches: list[Batch]) -> Iterator[Batch]:
    """One at a time would cost several times as much, since a training step cools the caches."""
    for first in range(0, len(batches), _GROUP):
        yield from list(map(as_tensors, batches[first : first + _GROUP]))


class CudaHandover(Handover):
    """Worker threads copy on a side stream, while the consumer's stream computes."""

    def __init__(self, allocate: Allocate, device: torch.device) -> None:
        super().__init__(allocate)
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def prepare(self, batches: list[Batch]) -> list[Batch]:
        copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                return [moved(as_tensors(one), self._device, non_blocking=True) for one in batches]
            finally:
                # `batches` keeps the pinned buffers out of the pool until the copies have ended.
                copied.record(self._stream)
                copied.synchronize()

    def deliver(self, batches: list[Batch]) -> Iterator[Batch]:
        return map(self._recorded, batches)

    def _recorded(self, batch: Batch) -> Batch:
        # Or the allocator could give this memory to the next copy while the consumer reads it.
        consumer = torch.cuda.current_stream(self._device)
        for values in batch.values():
            if isinstance(values, torch.Tensor):
                values.record_stream(consumer)
        return batch


def pinned_memory(device: torch.device, size: int) -> Array:
    with torch.cuda.device(device):  # or a worker thread would open a context on GPU 0
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
