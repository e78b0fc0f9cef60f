"""Finds files that both hold some stretch of a time series, which a split could part.

Equal times alone prove nothing, since the files may be of different stations or forecasts. So the
values are compared too, though only once a split asks.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ladle._arrays import Array, Index, starts_of
from ladle._columns.column import Column, ReadContext
from ladle._columns.column_set import ColumnSet
from ladle._fields import field_bytes
from ladle._grids import Times
from ladle._history import FindRepeats
from ladle._opening.pairing import ShardRows

_MAX_PAIRS, _MAX_ROWS, _MAX_BYTES = 16, 16, 2**20  # that are compared; the last two for each pair


class _Overlap(NamedTuple):
    text: str
    earlier: int  # the dataset's row at which it begins in each file
    later: int
    rows: int


def repeat_finder(
    columns: Mapping[str, Column], by_shard: Mapping[int, Times], shards: ShardRows
) -> FindRepeats | None:
    """None if no files overlap. Those with just the same times, such as tiles, do not count."""
    numbers = {times: number for number, times in by_shard.items()}
    starts, overlaps, latest = starts_of(shards.rows), list[_Overlap](), None
    for times in sorted(numbers):
        if latest is not None and times.first <= latest.last:
            one, other = numbers[latest], numbers[times]
            # From the end, since a gap is least likely to lie in between.
            ahead = 1 + round((latest.last - times.first) / latest.step) if latest.step else 1
            if ahead <= shards.rows[one]:
                time = np.datetime_as_string(times.first, "s")
                text = (
                    f"{shards.names[one]} and {shards.names[other]} both have the rows from {time}"
                )
                rows = min(ahead, shards.rows[other])
                overlaps.append(_Overlap(text, starts[one + 1] - ahead, starts[other], rows))
        if latest is None or times.last > latest.last:
            latest = times
    if not overlaps:
        return None
    some = overlaps[:: -(-len(overlaps) // _MAX_PAIRS)]
    return functools.partial(_first_repeat, dict(columns), some)


def _first_repeat(columns: dict[str, Column], overlaps: Sequence[_Overlap]) -> str | None:
    numeric = {name: one for name, one in columns.items() if one.field.dtype.kind in "iuf"}
    return next((one.text for one in overlaps if _is_repeat(numeric, one)), None)


def _is_repeat(columns: dict[str, Column], overlap: _Overlap) -> bool:
    """Values that never vary, as in a dry spell, may agree by chance."""
    varies = False
    for column in columns.values():
        count = min(overlap.rows, _MAX_ROWS, 1 + _MAX_BYTES // max(field_bytes(column.field), 1))
        steps = np.arange(count) * (overlap.rows // count)
        ours, theirs = (_read(column, first + steps) for first in (overlap.earlier, overlap.later))
        if not np.array_equal(ours, theirs, equal_nan=True):
            return False
        present = ours[~np.isnan(ours)]
        varies = varies or bool((present != present[:1]).any())
    return varies


def _read(column: Column, index: Index) -> Array:
    return np.asarray(ColumnSet({"x": column}, None).read(ReadContext(index), ["x"], {})["x"])
