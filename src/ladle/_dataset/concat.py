"""Datasets one after another."""

from collections.abc import Iterable

from ladle._columns.fields import Field, common_classes
from ladle._dataset.arrays import ArraySource
from ladle._dataset.chain import ChainSource
from ladle._dataset.columns import common_field
from ladle._dataset.dataset import Dataset
from ladle._errors import DataError
from ladle._permutation import MAX_ROWS
from ladle._rowmaps import join, starts_of


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """A view of the datasets' rows one after another. They must have the same fields."""
    parts = listed_datasets("concat", datasets)
    fields = _common_fields(parts)
    sources = list({id(part._source): part._source for part in parts}.values())
    if max(sum(map(len, parts)), sum(map(len, sources))) > MAX_ROWS:
        raise ValueError("These datasets together have more than 2**62 rows.")
    first_rows = dict(zip(map(id, sources), starts_of([len(one) for one in sources]), strict=False))
    rows = join([part._rows for part in parts], [first_rows[id(part._source)] for part in parts])
    if len(sources) == 1:
        return Dataset(sources[0], rows)
    arrays = [source for source in sources if isinstance(source, ArraySource)]
    classes = common_classes(
        (f"Dataset {n}", one._source.traits.classes) for n, one in enumerate(parts)
    )
    if len(arrays) < len(sources):
        return Dataset(ChainSource(sources, fields, classes), rows)
    joined = ArraySource.joined(arrays, fields, classes)
    joined.files.table()  # takes over the parts' hold on the cache
    return Dataset(joined, rows)


def listed_datasets(function: str, datasets: Iterable[Dataset]) -> list[Dataset]:
    if isinstance(datasets, Dataset):
        raise TypeError(f"{function} takes a list of datasets, such as [a, b].")
    parts = list(datasets)
    if not parts:
        raise ValueError(f"{function} needs at least one dataset.")
    for part in parts:
        if not isinstance(part, Dataset):
            raise TypeError(f"{function} takes ladle datasets, not {type(part).__name__}.")
    return parts


def _common_fields(parts: list[Dataset]) -> dict[str, Field]:
    fields = parts[0].fields
    for number, part in enumerate(parts):
        theirs = part.fields
        if theirs.keys() != fields.keys():
            raise DataError(
                f"{_name(parts, number)} has the fields {list(theirs)}, but {_name(parts, 0)} has "
                f"{list(fields)}. Open both with fields= to pick or rename the same ones."
            )
        for name, field in theirs.items():
            if (common := common_field(fields[name], field)) is None:
                raise DataError(
                    f"Field {name!r} is {field} in {_name(parts, number)}, but {fields[name]} in "
                    f"{_name(parts, 0)}. Rows must agree in dtype and shape: convert one of them."
                )
            fields[name] = common
    return fields


def _name(parts: list[Dataset], number: int) -> str:
    path = parts[number]._source.boundaries()[0].paths[0]
    return f"dataset {number} ({path})" if path else f"dataset {number}"
