"""Makes batches: the work that is done ahead of the consumer."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ladle._dataset.dataset import Dataset
from ladle._dataset.source import Reading
from ladle._fork import delaying_forks
from ladle._loader.scouting import Scout
from ladle._order.epoch import INDEX, SEED, EpochOrder
from ladle._order.schedule import Schedule
from ladle._transforms.draws import Counts
from ladle._transforms.pipeline import Pipeline
from ladle._types import Allocate, Array, Batch, Index

_ROW_KEY_BYTES = 20
_CHUNK_BYTES = 2**23
_SOURCE_ROWS = "_index_in_source"


class Chunk(NamedTuple):
    """The batches of consecutive steps. It ends early at a step that fails, or once it is large."""

    batches: Sequence[Batch]
    error: Exception | None = None
    computing_seconds: float = 0.0  # apart from copying, whose cost follows from the bytes
    nbytes: int = 0  # if they do not follow from the fields
    draws: Sequence[Counts] = ()  # for each batch, the random transforms that it has been through


class Fetcher(NamedTuple):
    """A pure function of the steps. It pickles if the dataset and the transforms do."""

    dataset: Dataset
    pipeline: Pipeline
    order: EpochOrder
    schedule: Schedule
    allocate: Allocate
    scout: Scout | None = None
    name: str = ""  # unique to the pass, which tells a worker, and Dask, that a new one has begun
    most_bytes: int = _CHUNK_BYTES  # a chunk ends with the batch that takes it over this

    @property
    def batch_bytes(self) -> int:
        return batch_bytes(self.pipeline, self.schedule.usual_rows)

    def fetch(self, steps: range) -> Chunk:
        with delaying_forks():
            began = time.perf_counter()
            batches = self._read_steps(steps)
            is_slow = self.dataset._source.traits.is_slow
            if isinstance(batches, list) and self.pipeline.is_plain and not is_slow:
                return Chunk(batches)
            chunk = self._finished(batches)
            return (
                chunk._replace(computing_seconds=time.perf_counter() - began) if is_slow else chunk
            )

    def _finished(self, batches: Iterable[Batch]) -> Chunk:
        done, draws, nbytes, seconds, error = [], [], 0, 0.0, None
        try:
            for batch in batches:
                began = time.perf_counter()
                batch, counts = self.pipeline.finish(batch, self.allocate)
                seconds += 0 if self.pipeline.is_all_fused else time.perf_counter() - began
                done.append(batch)
                draws.append(counts)
                nbytes += sum(getattr(values, "nbytes", 0) for values in batch.values())
                if nbytes > self.most_bytes:
                    break
        except Exception as raised:
            if not done:
                raise
            error = raised
        return Chunk(done, error, seconds, nbytes, draws if any(draws) else ())

    def _read_steps(self, steps: range) -> Iterable[Batch]:
        """One read serves all the steps, so small batches share the cost of getting to the C."""
        size = self.schedule.size
        try:
            planned = self.scout is not None and self.scout.announce(
                steps.start * size, steps.stop * size - 1, self.dataset._expect
            )
            spans, ends = self.schedule.spans_of(steps)
            keys = self.order.deal(spans, ends[-1], self._lengths_of)
            rows = self.dataset._rows(keys[INDEX])
            if not self.pipeline.is_ragged:
                return _cut(self._read(rows, keys, planned), ends)
        except Exception:
            if len(steps) == 1:
                raise
            # To find the step at fault, and deliver those before it.
            return (batch for at in steps for batch in self._read_steps(range(at, at + 1)))
        # Each batch is padded to a width of its own, so its size is known only once it is read.
        parts = _cut(keys | {_SOURCE_ROWS: rows}, ends)
        return (self._read(part.pop(_SOURCE_ROWS), part, planned) for part in parts)

    def _read(self, rows: Index, keys: Batch, planned: bool) -> Batch:
        recipes = self.pipeline.recipes(keys[SEED])
        reading = Reading(self.dataset._names, self.allocate, keys[SEED], recipes, planned)
        return self.dataset._source.read(rows, reading) | keys

    def _lengths_of(self, index: Index) -> Array:
        name = self.order.inputs.bucket_by or ""
        # Seeds that are the same everywhere, so that all ranks sort a wrapped dataset alike.
        return np.asarray(self.dataset._read(index, Reading([name], seeds=index))[name])


def batch_bytes(pipeline: Pipeline, rows: int) -> int:
    """Going by the fields, with rows of their mean length."""
    return rows * (pipeline.row_bytes + _ROW_KEY_BYTES)


def chunk_bytes(pipeline: Pipeline, rows: int) -> int:
    """The size to expect of the largest chunk."""
    return max(batch_bytes(pipeline, rows), _CHUNK_BYTES)


def _cut(rows: Batch, ends: Sequence[int]) -> list[Batch]:
    if len(ends) == 1:
        return [rows]
    if isinstance(ends, range):  # equal parts, which NumPy cuts with no Python for each
        cut = [values.reshape(len(ends), ends.step, *values.shape[1:]) for values in rows.values()]
        return [dict(zip(rows, batch, strict=False)) for batch in zip(*cut, strict=False)]
    parts = map(slice, [0, *ends], ends)
    return [{name: values[part] for name, values in rows.items()} for part in parts]
