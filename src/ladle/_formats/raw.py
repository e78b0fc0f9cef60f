"""Headerless files, as np.memmap and ndarray.tofile write them, and their sidecars."""

import json
import math
from typing import IO, Any

import numpy as np

from ladle._errors import DataError, count_text, size_text
from ladle._formats import npy
from ladle._formats.format import (
    PARSE_ERRORS,
    ArrayLayout,
    DataFile,
    Members,
    checked_shape,
    stored_values,
)

SUFFIXES: tuple[str, ...] = (".bin", ".dat", ".raw")
SIDECAR = ".conf"
_MAX_SIDECAR_BYTES = 2**20

verify = stored_values


def sniff(file: DataFile) -> bool:
    """With only dtype=, a file is raw if no other format recognises it."""
    return file.sidecar is not None


def parse_sidecar(stream: IO[bytes], name: str) -> ArrayLayout:
    text = stream.read(_MAX_SIDECAR_BYTES + 1)
    try:
        if len(text) > _MAX_SIDECAR_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        return _sidecar_layout(json.loads(text))
    except PARSE_ERRORS as error:
        raise DataError(
            f"{name} does not describe an array: {str(error)[:200]}. It should be JSON such as "
            '{"shape": [1000, 64], "dtype": "float32"}.'
        ) from None


def _sidecar_layout(keys: Any) -> ArrayLayout:
    if not isinstance(keys, dict) or not keys.get("dtype") or "shape" not in keys:
        raise ValueError('"shape" or "dtype" is missing')
    dtype = np.lib.format.descr_to_dtype(keys["dtype"])
    if dtype.hasobject or not dtype.itemsize:
        raise ValueError(f"dtype {dtype} has no fixed size")
    shape = [keys["shape"]] if isinstance(keys["shape"], int) else keys["shape"]
    # np.memmap has these two arguments as well, and ignoring either would serve wrong rows.
    offset, order = keys.get("offset", 0), keys.get("order", "C")
    if type(offset) is not int or offset < 0 or order not in ("C", "F"):
        raise ValueError('"offset" must be a number of bytes, and "order" either "C" or "F"')
    return ArrayLayout(dtype.base, checked_shape(shape, dtype), offset, order == "F")


def describe(file: DataFile) -> Members:
    name, size, _, _, options, sidecar = file
    if sidecar is not None:
        npy.refuse_short(sidecar, max(size, sidecar.offset), name, "its sidecar")
        if size != sidecar.offset + sidecar.nbytes:
            raise DataError(
                f"{name} holds {size:,} bytes, but its sidecar describes "
                f"{sidecar.offset + sidecar.nbytes:,}. Correct {name}{SIDECAR}."
            )
        return {None: [sidecar]}
    assert options.dtype is not None
    row_shape = options.row_shape or ()
    row_bytes = math.prod(row_shape) * options.dtype.itemsize
    rows, left_over = divmod(size, row_bytes)
    one_row = options.shape_is_whole and options.row_shape is not None
    if left_over or (one_row and rows != 1):
        raise DataError(
            f"{name} holds {size:,} bytes: {count_text(rows, 'row')} of {options.dtype} "
            f"{row_shape} and {size_text(left_over)} over. Either it is cut short, or dtype= or "
            f"shape= (of one row{', the whole file' * one_row}) is wrong."
        )
    return {None: [ArrayLayout(options.dtype, row_shape if one_row else (rows, *row_shape), 0)]}


def check_agreement(array: ArrayLayout, file: DataFile) -> None:
    """The user's dtype=, shape= and sidecar must match the file's own header."""
    name, _, _, _, options, sidecar = file
    dtype = options.dtype
    row_shape = array.shape if options.shape_is_whole else array.shape[1:]
    if sidecar is not None and (sidecar.dtype, sidecar.shape) != (array.dtype, array.shape):
        said = f"its sidecar says {sidecar.dtype} {sidecar.shape}. Correct or remove the sidecar"
    elif dtype is not None and dtype.newbyteorder("=") != array.dtype.newbyteorder("="):
        said = f"dtype= says {dtype}. dtype= describes headerless files and converts nothing"
    elif options.row_shape not in (None, row_shape):
        said = f"shape= says that one row is {options.row_shape}. Correct it or leave it out"
    else:
        return
    raise DataError(f"{name} holds {array.dtype} {array.shape}, but {said}.")
