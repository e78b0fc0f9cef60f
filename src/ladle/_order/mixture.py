"""A mixture's order: the source and row at each position. A stored format: see docs/formats.md."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ladle._arrays import Array, Index, groups
from ladle._native import kernel
from ladle._order.chunks import ChunkSizes, ChunkSource
from ladle._order.epoch import Shuffle
from ladle._order.interleaving import interleave
from ladle._order.order import Windowed, WindowSpan
from ladle._order.places import InterleavedOrder, places_of
from ladle._permutation import MAX_ROWS, Purpose, derive_key
from ladle._splitmix import splitmix64

_MANY_ROWS = 64
# Tracking a source's windows costs Python time on every read, however few rows it contributes.
MAX_TRACKED_SOURCES = 256


def apportion(length: int, weights: Sequence[Fraction]) -> list[int]:
    """Whole numbers in these proportions that add up to `length`, by largest remainder."""
    total = sum(weights)
    exact = [length * weight / total for weight in weights]
    counts = [math.floor(share) for share in exact]
    by_remainder = sorted(range(len(counts)), key=lambda source: counts[source] - exact[source])
    for source in by_remainder[: length - sum(counts)]:
        counts[source] += 1
    return counts


def mixture_digest(lengths: Sequence[int], counts: Sequence[int]) -> str:
    return hashlib.sha256(" ".join(map(str, [*lengths, *counts])).encode()).hexdigest()[:16]


def interleaving_key(shuffle: Shuffle, seed: int, epoch: int) -> int:
    return derive_key(Purpose.TURNS, seed, epoch) if shuffle else 0


class MixtureOrder(InterleavedOrder):
    """Maps to rows of the concatenated sources. Source s gets counts[s] positions per epoch."""

    def __init__(
        self,
        lengths: Sequence[int],
        counts: Sequence[int],
        shuffle: Shuffle,
        seed: int,
        epoch: int,
        chunks: Sequence[ChunkSource] = (),
    ) -> None:
        has_places = isinstance(shuffle, ChunkSizes) and shuffle.version > 1
        super().__init__(sum(counts), has_places=has_places)
        self._shuffle, self._chunks = shuffle, chunks
        self._turns_key = interleaving_key(shuffle, seed, epoch)
        keys = splitmix64(derive_key(Purpose.CYCLES, seed), np.arange(len(lengths)))
        firsts = itertools.accumulate(lengths, initial=0)
        table = []
        for first, length, count, key in zip(firsts, lengths, counts, keys, strict=False):
            cycle, drawn = divmod(epoch * count, max(length, 1))
            table.append((count, first, length, drawn, cycle % 2**64, key))
        self._sources = np.array(table, np.uint64).view(np.int64)
        self._latest: dict[int, dict[int, Windowed]] = {}  # by source, its latest two laps

    def rows_at(self, positions: Index) -> Index:
        if not isinstance(self._shuffle, bool):
            return self._by_blocks(positions, self._shuffle[:2])
        kernel.mixture_rows(positions, self._sources, self._turns_key, self._shuffle)
        return positions

    def _places_at(self, positions: Index) -> Array:
        # With no shuffle, and every source starting at row 0, a row number is the draw.
        sources = self._sources.copy()
        sources[:, 1] = 0
        kernel.mixture_rows(positions, sources, self._turns_key, False)
        return places_of(positions)

    def fingerprint(self) -> dict[str, Any]:
        digest = mixture_digest(self._sources[:, 2].tolist(), self._sources[:, 0].tolist())
        if isinstance(self._shuffle, bool):
            return {"shuffle": self._shuffle, "mixture": digest}
        return self._shuffle.fingerprint(self._chunks) | {"mixture": digest}

    def _by_blocks(self, positions: Index, sizes: tuple[int, int]) -> Index:
        counts = self._sources[:, 0]
        starts = np.cumsum(counts) - counts
        interleave(positions, counts, self._turns_key)
        sources = np.searchsorted(starts, positions, "right") - 1
        # Handling a source separately pays off only if it has many positions within one cycle.
        in_call = np.minimum(np.bincount(sources, minlength=len(counts)), self._sources[:, 2])
        is_separate = in_call >= (0 if self._chunks else _MANY_ROWS)
        sources_or_rest = np.where(is_separate[sources], sources, -1)
        for source, slots in groups(sources_or_rest):
            if source < 0:
                turns = positions[slots] - starts[sources[slots]]
                positions[slots] = self._block_rows(sources[slots], turns, sizes)
                continue
            first, length, drawn = self._sources[source, 1:4].tolist()
            laps, draws = np.divmod(positions[slots] - starts[source] + drawn, length)
            for lap, some in groups(laps):
                positions[slots[some]] = first + self._blocks(source, lap).rows_at(draws[some])
        return positions

    def _block_rows(self, sources: Index, turns: Index, sizes: tuple[int, int]) -> Index:
        _, firsts, lengths, drawn, cycles, keys = self._sources.take(sources, axis=0).T.copy()
        laps, rows = np.divmod(turns + drawn, lengths)
        cycle_keys = splitmix64(keys.view(np.uint64), cycles + laps)
        kernel.block_rows(rows, lengths, cycle_keys, *(min(size, MAX_ROWS) for size in sizes))
        return np.asarray(firsts + rows)

    def _blocks(self, source: int, lap: int) -> Windowed:
        """The shuffle of one cycle through a source, counted from this epoch's first cycle."""
        latest = self._latest.get(source, {})
        if lap not in latest:
            _, _, length, _, cycle, key = self._sources[source].view(np.uint64).tolist()
            cycles = np.array([(cycle + lap) % 2**64], np.uint64)
            cycle_key = splitmix64(key, cycles).item()
            assert not isinstance(self._shuffle, bool)
            order = self._shuffle.order(length, cycle_key, lambda: self._chunks[source])
            # A new dict, since other threads may be reading.
            latest = self._latest[source] = dict([*latest.items(), (lap, order)][-2:])
        return latest[lap]

    def windows(self, first: int, last: int) -> list[WindowSpan]:
        """Covers the sources with the largest shares, and assumes an exactly even interleaving."""
        found, total = [], int(self._sources[:, 0].sum())
        largest = np.argsort(-self._sources[:, 0], kind="stable")
        tracked = largest if self._chunks else largest[:MAX_TRACKED_SOURCES]
        for source in np.sort(tracked).tolist():
            count, first_row, length, drawn = self._sources[source, :4].tolist()
            if not count:
                continue
            lap, end = divmod(drawn + min((last + 1) * count // total, count - 1), length)
            begin = drawn + first * count // total - lap * length
            blocks = self._blocks(source, lap)
            if begin < 0 and self._chunks:  # the end of the lap before is needed too
                before, start = self._blocks(source, lap - 1), max(begin + length, 0)
                found.append(
                    WindowSpan(source, lap - 1, first_row, count, before, start, length - 1)
                )
            begin = min(max(begin, 0), end)
            found.append(WindowSpan(source, lap, first_row, count, blocks, begin, end))
        return found
