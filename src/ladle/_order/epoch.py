"""The order of a single dataset, and the keys added to each row. See docs/formats.md."""

from typing import Any

import numpy as np

from ladle._arrays import Batch, Index
from ladle._native import kernel
from ladle._order.blocks import BlockShuffle, BlockSizes
from ladle._order.order import Order
from ladle._order.schedule import Span
from ladle._permutation import Purpose, derive_key, permute

INDEX, WEIGHT, SEED = ROW_KEYS = "_index", "_weight", "_seed"

Shuffle = bool | BlockSizes


class PermutationOrder(Order):
    """A uniform shuffle or, with no key, the stored order."""

    def __init__(self, length: int, key: int | None) -> None:
        self._length, self._key = length, key

    def rows_at(self, positions: Index) -> Index:
        return positions if self._key is None else permute(positions, self._length, self._key)

    def fingerprint(self) -> dict[str, Any]:
        return {"shuffle": self._key is not None}


def shuffled_order(length: int, shuffle: Shuffle, seed: int, epoch: int) -> Order:
    key = derive_key(Purpose.SHUFFLE, seed, epoch)
    if isinstance(shuffle, BlockSizes):
        return BlockShuffle(length, shuffle, key)
    return PermutationOrder(length, key if shuffle else None)


def row_keys(order: Order, seed_key: int, spans: list[Span], rows: int) -> Batch:
    """`rows` is the number of positions in the spans."""
    positions, seeds = np.empty(rows, np.int64), np.empty(rows, np.int64)
    weights = np.empty(rows, np.float32)
    kernel.expand_spans(spans, seed_key, positions, seeds, weights)
    return {INDEX: order.rows_at(positions), WEIGHT: weights, SEED: seeds}
