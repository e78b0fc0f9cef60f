"""Refuses a split whose parts would share data, as overlapping windows do."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from ladle._arrays import Index
from ladle._columns.spans import Spans
from ladle._columns.walking import spans_of
from ladle._dataset.table import Table
from ladle._rowmaps import RowMap, Runs

_ALL_ROWS = 2**16  # a larger view is sampled, so that a split takes no time per row
_PLACES, _NEIGHBOURS = 2**10, 32
_MAX_FIELDS = 16


def has_overlaps(table: Table) -> bool:
    """Whether a split by row could be refused."""
    table = table.without_maps()
    positions = _neighbours(len(table)) if len(table) > _ALL_ROWS else np.arange(len(table))
    index, columns = table.rows(positions), table.columns.by_name
    return any(spans_of(columns[name], index).are_shared(positions) for name in _checked(table))


def _checked(table: Table) -> list[str]:
    names = [name for name, one in table.fields.items() if one.shape and not one.is_ragged]
    return names[:_MAX_FIELDS]


def refuse_overlaps(
    table: Table, parts: Sequence[RowMap], fractions: list[Fraction], by: str, key: str | None
) -> None:
    """`parts` map to the table's rows. `by` and `key` are as for `split`."""
    parts = [part for part in parts if len(part)]
    # Windows that have one key all along share no row with those of another key.
    has_key_all_along = key is not None and math.prod(table.fields[key].shape[:1]) > 1
    table = table.without_maps()
    columns, rows, names = table.columns, table.rows, _checked(table)
    if len(parts) > 1 and key is None and (repeat := table.history().repeated_times()):
        raise ValueError(
            f"{repeat}, with the same values, so the parts of this split could share them. Open "
            "each file on its own, drop the repeated rows with select, and join the results with "
            "ladle.concat."
        )
    if len(parts) < 2 or not names:
        return
    if by != "file" and not has_key_all_along and table.history().has_overlaps:
        raise ValueError(
            "These rows overlapped when they were saved or passed to ladle.open, as windows or as "
            "packs of the same documents, so the parts of this split would share their values. "
            "Split the data first, and then take each part's windows or packs."
        )
    if len(rows) > _ALL_ROWS and by == "row" and key is None:
        # Any two rows may be parted, and neighbours in a part would hardly ever overlap.
        positions = _neighbours(len(rows))
        labels = np.arange(len(positions))
    else:
        is_small = len(rows) <= _ALL_ROWS
        each = [part(np.arange(len(part))) if is_small else _ends_of_runs(part) for part in parts]
        positions = np.concatenate(each)
        labels = np.arange(len(parts)).repeat([len(one) for one in each])
    index = rows(positions)
    for name in names:
        spans = spans_of(columns.by_name[name], index)
        if spans.are_shared(labels):
            field = columns.fields[name]
            if field.pad_value is not None:
                raise ValueError(
                    f"These packs share documents in {name!r}, so the parts of a split would too. "
                    "Split the documents first, and then pack each part."
                )
            raise ValueError(_advice(name, field.shape[0], spans, fractions))


def _neighbours(length: int) -> Index:
    """Short runs, from the first row to the last."""
    firsts = np.array([(length - _NEIGHBOURS) * n // (_PLACES - 1) for n in range(_PLACES)])
    return np.unique(firsts[:, None] + np.arange(_NEIGHBOURS))


def _ends_of_runs(part: RowMap) -> Index:
    """Where a part of a split by file or by key meets the others."""
    runs = part.runs_of(Runs([0], [len(part)]))
    return runs(np.union1d(runs.starts[:-1], runs.starts[1:] - 1)[:_ALL_ROWS])


def _advice(name: str, length: int, spans: Spans, fractions: list[Fraction]) -> str:
    size = int(spans.ends[0] - spans.firsts[0])
    own = (spans.sources == spans.sources[0]) & (spans.ends - spans.firsts == size)
    step = int(np.diff(np.unique(spans.firsts[own])).min(initial=size))
    stride = max(step * length // max(size, 1), 1)
    shares = ", ".join(f"{float(share):.12g}" for share in accumulate(fractions, initial=0))
    return (
        f"The windows of {name!r} overlap, so the parts of this split would share their values. "
        "Cut the dataset that they were taken from into stretches, and take each one's windows:\n"
        f"    cuts = [round(share * len(ds)) for share in ({shares})]\n"
        f"    parts = [ds.select(slice(a, b)).windows({length}, {stride}) "
        "for a, b in zip(cuts, cuts[1:]) if a < b]\n"
        'With many files, ds.split(..., by="file") before windows works too.'
    )
