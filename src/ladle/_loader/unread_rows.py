"""Keeps ranks from planning different batches because only some can read a label or a length.

With batches=, they compare through the process group's store. A collective would hang if only some
ranks iterate. bucket_by reads lengths as it goes, on workers, which cannot compare.
"""

import collections
import hashlib
import itertools
import json
import os
from typing import Any, NamedTuple

import numpy as np

from ladle._batching.planner import Settings
from ladle._columns.walking import traits_of
from ladle._dataset.table import Table
from ladle._errors import DataError, is_access_error, is_row_error, list_text
from ladle._loader.ranks import are_on_one_machine, shared_store
from ladle._rowmaps import digest_of
from ladle._storage.remote.urls import is_url

_DANGER = "The ranks would then plan different batches, and repeat or lose rows."
# By a loader's description, the numbers of the reports that this rank has been compared with.
_compared: collections.defaultdict[str, set[int]] = collections.defaultdict(set)


class _Report(NamedTuple):
    """What one rank has read for one loader."""

    sample: dict[str, str]  # digests of a few of the values, by field and row
    unread: str  # a digest of the rows that it did without
    unread_text: str

    @classmethod
    def of(cls, settings: Settings) -> "_Report":
        rows = sorted(settings.unread)
        sample = {
            f"{name} {row}": _digest(value)
            for name, values in settings.samples.items()
            for row, value in values.items()
            if row not in settings.unread
        }
        return cls(sample, _digest(rows), list_text(map(str, rows)) or "none")

    def has_same_data(self, other: "_Report") -> bool:
        """Paths cannot tell, since each machine may have its copy elsewhere."""
        return all(other.sample.get(key, value) == value for key, value in self.sample.items())


def check_same_on_all_ranks(settings: Settings, batches: str, world_size: int) -> None:
    if not (settings.skips_errors or len(settings.excluded)):
        return
    if (store := shared_store(world_size)) is None:
        _refuse_local_failures(settings, batches, world_size)
        return
    table, own = settings.data.table, _Report.of(settings)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # the store may outlive the ranks
    view = len(table), len(table.columns), digest_of(table.rows), list(table.fields)
    try:
        first = _first_report(store, _digest((batches, view, world_size, restarts)), own)
    except RuntimeError:  # the rank that had the store has ended
        _refuse_local_failures(settings, batches, world_size)
        return
    if first.unread != own.unread:
        raise DataError(
            f"{batches} needs a value of every row. The rows whose value cannot be read are "
            f"{own.unread_text} on this rank, but {first.unread_text} on another. "
            f"{_DANGER} Find their files with ds.locate and give every rank the same, or leave "
            "those rows out with ds.select."
        )


def _first_report(store: Any, loader: str, own: _Report) -> _Report:
    """That of the first rank to use this loader, which may be this one."""
    numbers = (number for number in itertools.count() if number not in _compared[loader])
    while True:
        key = f"ladle/unread/{loader}/{(number := next(numbers))}"
        first = _Report(*json.loads(store.compare_set(key, "", json.dumps(own))))
        if own.has_same_data(first):
            _compared[loader].add(number)
            return first


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _refuse_local_failures(settings: Settings, batches: str, world_size: int) -> None:
    table = settings.data.table
    for row, name in settings.unread.items():
        if settings.is_excluded(row):
            continue
        if not (_is_damaged(table, name, row) and _has_one_copy(table, row, world_size)):
            raise DataError(
                f"{batches} needs {name!r} of {_row_text(table, row)}, which this rank cannot "
                f"read, though others may. {_DANGER} With no process group, they cannot compare. "
                "Repair the row, leave it out with ds.select or, if no rank can read it, pass it "
                "in exclude=."
            )


def refuse_local_length_failure(
    table: Table, name: str, row: int, world_size: int, *, is_excluded: bool
) -> None:
    """For a length that bucket_by could not read, on one of several ranks."""
    is_damaged = _is_damaged(table, name, row)
    if is_damaged and (is_excluded or _has_one_copy(table, row, world_size)):
        return
    if_all = " If it is damaged for every rank, you can also pass it in exclude=."
    raise DataError(
        f"bucket_by needs {name!r} of {_row_text(table, row)}, even for a row that becomes filler. "
        f"This rank cannot read it, though others may. {_DANGER} Repair the row, leave it out "
        "with ds.select, or use batches=ladle.batches.Budget(...), with which the ranks of a "
        f"process group compare.{if_all if is_damaged else ''}"
    )


def _row_text(table: Table, row: int) -> str:
    paths = [str(path) for path, _ in table.locate(row) if path]
    return f"row {row} (in {list_text(paths)})" if paths else f"row {row}"


def _has_one_copy(table: Table, row: int, world_size: int) -> bool:
    """Whether all ranks are known to read the same bytes for it."""
    is_remote = all(is_url(str(path)) for path, _ in table.locate(row))
    return is_remote or are_on_one_machine(world_size)


def _is_damaged(table: Table, name: str, row: int) -> bool:
    """Whether its stored bytes are at fault, and not this rank's access to them."""
    if traits_of(table.columns.by_name[name]).is_wrapped:
        return False
    try:
        table.read(np.array([row]), [name])
    except Exception as error:
        if not is_row_error(error):
            raise
        return isinstance(error, DataError) and not is_access_error(error)
    return False
