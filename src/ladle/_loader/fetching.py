"""Reads and transforms batches: the work that is done ahead of the training loop."""

import threading
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ladle._arrays import Allocate, Batch, Index
from ladle._columns.column import ReadContext, Readers
from ladle._columns.column_set import ColumnSet
from ladle._columns.rows import RowColumn
from ladle._fork import delaying_forks
from ladle._loader.block_prefetch import BlockPrefetcher
from ladle._loader.buffers import BufferPool
from ladle._loader.collating import ITEMS
from ladle._loader.ordering import Loadable, OrderConfig
from ladle._loader.prefetch_plan import PrefetchPlan
from ladle._loader.token_weights import TokenWeights
from ladle._order.epoch import INDEX, SEED, WEIGHT, step_positions
from ladle._order.schedule import Schedule
from ladle._permutation import Purpose, derive_key
from ladle._transforms.draws import Counts
from ladle._transforms.pipeline import Pipeline

_ROW_KEY_BYTES = 20
_GROUP_BYTES = 2**23


class BatchGroup(NamedTuple):
    """Batches of consecutive steps. A group ends early at a step that fails, or once it is large.

    Batches are fetched in groups because each call into C costs Python time and a wait for the GIL.
    """

    batches: Sequence[Batch]
    error: Exception | None = None
    compute_seconds: float = 0.0  # excludes copying, whose cost can be estimated from the size
    nbytes: int = 0  # measured only if the fields do not determine the size
    draws: Sequence[Counts] = ()  # per batch, the uses of random transforms so far


class PassConfig(NamedTuple):
    """The settings of one pass. They are plain data, since they are sent to worker processes."""

    order: OrderConfig
    epoch: int
    schedule: Schedule
    unpacks: bool  # whether compressed chunks are read from the cache
    prefetch: PrefetchPlan | None = None
    name: str = ""  # unique, so that a worker, and Dask, can tell that a new pass has begun
    weight_by: str | None = None
    reads_items: bool = False  # whole rows or a wrapped dataset's own items, instead of fields
    max_bytes: int = _GROUP_BYTES  # a group ends with the batch that takes it over this


class Fetcher:
    """Produces the batches of one pass in one process. Each is a pure function of its step."""

    def __init__(
        self,
        data: Loadable,
        pipeline: Pipeline,
        allocate: Allocate,
        config: PassConfig,
        window_buffers: BufferPool | None = None,
    ) -> None:
        self.data, self.pipeline, self.allocate, self.config = data, pipeline, allocate, config
        self.columns = data._dataset._columns
        if config.reads_items:
            self.columns = ColumnSet({ITEMS: self.columns.items or RowColumn(self.columns)})
        self._plain = Readers(unpacks=config.unpacks)
        self._thread = thread = threading.local()  # has the Readers of its current read
        size = config.schedule.size
        self._order = config.order.build(data, config.epoch, size, lambda: thread.readers)
        self._seed_key = derive_key(Purpose.ROW_SEEDS, config.order.seed, config.epoch)
        plan, name = config.prefetch, config.weight_by
        self._weights = name and TokenWeights(data._dataset, name, config.schedule, self._seed_key)
        self.prefetcher = plan and BlockPrefetcher(
            plan, self._order, data._dataset, config.schedule, window_buffers
        )

    def note_delivered(self, steps: int) -> None:
        """No step before this one will be fetched again."""
        if self.prefetcher is not None:
            self.prefetcher.delivered = self.config.schedule.boundary(steps)

    def fetch(self, steps: range) -> BatchGroup:
        with delaying_forks():
            began, is_slow = time.perf_counter(), self.columns.traits.is_slow
            batches = self._read_steps(steps)
            if isinstance(batches, list) and self.pipeline.is_plain and not is_slow:
                return BatchGroup(batches)
            group = self._transformed(batches)
            return group._replace(compute_seconds=time.perf_counter() - began) if is_slow else group

    def _transformed(self, batches: Iterable[Batch]) -> BatchGroup:
        done, draws, nbytes, seconds, error = [], [], 0, 0.0, None
        try:
            for batch in batches:
                began = time.perf_counter()
                batch, counts = self.pipeline.finish(batch, self.allocate)
                seconds += 0 if self.pipeline.is_all_fused else time.perf_counter() - began
                done.append(batch)
                draws.append(counts)
                nbytes += sum(getattr(values, "nbytes", 0) for values in batch.values())
                if nbytes > self.config.max_bytes:
                    break
        except Exception as raised:
            if not done:
                raise
            error = raised
        return BatchGroup(done, error, seconds, nbytes, draws if any(draws) else ())

    def _read_steps(self, steps: range) -> Iterable[Batch]:
        schedule, prefetcher = self.config.schedule, self.prefetcher
        readers = self._plain

        def read(rows: Index, keys: Batch) -> Batch:
            context = ReadContext(rows, keys[SEED], self.allocate, readers)
            field_ops = self.pipeline.field_ops(keys[SEED])
            return self.columns.read(context, self.columns.fields, field_ops) | keys

        try:
            first, end = steps.start * schedule.size, steps.stop * schedule.size
            if prefetcher is not None:
                readers = prefetcher.advance(first, end - 1)
            positions, others, ends = step_positions(self._order, self._seed_key, schedule, steps)
            self._thread.readers = readers  # bucketing reads the rows' lengths
            keys = {INDEX: self._order.rows_at(positions), **others}
            if self._weights:
                # Other ranks' rows were prefetched only if they are in compressed chunks.
                theirs = (
                    readers
                    if prefetcher and self.config.prefetch and self.config.prefetch.is_chunked
                    else self._plain
                )
                self._weights.reweigh(keys[WEIGHT], steps, ends, self._order.rows_at, theirs)
            del self._thread.readers
            rows = self.data._dataset._rows(keys[INDEX])
            if not self.pipeline.reads_by_batch:
                return _split(read(rows, keys), ends)
        except Exception:
            if len(steps) == 1:
                raise
            # Read again step by step, to deliver the batches before the one that fails.
            return (batch for at in steps for batch in self._read_steps(range(at, at + 1)))
        return (read(part.pop("rows"), part) for part in _split(keys | {"rows": rows}, ends))


def batch_bytes(pipeline: Pipeline, rows: int) -> int:
    """Estimated from the fields, with variable-length rows at their mean length."""
    return rows * (pipeline.row_bytes + _ROW_KEY_BYTES)


def group_bytes(pipeline: Pipeline, rows: int) -> int:
    """The expected size of the largest group."""
    return max(batch_bytes(pipeline, rows), _GROUP_BYTES)


def _split(rows: Batch, ends: Sequence[int]) -> list[Batch]:
    if len(ends) == 1:
        return [rows]
    if isinstance(ends, range):  # equal parts, which NumPy can split without a Python loop
        cut = [values.reshape(len(ends), ends.step, *values.shape[1:]) for values in rows.values()]
        return [dict(zip(rows, batch, strict=False)) for batch in zip(*cut, strict=False)]
    parts = map(slice, [0, *ends], ends)
    return [{name: values[part] for name, values in rows.items()} for part in parts]
