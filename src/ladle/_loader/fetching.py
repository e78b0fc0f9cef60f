"""Makes batches: the work that is done ahead of the consumer."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ladle._arrays import Allocate, Array, Batch, Index
from ladle._columns.column import ReadContext
from ladle._dataset.dataset import Dataset
from ladle._fork import delaying_forks
from ladle._loader.block_prefetch import BlockPrefetcher
from ladle._order.epoch import INDEX, SEED, EpochOrder
from ladle._order.schedule import Schedule
from ladle._transforms.draws import Counts
from ladle._transforms.pipeline import Pipeline

_ROW_KEY_BYTES = 20
_GROUP_BYTES = 2**23
_SOURCE_ROWS = "_index_in_source"


class BatchGroup(NamedTuple):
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
    prefetcher: BlockPrefetcher | None = None
    name: str = ""  # unique to the pass, which tells a worker, and Dask, that a new one has begun
    max_bytes: int = _GROUP_BYTES  # a chunk ends with the batch that takes it over this

    @property
    def batch_bytes(self) -> int:
        return batch_bytes(self.pipeline, self.schedule.usual_rows)

    def fetch(self, steps: range) -> BatchGroup:
        with delaying_forks():
            began = time.perf_counter()
            batches = self._read_steps(steps)
            is_slow = self.dataset._source.traits.is_slow
            if isinstance(batches, list) and self.pipeline.is_plain and not is_slow:
                return BatchGroup(batches)
            chunk = self._finished(batches)
            return (
                chunk._replace(computing_seconds=time.perf_counter() - began) if is_slow else chunk
            )

    def _finished(self, batches: Iterable[Batch]) -> BatchGroup:
        done, draws, nbytes, seconds, error = [], [], 0, 0.0, None
        try:
            for batch in batches:
                began = time.perf_counter()
                batch, counts = self.pipeline.finish(batch, self.allocate)
                seconds += 0 if self.pipeline.is_all_fused else time.perf_counter() - began
                done.append(batch)
                draws.append(counts)
                nbytes += sum(getattr(values, "nbytes", 0) for values in batch.values())
                if nbytes > self.max_bytes:
                    break
        except Exception as raised:
            if not done:
                raise
            error = raised
        return BatchGroup(done, error, seconds, nbytes, draws if any(draws) else ())

    def _read_steps(self, steps: range) -> Iterable[Batch]:
        """One read serves all the steps, so small batches share the cost of getting to the C."""
        size = self.schedule.size
        try:
            planned = self.prefetcher is not None and self.prefetcher.announce(
                steps.start * size, steps.stop * size - 1, self.dataset._expect
            )
            spans, ends = self.schedule.spans_of(steps)
            keys = self.order.expand_spans(spans, ends[-1], self._lengths_of)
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
        field_ops = self.pipeline.field_ops(keys[SEED])
        reading = ReadContext(self.dataset._names, self.allocate, keys[SEED], field_ops, planned)
        return self.dataset._source.read(rows, reading) | keys

    def _lengths_of(self, index: Index) -> Array:
        name = self.order.inputs.bucket_by or ""
        # Seeds that are the same everywhere, so that all ranks sort a wrapped dataset alike.
        return np.asarray(self.dataset._read(index, ReadContext([name], seeds=index))[name])


def batch_bytes(pipeline: Pipeline, rows: int) -> int:
    """Going by the fields, with rows of their mean length."""
    return rows * (pipeline.row_bytes + _ROW_KEY_BYTES)


def group_bytes(pipeline: Pipeline, rows: int) -> int:
    """The size to expect of the largest chunk."""
    return max(batch_bytes(pipeline, rows), _GROUP_BYTES)


def _cut(rows: Batch, ends: Sequence[int]) -> list[Batch]:
    if len(ends) == 1:
        return [rows]
    if isinstance(ends, range):  # equal parts, which NumPy cuts with no Python for each
        cut = [values.reshape(len(ends), ends.step, *values.shape[1:]) for values in rows.values()]
        return [dict(zip(rows, batch, strict=False)) for batch in zip(*cut, strict=False)]
    parts = map(slice, [0, *ends], ends)
    return [{name: values[part] for name, values in rows.items()} for part in parts]
