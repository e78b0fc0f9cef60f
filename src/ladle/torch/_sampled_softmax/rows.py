"""One weight row and its optimiser state per class, in order of first appearance."""

import itertools
import math
from collections.abc import Mapping

import numpy as np
import torch

from ladle._arrays import Index
from ladle._permutation import Purpose, derive_key

_EPSILON = 1e-30  # only avoids 0 / 0. It is tiny because large batches give tiny gradients


class ClassRows:
    def __init__(self, ids: torch.Tensor, weight: torch.Tensor, squares: torch.Tensor) -> None:
        # The tensors have spare capacity, so that adding a class seldom copies them.
        self._ids, self._weight, self._squares = ids, weight, squares
        self._row_of = dict(zip(ids.tolist(), itertools.count()))

    def __len__(self) -> int:
        return len(self._row_of)

    @property
    def ids(self) -> torch.Tensor:
        return self._ids[: len(self)]

    @property
    def weight(self) -> torch.Tensor:
        return self._weight[: len(self)]

    @property
    def squares(self) -> torch.Tensor:
        """Adagrad's accumulators: each row's mean squared gradient, summed over its steps."""
        return self._squares[: len(self)]

    def restored(self, saved: Mapping[str, torch.Tensor]) -> "ClassRows":
        """Return a checkpoint's rows, converted to the current dtype and device."""
        ids, weight, squares = (saved[name].detach() for name in ("ids", "weight", "squares"))
        like = self._weight
        if weight.shape[1:] != like.shape[1:]:
            raise ValueError(
                f"its weights have shape {tuple(weight.shape)}, but this head has "
                f"dim={like.shape[1]}. Create the head with the checkpoint's dim."
            )
        if any(saved[name].dtype != torch.int64 for name in ("ids", "seed", "draws")):
            raise ValueError(
                "its ids or counters are no longer int64, and a cast can round large ids. Load a "
                "copy that was not cast."
            )
        if not ids.shape == squares.shape == weight.shape[:1]:
            raise ValueError("its ids, weight and squares differ in length. Load an intact copy.")
        rows = ClassRows(
            ids.to(like.device, copy=True), weight.to(like, copy=True), squares.to(like, copy=True)
        )
        if len(rows) != len(ids) or bool((ids < 0).any()):
            raise ValueError("one of its class ids is repeated or negative. Load an intact copy.")
        return rows

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        self._ids = self._ids.to(device)
        self._weight = self._weight.to(device, dtype)
        self._squares = self._squares.to(device, dtype)

    def find(self, ids: Index) -> Index:
        """Return each class's row number, or -1 if it has no row."""
        rows = map(self._row_of.get, ids.tolist(), itertools.repeat(-1))
        return np.fromiter(rows, np.int64, len(ids))

    def find_or_create(self, ids: Index, seed: int) -> Index:
        """`ids` must be distinct."""
        rows = self.find(ids)
        if (new := rows < 0).any():
            first, end = len(self), len(self) + int(new.sum())
            if end > len(self._ids):
                size = max(end, len(self._ids) * 3 // 2)
                grown = (_grown(used, size) for used in (self.ids, self.weight, self.squares))
                self._ids, self._weight, self._squares = grown
            # A private CPU generator gives the same weights on all ranks and devices.
            generator = torch.Generator().manual_seed(derive_key(Purpose.ROW_SEEDS, seed, first))
            shape = end - first, self._weight.shape[1]
            noise = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
            self._weight[first:end] = (2 * noise - 1) / math.sqrt(shape[1])
            self._squares[first:end] = 0
            self._ids[first:end] = torch.from_numpy(ids[new])
            self._row_of.update(zip(ids[new].tolist(), itertools.count(first)))
            rows[new] = np.arange(first, end)
        return rows

    def update(self, rows: torch.Tensor, gradient: torch.Tensor, lr: float) -> None:
        """Take one Adagrad step, with one accumulator per row. `rows` must be distinct."""
        squares = self._squares[rows] + gradient.square().mean(1)
        self._squares[rows] = squares
        self._weight.index_add_(0, rows, gradient * (-lr / (squares + _EPSILON).sqrt())[:, None])


def _grown(used: torch.Tensor, size: int) -> torch.Tensor:
    with torch.inference_mode(False):  # otherwise later steps could not write to it
        grown = used.new_empty((size, *used.shape[1:]))
    grown[: len(used)] = used
    return grown
