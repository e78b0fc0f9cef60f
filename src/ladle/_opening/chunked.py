"""Builds the column for a field's compressed chunks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ladle._columns.chunked import ChunkedArray, ChunkedColumn
from ladle._errors import DataError, argument
from ladle._fields import Field, RaggedField, common_field
from ladle._formats.format import DEFAULT_FIELD
from ladle._formats.layouts import ANY_LENGTH, NO_FILL, ChunkedLayout, Target
from ladle._opening.segments import disagreement

if TYPE_CHECKING:
    from ladle._opening.nested import NestedBuilder, Part


def chunked_column(builder: "NestedBuilder", parts: Sequence["Part"], unpack: Any) -> ChunkedColumn:
    name, padding = builder.name, builder.padding
    field = _field(builder, parts)
    fill = NO_FILL
    if any(part.layout.is_nullable for part in parts):
        padding.could_pad.add(name)
        fill = padding.null_fill(name, field.dtype)
    arrays = []
    for shard, file, layout, _, member, _ in parts:
        sources = {"": layout.source or file, **layout.files()}
        files = {key: (builder.file_number(one), one.size) for key, one in sources.items()}
        target = Target(f"{shard}, field {name!r},", field.dtype, field.shape, fill)
        with_nulls = layout.with_nulls if fill is NO_FILL else ()
        arrays.append(
            ChunkedArray(
                member or DEFAULT_FIELD,
                layout.starts,
                layout.decoder,
                target,
                layout.total,
                builder.files,
                files,
                with_nulls,
                layout.identity,
                layout.is_nullable,
            )
        )
    return ChunkedColumn(field, arrays, unpack)


def _field(builder: "NestedBuilder", parts: Sequence["Part"]) -> Field:
    parts = [part for part in parts if part.rows] or parts
    first: ChunkedLayout = parts[0].layout
    dtype, shape = first.dtype, list(first.row_shape)
    for part in parts[1:]:
        layout = part.layout
        common = common_field(Field(dtype, ()), Field(layout.dtype, ()))
        is_alike = common is not None and len(shape) == len(layout.row_shape)
        for axis, size in enumerate(layout.row_shape if is_alike else ()):
            if shape[axis] == ANY_LENGTH:
                shape[axis] = size
            elif size not in (ANY_LENGTH, shape[axis]):
                is_alike &= not axis and first.may_vary and layout.may_vary
                shape[axis] = None
        if common is None or not is_alike:
            theirs, ours = (Field(one.dtype, one.row_shape) for one in (layout, first))
            raise disagreement(builder.name, part.shard, theirs, parts[0].shard, ours, "")
        dtype = common.dtype
    sizes = tuple(0 if size in (ANY_LENGTH, None) else size for size in shape)
    rows = max(sum(part.rows for part in parts), 1)
    mean_bytes = -(-sum(part.layout.total for part in parts) // rows)
    if shape[:1] != [None]:
        return Field(dtype, sizes, _object_bytes=_object_bytes(dtype, mean_bytes, sizes))
    if not builder.padding.covers(builder.name):
        odd = next(p for p in parts if p.layout.row_shape[0] not in {first.row_shape[0]} - {None})
        raise DataError(
            f"The rows of {builder.name!r} differ in length ({odd.shard}). To pad each batch to "
            f"its longest row, pass {argument('pad_value', 0)}, or another value. To do without "
            f"that field, pass {argument('fields')}."
        )
    value = Field(dtype, sizes[1:], _object_bytes=_object_bytes(dtype, 0, ()))
    value_bytes = max(int(np.prod(sizes[1:])), 1) * dtype.itemsize * (1 + dtype.hasobject)
    field: RaggedField = builder.padding.field(builder.name, value, -(-mean_bytes // value_bytes))
    return field


def _object_bytes(dtype: Any, row_bytes: int, shape: tuple[int, ...]) -> int:
    """Decoded chunks hold Python's strings, each with a header of about 50 bytes."""
    return 50 + row_bytes // max(int(np.prod(shape)), 1) if dtype.hasobject else 0
