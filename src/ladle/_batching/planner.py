"""What each kind of batches is given, and what it must provide."""

import abc
from typing import Any, NamedTuple, Protocol

import numpy as np

from ladle._arrays import Array, Index
from ladle._batching.plan import Plan
from ladle._columns.bad_rows import find_failures
from ladle._columns.scanning import refuse_mapped
from ladle._dataset.epochs import Epochs
from ladle._dataset.table import Table
from ladle._dataset.weighted import by_class, missing_labels
from ladle._errors import is_row_error
from ladle._permutation import Purpose, derive_key, permute
from ladle._rowmaps import Listed, aranges, trial_rows

_MAX_ROWS = 2**31


class Epoch(NamedTuple):
    number: int
    rows: Array  # in the order that a loader with a batch size would have
    seed: int
    is_shuffled: bool

    @property
    def key(self) -> int:
        return derive_key(Purpose.BATCHES, self.seed, self.number)

    def shuffled(self, batches: Index) -> Index:
        if not self.is_shuffled:
            return batches
        return batches[permute(np.arange(len(batches), dtype=np.int64), len(batches), self.key)]


class Settings(NamedTuple):
    data: Epochs
    last_batch: str
    excluded: Index  # ascending
    skips_errors: bool
    unread: dict[int, str]  # planners add the rows that they do without, each with the field
    samples: dict[str, dict[int, Any]]  # and a few of each field's values, by row
    sources: tuple[int, ...] | None = None  # their numbers in the run, if those do not ascend

    def is_excluded(self, row: int) -> bool:
        at = self.excluded.searchsorted(row)
        return row in self.excluded[at : at + 1]

    def does_without(self, name: str, row: int) -> bool:
        """For a value that could not be read. Returns whether planning may go on."""
        self.unread[row] = name
        return self.skips_errors or self.is_excluded(row)

    def note_sample(self, name: str, values: Array) -> None:
        """With it, ranks tell this data from other data of the same shape."""
        rows = trial_rows(len(values))
        self.samples.setdefault(name, dict(zip(rows, values[rows].tolist(), strict=True)))

    def require_last_batch(self, allowed: tuple[str, ...], reason: str) -> None:
        if self.last_batch not in allowed:
            raise ValueError(
                f"last_batch={self.last_batch!r} does not apply here: {reason}. Leave it out."
            )

    def require_plain_dataset(self, reason: str) -> None:
        if self.data.is_sampled:
            raise ValueError(
                f"{reason}, which would undo the weights of a mixture or a weighted dataset. Pass "
                "the dataset itself, or ladle.concat of several."
            )

    def classes_of(self, owner: str, name: str) -> Array:
        """Each row's class, numbered in the order of the field's values."""
        table = self.data.table
        table.checked_name(owner, name)
        refuse_mapped(table.columns, [name], owner)
        if (field := table.fields[name]).shape not in ((), (1,)):
            raise ValueError(f"{owner} needs one value per row, but {name!r} is {field}.")
        rows, starts = by_class(self._labels(name))
        sizes = np.diff(starts)
        classes = np.empty(len(rows), np.min_scalar_type(len(sizes)))
        classes[rows] = np.repeat(np.arange(len(sizes), dtype=classes.dtype), sizes)
        return classes

    def _labels(self, name: str) -> Array:
        """A row that has none, and will become filler, takes that of the row before it."""
        table = self.data.table
        try:
            values = table.whole_field(name).reshape(-1)
        except Exception as error:
            if not is_row_error(error) or not (self.skips_errors or len(self.excluded)):
                raise
            rows = table.rows(_with_neighbours(len(table), self._unreadable(name)))
            values = Table(table.columns, Listed(rows)).whole_field(name).reshape(-1)
        self.note_sample(name, values)
        if not len(self.excluded):
            return values
        missing = np.intersect1d(missing_labels(values), self.excluded)
        return values[_with_neighbours(len(values), missing)] if len(missing) else values

    def _unreadable(self, name: str) -> Index:
        table, found = self.data.table, list[int]()
        for index in aranges(len(table), table.rows_per_scan([name])):
            for row in find_failures(lambda some: table.read(some, [name]), index):
                if not self.does_without(name, row):
                    table.read(np.array([row]), [name])  # for its own error
                found.append(row)
        return np.array(found, np.int64)


def _with_neighbours(length: int, bad: Index) -> Index:
    """range(length), with each bad row replaced by the last good one before it, or the first."""
    is_good = np.ones(length, bool)
    is_good[bad] = False
    return np.maximum.accumulate(np.where(is_good, np.arange(length), is_good.argmax()))


class Planner(Protocol):
    """Made once for a loader. It has read what it needs of the data."""

    steps_may_vary: bool  # from one epoch to the next

    def plan(self, epoch: Epoch) -> Plan:
        """A pure function. Saved states refer to its result, so that must never change."""


class Batches(abc.ABC):
    """A kind of batches, with its arguments. Its repr names it in a state."""

    @abc.abstractmethod
    def _planner(self, settings: Settings) -> Planner:
        """Refuses what cannot work."""


def refuse_if_too_long(rows: int, fix: str) -> None:
    if rows > _MAX_ROWS:
        raise ValueError(
            f"batches= lists an epoch's rows in memory, and takes at most 2**31, not {rows:,}. "
            f"{fix}, or use batch_size=."
        )


def checked_field(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"field must be the name of a field, not {name!r}.")
    return name
