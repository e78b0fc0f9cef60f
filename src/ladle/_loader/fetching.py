"""Reads and transforms batches: the work that is done ahead of the training loop."""

import itertools
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ladle._arrays import Allocate, Array, Batch, Index
from ladle._columns.bad_rows import numbers_or_zeros
from ladle._columns.column import ReadContext
from ladle._columns.column_set import ColumnSet
from ladle._columns.padded_batches import PaddedBatches, has_stored_ranges
from ladle._columns.rows import RowColumn
from ladle._columns.sources import PLAIN_READERS, Readers
from ladle._dataset.epochs import Epochs
from ladle._fork import delaying_forks
from ladle._loader.block_prefetch import BlockPrefetcher
from ladle._loader.buffers import BufferPool
from ladle._loader.collating import ITEMS
from ladle._loader.excluding import ExcludedRows, RemainingRows
from ladle._loader.filler import StandIns
from ladle._loader.mending import Mender
from ladle._loader.order_config import OrderConfig
from ladle._loader.prefetch_plan import PrefetchPlan
from ladle._loader.step_plans import SharedPlans, StepPlan
from ladle._loader.token_weights import TokenWeights
from ladle._loader.transforming import BatchGroup, Store, Transformer, bytes_of
from ladle._loader.unread_rows import refuse_local_length_failure
from ladle._native import kernel
from ladle._order.epoch import INDEX, SEED, WEIGHT, step_positions
from ladle._order.order import Order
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
    planned: Order | None = None  # with batches=, in place of what `order` builds
    skips_errors: bool = False


