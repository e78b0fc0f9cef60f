"""Datasets as values in the dict given to ladle.open."""

import functools
from collections.abc import Sequence

from ladle._columns.column import Boundaries, Column
from ladle._columns.column_set import ColumnSet, boundaries_of
from ladle._columns.encoded import is_label
from ladle._columns.view import view_boundaries, view_column
from ladle._dataset.dataset import Dataset
from ladle._errors import DataError
from ladle._fields import Classes, length_name
from ladle._media.images.masks import with_masks
from ladle._opening.shards import only_field


def joined_column(dataset: Dataset, key: str) -> tuple[Column, Classes | None]:
    """The field that the key picks, with its class names if it is the label."""
    columns, place = dataset._columns, f"The dataset given for {key!r}"
    if not len(dataset):
        raise DataError(f"{place} is empty: it is a view that selects no rows.")
    lengths = {length_name(name) for name, column in columns.by_name.items() if column.lengths}
    name = only_field(place, [n for n in columns.fields if n == key or n not in lengths], key)
    column = view_column(columns.by_name[name], dataset._rows)
    return column, columns.classes if is_label(columns, name) else None


def joined_set(
    by_name: dict[str, Column], classes: Classes | None, datasets: dict[str, Dataset]
) -> ColumnSet:
    """`datasets` has the one that each joined field is from."""
    skipped = {*datasets, *(length_name(name) for name in datasets if by_name[name].lengths)}
    own = [column for name, column in by_name.items() if name not in skipped]
    if any(column.lengths for column in own):  # on a tie, a fixed-shape field names a row's file
        derived = {id(one) for column in own if column.lengths for one in (column, column.lengths)}
        own.sort(key=lambda column: id(column) in derived)
    elif not datasets:
        return ColumnSet(by_name, classes)
    distinct = list({id(one): one for one in datasets.values()}.values())
    columns = ColumnSet(
        with_masks(by_name) if datasets else by_name,
        classes,
        functools.partial(_boundaries, own, distinct),
    )
    columns.all_files = functools.partial(_all_files, own, distinct)
    return columns


def _boundaries(own: Sequence[Column], datasets: Sequence[Dataset]) -> list[Boundaries]:
    views = [one for each in datasets for one in view_boundaries(each._columns, each._rows)]
    return boundaries_of(own) + views


def _all_files(own: Sequence[Column], datasets: Sequence[Dataset]) -> list[Boundaries]:
    return boundaries_of(own) + [one for each in datasets for one in each._columns.all_files()]
