"""ladle.open: from what the user points at to a dataset."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ladle._arguments import field_names, wanted_fields, whole_number
from ladle._dataset.arrays import ArraySource
from ladle._dataset.columns import Column
from ladle._dataset.dataset import Dataset
from ladle._dataset.fields import common_classes
from ladle._errors import DataError, list_text
from ladle._formats.raw import Hints
from ladle._opening.families import Families, Side, refuse_misaligned
from ladle._opening.listing import list_files, natural_key
from ladle._opening.remote import Listed, Stores
from ladle._opening.shards import IN_MEMORY, Shard, pick, read_shard
from ladle._opening.stacking import Holders, Stack
from ladle._storage.files import FileSet
from ladle._storage.remote.urls import Url, is_url
from ladle._types import Array

Item = str | os.PathLike[str] | Array
Spec = Item | Iterable[Item]


def open(
    source: Spec | Mapping[str, Spec],
    *,
    fields: str | Iterable[str] | Mapping[str, str] | None = None,
    dtype: DTypeLike | None = None,
    shape: int | Sequence[int] | None = None,
    row_per_file: bool = False,
    mmap: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open .npy, .npz or headerless files where they lie. Axis 0 is the row axis.

    Args:
        source: A file, a folder, a glob or an array; a list of those, for rows one after another;
            or a dict of any of these, for fields side by side. A path may be a URL, such as
            "s3://bucket/prefix/".
        fields: The fields to keep, or a dict from new names to those in the files.
        dtype: The dtype of headerless files. A file with a header must agree with it.
        shape: The shape of one row of headerless files; `()` if left out.
        row_per_file: Take each file as one row.
        mmap: False reads by plain reads, for file systems on which mapping is slow.
        storage_options: For the fsspec file system behind URLs: credentials, an endpoint.

    Raises:
        DataError: A file is empty, cut short, pickled, or disagrees with the others.
        FileNotFoundError: A path does not exist, or a glob matches nothing.
    """
    if not isinstance(mmap, bool):
        raise TypeError(f"mmap must be True or False, not {mmap!r}.")
    wanted, hints = wanted_fields(fields), checked_hints(dtype, shape, row_per_file)
    described = describe(source, wanted, hints, mmap, storage_options)
    described.files.table()  # what must be unpacked is unpacked now, not in the first batch
    return Dataset(described)


