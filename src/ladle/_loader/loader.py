"""The Loader: its arguments, and what it offers."""

import copy
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from time import perf_counter
from typing import Any, Literal, NamedTuple, get_args

from ladle._arguments import checked_choice, checked_int
from ladle._arrays import Batch
from ladle._dataset.dataset import Dataset
from ladle._dataset.mixture import Mixture
from ladle._errors import count_text
from ladle._loader.block_prefetch import PrefetchPlan
from ladle._loader.buffers import BufferPool
from ladle._loader.cursor import Cursor, Stats
from ladle._loader.dataloader_arguments import explain_dataloader_arguments
from ladle._loader.fetching import BatchGroup, Fetcher, PassConfig, group_bytes
from ladle._loader.ordering import Loadable, Ordering
from ladle._loader.output import OutputConverter
from ladle._loader.prefetch import prefetch
from ladle._loader.ranks import find_ranks
from ladle._loader.workers import WorkerConfig
from ladle._loader.workers.threads import ThreadWorkers
from ladle._order.epoch import ROW_KEYS, SEED
from ladle._order.schedule import START, LastBatch, Position, Schedule
from ladle._transforms import draws
from ladle._transforms.pipeline import Pipeline, Transform


class Sampler(NamedTuple):
    """Where Lightning, and loops written for DistributedSampler, look for set_epoch."""

    set_epoch: Callable[[int], None]


