"""An epoch's order: from positions to rows and their seeds. A stored format."""

from typing import NamedTuple

import numpy as np

from ladle._arrays import Batch, Index
from ladle._native import kernel
from ladle._order.blocks import BlockShuffle, BlockSizes, Draws
from ladle._order.buckets import Buckets, LengthsOf
from ladle._order.mixture import MixtureOrder
from ladle._order.schedule import Span
from ladle._permutation import Purpose, derive_key, permute

INDEX, WEIGHT, SEED = "_index", "_weight", "_seed"
ROW_KEYS = (INDEX, WEIGHT, SEED)


class Shares(NamedTuple):
    """A mixture: the rows that each source has, and how many of them an epoch takes."""

    lengths: tuple[int, ...]
    counts: tuple[int, ...]


class OrderInputs(NamedTuple):
    """All that the order depends on, but for the epoch and, under bucket_by, the global batch."""

    length: int
    seed: int
    shuffle: bool | BlockSizes
    shares: Shares | None = None
    bucket_by: str | None = None  # an integer field


class EpochOrder:
    def __init__(self, inputs: OrderInputs, epoch: int, global_batch_size: int) -> None:
        length, seed, shuffle, shares, bucket_by = self.inputs = inputs
        self._shuffle_key = derive_key(Purpose.SHUFFLE, seed, epoch)
        self._seed_key = derive_key(Purpose.ROW_SEEDS, seed, epoch)
        self._blend = None if shares is None else MixtureOrder(*shares, shuffle, seed, epoch)
        self._blocks = None
        if shares is None and isinstance(shuffle, BlockSizes):
            self._blocks = BlockShuffle(length, shuffle, self._shuffle_key)
        self._buckets = None
        if bucket_by is not None:
            self._buckets = Buckets(length, global_batch_size, bool(shuffle), seed, epoch)

    @property
    def lanes(self) -> int:
        """After so many positions, a window's rows come from the same blocks again. Else 1."""
        return self._blocks.lanes if self._blocks and not self._buckets else 1

    def draws(self, first: int, last: int) -> list[Draws]:
        """Under the block shuffle, about where each source stands over these positions."""
        last = min(last, self.inputs.length - 1)
        if self._blend is not None:
            return self._blend.draws(first, last)
        return [Draws(0, 0, 0, self._blocks, first, last)] if self._blocks else []

    def expand_spans(self, spans: list[Span], rows: int, lengths_of: LengthsOf) -> Batch:
        """The three keys for the positions in these spans, of which there are `rows`."""
        positions, seeds = np.empty(rows, np.int64), np.empty(rows, np.int64)
        weights = np.empty(rows, np.float32)
        kernel.expand_spans(spans, self._seed_key, positions, seeds, weights)
        if self._buckets is None:
            index = self._rows_at(positions)
        else:
            index = self._buckets.rows(positions, self._rows_at, lengths_of)
        return {INDEX: index, WEIGHT: weights, SEED: seeds}

    def _rows_at(self, positions: Index) -> Index:
        """It may overwrite the positions."""
        if self._blend is not None:
            return self._blend(positions)
        if self._blocks is not None:
            return self._blocks(positions)
        if self.inputs.shuffle:
            permute(positions, self.inputs.length, self._shuffle_key)
        return positions
