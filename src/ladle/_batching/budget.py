"""Batches up to a padded size. A stored format: see docs/formats.md.

Rows of nearly equal cost form a bucket. Batches are cut as if each row had its bucket's highest
cost, so their sizes do not depend on the order within a bucket, which is what an epoch shuffles.
"""

import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ladle._arguments import field_names
from ladle._arrays import Array, Index
from ladle._batching.buckets import cut
from ladle._batching.plan import Plan, in_order, parts, sorted_by_group
from ladle._batching.planner import Batches, Epoch, Planner, Settings
from ladle._columns.scanning import refuse_mapped
from ladle._dataset.table import Table
from ladle._dtypes import kind_of
from ladle._errors import DataError, count_text, is_row_error
from ladle._fields import length_name

_MAX_LISTED = 20  # rows in a message


class Budget(Batches):
    """Batches of rows of similar length, whose rows times their longest is at most `limit`.

    Each row comes once per epoch. A row over the limit is refused, unless it is in `exclude=`.

    >>> ds = ladle.open({"seconds": np.array([1.5, 6.0, 2.0, 2.0])})
    >>> loader = ladle.Loader(ds, batches=ladle.batches.Budget("seconds", 6), shuffle=False)
    >>> [batch["seconds"].tolist() for batch in loader]
    [[6.0], [2.0, 2.0, 1.5]]

    Args:
        field: A variable-length field, or one that holds each row's cost, such as seconds. With a
            list of fields, each counts with its own longest, and the limit is for their sum.
        limit: For a global batch, over all ranks.
    """

    __module__ = "ladle.batches"

    def __init__(self, field: str | Sequence[str], limit: float) -> None:
        self._fields = field_names(field)
        is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
        if not is_number:
            raise TypeError(f"limit must be a number, not {limit!r}.")
        self._limit = float(limit)
        if not 0 < self._limit < math.inf:
            raise ValueError(f"limit must be finite and above 0, not {limit!r}.")

    def __repr__(self) -> str:
        fields = self._fields[0] if len(self._fields) == 1 else list(self._fields)
        return f"Budget({fields!r}, {_text(self._limit)})"

    def _planner(self, settings: Settings) -> Planner:
        settings.require_last_batch(("keep",), "a Budget's batches have no full size")
        costs = [_costs(settings, name) for name in self._fields]
        for name, one in zip(self._fields, costs, strict=True):
            settings.note_sample(name, one)
        fits = np.ones(len(costs[0]), bool)
        for part in parts(len(fits)):
            values = [one[part].astype(np.float64) for one in costs]
            fits[part] = (sum(values) <= self._limit) & (np.min(values, axis=0) >= 0)
        unfit = np.flatnonzero(~fits)
        if len(refused := np.setdiff1d(unfit, settings.excluded, assume_unique=True)):
            raise self._refusal(settings.data.table, refused, costs)
        return _BudgetPlanner(costs, self._limit, unfit, settings.data.is_sampled)

    def _refusal(self, table: Table, rows: Index, costs: list[Array]) -> DataError:
        row = int(rows[0])
        values = [float(one[row]) for one in costs]
        named = zip(self._fields, values, strict=True)
        has = " and ".join(f"{_text(value)} in {name!r}" for name, value in named)
        if all(0 <= value < math.inf for value in values):
            totals = np.sum([one[rows].astype(np.float64) for one in costs], axis=0)
            problem = f"which is over the limit of {self!r}"
            fix = f"Raise the limit to {_text(totals[np.isfinite(totals)].max())}"
        else:
            problem, fix = "but a cost must be finite and not negative", "Correct it"
        if len(rows) <= _MAX_LISTED:
            leave_out = f"put {rows.tolist()} in the loader's exclude="
        else:
            leave_out = "leave them out with ds.filter or the loader's exclude="
        others = f" {count_text(len(rows), 'row')} fit no batch." if len(rows) > 1 else ""
        path, place = table.locate(row)[0]
        where = f" (row {place:,} of {path})" if path else ""
        return DataError(f"Row {row:,}{where} has {has}, {problem}.{others} {fix}, or {leave_out}.")


@dataclass(eq=False)
class _BudgetPlanner(Planner):
    _costs: list[Array]
    _limit: float
    _unfit: Index  # rows that are in no batch, so the plan does not depend on what is excluded
    steps_may_vary: bool

    def plan(self, epoch: Epoch) -> Plan:
        rows = epoch.rows[~np.isin(epoch.rows, self._unfit)] if len(self._unfit) else epoch.rows
        if not len(rows):
            raise ValueError(f"Every row of epoch {epoch.number} is over the limit. Raise it.")
        buckets, sizes = cut([one[rows] for one in self._costs], self._limit)
        order = epoch.shuffled(np.arange(len(sizes)))
        return Plan(*in_order(sorted_by_group(rows, buckets), sizes, order))


def _costs(settings: Settings, name: str) -> Array:
    table = settings.data.table
    table.checked_name("Budget", name)
    refuse_mapped(table.columns, [name], "Budget")
    field = table.fields[name]
    if field.is_ragged:
        name = length_name(name)
    elif field.shape not in ((), (1,)) or kind_of(field.dtype) not in "iuf":
        raise ValueError(
            f"Budget needs a variable-length field, or one number per row, but {name!r} is "
            f"{field}. Store each row's cost as a field, and pass that field's name."
        )
    try:
        return np.concatenate([_compact(batch[name]) for _, batch in table.scan_numbers([name])])
    except Exception as error:
        if not is_row_error(error):
            raise
    return _compact(table.numbers_or_zeros(name, functools.partial(settings.does_without, name)))


def _text(number: float) -> str:
    """With all its digits, so that it is safe to paste."""
    return repr(float(number)).removesuffix(".0")


def _compact(values: Array) -> Array:
    """Lengths seldom need more than two bytes, and an epoch reads them in a random order."""
    if values.dtype.kind in "iu" and values.min() >= 0:
        return values.reshape(-1).astype(np.min_scalar_type(values.max()))
    return values.reshape(-1).astype(np.promote_types(values.dtype, np.float32))
