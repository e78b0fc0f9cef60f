"""Gathers per-row outputs from all ranks, in dataset order."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as distributed

from ladle._batches import rows_of
from ladle._order.epoch import INDEX, WEIGHT

_UNNAMED = ""  # the name of an output that was not given in a dict

# Row numbers, and the outputs for those rows.
Part = tuple[torch.Tensor, dict[str, torch.Tensor]]


class Collector:
    """Collects per-row outputs during evaluation, so that each row counts once across all ranks.

    >>> collector = ladle.torch.Collector()
    >>> for batch in ladle.torch.Loader(ladle.open(np.arange(3)), 2, shuffle=True):
    ...     collector.add(batch, batch["data"] * 2)
    >>> collector.gather()
    tensor([0, 2, 4])

    Args:
        group: The process group to gather over. Defaults to all ranks.
    """

    __module__ = "ladle.torch"

    def __init__(self, group: "distributed.ProcessGroup | None" = None) -> None:
        self._group = group
        self._parts: list[Part] = []

    def add(self, batch: Mapping[str, Any], outputs: Any) -> None:
        """Store a CPU copy of a tensor or a dict of tensors, with one entry per row of `batch`.

        >>> batch = ladle.torch.Loader(ladle.open(np.arange(4)), 4)[0]
        >>> ladle.torch.Collector().add(batch, {"loss": torch.zeros(4)})
        """
        if not isinstance(batch, Mapping) or WEIGHT not in batch or INDEX not in batch:
            raise TypeError(
                f"add needs the loader's batch as a dict, with its {INDEX!r} and {WEIGHT!r}. "
                "Leave out the loader's output=, or keep those two in it and pass them in a dict."
            )
        named = outputs if isinstance(outputs, Mapping) else {_UNNAMED: outputs}
        real = _on_cpu(batch[WEIGHT]) > 0
        for name, values in named.items():
            if rows_of(values) != len(real):
                raise ValueError(
                    f"{_described(name)} has {rows_of(values) or 'no'} rows, but its batch has "
                    f"{len(real)}. Pass one entry per row, with no reduction."
                )
        kept = {name: _on_cpu(values)[real] for name, values in named.items()}
        self._parts.append((_on_cpu(batch[INDEX])[real], kept))

    def gather(self) -> Any:
        """Return all ranks' outputs in dataset order, without filler rows, as a tensor or a dict.

        Every rank must call it, and every rank gets the result. It empties the collector.

        >>> collector = ladle.torch.Collector()
        >>> collector.add(ladle.torch.Loader(ladle.open(np.arange(2)), 2)[0], torch.tensor([5, 7]))
        >>> collector.gather()
        tensor([5, 7])
        """
        parts, self._parts = self._parts, []
        if distributed.is_available() and distributed.is_initialized():
            per_rank: list[Any] = [None] * distributed.get_world_size(self._group)
            distributed.all_gather_object(per_rank, [_concat(parts)] if parts else [], self._group)
            parts = [part for rank_parts in per_rank for part in rank_parts]
        if not parts:
            raise ValueError("There is nothing to gather: call add(batch, outputs) for each batch.")
        index, outputs = _concat(parts)
        index, order = index.sort()
        if len(repeated := index[1:][index[1:] == index[:-1]]):
            raise ValueError(
                f"Row {int(repeated[0])} was added twice. Gather after each pass, and check that "
                "the loader splits the rows over the same ranks that gather them."
            )
        ordered = {name: values[order] for name, values in outputs.items()}
        return ordered.get(_UNNAMED, ordered)


def _described(name: str) -> str:
    return f"The output {name!r}" if name else "The output"


def _on_cpu(values: Any) -> torch.Tensor:
    return torch.as_tensor(values).detach().cpu()


def _concat(parts: list[Part]) -> Part:
    names = parts[0][1].keys()
    if any(outputs.keys() != names for _, outputs in parts):
        raise ValueError("Every batch must add outputs with the same names.")
    for name in names:
        if len(shapes := sorted({tuple(outputs[name].shape[1:]) for _, outputs in parts})) > 1:
            raise ValueError(
                f"{_described(name)} has rows of the shapes {shapes[0]} and {shapes[-1]}. Pad it "
                "to one shape for all batches, or reduce it to one number per row."
            )
    joined = {name: torch.cat([outputs[name] for _, outputs in parts]) for name in names}
    return torch.cat([index for index, _ in parts]), joined
