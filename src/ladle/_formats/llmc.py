"""llm.c's token shards: a header of 256 int32 (magic, version, count), then the tokens."""

import struct

import numpy as np

from ladle._formats import foreign, npy
from ladle._formats.folders import ListingRules
from ladle._formats.format import DataFile, Members, damaged, stored_values
from ladle._formats.layouts import ArrayLayout, Member

LISTING = ListingRules()  # a folder's .bin files are listed as possible raw data
_HEADER_BYTES = 1024
_TOKENS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # by magic: the version, and the dtype
_OTHERS = {20240522: "evaluation set", 20240326: "model", 20240328: "tokenizer"}

verify = stored_values


def sniff(file: DataFile) -> bool:
    if len(file.head) < 12:
        return False
    magic, version = struct.unpack_from("<2I", file.head)
    # A raw table may begin with a date such as 20240520, but then not with so many zeros.
    has_header = not any(file.head[64:]) and 0 < version < 16
    return has_header and (magic in _TOKENS or magic in _OTHERS)


def describe(file: DataFile) -> Members:
    magic, version, count = struct.unpack_from("<3I", file.head)
    if magic in _OTHERS:
        foreign.refuse(file, f"an llm.c {_OTHERS[magic]}", "Open the token shards with a glob.")
    known, dtype = _TOKENS[magic]
    if version != known:
        raise damaged(file.path, "llm.c", f"its version is {version}, not {known}")
    if file.size < _HEADER_BYTES:
        raise damaged(file.path, "llm.c", "it is cut short inside its header")
    array = ArrayLayout(np.dtype(dtype), (count,), _HEADER_BYTES)
    npy.refuse_short(array, file.size, file.path, "its header")
    if file.size != array.offset + array.nbytes:
        raise damaged(file.path, "llm.c", f"it holds more than the {count:,} tokens that it lists")
    return {None: Member([array])}
