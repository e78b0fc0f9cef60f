"""Reads a wrapped array-like by slices, since each call has a high fixed cost."""

from typing import Any

import numpy as np

from ladle._arrays import Array, Index
from ladle._errors import RowError
from ladle._fields import Field, field_bytes
from ladle._wrapping.items import MASKED, MASKED_FIX, hides_values

_GAP_BYTES = 2**16  # reading this much more is cheaper than another call
_RANGE_BYTES = 2**24
_ARRAY_LIBRARIES = frozenset(
    ["dask", "h5py", "jax", "jaxlib", "netCDF4", "numpy", "tensorstore", "torch", "xarray", "zarr"]
)


def is_library_container(dataset: Any) -> bool:
    """Whether its `__getitem__` is that of a built-in type or of a library's array."""
    owners = (one for one in type(dataset).__mro__ if "__getitem__" in vars(one))
    package = next((one.__module__.partition(".")[0] for one in owners), None)
    return package == "builtins" or (package in _ARRAY_LIBRARIES and hasattr(dataset, "shape"))


def takes_slices(dataset: Any, field: Field) -> bool:
    """Whether it is an array whose slices have the same values as its rows.

    No trial can show that of the user's own `__getitem__`, which may scale what it is asked for.
    """
    if field.dtype.hasobject or not (is_library_container(dataset) and hasattr(dataset, "shape")):
        return False
    try:
        rows = np.array([np.asarray(dataset[row]) for row in range(min(len(dataset), 3))])
        parts = [(np.asarray(dataset[at : len(rows)]), rows[at:]) for at in (0, len(rows) - 1)]
    except Exception:  # what an object raises for a slice is its own choice
        return False
    return rows.dtype.newbyteorder("=") == field.dtype and all(
        got.shape == wanted.shape
        and np.can_cast(got.dtype, wanted.dtype, "equiv")
        and got.astype(wanted.dtype).tobytes() == wanted.tobytes()
        for got, wanted in parts
    )


def read_ranges(dataset: Any, field: Field, index: Index, out: Array) -> None:
    order, size = np.argsort(index), max(field_bytes(field), 1)
    rows = index[order]
    is_new = (np.diff(rows) > _GAP_BYTES // size + 1) | (
        np.diff(rows // max(_RANGE_BYTES // size, 1)) > 0
    )
    starts = [0, *(np.flatnonzero(is_new) + 1).tolist()] if len(rows) else []
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=False):
        first, last = int(rows[start]), int(rows[end - 1])
        values = np.asanyarray(dataset[first : last + 1])[rows[start:end] - first]
        if hides_values(values):  # as netCDF4's variables give
            slot = next(at for at in range(len(values)) if hides_values(values[at : at + 1]))
            row = rows[start + slot]
            raise RowError(f"Row {row:,} of the wrapped dataset has {MASKED}. {MASKED_FIX}")
        out[order[start:end]] = values
