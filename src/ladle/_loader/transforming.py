"""Runs users' transforms, and holds them to the shape of a batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ladle._arguments import function
from ladle._batches import rows_of
from ladle._order.epoch import INDEX, ROW_KEYS
from ladle._types import Batch

Transform = Callable[[Batch], Mapping[str, Any]]


def checked_transforms(transform: Any) -> tuple[Transform, ...]:
    if transform is None:
        return ()
    transforms = tuple(transform) if isinstance(transform, list | tuple) else (transform,)
    for one in transforms:
        function("transform", one)
    return transforms


def apply(transforms: Sequence[Transform], batch: Batch) -> Batch:
    rows = len(batch[INDEX])
    for transform in transforms:
        keys = {key: batch[key] for key in ROW_KEYS}
        result = transform(batch)
        if not isinstance(result, Mapping):
            raise TypeError(
                f"The transform {_name(transform)} returned {type(result).__name__}. A transform "
                "takes a dict of arrays and returns one."
            )
        batch = {name: values for name, values in result.items() if name not in keys}
        batch.update({key: result.get(key, values) for key, values in keys.items()})
        for name, values in batch.items():
            if (found := rows_of(values)) != rows:
                raise ValueError(
                    f"The transform {_name(transform)} was given {rows:,} rows, but returned "
                    f"{found or 'no'} rows in {name!r}. Every value needs one entry a row. To "
                    "leave rows out, use ds.filter."
                )
    return {name: _tidy(values) for name, values in batch.items()}


def _tidy(values: Any) -> Any:
    """Flips and broadcasts are views that a tensor cannot be made of."""
    if not isinstance(values, np.ndarray):
        return values
    flags = values.flags
    # NumPy calls an axis of one entry contiguous whichever way it runs.
    if flags.c_contiguous and flags.behaved and values.dtype.isnative and min(values.strides) >= 0:
        return values
    return np.array(values, values.dtype.newbyteorder("="), order="C")


def _name(transform: Transform) -> str:
    return getattr(transform, "__qualname__", None) or repr(transform)
