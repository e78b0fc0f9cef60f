"""Headerless files, as np.memmap and ndarray.tofile write them."""

import dataclasses
import math

import numpy as np

from ladle._dtypes import is_ml_float
from ladle._errors import DataError, argument, count_text, size_text
from ladle._formats import npy
from ladle._formats.folders import ListingRules, Rank
from ladle._formats.format import (
    DataFile,
    Members,
    stored_values,
    usable,
)
from ladle._formats.layouts import ArrayLayout, Layout, Member
from ladle._formats.sidecars import SIDECAR

SUFFIXES = (".bin", ".dat", ".raw")
LISTING = ListingRules(SUFFIXES, Rank.RAW)

verify = stored_values


def sniff(file: DataFile) -> bool:
    """Without an offset, a file is raw only if no format recognises it."""
    return file.options.offset is not None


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
        after = " after its offset" if offset else ""
        whole = ", the whole file" if one_row else ""
        raise DataError(
            f"{name} holds {size - offset:,} bytes{after}: "
            f"{count_text(rows, 'row')} of {options.dtype} {row_shape} and {size_text(left_over)} "
            f"over. Either it is cut short, or {argument('dtype')} or {argument('shape')} (of one "
            f"row{whole}) is wrong."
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
