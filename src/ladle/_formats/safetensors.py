"""safetensors: the length of a JSON header, the header, then the tensors' bytes."""

import json
from typing import Any

from ladle._dtypes import as_dtype
from ladle._errors import DataError, size_text
from ladle._formats.folders import ListingRules
from ladle._formats.format import (
    PARSE_ERRORS,
    DataFile,
    Members,
    Unsupported,
    checked_shape,
    damaged,
    stored_values,
)
from ladle._formats.layouts import ArrayLayout, Member

SUFFIXES = (".safetensors",)
LISTING = ListingRules(SUFFIXES)
_MAX_HEADER_BYTES = 100_000_000  # as in the format's own library
_NUMBERS = {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}
_DTYPES = _NUMBERS | {"BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8"}
_DTYPES |= {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_DTYPES |= {f"F8_{bits}": f"float8_{bits.lower()}" for bits in ("E5M2", "E4M3FNUZ", "E5M2FNUZ")}

verify = stored_values


def sniff(file: DataFile) -> bool:
    end = 8 + int.from_bytes(file.head[:8], "little")
    is_named = file.path.lower().endswith(SUFFIXES)
    if is_named or file.head[8:10] != b'{"' or end > file.size:
        return is_named
    file.stream.seek(end - 1)
    return file.stream.read(1) in (b"}", b" ")


def describe(file: DataFile) -> Members:
    start = 8 + int.from_bytes(file.head[:8], "little")
    try:
        if start > min(file.size, 8 + _MAX_HEADER_BYTES):
            raise ValueError(f"it claims a header of {size_text(start - 8)}")
        file.stream.seek(8)
        header = json.loads(file.stream.read(start - 8).decode(), object_pairs_hook=_unique)
        tensors = {name: entry for name, entry in header.items() if name != "__metadata__"}
        end = 0
        for first, last in sorted(entry["data_offsets"] for entry in tensors.values()):
            if type(first) is not int or type(last) is not int or not end == first <= last:
                raise ValueError("its tensors overlap or leave a gap")
            end = last
        if start + end != file.size:
            raise ValueError(f"it has {file.size:,} bytes, and its header says {start + end:,}")
        return {name: _member(file, name, entry, start) for name, entry in tensors.items()}
    except (*PARSE_ERRORS, AttributeError) as error:
        raise damaged(file.path, "safetensors", error) from None


def _member(file: DataFile, name: str, entry: Any, start: int) -> Member | DataError:
    if entry["dtype"] not in _DTYPES:
        return Unsupported.member(file.path, name, f"of the dtype {entry['dtype']!s:.20}")
    dtype, (first, last) = as_dtype(_DTYPES[entry["dtype"]]), entry["data_offsets"]
    array = ArrayLayout(dtype, checked_shape(entry["shape"], dtype), start + first)
    if array.nbytes != last - first:
        raise ValueError(f"the size of {name!r} does not match its shape")
    return Member([array])


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(keys := dict(pairs)) < len(pairs):
        raise ValueError("its header has a key twice")
    return keys
