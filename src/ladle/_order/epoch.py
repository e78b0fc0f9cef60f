"""An epoch's order: from positions to rows and their seeds. A stored format."""

from collections.abc import Iterable

import numpy as np

from ladle._native import kernel
from ladle._order.schedule import Span
from ladle._permutation import Purpose, derive_key, permute
from ladle._types import Batch

INDEX, WEIGHT, SEED = "_index", "_weight", "_seed"
ROW_KEYS = (INDEX, WEIGHT, SEED)


class EpochOrder:
    def __init__(self, length: int, shuffle: bool, seed: int, epoch: int) -> None:
        self._length = length
        self._shuffle_key = derive_key(Purpose.SHUFFLE, seed, epoch) if shuffle else None
        self._seed_key = derive_key(Purpose.ROW_SEEDS, seed, epoch)

    def deal(self, steps: Iterable[list[Span]]) -> tuple[Batch, list[int]]:
        """The three keys for the rows of several steps, and where each step's rows end."""
        spans, ends, rows = [], [], 0
        for step in steps:
            for span in step:
                spans.append(span)
                rows += span[1]
            ends.append(rows)
        index, seeds = np.empty(rows, np.int64), np.empty(rows, np.int64)
        weights = np.empty(rows, np.float32)
        kernel.deal(spans, self._seed_key, index, seeds, weights)
        if self._shuffle_key is not None:
            permute(index, self._length, self._shuffle_key)
        return {INDEX: index, WEIGHT: weights, SEED: seeds}, ends
