"""ladle.concat."""

from collections.abc import Iterable

from ladle._arrays import starts_of
from ladle._columns.concat import concat_columns
from ladle._dataset.dataset import Dataset
from ladle._dataset.sampled import Sampled
from ladle._errors import DataError
from ladle._fields import common_classes, common_field
from ladle._permutation import MAX_ROWS
from ladle._rowmaps import join

_FOR_COLLATE = (
    " For a collate_fn, which takes any items, wrap one torch.utils.data.ConcatDataset of them, "
    "and mix its select(slice(...)) views."
)


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """A view that concatenates the datasets' rows. They must have the same fields.

    >>> ladle.concat([ladle.open(np.arange(2)), ladle.open(np.arange(3))])[:]
    {'data': array([0, 1, 0, 1, 2])}
    """
    parts = listed_datasets("concat", datasets)
    _check_fields(parts)
    sets = list(dict.fromkeys(part._columns for part in parts))  # views share theirs
    if max(sum(map(len, parts)), sum(map(len, sets))) > MAX_ROWS:
        raise ValueError("These datasets together have more than 2**62 rows.")
    first_rows = dict(zip(sets, starts_of([len(one) for one in sets]), strict=False))
    rows = join([part._rows for part in parts], [first_rows[part._columns] for part in parts])
    if len(sets) == 1:
        return Dataset(sets[0], rows)
    classes = common_classes((f"Dataset {n}", one._columns.classes) for n, one in enumerate(parts))
    return Dataset(concat_columns(sets, classes), rows)


def listed_datasets(function: str, datasets: Iterable[Dataset]) -> list[Dataset]:
    # A set of datasets would have another order in each process.
    if isinstance(datasets, Dataset | Sampled | set | frozenset):
        raise TypeError(f"{function} takes a list of datasets, such as [a, b].")
    parts = list(datasets)
    if not parts:
        raise ValueError(f"{function} needs at least one dataset.")
    for part in parts:
        if isinstance(part, Sampled):
            raise TypeError(
                f"{function} takes ladle datasets, not {type(part).__name__}, which is only for a "
                "Loader. Concatenate the datasets first, then weight their rows with ds.weighted."
            )
        if not isinstance(part, Dataset):
            raise TypeError(f"{function} takes ladle datasets, not {type(part).__name__}.")
    return parts


def _check_fields(parts: list[Dataset]) -> None:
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
                advice = _FOR_COLLATE if all(one._columns.items for one in parts) else ""
                raise DataError(
                    f"Field {name!r} is {field} in {_name(parts, number)}, but {fields[name]} in "
                    f"{_name(parts, 0)}. Rows must agree in dtype and shape: convert one of them."
                    + advice
                )
            fields[name] = common


def _name(parts: list[Dataset], number: int) -> str:
    path = parts[number]._columns.boundaries()[0].paths[0]
    return f"dataset {number} ({path})" if path else f"dataset {number}"
