"""What is known of rows from before they were saved or joined, which their files do not show."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ladle._arrays import Index, groups, starts_of
from ladle._native import locate
from ladle._rowmaps import RowMap, Runs

# Given a view, its positions whose rows do not follow on from the row that is stored before them.
# They come in any order.
FindBreaks = Callable[[Runs], Index]
# Reads some rows, and says which files hold the same times with the same values, if any do.
FindRepeats = Callable[[], str | None]


class History(NamedTuple):
    """It pickles, and its breaks are found only when they are needed."""

    breaks: FindBreaks | None = None
    has_overlaps: bool = False  # different rows share values, as overlapping windows do
    has_copies: bool = False  # some row is there several times
    repeats: tuple[FindRepeats, ...] = ()

    @classmethod
    def concat(cls, each: Sequence["History"], lengths: Sequence[int]) -> "History":
        finders = [one.breaks for one in each]
        breaks = functools.partial(_in_parts, finders, starts_of(lengths))
        return cls(
            breaks if any(finders) else None,
            has_overlaps=any(one.has_overlaps for one in each),
            has_copies=any(one.has_copies for one in each),
            repeats=tuple(dict.fromkeys(find for one in each for find in one.repeats)),
        )

    def repeated_times(self) -> str | None:
        return next(filter(None, (find() for find in self.repeats)), None)

    def of_view(self, rows: RowMap) -> "History":
        if not (self.breaks or rows.has_joins):
            return self
        return self._replace(breaks=functools.partial(_in_view, self.breaks, rows))


NO_HISTORY = History()


def _in_parts(finders: Sequence[FindBreaks | None], starts: Index, view: Runs) -> Index:
    firsts, lengths = view.cut(starts)
    positions, found = starts_of(lengths), [np.empty(0, np.int64)]
    for part, runs in groups(locate(starts, firsts)):
        if find := finders[part]:
            inside = find(Runs(firsts[runs] - starts[part], lengths[runs]))
            found.append(Runs(positions[runs], lengths[runs])(inside))
    return np.concatenate(found)


def _in_view(find: FindBreaks | None, rows: RowMap, view: Runs) -> Index:
    if rows.as_runs() is not None:
        joins = view.positions_of(rows.joins())
    else:
        joins = np.flatnonzero(rows.with_joins(view(np.arange(len(view))))[1])
    return np.append(joins, find(rows.runs_of(view))) if find else joins
