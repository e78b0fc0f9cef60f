"""Reads and transforms batches: the work that is done ahead of the training loop."""

import itertools
import threading
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ladle._arrays import Allocate, Array, Batch, Index
from ladle._columns.column import ReadContext
from ladle._columns.column_set import ColumnSet
from ladle._columns.rows import RowColumn
from ladle._columns.sources import PLAIN_READERS
from ladle._dataset.epochs import Epochs
from ladle._fork import delaying_forks
from ladle._loader.block_prefetch import BlockPrefetcher
from ladle._loader.buffers import BufferPool
from ladle._loader.collating import ITEMS
from ladle._loader.ordering import OrderConfig
from ladle._loader.prefetch_plan import PrefetchPlan
from ladle._loader.token_weights import TokenWeights
from ladle._loader.transforming import BatchGroup, Store, Transformer, bytes_of
from ladle._order.epoch import INDEX, SEED, WEIGHT, step_positions
from ladle._order.schedule import Schedule
from ladle._permutation import Purpose, derive_key
from ladle._transforms.pipeline import Pipeline
from ladle._user_code.seeding import is_on_threads

_ROW_KEY_BYTES = 20
_GROUP_BYTES = 2**23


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
    is_on_threads: bool = False  # whether the user's code runs beside the training loop, unseeded
    max_bytes: int = _GROUP_BYTES  # a group ends with the batch that takes it over this


class Fetcher:
    """Produces the batches of one pass in one process. Each is a pure function of its step."""

    def __init__(
        self,
        data: Epochs,
        pipeline: Pipeline,
        allocate: Allocate,
        config: PassConfig,
        window_buffers: BufferPool | None = None,
    ) -> None:
        self.data, self.pipeline, self.allocate, self.config = data, pipeline, allocate, config
        table = data.table
        self.columns = table.columns
        if config.unpacks:
            table = table.unpacked()
        self._table, self._read_from = table, table.columns
        if config.reads_items:
            self._read_from = ColumnSet({ITEMS: self.columns.items or RowColumn(self._read_from)})
        self._transformer = Transformer(pipeline)
        self._thread = thread = threading.local()  # has the Readers of its current read
        size = config.schedule.size

        def read_lengths(index: Index, name: str) -> Array:
            # These seeds are the same on all ranks, so they sort a wrapped dataset identically.
            return np.asarray(table.read(index, [name], index, thread.readers)[name])

        self._order = config.order.build(data, config.epoch, size, read_lengths)
        self._seed_key = derive_key(Purpose.ROW_SEEDS, config.order.seed, config.epoch)
        plan, name = config.prefetch, config.weight_by
        schedule = config.schedule
        self._weights = TokenWeights(table, name, schedule, self._seed_key) if name else None
        self.prefetcher: BlockPrefetcher | None = None
        if plan is not None:
            self.prefetcher = BlockPrefetcher(plan, self._order, table, schedule, window_buffers)

    def note_delivered(self, steps: int) -> None:
        """No step before this one will be fetched again."""
        if self.prefetcher is not None:
            self.prefetcher.delivered = self.config.schedule.boundary(steps)

    def fetch(
        self, steps: range, allocate: Allocate | None = None, store: Store | None = None
    ) -> BatchGroup:
        """Reads and transforms. With `store`, the group has its results in place of the batches."""
        allocate = allocate or self.allocate
        token = is_on_threads.set(self.config.is_on_threads)
        try:
            with delaying_forks():
                began, is_slow = time.perf_counter(), self.columns.traits.is_slow
                batches = self._read_steps(steps, allocate)
                if isinstance(batches, list) and self.pipeline.is_plain and not (is_slow or store):
                    return BatchGroup(batches)
                group = self._transformer.run(batches, allocate, self.config.max_bytes, store)
        finally:
            is_on_threads.reset(token)
        return group._replace(compute_seconds=time.perf_counter() - began) if is_slow else group

    def read(self, steps: range, allocate: Allocate) -> BatchGroup:
        """The first half of `fetch`, which runs none of the user's functions."""
        began = time.perf_counter()
        done, nbytes, error = [], 0, None
        try:
            with delaying_forks():
                for batch in self._read_steps(steps, allocate):
                    done.append(batch)
                    nbytes += bytes_of(batch)
                    if nbytes > self.config.max_bytes:
                        break
        except Exception as raised:
            if not done:
                raise
            error = raised
        seconds = time.perf_counter() - began if self.columns.traits.is_slow else 0.0
        return BatchGroup(done, error, seconds)

    def transform(self, batches: Iterable[Batch]) -> BatchGroup:
        """The second half."""
        with delaying_forks():
            return self._transformer.run(batches, self.allocate, self.config.max_bytes)

    def _read_steps(self, steps: range, allocate: Allocate) -> Iterable[Batch]:
        schedule, prefetcher = self.config.schedule, self.prefetcher
        readers = PLAIN_READERS

        def read(rows: Index, keys: Batch) -> Batch:
            context = ReadContext(rows, keys[SEED], allocate, readers)
            field_ops = self.pipeline.field_ops(keys[SEED])
            return self._read_from.read(context, self._read_from.fields, field_ops) | keys

        try:
            first, end = steps.start * schedule.size, steps.stop * schedule.size
            if prefetcher is not None:
                readers = prefetcher.advance(first, end - 1)
            positions, others, ends = step_positions(self._order, self._seed_key, schedule, steps)
            self._thread.readers = readers  # bucketing reads the rows' lengths
            keys = {INDEX: self._order.rows_at(positions), **others}
            if self._weights:
                plan = self.config.prefetch
                theirs = readers if plan and plan.has_other_ranks else PLAIN_READERS
                self._weights.reweigh(keys[WEIGHT], steps, ends, self._order.rows_at, theirs)
            del self._thread.readers
            rows = self._table.rows(keys[INDEX])
            if not self.pipeline.reads_by_batch:
                return _split(read(rows, keys), ends)
        except Exception:
            if len(steps) == 1:
                raise
            # Read again step by step, to deliver the batches before the one that fails.
            each = (self._read_steps(range(at, at + 1), allocate) for at in steps)
            return itertools.chain.from_iterable(each)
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
