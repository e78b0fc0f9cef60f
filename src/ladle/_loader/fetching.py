"""Makes batches: the work that is done ahead of the consumer."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ladle._dataset.dataset import Dataset
from ladle._dataset.source import Reading
from ladle._loader.scouting import Scout
from ladle._order.epoch import INDEX, SEED, EpochOrder
from ladle._order.schedule import Schedule
from ladle._transforms.pipeline import Pipeline
from ladle._types import Allocate, Array, Batch, Index

_ROW_KEY_BYTES = 20


class Chunk(NamedTuple):
    """The batches of consecutive steps, up to the first whose transform failed."""

    batches: list[Batch]
    error: Exception | None = None
    computing_seconds: float = 0.0  # apart from copying, whose cost follows from the bytes


class Fetcher(NamedTuple):
    """A pure function of the steps. It pickles if the dataset and the transforms do."""

    dataset: Dataset
    pipeline: Pipeline
    order: EpochOrder
    schedule: Schedule
    allocate: Allocate
    scout: Scout | None = None
    number: int = 0  # of the pass, which tells a worker process that a new one has begun

    @property
    def batch_bytes(self) -> int:
        return self.schedule.usual_rows * (self.pipeline.row_bytes + _ROW_KEY_BYTES)

    def fetch(self, steps: range) -> Chunk:
        """One read serves all the steps, so small batches share the cost of getting to the C."""
        began = time.perf_counter()
        size = self.schedule.size
        planned = self.scout is not None and self.scout.announce(
            steps.start * size, steps.stop * size - 1, self.dataset._expect
        )
        spans, ends = self.schedule.spans_of(steps)
        keys = self.order.deal(spans, ends[-1], self._lengths_of)
        if self.pipeline.is_ragged:  # each batch is padded to a width of its own
            batches = [self._read(some, planned) for some in _cut(keys, ends)]
        else:
            batches = _cut(self._read(keys, planned), ends)
        if not self.dataset._source.traits.is_slow:
            if self.pipeline.is_all_fused:
                return Chunk(batches)
            began = time.perf_counter()
        done: list[Batch] = []
        error = None
        for batch in batches:
            try:
                done.append(self.pipeline.finish(batch, self.allocate))
            except Exception as raised:
                if not done:
                    raise
                error = raised
                break
        return Chunk(done, error, time.perf_counter() - began)

    def _read(self, keys: Batch, planned: bool) -> Batch:
        recipes = self.pipeline.recipes(keys[SEED])
        reading = Reading(self.dataset._names, self.allocate, keys[SEED], recipes, planned)
        return self.dataset._read(keys[INDEX], reading) | keys

    def _lengths_of(self, index: Index) -> Array:
        name = self.order.inputs.bucket_by or ""
        # Seeds that are the same everywhere, so that all ranks sort a wrapped dataset alike.
        return np.asarray(self.dataset._read(index, Reading([name], seeds=index))[name])


def _cut(rows: Batch, ends: Sequence[int]) -> list[Batch]:
    if len(ends) == 1:
        return [rows]
    if isinstance(ends, range):  # equal parts, which NumPy cuts with no Python for each
        cut = [values.reshape(len(ends), ends.step, *values.shape[1:]) for values in rows.values()]
        return [dict(zip(rows, batch, strict=False)) for batch in zip(*cut, strict=False)]
    parts = map(slice, [0, *ends], ends)
    return [{name: values[part] for name, values in rows.items()} for part in parts]
