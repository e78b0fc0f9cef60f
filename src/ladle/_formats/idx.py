"""MNIST's idx format: a type code, big-endian sizes, then big-endian values."""

import os
import re
import struct

import numpy as np

from ladle._formats import gzipped, npy
from ladle._formats.folders import ListingRules
from ladle._formats.format import (
    DataFile,
    Members,
    Values,
    checked_shape,
    damaged,
    read_values,
)
from ladle._formats.layouts import ArrayLayout, Member

_NAMES = [f"{mark}idx{axes}-ubyte" for mark in "-." for axes in (1, 2, 3, 4)]
SUFFIXES = tuple(name + gz for name in _NAMES for gz in ("", ".gz"))
LISTING = ListingRules(SUFFIXES)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def sniff(file: DataFile) -> bool:
    head = gzipped.plain_head(file)
    if (array := _parse(head)) is None:
        return file.claims(SUFFIXES)
    # Raw values can begin with such a short signature by chance, but then the size disagrees.
    is_named = re.search(r"idx\d|ubyte|\.idx$", os.path.basename(file.path).lower()) is not None
    fits = array.offset + array.nbytes == file.size
    return fits or is_named or head is not file.head or not file.may_be_raw


def describe(file: DataFile) -> Members:
    if (array := _parse(gzipped.plain_head(file))) is None:
        raise damaged(file.path, "idx", "it has no valid header")
    with gzipped.contents(file) as (source, _, start, size):
        npy.refuse_short(array, size, file.path, "its header")
        if size != array.offset + array.nbytes:
            raise damaged(file.path, "idx", "it is longer than its header says")
        array = ArrayLayout(array.dtype, array.shape, start + array.offset, source=source)
    return {None: Member([array])}


def verify(file: DataFile, members: Members) -> Values:
    array = _parse(gzipped.plain_head(file))
    assert array is not None
    with gzipped.plain_stream(file.stream, file.path) as stream:
        stream.seek(array.offset)
        yield from ((None, values) for values in read_values(stream, array, file.path))


def _parse(head: bytes) -> ArrayLayout | None:
    if len(head) < 8 or head[:2] != b"\0\0" or head[2] not in _DTYPES or not head[3]:
        return None
    dtype, axes = np.dtype(_DTYPES[head[2]]), head[3]
    try:
        shape = checked_shape(struct.unpack_from(f">{axes}I", head, 4), dtype)
    except (ValueError, struct.error):
        return None
    return ArrayLayout(dtype, shape, 4 + 4 * axes)
