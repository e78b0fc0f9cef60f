"""The public Loader class."""

import copy
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal, get_args

import numpy as np

from ladle._arguments import checked_choice, checked_int
from ladle._arrays import Batch
from ladle._batching.function import BatchFunction
from ladle._batching.plan import Plan
from ladle._batching.planner import Batches, Settings
from ladle._dataset.dataset import Dataset
from ladle._dataset.epochs import Epochs
from ladle._dataset.sampled import Sampled
from ladle._errors import DataError, count_text
from ladle._loader.buffers import BufferPool
from ladle._loader.collating import Collate, Collator, Finisher, Output
from ladle._loader.cursor import Cursor, Stats
from ladle._loader.dataloader_arguments import explain_dataloader_arguments
from ladle._loader.epoch_plans import EpochPlans, checked_batches
from ladle._loader.excluding import ExcludedRows
from ladle._loader.fetching import Fetcher, PassConfig, group_bytes
from ladle._loader.ordering import LoadOptions, Ordering
from ladle._loader.output import OutputConverter
from ladle._loader.prefetch import prefetch
from ladle._loader.prefetch_plan import PrefetchPlan
from ladle._loader.ranks import find_ranks
from ladle._loader.renumbering import Exclusion
from ladle._loader.replays import ReplayCheck
from ladle._loader.skipping import SkipCount
from ladle._loader.token_weights import checked_weight_field
from ladle._loader.transforming import BatchGroup
from ladle._loader.unpacking import shares_through_cache
from ladle._loader.workers import WorkerConfig
from ladle._loader.workers.threads import ThreadWorkers
from ladle._order.boundaries import FixedSizes
from ladle._order.chunks import ChunkSizes
from ladle._order.epoch import ROW_KEYS, SEED
from ladle._order.schedule import START, LastBatch, Position, Schedule
from ladle._transforms import draws
from ladle._transforms.pipeline import Pipeline
from ladle._transforms.stages import Transform

_OWN_PER_COPY = ("_ordering", "_worker_config", "_replay_check")


@dataclass(frozen=True)
class Sampler:
    """What training loops use of a DataLoader's sampler: `set_epoch`, and its number of rows."""

    set_epoch: Callable[[int], None]
    _schedule: Callable[[], Schedule]

    def __len__(self) -> int:
        return self._schedule().count_real_rows()

    def __bool__(self) -> bool:
        return True


