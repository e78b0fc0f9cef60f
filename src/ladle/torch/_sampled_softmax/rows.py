"""One weight row and its optimiser state per class, numbered in order of first appearance."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ladle._arrays import Index
from ladle._permutation import Purpose, derive_key
from ladle.torch._sampled_softmax.id_index import IdIndex

_EPSILON = 1e-30  # only avoids 0 / 0. It is tiny because large batches give tiny gradients


class Shard(NamedTuple):
    """It holds the rows whose number is `rank` modulo `ranks`, so all shards grow evenly."""

    rank: int = 0
    ranks: int = 1

    def holds(self, rows: Index) -> Index:
        """The places in `rows` of those that it holds. -1 is no row."""
        return np.flatnonzero((rows % self.ranks == self.rank) & (rows >= 0))


class ClassRows:
    """One shard of `total` rows. A row's place in the shard is its number // the shards."""

    def __init__(
        self, ids: Index, weight: torch.Tensor, squares: torch.Tensor, shard: Shard, total: int
    ) -> None:
        # These have spare capacity, so that adding a class seldom copies them.
        self._ids, self._weight, self._squares = ids, weight, squares
        self.index, self.shard, self.total = IdIndex(ids), shard, total

    def __len__(self) -> int:
        return len(self.index)

    @property
    def ids(self) -> Index:
        return self._ids[: len(self)]

    @property
    def weight(self) -> torch.Tensor:
        return self._weight[: len(self)]

    @property
    def squares(self) -> torch.Tensor:
        """Adagrad's accumulators: each row's mean squared gradient, summed over its steps."""
        return self._squares[: len(self)]

    def copy_like(self, like: torch.Tensor) -> "ClassRows":
        weight, squares = (one.to(like, copy=True) for one in (self.weight, self.squares))
        return ClassRows(self.ids.copy(), weight, squares, self.shard, self.total)

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        self._weight = self._weight.to(device, dtype)
        self._squares = self._squares.to(device, dtype)

    def find(self, ids: Index) -> Index:
        """Each class's row number, or -1 if this shard does not hold it."""
        places = self.index.find(ids)
        return np.where(places < 0, -1, places * self.shard.ranks + self.shard.rank)

    def create(self, ids: Index, seed: int) -> Index:
        """Gives the next row numbers to new, ascending ids. Every shard must be told of all."""
        rows, dim = self.total + np.arange(len(ids)), self._weight.shape[1]
        # A private CPU generator gives the same weights on all ranks and devices.
        generator = torch.Generator().manual_seed(derive_key(Purpose.ROW_SEEDS, seed, self.total))
        noise = torch.rand((len(ids), dim), generator=generator, dtype=torch.float32, device="cpu")
        first, end = len(self), len(self) + len(own := self.shard.holds(rows))
        if end > len(self._ids):
            size = max(end, len(self._ids) * 3 // 2)
            self._weight, self._squares = _grown(self.weight, size), _grown(self.squares, size)
            self._ids = np.pad(self.ids, (0, size - first))
        self._weight[first:end] = (2 * noise[torch.from_numpy(own)] - 1) / math.sqrt(dim)
        self._squares[first:end], self._ids[first:end] = 0, ids[own]
        if len(own):
            self.index.add(ids[own])
        self.total += len(ids)
        return rows

    def update(self, places: torch.Tensor, gradient: torch.Tensor, lr: float) -> torch.Tensor:
        """One Adagrad step on distinct rows. Returns each one's squared step, in units of `lr`."""
        added = gradient.square().mean(1)
        self._squares[places] = squares = self._squares[places] + added
        self._weight.index_add_(0, places, gradient * (-lr / (squares + _EPSILON).sqrt())[:, None])
        return added / (squares + _EPSILON)


def _grown(used: torch.Tensor, size: int) -> torch.Tensor:
    with torch.inference_mode(False):  # otherwise later steps could not write to it
        grown = used.new_empty((size, *used.shape[1:]))
    grown[: len(used)] = used
    return grown
