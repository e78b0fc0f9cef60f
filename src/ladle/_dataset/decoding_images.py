"""Dataset.decode_images."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from ladle._arguments import checked_choice, height_and_width
from ladle._arrays import Index
from ladle._columns.column import Boundaries
from ladle._columns.column_set import ColumnSet
from ladle._columns.orientation import with_masks
from ladle._fields import length_name

ImageMode = Literal["RGB", "L", "mask", "unchanged"]


def image_options(size: Any, mode: Any, upright: Any) -> tuple[Any, Any]:
    if not isinstance(upright, bool | None):
        raise TypeError(f"upright must be True, False or None, not {upright!r}.")
    sides = None if size is None else height_and_width("size", size, 1)
    return sides, checked_choice("mode", mode, get_args(ImageMode))


def decoded_images(
    columns: ColumnSet, first_row: Index, name: str, size: Any, mode: Any, upright: Any
) -> ColumnSet:
    from ladle._columns.images import ImageColumn  # imports Pillow

    if name not in columns.fields:
        raise ValueError(f"There is no field {name!r}, only {list(columns.fields)}.")
    field = columns.fields[name]
    is_array = field.dtype == np.uint8 and len(field.shape) == 1  # decoders ignore its padding
    if not (is_array or (field.dtype.kind in "OSV" and not field.shape)):
        raise TypeError(f"decode_images needs a field of bytes, but {name!r} is {field}.")
    if not len(first_row):
        raise ValueError("The dataset is empty: it is a view that selects no rows.")
    name_of = functools.partial(_place, columns.boundaries, name)
    (sides, mode), first = image_options(size, mode, upright), int(first_row[0])
    images = ImageColumn(columns.by_name[name], name_of, sides, mode, first, upright=upright)
    kept = {
        key: one
        for key, one in columns.by_name.items()
        if key != length_name(name) or not field._is_ragged
    }
    return ColumnSet(with_masks(kept | {name: images}, first), columns.classes, columns.boundaries)


def _place(boundaries: Callable[[], list[Boundaries]], name: str, row: int) -> str:
    path, row = next((one.place_of(row) for one in boundaries()), ("The dataset", row))
    return f"{path}, row {row:,} of field {name!r},"