class Fetcher:
    """Produces the batches of one pass in one process. Each is a pure function of its step."""

    def __init__(
        self,
        data: Epochs,
        pipeline: Pipeline,
        allocate: Allocate,
        config: PassConfig,
        excluded: ExcludedRows | None,
        window_buffers: BufferPool | None = None,
    ) -> None:
        self.data, self.pipeline, self.allocate, self.config = data, pipeline, allocate, config
        self.excluded, table = excluded, data.table
        self.columns = table.columns
        if config.unpacks:
            table = table.unpacked(leaves_gaps=config.skips_errors or excluded is not None)
        self._table, self._read_from = table, table.columns
        if config.reads_items:
            self._read_from = ColumnSet({ITEMS: self.columns.items or RowColumn(self._read_from)})
        self._transformer = Transformer(pipeline)
        self._thread = thread = threading.local()  # has the Readers of its current read
        schedule = config.schedule

        def read_lengths(index: Index, name: str) -> Array:
            # These seeds are the same on all ranks, so they sort a wrapped dataset identically.
            def read(rows: Index) -> Array:
                readers = getattr(thread, "readers", PLAIN_READERS)
                return np.asarray(table.read(rows, [name], rows, readers)[name])

            # An excluded row is sorted too, or other rows would move. It may well be bad.
            def may_fail(row: int) -> bool:
                is_excluded = bool(excluded and excluded.mask(np.array([row]))[0])
                if not (config.skips_errors or is_excluded):
                    return False
                if (ranks := schedule.world_size) > 1:
                    refuse_local_length_failure(table, name, row, ranks, is_excluded=is_excluded)
                return True

            may_have_bad_rows = config.skips_errors or excluded
            return numbers_or_zeros(read, index, may_fail) if may_have_bad_rows else read(index)

        self._order = config.planned or config.order.build(
            data, config.epoch, schedule.size, read_lengths
        )
        self._seed_key = derive_key(Purpose.ROW_SEEDS, config.order.seed, config.epoch)
        plan, name = config.prefetch, config.weight_by
        self._weights: TokenWeights | None = None
        if name:
            self._weights = TokenWeights(
                table, name, schedule, self._seed_key, excluded, config.skips_errors
            )
        if excluded:
            self._remaining = RemainingRows(
                excluded, self._order, schedule, is_one_step=not config.name
            )
        read_from = self._read_from
        stand_ins = StandIns(len(table), schedule, self._order.rows_at, excluded)
        self._mender = Mender(read_from, table.rows, pipeline, stand_ins)
        self._padded = {n: one for n, one in read_from.by_name.items() if one.field.is_ragged}
        self._others = [name for name in read_from.fields if name not in self._padded]
        self._reads_by_batch = pipeline.reads_by_batch or not all(
            map(has_stored_ranges, self._padded.values())
        )
        self._shared_plans: SharedPlans | None = None
        self.prefetcher: BlockPrefetcher | None = None
        if plan is not None:
            self.prefetcher = BlockPrefetcher(plan, self._order, table, schedule, window_buffers)

    def plan_ahead(self) -> None:
        """It pays if this process fetches all steps, and their rows are known without reading."""
        if not (self.prefetcher or self._weights or self.config.order.bucket_by):
            self._shared_plans = SharedPlans(self.config.schedule)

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
                    padded = (batch[name].nbytes for name in self._padded for batch in batches)
                    return BatchGroup(batches, nbytes=sum(padded))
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

    def _read_steps(
        self, steps: range, allocate: Allocate, is_retry: bool = False
    ) -> Iterable[Batch]:
        """It may end early, if the batches are larger than expected."""
        shared = self._shared_plans
        if is_retry or not (shared and shared.suit(steps)):
            shared = None
        try:
            plan = (
                shared.plan(steps, allocate, self._plan) if shared else self._plan(steps, allocate)
            )
            if self._reads_by_batch or (is_retry and self.config.skips_errors):
                return self._read_by_batch(plan)
            return self._read_together(plan)
        except Exception:
            if len(steps) == 1 and not shared and (is_retry or not self.config.skips_errors):
                raise
        # Read again step by step, to deliver the batches before the one that fails.
        each = (self._read_steps(range(at, at + 1), allocate, is_retry=True) for at in steps)
        return itertools.chain.from_iterable(each)

    def _plan(self, steps: range, allocate: Allocate) -> StepPlan:
        schedule, readers = self.config.schedule, PLAIN_READERS
        if self.prefetcher is not None:
            first, end = map(schedule.boundaries.start, (steps.start, steps.stop))
            readers = self.prefetcher.advance(first, end - 1)
        positions, others, ends = step_positions(self._order, self._seed_key, schedule, steps)
        self._thread.readers = readers  # bucketing reads the rows' lengths
        keys = {INDEX: self._order.rows_at(positions), **others}
        if self._weights:
            plan = self.config.prefetch
            theirs = readers if plan and plan.has_other_ranks else PLAIN_READERS
            self._weights.reweigh(keys[WEIGHT], steps, ends, self._order.rows_at, theirs)
        if self.excluded:
            ends = self._exclude(self.excluded, keys, steps, ends, readers)
        del self._thread.readers
        readers = readers._replace(is_shuffled=bool(self.config.order.shuffle))
        context = ReadContext(self._table.rows(keys[INDEX]), keys[SEED], allocate, readers)
        field_ops = self.pipeline.field_ops(keys[SEED]) if self.pipeline.can_split_ops else {}
        return StepPlan(steps, context, keys, ends, field_ops)

    def _exclude(
        self,
        excluded: ExcludedRows,
        keys: Batch,
        steps: range,
        ends: Sequence[int],
        readers: Readers,
    ) -> Sequence[int]:
        """Turns the excluded rows of `keys` into filler. Returns the ends, which may change."""
        index, weights, schedule = keys[INDEX], keys[WEIGHT], self.config.schedule
        # Few calls, since a read has left NumPy's code out of the processor's caches.
        is_lost = excluded.mask(index)
        if isinstance(ends, range):
            stops = np.arange(ends.start, ends.stop, ends.step)
        else:
            stops = np.asarray(ends, np.int64)
        if self._weights:
            by_step = weights[np.append(0, stops[:-1])]
        elif schedule.has_whole_windows(steps):
            by_step = np.empty(len(stops), np.float32)
            kernel.mean_weights(is_lost, stops, weights, schedule.weight_scale, by_step)
        else:
            by_step = self._remaining.weights(steps)
        if kernel.fill_in(is_lost, stops, by_step, index, weights):
            return ends
        counts = np.diff(stops, prepend=0)
        empty = np.flatnonzero(np.logical_and.reduceat(is_lost, stops - counts))
        fewer = self._mender.with_stand_ins(empty, keys, steps, counts, readers)
        return ends if fewer is None else list(fewer.tolist())

    def _read_by_batch(self, plan: StepPlan) -> Iterator[Batch]:
        allocate, readers = plan.context.allocate, plan.context.readers
        for step in plan.steps:
            _, part, keys, _, field_ops = plan.part(range(step, step + 1), allocate)
            # Not that context itself, which could raise the error of a later step.
            context = ReadContext(part.index, part.seeds, allocate, readers)
            field_ops = field_ops or self.pipeline.field_ops(keys[SEED])
            if self.config.skips_errors:
                yield self._mender.read(step, context, keys, field_ops)
            else:
                yield self._read_from.read(context, self._read_from.fields, field_ops) | keys

    def _read_together(self, plan: StepPlan) -> Iterable[Batch]:
        context, ends = plan.context, plan.ends
        context.skips_rows = self.config.skips_errors
        if not self._padded:
            values = self._read_from.read(context, self._others, plan.field_ops) | plan.keys
            return self._mended(_split(values, ends), plan)
        if len(set(ends)) < len(ends) or not ends[0]:
            return self._read_by_batch(plan)
        padded = {n: PaddedBatches.locate(one, context, ends) for n, one in self._padded.items()}
        nbytes = np.cumsum(sum(one.batch_bytes for one in padded.values()))
        if (fitting := int(nbytes.searchsorted(self.config.max_bytes)) + 1) < len(ends):
            return self._read_together(plan.part(plan.steps[:fitting], context.allocate))
        values = self._read_from.read(context, self._others, plan.field_ops) | plan.keys
        parts = {name: one.read(context) for name, one in padded.items()}
        names = [*self._read_from.fields, *plan.keys]
        each = [parts.get(name) or _parts(values[name], ends) for name in names]
        return self._mended(_batches(names, each), plan)

    def _mended(self, batches: list[Batch], plan: StepPlan) -> Iterable[Batch]:
        if not plan.context.failures:
            return batches
        return self._mender.mended(plan.steps, batches, plan.context, plan.ends)


def batch_bytes(pipeline: Pipeline, rows: int) -> int:
    """Estimated from the fields, with variable-length rows at their mean length."""
    return rows * (pipeline.row_bytes + _ROW_KEY_BYTES)


def group_bytes(pipeline: Pipeline, rows: int, factor: int = 1) -> int:
    """The expected size of the largest group."""
    return max(batch_bytes(pipeline, rows), factor * _GROUP_BYTES)


def _split(rows: Batch, ends: Sequence[int]) -> list[Batch]:
    if len(ends) == 1:
        return [rows]
    return _batches(list(rows), [_parts(values, ends) for values in rows.values()])


def _batches(names: list[str], each: Sequence[Iterable[Array]]) -> list[Batch]:
    """From each field's part of each batch, with no Python loop."""
    pairs = map(zip, itertools.repeat(names), zip(*each, strict=False))
    return list(map(dict, pairs))


def _parts(values: Array, ends: Sequence[int]) -> Iterable[Array]:
    if isinstance(ends, range):  # equal parts, which NumPy can split without a Python loop
        return values.reshape(len(ends), ends.step, *values.shape[1:])
    return map(values.__getitem__, map(slice, [0, *ends], ends))
