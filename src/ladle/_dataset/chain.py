"""The source for sources of different kinds, one after another."""

import itertools
from collections.abc import Sequence

import numpy as np

from ladle._dataset.fields import Classes, Field, RaggedField, padding
from ladle._dataset.recipes import apply_recipes
from ladle._dataset.rowmaps import Runs, locate, starts_of
from ladle._dataset.source import Partition, Reading, Source, Traits, expect, file_count
from ladle._grouping import groups
from ladle._types import Batch, Index


class ChainSource:
    def __init__(
        self, sources: Sequence[Source], fields: dict[str, Field], classes: Classes | None
    ) -> None:
        # Chains of chains are spread out, so that they nest without depth.
        self._parts: list[Source] = [
            part
            for source in sources
            for part in (source._parts if isinstance(source, ChainSource) else [source])
        ]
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

    def read(self, index: Index, reading: Reading) -> Batch:
        ragged = {n: f for n in reading.names if isinstance(f := self.fields[n], RaggedField)}
        even = reading._replace(names=[name for name in reading.names if name not in ragged])
        batch, unpadded = even.empty_batch(self.fields, len(index)), []
        for part, slots in groups(locate(self._starts, index)):
            seeds = None if reading.seeds is None else reading.seeds[slots]
            theirs = reading._replace(seeds=seeds, recipes={})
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
        return apply_recipes(batch, reading.recipes, reading.allocate)

    def expect(self, rows: Runs, wanted: bool) -> bool:
        firsts, lengths = rows.cut(self._starts)
        missing = [
            expect(
                self._parts[part], Runs(firsts[slots] - self._starts[part], lengths[slots]), wanted
            )
            for part, slots in groups(locate(self._starts, firsts))
        ]
        return any(missing)

    def partitions(self) -> list[Partition]:
        # Each part's partition with the most files comes first, so that those end up together.
        each = [sorted(part.partitions(), key=file_count, reverse=True) for part in self._parts]
        joined = []
        for place in range(max(map(len, each))):
            picked = [theirs[min(place, len(theirs) - 1)] for theirs in each]
            paths = list(itertools.chain.from_iterable(one.paths for one in picked))
            lengths = np.concatenate([np.diff(one.starts) for one in picked])
            joined.append(Partition(paths, starts_of(lengths)))
        return joined

    def check(self) -> None:
        for part in self._parts:
            part.check()
