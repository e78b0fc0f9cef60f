"""NumPy's .npy format, versions 1 to 3."""

import functools
import warnings
from typing import IO, Any

import numpy as np

from ladle._arrays import DType, Shape
from ladle._dtypes import is_ml_float
from ladle._errors import DataError, count_text, size_text
from ladle._fork import ForkSafeLock
from ladle._formats import literal
from ladle._formats.folders import ListingRules, Rank
from ladle._formats.format import (
    PARSE_ERRORS,
    DataFile,
    Members,
    checked_shape,
    stored_values,
)
from ladle._formats.layouts import ArrayLayout, Layout, Member

SUFFIXES = (".npy",)
LISTING = ListingRules(SUFFIXES, Rank.NUMPY)
MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 2**20
WARNING_FILTERS = ForkSafeLock()  # two threads in catch_warnings can leave every warning ignored

verify = stored_values


def sniff(file: DataFile) -> bool:
    return file.head.startswith(MAGIC)


def describe(file: DataFile) -> Members:
    """Every array in a file: np.save appends when it is given an open handle."""
    name, size, stream = file.path, file.size, file.stream
    arrays: list[Layout] = []
    end = 0
    while end < size:
        stream.seek(end)
        if stream.read(len(MAGIC)) != MAGIC:
            raise DataError(
                f"{name} has {size_text(size - end)} after its array that its header does not "
                "account for, so rows may be missing or shifted. Copy it again; or, if np.load "
                "shows it to be whole, write it again with np.save."
            )
        array = read_header(stream, end, size, name)
        refuse_objects(array, name)
        arrays.append(array)
        end = array.offset + array.nbytes
    return {None: Member(arrays)}


def read_header(stream: IO[bytes], start: int, size: int, name: str) -> ArrayLayout:
    """The array that begins at byte `start` of `size`. The stream is just past its magic."""
    version = tuple(_read(stream, 2, name))
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise _damaged(name, "format version {}.{} is unknown".format(*version))
    length_bytes = 2 if version == (1, 0) else 4
    length = int.from_bytes(_read(stream, length_bytes, name), "little")
    if length > MAX_HEADER_BYTES:
        raise DataError(
            f"{name} claims a header of {size_text(length)}, over the limit of 1 MiB. If it is "
            "not damaged, save it with fewer fields."
        )
    try:
        dtype, shape, fortran = _parse(_read(stream, length, name), version == (3, 0))
    except PARSE_ERRORS as error:
        raise _damaged(name, str(error)[:200]) from None
    array = ArrayLayout(dtype, shape, start + len(MAGIC) + 2 + length_bytes + length, fortran)
    if not dtype.hasobject:
        refuse_short(array, size, name, "its header")
    return array


def header(dtype: DType, shape: Shape, min_bytes: int = 0) -> bytes:
    """The header for values in C order. NumPy's public writers cannot write version 3."""
    dtype = np.lib.format.drop_metadata(dtype)  # NumPy 2.0 warns even of an unpickled time's
    descr = f"|V{dtype.itemsize}" if is_ml_float(dtype) else np.lib.format.dtype_to_descr(dtype)
    text = repr({"descr": descr, "fortran_order": False, "shape": shape})
    encoded = text.encode()
    version, length_bytes = (1, 2) if text.isascii() and len(encoded) < 65_000 else (3, 4)
    encoded = encoded.ljust(min_bytes - len(MAGIC) - 2 - length_bytes - 1)
    encoded += b" " * (-(len(MAGIC) + 2 + length_bytes + len(encoded) + 1) % 64) + b"\n"
    return MAGIC + bytes([version, 0]) + len(encoded).to_bytes(length_bytes, "little") + encoded


def refuse_objects(array: ArrayLayout, name: str) -> None:
    if array.dtype.hasobject:
        raise DataError(
            f"{name} holds pickled Python objects (dtype object), and ladle never unpickles. If "
            "you trust the file, convert it once: load it with np.load(..., allow_pickle=True), "
            "make a plain array of it with np.stack or .astype(float) or .astype(str), and save "
            "that."
        )


def refuse_short(array: ArrayLayout, size: int, name: str, declared_by: str) -> None:
    held = size - array.offset
    if held < array.nbytes:
        rows = array.shape[0] if array.shape else 1
        raise DataError(
            f"{name} is cut short: {declared_by} promises {count_text(rows, 'row')} "
            f"({size_text(array.nbytes)}), but the file holds {held * rows // array.nbytes:,} "
            f"({size_text(held)}). Copy or write it again."
        )


@functools.lru_cache(maxsize=64)  # the files of one dataset mostly share their header
def _parse(header: bytes, utf8: bool) -> tuple[DType, Shape, bool]:
    text = header.decode("utf-8" if utf8 else "latin-1")
    with WARNING_FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # old spellings of dtypes, and stray backslashes
        keys = literal.parse(text)
        if not isinstance(keys, dict) or keys.keys() != {"descr", "fortran_order", "shape"}:
            raise ValueError("it does not have exactly descr, fortran_order and shape")
        # np.save writes "<f1" for float8_e5m2, which not even NumPy reads.
        descr: Any = "V1" if keys["descr"] == "<f1" else keys["descr"]
        dtype = np.lib.format.descr_to_dtype(descr)
    if not isinstance(keys["fortran_order"], bool):
        raise ValueError("fortran_order is neither True nor False")
    if dtype.shape and keys["fortran_order"]:
        raise ValueError("a subarray dtype cannot be in Fortran order")
    return dtype.base, checked_shape(keys["shape"], dtype), keys["fortran_order"]


def _read(stream: IO[bytes], count: int, name: str) -> bytes:
    data = stream.read(count)
    if len(data) < count:
        raise DataError(f"{name} is cut short inside its header. Copy or write it again.")
    return data


def _damaged(name: str, cause: str) -> DataError:
    return DataError(f"{name} has a damaged .npy header: {cause}. Copy or write it again.")
