"""The head's communication. Without a process group, there is one rank and none is needed."""

from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch.nn import functional

from ladle._arrays import Index


class Ranks:
    def __init__(self, group: "distributed.ProcessGroup | None") -> None:
        self._group = group

    def __deepcopy__(self, memo: Any) -> "Ranks":
        return self  # a process group cannot be copied

    @property
    def size(self) -> int:
        is_distributed = distributed.is_available() and distributed.is_initialized()
        return distributed.get_world_size(self._group) if is_distributed else 1

    @property
    def own(self) -> int:
        return distributed.get_rank(self._group) if self.size > 1 else 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(values, group=self._group)
        return values

    def stack(self, values: torch.Tensor) -> torch.Tensor:
        """Every rank's values. In backward, each rank gets the sum of all gradients for its own."""
        stacked: torch.Tensor = _Stack.apply(values, self)  # type: ignore[no-untyped-call]
        return stacked

    def concat(self, values: torch.Tensor, counts: Index) -> torch.Tensor:
        """Like `stack`, for ranks with these numbers of rows."""
        padding = [0, 0] * (values.ndim - 1) + [0, max(int(counts.max()), 1) - len(values)]
        stacked = self.stack(functional.pad(values, padding))
        is_real = np.arange(stacked.shape[1]) < counts[:, None]
        return stacked.flatten(0, 1)[torch.from_numpy(np.flatnonzero(is_real)).to(values.device)]

    def own_rows(self, counts: Index) -> slice:
        return slice(first := int(counts[: self.own].sum()), first + int(counts[self.own]))


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor, ranks: Ranks) -> torch.Tensor:
        context.ranks, stacked = ranks, values.new_empty((ranks.size, *values.shape))
        distributed.all_gather(list(stacked), values.contiguous(), ranks._group)
        return stacked

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        summed = context.ranks.sum(gradient.clone(memory_format=torch.contiguous_format))
        return summed[context.ranks.own], None
