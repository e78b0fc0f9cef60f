"""Gathers per-row outputs from all ranks, in dataset order."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from ladle._batches import rows_of
from ladle._dtypes import tensor_as_array
from ladle._formats.format import DEFAULT_FIELD
from ladle._order.epoch import INDEX, WEIGHT
from ladle._storage.remote.urls import is_url
from ladle.torch._collected_files import NOTHING_ADDED, OTHER_NAMES, CollectedFiles, refuse_repeats
from ladle.torch._ranks import Group, RankGroup
from ladle.torch._tensors import as_tensor, has_tensor_type

_UNNAMED = ""  # the name of an output that was not given in a dict
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size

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
        group: The process group or 1-d mesh to gather over. Defaults to all ranks.
        folder: Keeps the outputs on disk, and not in memory. Each `gather` saves them in a new,
            numbered subfolder, and returns that as a ladle dataset. Ranks need not share it.
    """

    __module__ = "ladle.torch"

    def __init__(self, group: Group = None, folder: str | os.PathLike[str] | None = None) -> None:
        self._ranks = RankGroup(group)
        self._parts: list[Part] = []
        self._files = None if folder is None else CollectedFiles(_made_folder(os.fspath(folder)))

    def add(self, batch: Mapping[str, Any], outputs: Any) -> None:
        """Store a CPU copy of a tensor or a dict of tensors, with one entry per row of `batch`.

        With a folder, a padded output "x" is variable-length if "x_length" has its rows' lengths.

        >>> batch = ladle.torch.Loader(ladle.open(np.arange(4)), 4)[0]
        >>> ladle.torch.Collector().add(batch, {"loss": torch.zeros(4)})
        """
        if not isinstance(batch, Mapping) or WEIGHT not in batch or INDEX not in batch:
            raise TypeError(
                f"add needs the loader's batch as a dict, with its {INDEX!r} and {WEIGHT!r}. "
                "Leave out the loader's output=, or keep those two in it and pass them in a dict."
            )
        named = outputs if isinstance(outputs, Mapping) else {_UNNAMED: outputs}
        if self._files is not None and not (named and all(isinstance(n, str) for n in named)):
            raise TypeError(
                "With folder=, outputs become fields, so a dict must have one or more strings as "
                f"its keys, not {list(named)}."
            )
        real = _on_cpu(batch[WEIGHT]) > 0
        for name, values in named.items():
            if rows_of(values) != len(real):
                raise ValueError(
                    f"{_described(name)} has {rows_of(values) or 'no'} rows, but its batch has "
                    f"{len(real)}. Pass one entry per row, with no reduction."
                )
        kept = {name: _chosen(_checked_output(name, one), real) for name, one in named.items()}
        index = _on_cpu(batch[INDEX])[real]
        if self._files is None:
            self._parts.append((index, kept))
        else:
            arrays = {name or DEFAULT_FIELD: tensor_as_array(one) for name, one in kept.items()}
            self._files.add(index.numpy(), arrays)

    def gather(self) -> Any:
        """Return all ranks' outputs in dataset order, without filler rows, as a tensor or a dict.

        Every rank must call it, and every rank gets the result. With a folder, that is a dataset.
        It empties the collector.

        >>> collector = ladle.torch.Collector()
        >>> collector.add(ladle.torch.Loader(ladle.open(np.arange(2)), 2)[0], torch.tensor([5, 7]))
        >>> collector.gather()
        tensor([5, 7])
        """
        if (files := self._files) is not None:
            self._files = CollectedFiles(files.folder)
        result = self._gather_parts() if files is None else files.gather(self._ranks)
        self._ranks.wait_for_threads()
        return result

    def _gather_parts(self) -> Any:
        parts, self._parts = self._parts, []
        # With no values, these are enough to check the outputs, and to find each row's place.
        empty = [(rows, {n: one[:0] for n, one in outputs.items()}) for rows, outputs in parts]
        each = self._ranks.all_gather([_concat(empty)] if empty else [])
        if not any(each):
            raise ValueError(NOTHING_ADDED)
        index, kinds = _concat([part for rank_parts in each for part in rank_parts])
        index = index.sort().values
        refuse_repeats(index.numpy())
        ordered = {name: one.new_empty(len(index), *one.shape[1:]) for name, one in kinds.items()}
        for rows, outputs in self._ranks.exchange(parts, _bytes_of):
            places = torch.searchsorted(index, rows)
            for name, values in outputs.items():
                _indexable(ordered[name])[places] = _indexable(values.to(ordered[name].dtype))
        return ordered.get(_UNNAMED, ordered)


def _made_folder(folder: str) -> str:
    """Made now, so that a wrong path does not fail only after the first batch."""
    if is_url(folder):
        raise ValueError("A Collector writes only to a local folder, not to a URL.")
    os.makedirs(folder := os.path.abspath(os.path.expanduser(folder)), exist_ok=True)
    return folder


def _indexable(values: torch.Tensor) -> torch.Tensor:
    """As signed integers, since PyTorch cannot index some dtypes, such as uint16."""
    return values.view(_INTEGERS.get(values.itemsize, values.dtype))


def _chosen(values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return _indexable(values.resolve_conj().resolve_neg())[rows].view(values.dtype)


def _bytes_of(part: Part) -> int:
    return part[0].nbytes + sum(values.nbytes for values in part[1].values())


def _described(name: str) -> str:
    return f"The output {name!r}" if name else "The output"


def _on_cpu(values: Any) -> torch.Tensor:
    if has_tensor_type(values):
        return as_tensor(values)
    return torch.as_tensor(values).detach().cpu()


def _checked_output(name: str, values: Any) -> torch.Tensor:
    try:
        return _on_cpu(values)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{_described(name)} must be a tensor or an array of numbers. Give several outputs as "
            "a dict, and text as token ids."
        ) from error


def _concat(parts: list[Part]) -> Part:
    names = parts[0][1].keys()
    if any(outputs.keys() != names for _, outputs in parts):
        raise ValueError(OTHER_NAMES)
    for name in names:
        if len(shapes := sorted({tuple(outputs[name].shape[1:]) for _, outputs in parts})) > 1:
            raise ValueError(
                f"{_described(name)} has rows of the shapes {shapes[0]} and {shapes[-1]}. Pad it "
                "to one shape for all batches, or reduce it to one number per row. With folder=, "
                "rows may differ in length."
            )
    joined = {name: torch.cat([outputs[name] for _, outputs in parts]) for name in names}
    return torch.cat([index for index, _ in parts]), joined
