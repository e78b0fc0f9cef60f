"""Seeded, disjoint parts of a dataset."""

import itertools
import math
import numbers
from collections.abc import Mapping, Set
from fractions import Fraction
from typing import Any

import numpy as np

from ladle._arrays import starts_of
from ladle._dataset.by_file import FileRuns
from ladle._permutation import Purpose, derive_key, permute
from ladle._rowmaps import RowMap, Runs, Shuffled, compose


def checked_fractions(fractions: Any) -> list[Fraction]:
    if not np.iterable(fractions) or isinstance(fractions, Mapping | Set):
        raise TypeError(f"fractions must be a list such as [0.9, 0.1], not {fractions!r}.")
    given = list(fractions)
    if not all(isinstance(one, numbers.Real) for one in given):
        raise TypeError(f"fractions must be numbers, such as [0.9, 0.1], not {given!r}.")
    if not all(one >= 0 for one in given) or not math.isclose(sum(given), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must be 0 or more and add up to 1, and {given!r} do not.")
    exact = [Fraction(float(one)).limit_denominator(10**12) for one in given]
    total = sum(exact)
    return [one / total for one in exact]


def _cuts(fractions: list[Fraction], rows: int) -> list[int]:
    return [math.floor(sum_ * rows + Fraction(1, 2)) for sum_ in itertools.accumulate(fractions)]


def by_row(length: int, fractions: list[Fraction], seed: int) -> list[RowMap]:
    shuffled = Shuffled(length, derive_key(Purpose.SPLIT, seed))
    bounds = itertools.pairwise([0, *_cuts(fractions, length)])
    return [compose(Runs([first], [end - first]), shuffled) for first, end in bounds]


def by_file(file_runs: FileRuns, fractions: list[Fraction], seed: int) -> list[RowMap]:
    """Shuffles the files, then cuts between the two that come closest to each share of the rows."""
    rows = file_runs.rows_per_file()
    files = np.flatnonzero(rows)
    remaining = sum(one > 0 for one in fractions)
    if len(files) < remaining:
        raise ValueError(
            f"A split by file into {remaining} parts needs as many files, and there are "
            f'{len(files)}. Split with by="row".'
        )
    key = derive_key(Purpose.SPLIT, seed)
    files = files[permute(np.arange(len(files), dtype=np.int64), len(files), key)]
    reached = starts_of(rows[files])
    parts: list[RowMap] = []
    first = 0
    for fraction, cut in zip(fractions, _cuts(fractions, int(reached[-1])), strict=True):
        end = first
        if fraction:  # it gets at least one file, and leaves one for each later part
            remaining -= 1
            end = min(max(int(np.abs(reached - cut).argmin()), first + 1), len(files) - remaining)
        parts.append(file_runs.in_files(files[first:end]))
        first = end
    return parts