def describe(
    source: Any,
    wanted: dict[str, str] | None,
    hints: Hints,
    mmap: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> ArraySource:
    """Reads headers and nothing else."""
    holders, stores = Holders(), Stores(storage_options)
    if isinstance(source, Mapping):
        columns, classes = _side_by_side(source, wanted, hints, holders, stores), None
    else:
        stack = _stacked(source, wanted, hints, holders, stores)
        columns, classes = stack.columns(_spec_text(source)), common_classes(stack.classes)
    return ArraySource(FileSet.of(holders, mmap), columns, classes)


def checked_hints(dtype: Any, shape: Any, row_per_file: Any) -> Hints:
    if not isinstance(row_per_file, bool):
        raise TypeError(f"row_per_file must be True or False, not {row_per_file!r}.")
    if shape is not None:
        sizes = shape if np.iterable(shape) else [shape]
        shape = tuple(whole_number("Each size in shape (of one row)", size, 1) for size in sizes)
    if dtype is not None:
        dtype = np.dtype(dtype)
        if dtype.hasobject or not dtype.itemsize or not math.prod(dtype.shape):
            raise ValueError(f"dtype must have a fixed size and no objects, and {dtype} does not.")
        if dtype.shape:
            dtype, shape = dtype.base, (*(shape or ()), *dtype.shape)
    return Hints(dtype, shape, row_per_file)


def _is_item(spec: Any) -> bool:
    return isinstance(spec, str | os.PathLike | np.ndarray)


def _items(spec: Any) -> list[str | Url | Array]:
    items = [spec]
    if isinstance(spec, Iterable) and not isinstance(
        spec, str | bytes | np.ndarray | Mapping | Dataset
    ):
        # A set or an iterator, such as Path.glob gives, has an order that differs between machines.
        items = list(spec)
        if not isinstance(spec, Sequence) and not any(isinstance(i, np.ndarray) for i in items):
            items.sort(key=lambda item: natural_key(str(item)))
    if not items:
        raise ValueError("ladle.open was given an empty list. Check the search that made it.")
    for item in items:
        if not _is_item(item):
            advice = (
                "ladle.concat joins datasets" if isinstance(item, Dataset) else "Use np.asarray"
            )
            raise TypeError(
                f"ladle.open takes paths and NumPy arrays, not {type(item).__name__}. {advice}."
            )
    return [item if isinstance(item, np.ndarray) else _place(item) for item in items]


def _place(item: str | os.PathLike[str]) -> str | Url:
    path = os.fspath(item)
    if not is_url(path):
        return path
    return path.removeprefix("file://") if path.startswith("file://") else Url(path)


def _spec_text(spec: Any) -> str:
    if isinstance(spec, str | os.PathLike):
        return str(_place(spec))
    return IN_MEMORY if isinstance(spec, np.ndarray) else "Each of the files"


def _stacked(
    spec: Any,
    wanted: dict[str, str] | None,
    hints: Hints,
    holders: Holders,
    stores: Stores,
    field: str | None = None,
) -> Stack:
    """Rows one after another: all wanted fields or, for a dict's entry, the one `field`."""
    stack = Stack(holders)
    items, split_structured = _items(spec), field is None
    remote = stores.read([item for item in items if isinstance(item, Url)], hints, split_structured)
    for item in items:
        folder, paths, shards = (
            remote[item] if isinstance(item, Url) else _local(item, hints, split_structured)
        )
        all_bare = True
        for shard in shards:
            all_bare = all_bare and shard.is_bare
            picked = pick(shard, wanted if field is None else only_field(shard, field))
            try:
                stack.add(shard, picked)
            except DataError as error:
                advice = Families(folder or "", paths).advice() if paths and all_bare else ""
                raise DataError(f"{error}{advice}") from None
        if folder and all_bare:
            Families(folder, paths).refuse_mixture(dict(stack.shard_rows[-len(paths) :]))
    return stack


def _local(item: str | Array, hints: Hints, split_structured: bool) -> Listed:
    if isinstance(item, np.ndarray):
        return Listed(None, [], [read_shard(item, hints, split_structured)])
    paths = list_files(item, hints.dtype is not None)
    folder = item if os.path.isdir(os.path.expanduser(item)) else None
    return Listed(folder, paths, (read_shard(path, hints, split_structured) for path in paths))


def only_field(shard: Shard, field: str) -> dict[str, str]:
    if field in shard.fields:
        return {field: field}
    if len(shard.fields) == 1:
        return {field: next(iter(shard.fields))}
    raise DataError(
        f"{shard.name} has the fields {list_text(map(repr, shard.fields))}, so it is unclear "
        f"which of them is {field!r}. Use one of their names as the dict's key, and rename it "
        "with fields= if need be."
    )


def _side_by_side(
    specs: Mapping[str, Any],
    wanted: dict[str, str] | None,
    hints: Hints,
    holders: Holders,
    stores: Stores,
) -> dict[str, Column]:
    names = field_names(specs)
    wanted = wanted or {name: name for name in names}
    columns: dict[str, Column] = {}
    sides: list[Side] = []
    for name in dict.fromkeys(wanted.values()):
        if name not in specs:
            raise ValueError(f"fields= names {name!r}, but the dict has only {list(names)}.")
        stack = _stacked(specs[name], None, hints, holders, stores, name)
        columns.update(stack.columns(_spec_text(specs[name])))
        side = Side(name, stack.shard_rows, is_listed=not _is_item(specs[name]))
        for earlier in sides:
            refuse_misaligned(earlier, side)
        sides.append(side)
    return {new_name: columns[name] for new_name, name in wanted.items()}
