"""The source for sources one after another, unless they are all plain arrays."""

import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np

from ladle._arrays import Batch, Index, PathFilter
from ladle._columns.column import Boundaries, ReadContext, Source, Traits, expect, file_count
from ladle._columns.fields import Classes, Field, RaggedField, padding
from ladle._columns.fused_ops import apply_all_ops
from ladle._dataset.arrays import ArraySource
from ladle._dataset.encoded import EncodedSource
from ladle._dataset.ragged import RaggedSource
from ladle._grouping import groups
from ladle._rowmaps import Runs, locate, starts_of


class ChainSource:
    def __init__(
        self, sources: Sequence[Source], fields: dict[str, Field], classes: Classes | None
    ) -> None:
        # Chains of chains are spread out, so that they nest without depth.
        self._given: list[Source] = [
            part
            for source in sources
            for part in (source._given if isinstance(source, ChainSource) else [source])
        ]
        # A read costs Python time for each part, so neighbours of a kind are read as one.
        self._parts = [_joined(list(alike)) for _, alike in itertools.groupby(self._given, _kind)]
        self._starts = starts_of([len(part) for part in self._parts])
        self.fields = fields
        self.traits = Traits(
            any(source.traits.is_slow for source in sources),
            any(source.traits.is_wrapped for source in sources),
            any(source.traits.is_random for source in sources),
            classes,
        )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, index: Index, reading: ReadContext) -> Batch:
        if len(self._parts) == 1:
            return self._parts[0].read(index, reading)
        ragged = {n: f for n in reading.names if isinstance(f := self.fields[n], RaggedField)}
        even = reading._replace(names=[name for name in reading.names if name not in ragged])
        batch, unpadded = even.empty_batch(self.fields, len(index)), []
        for part, slots in groups(locate(self._starts, index)):
            seeds = None if reading.seeds is None else reading.seeds[slots]
            theirs = reading._replace(seeds=seeds, field_ops={})
            found = self._parts[part].read(index[slots] - self._starts[part], theirs)
            for name in even.names:
                batch[name][slots] = found.pop(name)
            unpadded.append((slots, found))
        for name, field in ragged.items():
            width = max((found[name].shape[1] for _, found in unpadded), default=0)
            batch[name] = padding(field, len(index), width, reading.allocate)
            for slots, found in unpadded:
                batch[name][slots, : found[name].shape[1]] = found[name]
        batch = {name: batch[name] for name in reading.names}
        return apply_all_ops(batch, reading.field_ops, reading.allocate)

    def expect(self, rows: Runs, wanted: bool) -> bool:
        firsts, lengths = rows.cut(self._starts)
        missing = [
            expect(
                self._parts[part], Runs(firsts[slots] - self._starts[part], lengths[slots]), wanted
            )
            for part, slots in groups(locate(self._starts, firsts))
        ]
        return any(missing)

    def boundaries(self) -> list[Boundaries]:
        # Each part's partition with the most files comes first, so that those end up together.
        each = [sorted(part.boundaries(), key=file_count, reverse=True) for part in self._given]
        joined = []
        for place in range(max(map(len, each))):
            picked = [theirs[min(place, len(theirs) - 1)] for theirs in each]
            paths = list(itertools.chain.from_iterable(one.paths for one in picked))
            lengths = np.concatenate([np.diff(one.starts) for one in picked])
            joined.append(Boundaries(paths, starts_of(lengths)))
        return joined

    def check(self, also: PathFilter | None = None) -> None:
        for part in self._parts:
            part.check(also)


def _kind(source: Source) -> object:
    """Equal for sources that can be joined into one."""
    if isinstance(source, EncodedSource):
        return source.encoding, _kind(source.inner)
    if isinstance(source, ArraySource | RaggedSource):
        return type(source), frozenset(source.fields.items())
    return object()


def _joined(sources: list[Source]) -> Source:
    first = sources[0]
    if len(sources) == 1:
        return first
    if isinstance(first, EncodedSource):
        return first.over(_joined([one.inner for one in cast(list[EncodedSource], sources)]))
    if isinstance(first, RaggedSource):
        return RaggedSource.joined(cast(list[RaggedSource], sources))
    return ArraySource.joined(cast(list[ArraySource], sources), first.fields, None)
