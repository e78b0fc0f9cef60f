"""The ranks of a user's `group=`, which may be a process group, a mesh, or None for all."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch.distributed as distributed

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_MESSAGE_BYTES = 2**22
_GLOO_SECONDS = 0.05

T = TypeVar("T")
Group: TypeAlias = "distributed.ProcessGroup | DeviceMesh | None"


class RankGroup:
    """With no process group, it has only this process."""

    def __init__(self, group: Group) -> None:
        self._group = _process_group(group)

    @property
    def rank(self) -> int:
        return distributed.get_rank(self._group) if _is_initialized() else 0

    @property
    def size(self) -> int:
        return distributed.get_world_size(self._group) if _is_initialized() else 1

    def all_gather(self, own: Any) -> list[Any]:
        each = [own] * self.size
        if len(each) > 1:
            distributed.all_gather_object(each, own, self._group)
        return each

    def exchange(self, own: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[T]:
        """All ranks' values, with only a few in memory at once. Each rank must take them all."""
        for source in range(self.size):
            messages = _messages(own if source == self.rank else (), nbytes)
            while values := self._broadcast(next(messages, []), source):
                yield from values

    def wait_for_threads(self) -> None:
        """A gloo thread frees a collective's tensors after it has returned, and that needs the GIL.

        If the job ends first, destroying the group deadlocks, or Python's shutdown aborts. PyTorch
        has no way to wait for those threads, so this only gives them time.
        """
        if self.size > 1 and distributed.get_backend(self._group) != "nccl":
            time.sleep(_GLOO_SECONDS)

    def _broadcast(self, value: Any, source: int) -> Any:
        """`source` is a rank within the group."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, group=self._group, group_src=source)
        return values[0]


def _messages(values: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    message, size = list[T](), 0
    for value in values:
        message.append(value)
        if (size := size + nbytes(value)) >= _MESSAGE_BYTES:
            yield message
            message, size = [], 0
    yield message


def _is_initialized() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _process_group(group: Any) -> "distributed.ProcessGroup | None":
    if group is None:
        return None
    if hasattr(group, "mesh_dim_names"):
        if group.ndim != 1:
            raise ValueError(
                f"group= takes a mesh with one dimension, but this one has {group.ndim}: "
                f"{group.mesh_dim_names or tuple(group.shape)}. Pass the one along which the data "
                'differs, as in mesh["dp"]. If it differs along two, flatten those into one.'
            )
        group = group.get_group()
    if distributed.is_available() and isinstance(group, distributed.ProcessGroup):
        return group
    if _is_initialized() and group is distributed.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            f"Rank {distributed.get_rank()} is not in the group that was given as group=. Give "
            "each rank the data-parallel group that it belongs to."
        )
    raise TypeError(f"group must be a process group or a DeviceMesh, not {group!r}.")