class Loader:
    """Batches of a dataset, as dicts of NumPy arrays: iterate for an epoch, or index by step.

    Besides the fields, a batch has `_index`, `_weight` and `_seed`, with one entry a row.

    Args:
        dataset: From `ladle.open`, `ladle.open_images`, `ladle.wrap` or `ladle.mix`.
        batch_size: Rows a rank.
        global_batch_size: Rows over all ranks, instead. It need not divide evenly.
        shuffle: True gives each epoch a uniformly random order of its own. "block" gives one with
            long reads, for data beyond RAM.
        block_size: Under "block", the rows that are read together. By default up to 1 MiB.
        window_size: Under "block", the rows that are mixed together. By default 256 blocks or more.
        bucket_by: A field of lengths, or of unequal rows. Each batch has rows of similar length.
        seed: Decides the order and `_seed`. It must be the same on every rank.
        last_batch: What becomes of a short last batch: "keep", "pad" with filler rows, "merge"
            with the batch before, or "drop".
        rank: By default from the process group, else from RANK, else 0.
        world_size: Likewise, with WORLD_SIZE. Pass 1 to get all rows here.
        accumulate: Batches an optimiser step. It only changes `_weight`.
        transform: A function, or a list of them, from a dict of arrays to another.
        workers: How many fetch at once; 0 fetches inline. It never changes a batch.
        executor: What they fetch on: "thread", "process" or a `concurrent.futures.Executor`. By
            default processes for a wrapped dataset, and threads for any other.
    """

    __module__ = "ladle"

    batch_sampler = None  # Lightning reads it from any validation loader that has a sampler

    @explain_dataloader_arguments
    def __init__(
        self,
        dataset: Dataset | Mixture,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        shuffle: bool | Literal["block"] = False,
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
    ) -> None:
        self._data, self._dataset = dataset, _checked_dataset(dataset)
        self._is_global = global_batch_size is not None
        if self._is_global == (batch_size is not None):
            raise ValueError("Give either batch_size (rows a rank) or global_batch_size.")
        self._size_name = "global_batch_size" if self._is_global else "batch_size"
        self._size = checked_int(
            self._size_name, global_batch_size if self._is_global else batch_size, 1
        )
        sizes = block_size, window_size
        self._ordering = Ordering(dataset, shuffle, seed, sizes, bucket_by)
        self._last_batch = checked_choice("last_batch", last_batch, get_args(LastBatch))
        self._rank = None if rank is None else checked_int("rank", rank, 0)
        self._world_size = None if world_size is None else checked_int("world_size", world_size, 1)
        if rank is not None or world_size is not None:
            find_ranks(self._rank, self._world_size)
        self._accumulate = checked_int("accumulate", accumulate, 1)
        self._pipeline = Pipeline(transform, dataset.fields)
        traits = self._dataset._columns.traits
        self._worker_config = WorkerConfig(workers, executor, traits.is_wrapped)
        self._buffers = BufferPool(self._spare_bytes())
        is_random = bool(shuffle) or traits.is_random or not self._pipeline.is_empty
        self._cursor = Cursor(len(self._data), is_random)
        self._has_begun = False

    def __copy__(self) -> "Loader":
        """Shares the dataset and the transforms, but has its own position and workers."""
        other = object.__new__(type(self))
        own = {"_cursor": copy.deepcopy(self._cursor)}
        own |= {name: copy.copy(vars(self)[name]) for name in ("_ordering", "_worker_config")}
        vars(other).update(vars(self) | own)
        return other

    @property
    def dataset(self) -> Dataset | Mixture:
        return self._data

    @property
    def epoch(self) -> int:
        """The epoch of the pass that last delivered, or the one that was set or loaded since."""
        return self._cursor.epoch

    @property
    def step(self) -> int:
        """How many of this epoch's steps have been delivered, counting those before a resume."""
        return self._schedule(self._cursor.position).first_step

    @property
    def stats(self) -> Stats:
        """The latest pass: `.batches`, and the seconds the consumer `.waited` and `.worked`."""
        return self._cursor.stats

    @property
    def sampler(self) -> Sampler:
        return Sampler(self.set_epoch)

    def __len__(self) -> int:
        return self._schedule().steps

    def __repr__(self) -> str:
        schedule, length, (order, seed, _) = (
            self._schedule(),
            len(self._data),
            self._ordering.config,
        )
        shuffle = order if isinstance(order, bool) else "block"
        rank, world_size = find_ranks(self._rank, self._world_size)
        return (
            f"<{type(self).__module__}.{type(self).__name__}: {count_text(schedule.steps, 'step')} "
            f"over {count_text(length, 'row')}, {self._size_name}={self._size}, "
            f"shuffle={shuffle!r}, seed={seed}, last_batch={self._last_batch!r}, "
            f"workers={self._worker_config.workers}; rank {rank} of {world_size}, "
            f"epoch {self.epoch}, step {self.step}>"
        )

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch: from its start, unless a state of it was just loaded."""
        self._cursor.set_epoch(checked_int("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that the epoch and the ranks are settled at the first next().
        asked = perf_counter()
        self._dataset._check_unchanged()
        cursor, converter = self._cursor, self._converter()
        run = cursor.begin(self._begin)
        stats = run.stats
        try:
            config = self._pass_config(run.epoch, run.schedule)

            def start_workers() -> ThreadWorkers:
                fetcher = Fetcher(self._data, self._pipeline, converter.allocate, config)
                return self._worker_config.start(fetcher, converter)

            with closing(prefetch(start_workers)) as groups:
                for group in groups:
                    for batch in _delivered(group, converter):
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

    def __getitem__(self, step: int) -> Batch:
        """A batch of the current epoch."""
        return self._batch(step, None)

    def batch(self, step: int, epoch: int | None = None) -> Batch:
        """Any batch of any epoch, by default the current one. It never moves the loader."""
        return self._batch(step, epoch)

    def _batch(self, step: int, epoch: int | None) -> Batch:
        step, schedule = checked_int("step", step), self._schedule()
        if not -schedule.steps <= step < schedule.steps:
            raise IndexError(f"Step {step:,} is out of range: an epoch has {schedule.steps:,}.")
        step %= schedule.steps
        if epoch is None:
            self._cursor.note_indexed(step, schedule.steps)
        epoch = self.epoch if epoch is None else checked_int("epoch", epoch, 0)
        converter = self._converter()
        config = PassConfig(self._ordering.config, epoch, schedule)
        fetcher = Fetcher(self._data, self._pipeline, converter.allocate, config)
        group = fetcher.fetch(range(step, step + 1))
        return next(_delivered(group._replace(batches=converter.prepare(group.batches)), converter))

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, after the batches delivered so far. The same on every rank."""
        return self._ordering.state(self.epoch, self._cursor.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, saved with any world size or batch size.

        Under `bucket_by`, the global batch size may change only between epochs.
        """
        self._cursor.load(*self._ordering.load(state, lambda: self._schedule().size))

    def _schedule(self, start: Position = START) -> Schedule:
        rank, world_size = find_ranks(self._rank, self._world_size)
        size = self._size if self._is_global else self._size * world_size
        length = len(self._data)
        return Schedule(length, size, self._last_batch, self._accumulate, rank, world_size, start)

    def _begin(self, start: Position) -> Schedule:
        schedule = self._schedule(start)
        self._ordering.begin(start, schedule.size)
        return schedule

    def _pass_config(self, epoch: int, schedule: Schedule) -> PassConfig:
        config, plan, groups = self._ordering.config, None, self._worker_config.max_groups
        if self._ordering.is_sequential:
            order = config.build(self._data, epoch, schedule.size)
            plan = PrefetchPlan.create(order, schedule, self._dataset, groups, not self._has_begun)
        self._has_begun = True
        return PassConfig(config, epoch, schedule, plan, uuid.uuid4().hex)

    def _spare_bytes(self) -> int:
        """What a pass has in use at once, and an eighth for the rounding of its sizes."""
        return self._worker_config.max_groups * group_bytes(self._pipeline, self._size) * 9 // 8

    def _converter(self) -> OutputConverter:
        return OutputConverter(self._buffers)


def _delivered(group: BatchGroup, converter: OutputConverter) -> Iterator[Batch]:
    batches = converter.deliver(group.batches)
    return map(_with_draws, batches, group.draws) if group.draws else batches


def _with_draws(batch: Batch, taken: draws.Counts) -> Batch:
    if taken:
        draws.remember(batch[SEED], taken)
    return batch


def _checked_dataset(dataset: Any) -> Dataset:
    if not isinstance(dataset, Loadable):
        raise TypeError(
            f"Loader takes a ladle dataset, not {type(dataset).__name__}. ladle.wrap makes one of "
            "anything with len() and [i]."
        )
    if not len(dataset):
        raise ValueError("The dataset is empty: the view that made it kept no rows.")
    if taken := [name for name in dataset.fields if name in ROW_KEYS]:
        raise ValueError(
            f"The field {taken[0]!r} has the name of a key that the loader adds to each batch. "
            f"Rename it: ladle.open(..., fields={{{taken[0][1:]!r}: {taken[0]!r}, ...}})."
        )
    return dataset._dataset
