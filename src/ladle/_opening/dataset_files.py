"""The files behind datasets that are values in a dict, so that their names can be checked too."""

from collections.abc import Mapping

import numpy as np

from ladle._columns.column import Boundaries
from ladle._columns.column_set import ColumnSet
from ladle._columns.walking import pairing_of
from ladle._dataset.dataset import Dataset
from ladle._native import locate
from ladle._opening.pairing import FieldFiles, ShardRows
from ladle._rowmaps import Runs

_COMPARED_ROWS = 1024


def files_of_datasets(datasets: Mapping[str, Dataset], is_alone: bool) -> list[FieldFiles]:
    """`is_alone` says that the dict holds nothing else."""
    each = list(datasets.values())
    if is_alone and len(each) > 1 and all(_select_alike(each[0], one) for one in each[1:]):
        # Views such as splits with one seed line up if the datasets beneath them do.
        datasets = {name: Dataset(one._columns) for name, one in datasets.items()}
    return [_field_files(name, dataset) for name, dataset in datasets.items()]


def _select_alike(one: Dataset, other: Dataset) -> bool:
    """Whether both are the same rows of equally long datasets, to judge by a sample."""
    if (len(one), len(one._columns)) != (len(other), len(other._columns)):
        return False
    if isinstance(one._rows, Runs):  # whose own files can be compared
        return False
    sample = np.arange(0, len(one), max(len(one) // _COMPARED_ROWS, 1))
    return np.array_equal(one._rows(sample), other._rows(sample))


def _field_files(name: str, dataset: Dataset) -> FieldFiles:
    columns, rows = dataset._columns, dataset._rows
    are_images = any(pairing_of(one) for one in columns.by_name.values())
    if not isinstance(rows, Runs) or not (shards := _whole_files(_boundaries(columns), rows)):
        unnamed = ShardRows([("a dataset", len(dataset))])
        return FieldFiles(name, unnamed, is_listed=True, are_images=are_images)
    is_view = len(rows.firsts) > 1 or len(rows) != len(columns)
    sorting = None if is_view else columns.sorting
    return FieldFiles(
        name,
        shards,
        is_listed=sorting is None,
        sorting=sorting,
        are_images=are_images,
        is_view=is_view,
    )


def _boundaries(columns: ColumnSet) -> Boundaries | None:
    """Of the field with the most files."""
    return max(columns.stored_boundaries(), key=lambda one: len(one.paths), default=None)


def _whole_files(files: Boundaries | None, rows: Runs) -> ShardRows | None:
    """None if any of the rows are in memory, or are only part of their file."""
    if files is None or "" in files.paths:
        return None
    counts = np.diff(files.starts)
    if len(rows.firsts) == 1 and len(rows) == files.starts[-1]:
        return ShardRows(zip(files.paths, counts.tolist(), strict=True))
    firsts, lengths = rows.cut(files.starts)
    numbers = locate(files.starts, firsts)
    if (lengths != counts[numbers]).any():
        return None
    return ShardRows((files.paths[number], int(counts[number])) for number in numbers.tolist())
