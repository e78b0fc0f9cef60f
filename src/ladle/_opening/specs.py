"""What the user points at, as a list of paths, URLs and arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ladle._arrays import Array
from ladle._dataset.dataset import Dataset
from ladle._opening.listing import natural_key
from ladle._opening.shards import IN_MEMORY
from ladle._storage.remote.urls import Url, is_url

Item = str | os.PathLike[str] | Array
Spec = Item | Iterable[Item]


def is_item(spec: Any) -> bool:
    return isinstance(spec, str | os.PathLike | np.ndarray)


def repeatable(source: Any) -> Any:
    """The same source, for going over more than once."""
    if isinstance(source, Mapping):
        return {name: repeatable(spec) for name, spec in source.items()}
    return _in_order(source) if isinstance(source, Iterator) else source


def _in_order(spec: Any) -> list[Any]:
    items = [spec]
    if isinstance(spec, Iterable) and not isinstance(
        spec, str | bytes | np.ndarray | Mapping | Dataset
    ):
        # A set or an iterator, such as Path.glob gives, has an order that differs between machines.
        items = list(spec)
        if not isinstance(spec, Sequence) and not any(isinstance(i, np.ndarray) for i in items):
            items.sort(key=lambda item: natural_key(str(item)))
    return items


def items_of(spec: Any) -> list[str | Url | Array]:
    items = _in_order(spec)
    if not items:
        raise ValueError("ladle.open was given an empty list. Check the search that made it.")
    for item in items:
        if not is_item(item):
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


def spec_text(spec: Any) -> str:
    if isinstance(spec, str | os.PathLike):
        return str(_place(spec))
    return IN_MEMORY if isinstance(spec, np.ndarray) else "Each of the files"
