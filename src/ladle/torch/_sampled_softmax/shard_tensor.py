"""The tensors of a head that torch.distributed.checkpoint can save and load.

It loads in place, into tensors that have the saved size. A head cannot know that size beforehand,
and no hook tells it, so these tensors take it on when the planner compares it with theirs. If a
later PyTorch compares it elsewhere, loading fails with an error, and never gives wrong rows.
"""

import collections
import sys
import warnings
from typing import Any

import torch

from ladle._order.schedule import share
from ladle.torch._sampled_softmax.rows import Shard


def _as_shard(name: str) -> Any:
    def method(self: "ShardTensor", *arguments: Any, **keywords: Any) -> "ShardTensor":
        return self.of(getattr(self.plain, name)(*arguments, **keywords), self.shard, self.total)

    return method


class ShardTensor(torch.Tensor):
    """One rank's part of a tensor of `total` rows, which has the shards one after another."""

    __torch_function__: Any = torch.nn.Parameter.__torch_function__  # results are plain tensors

    shard: Shard
    total: int
    _is_sized = False

    @classmethod
    def of(cls, values: torch.Tensor, shard: Shard, total: int) -> "ShardTensor":
        tensor = values.as_subclass(cls)
        tensor.shard, tensor.total = shard, total
        return tensor

    def size(self, dim: int | None = None) -> Any:
        if sys._getframe(1).f_code.co_name == "create_default_local_load_plan":
            return _SavedSize(self)
        return self.shape if dim is None else self.shape[dim]

    def take_size(self, saved: torch.Size) -> None:
        self.total, self._is_sized = saved[0], True
        _, rows = share(self.total, self.shard.ranks, self.shard.rank)
        self.data = torch.empty((rows, *saved[1:]), dtype=self.dtype, device=self.device)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    # A copy must stay a shard, or one rank's rows would be saved as all. async_save uses new_empty.
    clone, cpu, detach, new_empty, to = map(
        _as_shard, ("clone", "cpu", "detach", "new_empty", "to")
    )

    def numel(self) -> int:
        if self.shard.ranks > 1 and sys._getframe(1).f_code.co_name == "tensor_func":
            raise RuntimeError(
                "This way of staging a checkpoint would keep only one rank's classes of a sharded "
                "SampledSoftmax. Give async_save a checkpoint_id and no storage_writer."
            )
        return self.shape.numel()

    @property
    def plain(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As plain data, which torch.load accepts with weights_only."""
        if self.shard.ranks == 1:
            return self.plain.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        warnings.warn(
            "The state of a sharded SampledSoftmax has only this rank's classes, so every rank "
            "must save a file. torch.distributed.checkpoint does so, and loads on any world size.",
            stacklevel=1,
        )
        items = {"values": self.plain, "shard": list(self.shard), "total": self.total}
        return collections.OrderedDict(items).__reduce_ex__(protocol)

    def _chunk(self) -> Any:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        first, _ = share(self.total, self.shard.ranks, self.shard.rank)
        return ChunkStorageMetadata(torch.Size([first] + [0] * (self.ndim - 1)), self.shape)

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        chunk, size = self._chunk(), torch.Size([self.total, *self.shape[1:]])
        data = planner.TensorWriteData(chunk, metadata.TensorProperties(self.dtype), size)
        index = metadata.MetadataIndex(name, chunk.offsets)
        has_rows = len(self) or not self.shard.rank  # empty shards would have equal offsets
        return [planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)] * bool(
            has_rows
        )

    def __create_chunk_list__(self) -> list[Any]:
        if not self._is_sized:
            raise RuntimeError(
                f"PyTorch {torch.__version__} did not tell a SampledSoftmax how many classes its "
                "checkpoint has. Convert that with dcp_to_torch_save, and use load_state_dict."
            )
        return [self._chunk()]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self.plain


class _SavedSize:
    def __init__(self, tensor: ShardTensor) -> None:
        self._tensor = tensor

    def __ne__(self, saved: Any) -> bool:
        self._tensor.take_size(saved)
        return False
