"""The block shuffle: long reads, and still a pure function. A stored format: see docs/formats.md.

The rows are cut into blocks, which are shuffled and then taken a window at a time. A window is cut
into lanes, one a block, and consecutive positions take a row from each lane in turn.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ladle._native import twin
from ladle._permutation import permute
from ladle._types import Index

_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 2**16, 2**20
_LEAST_LANES, _MOST_LANES = 2**8, 2**12
_MANY = 2**12


class BlockSizes(NamedTuple):
    """In rows."""

    block_size: int
    window_size: int

    @classmethod
    def chosen(
        cls, length: int, row_bytes: int, block: int | None, window: int | None
    ) -> "BlockSizes":
        """Fills in what was not given. Lanes are a power of two, as global batches mostly are."""
        row_bytes = max(row_bytes, 1)
        if block is None:
            size = min(max(length * row_bytes // 1024, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
            block = _power_of_two_below(size // row_bytes)
            if window is not None:
                block = min(block, max(window // _LEAST_LANES, 1))
        if window is None:
            lanes = _power_of_two_below(length // block // 32)
            window = block * min(max(lanes, _LEAST_LANES), _MOST_LANES)
        return cls(block, window)


def _power_of_two_below(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


class BlockShuffle:
    """A strip is one lane of one window. Strips are numbered through the epoch."""

    def __init__(self, length: int, sizes: BlockSizes, key: int) -> None:
        self._length, self.block = length, min(sizes.block_size, length)
        self._blocks = length // self.block
        self.lanes = min(sizes.window_size // sizes.block_size, self._blocks)
        self.window = self.lanes * self.block
        self.windows = self._blocks // self.lanes
        # The last window takes what is left over too, so that no epoch ends on a few blocks.
        self._last = (self.windows - 1) * self.window
        self._rounds, self._longer = divmod(length - self._last, self.lanes)
        self._block_key, self._round_key, turn = twin.stream(key, np.arange(3)).tolist()
        self._turn = turn % length  # moves the borders between blocks from epoch to epoch

    def __call__(self, positions: Index) -> Index:
        if len(positions) >= _MANY and (rows := self._grid(positions)) is not None:
            return rows
        early = positions < self._last
        if early.all() or not early.any():
            places = (self._early if early.all() else self._late)(positions)
        else:
            places = np.empty_like(positions)
            places[early] = self._early(positions[early])
            places[~early] = self._late(positions[~early])
        return self._rows(places)

    def _grid(self, positions: Index) -> Index | None:
        """Consecutive positions of an early window are a grid of rounds by lanes: one sum a row."""
        first, count = int(positions[0]), len(positions)
        window, skipped = first // self.window, first % self.lanes
        if first + count > min((window + 1) * self.window, self._last) or count < self.lanes:
            return None
        if (positions[1:] - positions[:-1] != 1).any():
            return None
        rounds = -(-(skipped + count) // self.lanes)
        turns = first // self.lanes + np.arange(rounds + self.lanes - 1)
        within = sliding_window_view(self._within(turns, self.block), self.lanes)
        starts = self._rows((window * self.lanes + np.arange(self.lanes)) * self.block)
        rows: Index = within + starts
        for lane in np.flatnonzero(starts + self.block > self._length):
            rows[:, lane] %= self._length
        return rows.reshape(-1)[skipped : skipped + count]

    # A place counts along the shuffled blocks, laid end to end.

    def _early(self, positions: Index) -> Index:
        rounds, lanes = _divmod(positions, self.lanes)
        strips = rounds // self.block * self.lanes + lanes
        return strips * self.block + self._within(rounds + lanes, self.block)

    def _late(self, positions: Index) -> Index:
        rounds, lanes = _divmod(positions - self._last, self.lanes)
        within = self._within(rounds + lanes, self._rounds)
        within[rounds == self._rounds] = self._rounds
        return self._late_start(lanes) + within

    def _late_start(self, lanes: Index) -> Index:
        return self._last + lanes * self._rounds + np.minimum(lanes, self._longer)

    def _within(self, turns: Index, rows: int) -> Index:
        return permute(_divmod(turns, rows)[1], rows, self._round_key)

    def _rows(self, places: Index) -> Index:
        blocks, within = _divmod(places, self.block)
        short = blocks == self._blocks  # the rows after the last whole block stay last
        blocks[short] = 0
        permute(blocks, self._blocks, self._block_key)[short] = self._blocks
        rows: Index = blocks * self.block + within + self._turn
        rows -= self._length * (rows >= self._length)
        return rows

    def runs(self, strips: Index) -> tuple[Index, Index]:
        """The first rows and the lengths of the stretches that these strips consist of."""
        lanes = strips - (self.windows - 1) * self.lanes
        begins, ends = (
            np.where(lanes < 0, (strips + step) * self.block, self._late_start(lanes + step))
            for step in (0, 1)
        )
        borders = (begins // self.block + np.arange(4)[:, None]) * self.block  # it meets 3 at most
        borders = borders.clip(begins, ends).T
        lengths = np.diff(borders).ravel()
        firsts = self._rows(borders[:, :-1].ravel()[lengths > 0])
        lengths = lengths[lengths > 0]
        wrapped = np.maximum(firsts + lengths - self._length, 0)
        return np.append(firsts, 0), np.append(lengths - wrapped, wrapped.sum())


def _divmod(values: Index, divisor: int) -> tuple[Index, Index]:
    quotients = values // divisor  # NumPy vectorises this, and not the remainder
    return quotients, values - quotients * divisor
