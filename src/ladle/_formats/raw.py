"""Headerless files, as np.memmap and ndarray.tofile write them, and their sidecars."""

import dataclasses
import json
import math
from typing import IO, Any

import numpy as np

from ladle._dtypes import ML_FLOATS, as_dtype, is_ml_float
from ladle._errors import DataError, argument, count_text, size_text
from ladle._formats import npy
from ladle._formats.format import (
    PARSE_ERRORS,
    DataFile,
    Members,
    checked_shape,
    stored_values,
    usable,
)
from ladle._formats.layouts import ArrayLayout, Layout, Member

SUFFIXES: tuple[str, ...] = (".bin", ".dat", ".raw")
SIDECAR = ".conf"
_MAX_SIDECAR_BYTES = 2**20

verify = stored_values


def sniff(file: DataFile) -> bool:
    """Without an offset, a file is raw only if no format recognises it."""
    return file.options.offset is not None


def parse_sidecar(stream: IO[bytes], name: str) -> tuple[ArrayLayout, int | None]:
    """The array, and its offset if the sidecar states one."""
    text = stream.read(_MAX_SIDECAR_BYTES + 1)
    try:
        if len(text) > _MAX_SIDECAR_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        return _sidecar_layout(keys := json.loads(text)), keys.get("offset")
    except PARSE_ERRORS as error:
        raise DataError(
            f"{name} does not describe an array: {str(error)[:200]}. It should be JSON such as "
            '{"shape": [1000, 64], "dtype": "float32"}.'
        ) from None


def _sidecar_layout(keys: Any) -> ArrayLayout:
    if not isinstance(keys, dict) or not keys.get("dtype") or "shape" not in keys:
        raise ValueError('"shape" or "dtype" is missing')
    name = keys["dtype"]
    dtype = as_dtype(name) if str(name) in ML_FLOATS else np.lib.format.descr_to_dtype(name)
    if dtype.hasobject or not dtype.itemsize:
        raise ValueError(f"dtype {dtype} has no fixed size")
    shape = [keys["shape"]] if isinstance(keys["shape"], int) else keys["shape"]
    # np.memmap has these two arguments as well, and ignoring either would serve wrong rows.
    offset, order = keys.get("offset", 0), keys.get("order", "C")
    if type(offset) is not int or offset < 0 or order not in ("C", "F"):
        raise ValueError('"offset" must be a number of bytes, and "order" either "C" or "F"')
    return ArrayLayout(dtype.base, checked_shape(shape, dtype), offset, order == "F")


def describe(file: DataFile) -> Members:
    name, size, options, sidecar = file.path, file.size, file.options, file.sidecar
    offset = options.offset or 0
    if sidecar is not None:
        if offset != sidecar.offset:
            raise DataError(
                f"{name}{SIDECAR} gives the offset {sidecar.offset:,}, but {argument('offset')} "
                f"says {offset:,}. Correct one of them."
            )
        npy.refuse_short(sidecar, max(size, sidecar.offset), name, "its sidecar")
        if size != sidecar.offset + sidecar.nbytes:
            raise DataError(
                f"{name} holds {size:,} bytes, but its sidecar describes "
                f"{sidecar.offset + sidecar.nbytes:,}. Correct {name}{SIDECAR}."
            )
        return {None: Member([sidecar])}
    if options.dtype is None:
        raise ValueError(f"{argument('offset')} is for raw files, so pass {argument('dtype')} too.")
    if size < offset:
        raise DataError(
            f"{name} holds {size:,} bytes, fewer than {argument('offset', offset)} skips. Either "
            "it is cut short, or the offset is wrong."
        )
    row_shape = options.row_shape or ()
    row_bytes = math.prod(row_shape) * options.dtype.itemsize
    rows, left_over = divmod(size - offset, row_bytes)
    one_row = options.shape_is_whole and options.row_shape is not None
    if left_over or (one_row and rows != 1):
        raise DataError(
            f"{name} holds {size - offset:,} bytes{' after its offset' * (offset > 0)}: "
            f"{count_text(rows, 'row')} of {options.dtype} {row_shape} and {size_text(left_over)} "
            f"over. Either it is cut short, or {argument('dtype')} or {argument('shape')} (of one "
            f"row{', the whole file' * one_row}) is wrong."
        )
    shape = row_shape if one_row else (rows, *row_shape)
    return {None: Member([ArrayLayout(options.dtype, shape, offset)])}


def with_options(members: Members, file: DataFile) -> Members:
    """Checks the user's dtype, shape and sidecar against the file's own header."""
    for name, member in usable(members).items():
        layouts = [_with_options(one, file, is_named=name is not None) for one in member.layouts]
        members[name] = member._replace(layouts=layouts)
    return members


def _with_options(layout: Layout, file: DataFile, is_named: bool) -> Layout:
    if not isinstance(layout, ArrayLayout):
        return layout
    dtype = file.given_dtype
    # NumPy saves bfloat16 and float8 as plain bytes.
    if dtype and is_ml_float(dtype) and layout.dtype == np.dtype(f"V{dtype.itemsize}"):
        layout = dataclasses.replace(layout, dtype=dtype)
    if not is_named:
        _check_agreement(layout, file)
    return layout


def _check_agreement(array: ArrayLayout, file: DataFile) -> None:
    options, sidecar, dtype = file.options, file.sidecar, file.options.dtype
    row_shape = array.shape if options.shape_is_whole else array.shape[1:]
    if sidecar is not None and (sidecar.dtype, sidecar.shape) != (array.dtype, array.shape):
        said = f"its sidecar says {sidecar.dtype} {sidecar.shape}. Correct or remove the sidecar"
    elif dtype is not None and dtype.newbyteorder("=") != array.dtype.newbyteorder("="):
        said = (
            f"{argument('dtype')} says {dtype}. It describes headerless files and converts nothing"
        )
    elif options.row_shape not in (None, row_shape):
        said = f"{argument('shape')} says that one row is {options.row_shape}. Correct it"
    else:
        return
    raise DataError(f"{file.path} holds {array.dtype} {array.shape}, but {said}.")
