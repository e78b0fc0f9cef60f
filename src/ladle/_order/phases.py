"""The order of a run whose sources or weights change. A stored format: see docs/formats.md.

A phase is the part of a run between two changes. It interleaves the sources as a mixture with its
counts would, and each source's draws go on from where the phase before left them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ladle._arrays import Array, Index, starts_of
from ladle._native import kernel
from ladle._order.chunks import ChunkSizes
from ladle._order.cycles import Cycles, Extent, Stretch, grown
from ladle._order.epoch import Shuffle
from ladle._order.interleaving import few_groups, interleave, turns_before
from ladle._order.mixture import MAX_TRACKED_SOURCES, interleaving_key
from ladle._order.order import Order, WindowSpan
from ladle._order.places import InterleavedOrder, places_of


class Growth(NamedTuple):
    """A source that is new, or has more rows."""

    source: int  # they are numbered as they joined the run
    length: int
    chunks: int = 0  # as in Extent
    is_small: bool = False  # which matters to version 1 of the chunk order


class Phase(NamedTuple):
    epoch: int
    position: int  # at which it begins
    is_mixture: bool
    counts: tuple[int, ...]  # each source's positions per epoch
    growths: tuple[Growth, ...]
    shuffle: Shuffle  # of those sources

    @property
    def start(self) -> tuple[int, int]:
        return self.epoch, self.position

    @property
    def has_places(self) -> bool:
        """Whether ranks divide its batches as they do over large compressed chunks."""
        if not isinstance(self.shuffle, ChunkSizes):
            return False
        return self.shuffle.version > 1 or not (self.is_mixture or self.growths[0].is_small)

    def extent(self, growth: Growth, old_length: int) -> Extent:
        shuffle = self.shuffle
        if isinstance(shuffle, ChunkSizes):
            shuffle = shuffle._replace(small_rows=growth.length if growth.is_small else 0)
        return Extent(old_length, growth.length, shuffle, growth.chunks)

    def turns_before(self, epoch: int, position: int, seed: int) -> list[int]:
        """Each source's, had the phase begun with its first epoch."""
        key = interleaving_key(self.shuffle, seed, epoch)
        each = zip(self.counts, turns_before(position, self.counts, key), strict=True)
        return [(epoch - self.epoch) * count + turns for count, turns in each]


def lengths_after(phases: Sequence[Phase]) -> list[int]:
    lengths = [0] * len(phases[-1].counts) if phases else []
    for phase in phases:
        for growth in phase.growths:
            lengths[growth.source] = growth.length
    return lengths


class Progress(NamedTuple):
    """What follows from a run's phases."""

    origins: list[list[int]]  # by phase and source: the draw at the turn that would be its first
    stretches: list[list[Stretch]]  # by source

    @classmethod
    def of(cls, phases: Sequence[Phase], seed: int) -> "Progress":
        found = cls([], [[] for _ in phases[-1].counts])
        for number, phase in enumerate(phases):
            draws = found.draws(phases, number - 1, *phase.start, seed) if number else []
            draws += [0] * (len(phase.counts) - len(draws))
            # An epoch of a plain dataset is one cycle, which lasts while the epoch does.
            extends = not phase.is_mixture and phase.position > 0
            for growth in phase.growths:
                own = found.stretches[growth.source]
                extent = phase.extent(growth, own[-1].length if own else 0)
                own[:] = grown(own, draws[growth.source], extent, extends)
            skipped = phase.turns_before(*phase.start, seed)
            found.origins.append([draw - turns for draw, turns in zip(draws, skipped, strict=True)])
        return found

    def draws(
        self, phases: Sequence[Phase], number: int, epoch: int, position: int, seed: int
    ) -> list[int]:
        """How many each source has given by a position in one of the phases."""
        turns = phases[number].turns_before(epoch, position, seed)
        return [origin + own for origin, own in zip(self.origins[number], turns, strict=True)]


class Drawn(NamedTuple):
    """A source that the loader has."""

    first_row: int  # in the loader's table
    cycles: Cycles


class PhaseOrder(InterleavedOrder):
    """One epoch of a phase. A source that the loader lacks is given as the message to raise."""

    def __init__(self, phase: Phase, key: int, sources: Sequence[Drawn | str]) -> None:
        super().__init__(sum(phase.counts), has_places=phase.has_places)
        self._phase, self._key, self._sources = phase, key, sources
        self._starts = starts_of(phase.counts)
        table = np.zeros((len(sources), 6), np.uint64)
        self._is_in_table = np.ones(len(sources), bool)
        for number, (count, source) in enumerate(zip(phase.counts, sources, strict=True)):
            if isinstance(source, Drawn) and (row := source.cycles.kernel_row()):
                table[number] = np.array([count, source.first_row, *row], np.uint64)
            elif count:
                table[number, [0, 2]], self._is_in_table[number] = count, False
        self._table = table.view(np.int64)

    def rows_at(self, positions: Index) -> Index:
        others = [] if self._is_in_table.all() else self._turns(positions.copy(), self._is_in_table)
        if isinstance(self._phase.shuffle, bool) and self._phase.is_mixture:
            kernel.mixture_rows(positions, self._table, self._key, self._phase.shuffle)
        for source, slots, turns in others:
            if isinstance(source, str):
                raise ValueError(source)
            positions[slots] = source.first_row + source.cycles.rows_at(turns)
        return positions

    def _turns(
        self, positions: Index, is_left_out: Array | None = None
    ) -> list[tuple[Drawn | str, Index | slice, Index]]:
        """Each source, its slots in `positions`, and its turns there."""
        interleave(positions, self._phase.counts, self._key)
        numbers = np.searchsorted(self._starts, positions, "right") - 1
        return [
            (self._sources[number], slots, positions[slots] - self._starts[number])
            for number, slots in few_groups(numbers)
            if is_left_out is None or not is_left_out[number]
        ]

    def _places_at(self, positions: Index) -> Array:
        for source, slots, turns in self._turns(positions):
            positions[slots] = turns if isinstance(source, str) else source.cycles.draws_at(turns)
        return places_of(positions)

    def fingerprint(self) -> dict[str, Any]:
        raise NotImplementedError("A state has the phases themselves.")

    def windows(self, first: int, last: int) -> list[WindowSpan]:
        if isinstance(self._phase.shuffle, bool):
            return []
        counts, found = self._phase.counts, list[WindowSpan]()
        begins, ends = (turns_before(at, counts, self._key) for at in (first, last + 1))
        tracked = sorted(range(len(counts)), key=lambda number: -counts[number])
        if not isinstance(self._phase.shuffle, ChunkSizes):
            tracked = tracked[:MAX_TRACKED_SOURCES]
        for number in tracked:
            if isinstance(source := self._sources[number], Drawn) and counts[number]:
                begin = min(begins[number], counts[number] - 1)
                end = max(ends[number] - 1, begin)
                found += source.cycles.windows(begin, end, source.first_row, counts[number])
        return found


class UnknownOrder(Order):
    """Of an epoch that can no longer be worked out."""

    def __init__(self, message: str) -> None:
        self._message = message

    def rows_at(self, positions: Index) -> NoReturn:
        raise ValueError(self._message)

    def fingerprint(self) -> NoReturn:
        raise ValueError(self._message)
