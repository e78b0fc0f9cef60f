"""Tar shards, as WebDataset groups them: files that differ only in their suffix form one row."""

import dataclasses
import json
from typing import Any

import numpy as np

from ladle._errors import DataError
from ladle._formats import gzipped
from ladle._formats.folders import ListingRules
from ladle._formats.format import Contents, DataFile, Members, Values, usable
from ladle._formats.layouts import (
    BYTE,
    ArrayLayout,
    BitLayout,
    Layout,
    ListLayout,
    Member,
    NullableLayout,
    StringLayout,
)
from ladle._formats.tar import index as tar_index

SUFFIXES = (".tar", ".tar.gz", ".tgz")
LISTING = ListingRules(SUFFIXES)
_INT64 = np.dtype("<i8")


def sniff(file: DataFile) -> bool:
    head = gzipped.plain_head(file)
    has_signature = head[257:262] == b"ustar" and b"\0" in head  # and is not text with "mustard"
    # The oldest format has no signature, so it is known only by its name.
    return has_signature or file.claims(SUFFIXES)


def describe(file: DataFile) -> Members:
    with gzipped.contents(file) as data, file.opener.derived(tar_index.index_v2) as index:
        index.stream.seek(index.start + index.size - 8)
        size = int.from_bytes(index.stream.read(8), "little")
        index.stream.seek(index.start + index.size - 8 - size)
        summary = json.loads(index.stream.read(size))
    rows, members = summary["rows"], Members()
    for name, field in summary["fields"].items():
        if "error" in field:
            members[name] = DataError(f"{file.path}, member {field['error']}")
            continue
        valid = None
        if "valid" in field:
            valid = BitLayout(rows, _in_index(index, field["valid"], BYTE, (-(-rows // 8),)))
        values = _layout(field, rows, index, data)
        members[name] = Member([NullableLayout(rows, values, valid, field.get("first_null", 0))])
    return members


def verify(file: DataFile, members: Members) -> Values:
    wanted = usable(members)
    with gzipped.plain_stream(file.stream, file.path) as stream:
        for _, _, suffix, member in tar_index.members(stream, file.path):
            if suffix in wanted:
                try:
                    value = tar_index.decode(stream, suffix, member)
                except ValueError as error:
                    raise DataError(f"{file.path}, member {member.name!r}: {error}") from None
                if isinstance(value, np.ndarray):
                    yield suffix, value


def _in_index(index: Contents, offset: int, dtype: Any, shape: tuple[int, ...]) -> ArrayLayout:
    return ArrayLayout(dtype, shape, index.start + offset, source=index.source)


def _layout(field: dict[str, Any], rows: int, index: Contents, data: Contents) -> Layout:
    kind = field["kind"]
    if kind == "cls":
        return _in_index(index, field["at"], _INT64, (rows,))
    bounds = _in_index(index, field["at"], _INT64, (rows, 2))
    stored = (index if field["is_copied"] else data).as_bytes()
    if kind != "npy":
        return StringLayout(rows, bounds, stored, kind == "text", field["bytes"])
    dtype, shape = tar_index.dtype_from_text(field["dtype"]), tuple(field["shape"])
    array = None
    if field["stride"] is not None:
        offset, strides = stored.offset + field["first"], np.empty(shape, dtype).strides
        array = dataclasses.replace(
            stored,
            dtype=dtype,
            shape=(rows, *shape),
            offset=offset,
            strides=(field["stride"], *strides),
        )
    if not shape:  # single values are always copied into the index, evenly spaced
        assert array is not None
        return array
    length, item = shape[0] if field["is_uniform"] else None, (dtype, shape[1:])
    return ListLayout(rows, bounds, stored, field["values"], length, item=item, as_array=array)