# Not a DataLoader subclass, since accelerate would replace its __iter__.
class Loader:
    """Batches of a dataset, as dicts of NumPy arrays: iterate for an epoch, or index by step.

    Besides the fields, a batch has `_index`, `_weight` and `_seed`, with one entry per row.

    >>> [batch["data"] for batch in ladle.Loader(ladle.open(np.arange(6)), batch_size=4)]
    [array([0, 1, 2, 3]), array([4, 5])]

    Args:
        dataset: From `ladle.open`, `ladle.open_images`, `ladle.wrap`, `ladle.mix`,
            `ds.weighted` or `ds.balanced`.
        batch_size: Number of rows per rank.
        global_batch_size: Number of rows over all ranks, instead. It need not divide evenly.
        shuffle: True gives each epoch a new, uniformly random order. "block" shuffles so that
            reads are long and sequential, for data that is compressed or larger than RAM. By
            default only a weighted or balanced dataset, or one with `batches`, is shuffled.
        block_size: With "block", the number of rows read together. Defaults to at most 1 MiB.
        window_size: With "block", the number of rows mixed together. Defaults to 256+ blocks.
        bucket_by: A field of lengths, or a variable-length field. Batches rows of similar length.
        seed: Determines the order and `_seed`. It must be the same on every rank.
        last_batch: What to do with a short last batch: "keep" it, "pad" it with filler rows,
            "merge" it with the previous batch, or "drop" it.
        rank: Defaults to the process group's, then to RANK, then to 0.
        world_size: Defaults likewise, using WORLD_SIZE. Pass 1 to get all rows in this process.
        accumulate: Number of batches per optimiser step. It only changes `_weight`.
        transform: A function from a dict of arrays to another, or a list of such functions.
        workers: Number of workers. 0 fetches on the calling thread. It never changes a batch.
        executor: Where workers run: "thread", "process" or a `concurrent.futures.Executor`.
            By default your own code runs in processes, and "thread" declares it thread-safe.
        weight_by: A field. Makes `_weight` give the mean per token, instead of per row.
        collate_fn: As in a DataLoader: turns a list of rows into a batch, on a worker.
        output: A tuple of names makes each batch a tuple. A function gets the finished batch, and
            may return anything.
        batches: In place of a batch size, what decides the global batches: one of `ladle.batches`,
            or a function `(epoch, rng)` that returns lists of row numbers.
        skip_errors: Up to this many rows per pass and rank that cannot be read or decoded become
            filler rows, with a warning. `loader.errors` lists them.
        exclude: Values of `_index`. Those rows are not read, and become filler rows. No other row
            moves, and `_weight` gives the mean over the rest. For a mixture, also a dict of each
            source's own row numbers.
        allow_changes: As for `load_state_dict`, for when a framework calls that for you.
    """

    __module__ = "ladle"

    batch_sampler = None  # Lightning reads it from any validation loader that has a sampler
    _passes_per_epoch = 1  # of Lightning's, which cycles a short loader beside a longer one

    @explain_dataloader_arguments
    def __init__(
        self,
        dataset: Dataset | Sampled,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        shuffle: bool | Literal["block"] | None = None,
        block_size: int | None = None,
        window_size: int | None = None,
        bucket_by: str | None = None,
        seed: int = 0,
        last_batch: LastBatch = "keep",
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int = 1,
        transform: Transform | Sequence[Transform] | None = None,
        workers: int | None = None,
        executor: Literal["thread", "process"] | Executor | None = None,
        weight_by: str | None = None,
        collate_fn: Collate | None = None,
        output: Output | None = None,
        batches: Batches | BatchFunction | None = None,
        skip_errors: int = 0,
        exclude: Iterable[int] | Mapping[Any, Iterable[int]] | None = None,
        allow_changes: bool = False,
    ) -> None:
        self._dataset, self._data = dataset, _checked_epochs(dataset)
        table = self._data.table
        sizes = {"batch_size": batch_size, "global_batch_size": global_batch_size}
        given = [name for name, one in (sizes | {"batches": batches}).items() if one is not None]
        if len(given) != 1:
            raise ValueError(
                "Give either batch_size (rows per rank) or global_batch_size or batches"
                f"{', and only one of them' if given else ''}."
            )
        self._size_name, self._is_global = given[0], batch_size is None
        if batches is None:
            self._size = checked_int(self._size_name, sizes[self._size_name], 1)
        else:
            batches = checked_batches(batches, shuffle, bucket_by)
            shuffle = True if shuffle is None else shuffle
        self._exclusion = Exclusion.checked(exclude, self._data)
        self._ordering = Ordering(
            self._data,
            shuffle,
            seed,
            (block_size, window_size),
            bucket_by,
            has_batches=batches is not None,
            excluded=self._excluded,
        )
        self._allow_changes = allow_changes
        self._last_batch = checked_choice("last_batch", last_batch, get_args(LastBatch))
        self._rank = None if rank is None else checked_int("rank", rank, 0)
        self._world_size = None if world_size is None else checked_int("world_size", world_size, 1)
        if rank is not None or world_size is not None:
            find_ranks(self._rank, self._world_size)
        self._accumulate = checked_int("accumulate", accumulate, 1)
        self._weight_by = None if weight_by is None else checked_weight_field(table, weight_by)
        self._skip_errors = checked_int("skip_errors", skip_errors, 0)
        columns, traits = table.columns, table.columns.traits
        self._collate_fn, self._output = collate_fn, output
        self._reads_items = collate_fn is not None and columns.items is not None
        if self._reads_items and transform:
            raise ValueError(
                "transform= works on stacked arrays, but collate_fn= gets a wrapped dataset's own "
                "items. Call the transform inside collate_fn, or use output=."
            )
        is_unsized = any(one.is_unsized for one in table.fields.values())
        self._reads_items |= collate_fn is not None and is_unsized and not transform
        collator = None if collate_fn is None else Collator(collate_fn, columns)
        self._pipeline = Pipeline(transform, dict(table.fields), collator)
        known_names = [*columns.fields] if self._pipeline.keeps_names else None
        leaves_out_rows = self._skip_errors > 0 or self._excluded is not None
        self._finisher = Finisher(output, known_names, leaves_out_rows=leaves_out_rows)
        decodes_chunks = bool(traits.chunked) and not self._ordering.unpacks
        self._worker_config = WorkerConfig(
            workers, executor, traits, self._pipeline, decodes_chunks=decodes_chunks
        )
        self._plans: EpochPlans | None = None
        if batches is not None:  # after the other checks, since it reads a whole field
            excluded = np.asarray(self._excluded.rows if self._excluded else (), np.int64)
            settings = Settings(
                self._data,
                self._last_batch,
                excluded,
                skips_errors=self._skip_errors > 0,
                unread={},
                samples={},
            )
            self._plans = EpochPlans(batches, settings)
            self._size = self._plans.of(self._ordering.config, 0).size
        self._buffers = BufferPool(self._spare_bytes())
        self._window_buffers: BufferPool | None = None
        self._is_random = bool(shuffle) or traits.is_random or self._data.is_weighted
        self._cursor = Cursor(self._is_random or not self._pipeline.is_empty)
        self._replay_check = ReplayCheck()
        self._transform_names = _names_of(transform)
        self._has_begun = False

    def __copy__(self) -> "Loader":
        """Shares the dataset and the transforms, but has its own position and workers."""
        other = object.__new__(type(self))
        own = {"_cursor": copy.deepcopy(self._cursor)}
        own |= {name: copy.copy(vars(self)[name]) for name in _OWN_PER_COPY}
        vars(other).update(vars(self) | own)
        return other

    @property
    def _excluded(self) -> ExcludedRows | None:
        return self._exclusion.rows

    @property
    def dataset(self) -> Dataset | Sampled:
        """The dataset or mixture that the loader was given.

        >>> len(ladle.Loader(ladle.open(np.arange(6)), 2).dataset)
        6
        """
        return self._dataset

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, unless another has been set or loaded since.

        >>> loader = ladle.Loader(ladle.open(np.arange(6)), 3)
        >>> [loader.epoch for _ in range(2) for batch in loader]
        [0, 0, 1, 1]
        """
        return self._cursor.epoch

    @property
    def step(self) -> int:
        """The number of batches delivered in this epoch, including those before a resume.

        >>> loader = ladle.Loader(ladle.open(np.arange(6)), 2)
        >>> [loader.step for batch in loader]
        [1, 2, 3]
        """
        return self._schedule(self.epoch, self._cursor.position).first_step

    @property
    def stats(self) -> Stats:
        """The latest pass's `.batches`, and the seconds that your loop `.waited` and `.worked`.

        >>> ladle.Loader(ladle.open(np.arange(6)), 2).stats
        Stats(batches=0, waited=0.0, worked=0.0)
        """
        return self._cursor.stats

    @property
    def errors(self) -> list[DataError]:
        """The rows that the latest pass has skipped, each with its `.index` and `.path`.

        >>> ladle.Loader(ladle.open(np.arange(6)), 2, skip_errors=1).errors
        []
        """
        return list(self._cursor.errors.values())

    @property
    def batch_size(self) -> int:
        """The number of rows in a full batch on this rank or, where sizes differ, in a mean one.

        >>> ds = ladle.open(np.arange(6))
        >>> ladle.Loader(ds, global_batch_size=4, rank=0, world_size=2).batch_size
        2
        """
        return self._schedule().usual_rows if self._is_global else self._size

    @property
    def sampler(self) -> Sampler:
        """Has `set_epoch`, and `len()`: the number of real rows that this rank gets in an epoch.

        >>> len(ladle.Loader(ladle.open(np.arange(6)), 2).sampler)
        6
        """
        set_epoch = self.set_epoch if self._passes_per_epoch == 1 else self._set_outer_epoch
        return Sampler(set_epoch, self._schedule)

    def _set_outer_epoch(self, epoch: int) -> None:
        """Keeps a loaded state if it is from any pass of that epoch."""
        is_within = self.epoch // self._passes_per_epoch == epoch
        self.set_epoch(self.epoch if is_within else epoch * self._passes_per_epoch)

    def __len__(self) -> int:
        schedule = self._schedule()
        # After a change between two epochs, the next pass has another length than the last.
        if self._ordering.config.history and self._cursor.is_loaded_at(schedule.length):
            schedule = self._schedule(self.epoch + 1)
        return schedule.steps

    def __repr__(self) -> str:
        steps, rows = count_text(len(self), "step"), count_text(len(self._data), "row")
        order, seed = self._ordering.config.shuffle, self._ordering.config.seed
        shuffle = order if isinstance(order, bool) else "block"
        rank, world_size = find_ranks(self._rank, self._world_size)
        size = self._plans.name if self._plans else self._size
        return (
            f"<{type(self).__module__}.{type(self).__name__}: {steps} over {rows}, "
            f"{self._size_name}={size}, shuffle={shuffle!r}, seed={seed}, "
            f"last_batch={self._last_batch!r}, workers={self._worker_config.workers}; "
            f"rank {rank} of {world_size}, epoch {self.epoch}, step {self.step}>"
        )

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. A state just loaded for the same epoch still resumes.

        >>> ladle.Loader(ladle.open(np.arange(6)), 2, shuffle=True).set_epoch(3)
        """
        self._cursor.set_epoch(checked_int("epoch", epoch, 0))
        self._replay_check.cancel()

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the epoch and the ranks are looked up at the first next().
        asked = perf_counter()
        self._data.table.check_unchanged()
        cursor, converter = self._cursor, self._converter()
        run = cursor.begin(self._schedule, self._begin)
        stats, skips = run.stats, SkipCount(self._data.table, self._skip_errors, run.errors)
        if run.epoch:
            self._replay_check.cancel()
        try:
            config = self._pass_config(run.epoch, run.schedule)
            if config.prefetch is None or not config.prefetch.kept_bytes:
                self._window_buffers = None
            elif self._window_buffers is None:
                self._window_buffers = BufferPool(config.prefetch.kept_bytes)

            def start_workers() -> ThreadWorkers:
                fetcher = Fetcher(
                    self._data,
                    self._pipeline,
                    converter.allocate,
                    config,
                    self._excluded,
                    self._window_buffers,
                )
                return self._worker_config.start(fetcher, converter)

            with closing(prefetch(start_workers)) as groups:
                for group in groups:
                    if self._replay_check.is_due and (stats.batches or run.schedule.steps == 1):
                        self._check_for_replay(group, run.schedule)
                    for batch in self._delivered(group, converter, skips):
                        cursor.note_delivery(run)
                        stats.batches += 1
                        given = perf_counter()
                        stats.waited += given - asked
                        yield batch
                        asked = perf_counter()
                        stats.worked += asked - given
                    if group.error is not None:
                        raise group.error
        finally:
            cursor.end(run)

    def _check_for_replay(self, group: BatchGroup, schedule: Schedule) -> None:
        settings = (
            self._ordering.config,
            (schedule.size, schedule.own_first, schedule.weight_scale, self._last_batch),
            (self._weight_by, self._worker_config.settings, self._plans and self._plans.name),
            self._transform_names,
        )
        is_random = self._is_random or group.is_random or bool(group.draws)
        self._replay_check.run(self._data, settings, is_random, self._pipeline.runs_user_code)

    def __getitem__(self, step: int) -> Any:
        """Return a batch of the current epoch."""
        return self._batch(step, None)

    def batch(self, step: int, epoch: int | None = None) -> Any:
        """Return any batch of any epoch (default: the current one), without advancing the loader.

        >>> ladle.Loader(ladle.open(np.arange(6)), 2).batch(1, epoch=5)["data"]
        array([2, 3])
        """
        return self._batch(step, epoch)

    def _batch(self, step: int, epoch: int | None) -> Any:
        epoch = None if epoch is None else checked_int("epoch", epoch, 0)
        step, schedule = checked_int("step", step), self._schedule(epoch)
        if not -schedule.steps <= step < schedule.steps:
            raise IndexError(f"Step {step:,} is out of range: an epoch has {schedule.steps:,}.")
        step %= schedule.steps
        if self._plans:
            self._plans.check_ranks_agree(schedule.world_size)
        if epoch is None:
            self._cursor.note_indexed(step, schedule.steps)
            epoch = self.epoch
        converter = self._converter()
        config = self._config(epoch, schedule, None, "")
        fetcher = Fetcher(self._data, self._pipeline, converter.allocate, config, self._excluded)
        group = self._worker_config.fetch_one(fetcher, converter, step)
        skips = SkipCount(self._data.table, self._skip_errors, self._cursor.errors)
        return next(self._delivered(group, converter, skips))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches delivered so far. It is the same on every rank.

        >>> ladle.Loader(ladle.open(np.arange(6)), 2).state_dict()
        {'version': 1, 'epoch': 0, 'rows': 0, ...}
        """
        if self._plans:
            state = self._plans.state(self._ordering, self.epoch, self._cursor.position)
        else:
            state = self._ordering.state(self.epoch, self._cursor.position)
        return state | self._exclusion.state_keys(self._data)

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool = False) -> None:
        """Resume the next pass from a state, which may have another world size or batch size.

        `batches`, and with `bucket_by` the global batch size, may change only between epochs.

        >>> state = ladle.Loader(ladle.open(np.arange(6)), 2).state_dict()
        >>> loader = ladle.Loader(ladle.open(np.arange(8)), 2)
        >>> loader.load_state_dict(state, allow_changes=True)

        Args:
            state: From `state_dict`.
            allow_changes: Accept other weights, other named sources, and rows that were appended.
                Each source goes on from where it was. Later states record the change.
        """
        options = LoadOptions(
            allow_changes=allow_changes or self._allow_changes,
            schedule_of=self._fixed_schedule,
            weighs_rows=self._weight_by is not None or self._excluded is not None,
        )
        ordering = copy.copy(self._ordering)  # so that a refusal changes nothing
        if self._plans:
            place = self._plans.load(ordering, state, options)
        else:
            place = ordering.load(state, options)
        numberings = ordering.saved_numbering, ordering.numbering
        exclusion = self._exclusion.resumed(state, *numberings, self._data)
        if exclusion is not self._exclusion:  # idle worker processes have the earlier rows
            self._exclusion, self._worker_config = exclusion, copy.copy(self._worker_config)
        self._ordering, ordering.excluded = ordering, self._excluded
        self._cursor.load(*place)
        self._replay_check.cancel()

    def _schedule(self, epoch: int | None = None, start: Position = START) -> Schedule:
        """By default, of the current epoch."""
        epoch = self.epoch if epoch is None else epoch
        if (plan := self._plan(epoch)) is None:
            return self._fixed_schedule(self._ordering.length(epoch), start)
        ranks = find_ranks(self._rank, self._world_size)
        return Schedule(plan, self._last_batch, self._accumulate, *ranks, start)

    def _fixed_schedule(self, length: int, start: Position) -> Schedule:
        rank, world_size = find_ranks(self._rank, self._world_size)
        size = self._size if self._is_global else self._size * world_size
        boundaries = FixedSizes(length, size, self._last_batch)
        return Schedule(boundaries, self._last_batch, self._accumulate, rank, world_size, start)

    @property
    def _steps_may_vary(self) -> bool:
        """From one epoch to the next, counting from the run's latest change."""
        history = self._ordering.config.history
        if history and history.length(history.phases[-1].epoch) != len(self._data):
            return True
        return self._plans is not None and self._plans.steps_may_vary

    def _plan(self, epoch: int) -> Plan | None:
        return self._plans.of(self._ordering.config, epoch) if self._plans else None

    def _begin(self, epoch: int, start: Position) -> Schedule:
        schedule = self._schedule(epoch, start)
        if self._plans:
            self._plans.check_ranks_agree(schedule.world_size)
        self._ordering.begin(epoch, start, schedule.size)
        return schedule

    def _pass_config(self, epoch: int, schedule: Schedule) -> PassConfig:
        plan, workers, table = None, self._worker_config, self._data.table
        order, unpacks = self._ordering.config, self._ordering.unpacks
        if unpacks:  # here, so that worker processes find it done
            table.unpacked(leaves_gaps=self._skip_errors > 0 or self._excluded is not None)
        elif self._ordering.is_sequential:
            # To count other ranks' tokens or excluded rows, it must also know which rows they have.
            needs_all_rows = self._weight_by or self._excluded
            counted = [self._weight_by, order.bucket_by] if needs_all_rows else []
            plan = PrefetchPlan.create(
                order.build(self._data, epoch, schedule.size),
                schedule,
                self._data,
                groups=workers.max_groups,
                on_threads=workers.reads_on_threads,
                may_warn=not self._has_begun,
                is_chunk_order=isinstance(order.shuffle, ChunkSizes),
                fields_of_all_ranks=[name for name in counted if name is not None],
                reads_parts_of_rows=self._pipeline.reads_parts_of_rows,
            )
        if not unpacks and shares_through_cache(table, schedule, plan, workers.reading_processes):
            plan, unpacks = None, True
        self._has_begun = True
        pass_config = self._config(epoch, schedule, plan, uuid.uuid4().hex)
        return pass_config._replace(unpacks=unpacks, is_on_threads=workers.is_thread_safe)

    def _config(
        self, epoch: int, schedule: Schedule, plan: PrefetchPlan | None, name: str
    ) -> PassConfig:
        return PassConfig(
            order=self._ordering.config,
            epoch=epoch,
            schedule=schedule,
            unpacks=self._ordering.unpacks,
            prefetch=plan,
            name=name,
            weight_by=self._weight_by,
            reads_items=self._reads_items,
            planned=self._plan(epoch),
            skips_errors=self._skip_errors > 0,
        )

    def _spare_bytes(self) -> int:
        """The memory that a pass uses at once, plus an eighth because buffer sizes round up."""
        each = group_bytes(self._pipeline, self._size, self._pipeline.group_factor)
        return self._worker_config.max_groups * each * 9 // 8

    def _converter(self) -> OutputConverter:
        return OutputConverter(self._buffers)

    def _delivered(
        self, group: BatchGroup, converter: OutputConverter, skips: SkipCount
    ) -> Iterator[Any]:
        batches = converter.deliver(group.batches)
        batches = skips.checked(batches, group.skipped) if group.skipped else batches
        batches = map(_with_draws, batches, group.draws) if group.draws else batches
        is_dict = self._output is None and self._collate_fn is None
        # Not map, which would take a StopIteration in a user's function for the end of the group.
        return batches if is_dict else (self._finisher(batch) for batch in batches)


def _with_draws(batch: Batch, taken: draws.Counts) -> Batch:
    if taken:
        draws.remember(batch[SEED], taken)
    return batch


def _names_of(transform: object) -> tuple[str, ...]:
    listed = transform if isinstance(transform, list | tuple) else [transform]
    return tuple(getattr(one, "__qualname__", type(one).__qualname__) for one in listed)


def _checked_epochs(dataset: Any) -> Epochs:
    if not isinstance(dataset, Dataset | Sampled):
        raise TypeError(
            f"Loader takes a ladle dataset, not {type(dataset).__name__}. Use ladle.wrap on any "
            "object with len() and [i]."
        )
    if not len(dataset):
        raise ValueError("The dataset is empty: it is a view that selects no rows.")
    if taken := [name for name in dataset.fields if name in ROW_KEYS]:
        raise ValueError(
            f"The field {taken[0]!r} has the name of a key that the loader adds to each batch. "
            f"Rename it: ladle.open(..., fields={{{taken[0][1:]!r}: {taken[0]!r}, ...}})."
        )
    return dataset._epochs
