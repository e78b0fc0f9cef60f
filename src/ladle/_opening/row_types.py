"""The dtype and shape of each kind of layout's rows, so that shards can be compared."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ladle._columns.reconcile import RowType
from ladle._formats import layouts
from ladle._opening.offset_lists import OffsetLists
from ladle._opening.parts import HasRows, Part
from ladle._opening.segments import Segment


def row_type(part: Part[Any]) -> RowType:
    layout = part.layout
    if not part.is_one_row:
        return _of(layout)
    if isinstance(layout, layouts.MappedLayout):
        return _result(layout, row_type(dataclasses.replace(part, layout=layout.values)))
    return _of(layout)._replace(shape=layout.shape)


def _of(layout: HasRows) -> RowType:
    return _ROW_TYPES[type(layout)](layout)


def _segment(layout: Segment) -> RowType:
    return RowType(*layout.row_format.served())


def _array(layout: layouts.ArrayLayout) -> RowType:
    return RowType((layout.cast or layout.dtype).newbyteorder("="), layout.shape[1:])


def _bits(layout: layouts.BitLayout) -> RowType:
    return RowType(np.dtype(bool), ())


def _strings(layout: layouts.StringLayout) -> RowType:
    return RowType(np.dtype(object), (), is_bytes=not layout.is_text, is_text=layout.is_text)


def _lists(layout: layouts.ListLayout) -> RowType:
    if layout.item:
        dtype, shape = layout.item
        row = layout.length, *shape
        return RowType(dtype.newbyteorder("="), row, is_list=True, is_empty=layout.length == 0)
    value = _of(layout.values)
    return value._replace(
        shape=(layout.length, *value.shape),
        is_list=layout.bounds is not None,
        is_empty=not layout.values.rows,
    )


def _offset_lists(layout: OffsetLists) -> RowType:
    value = layout.values.field
    return RowType(value.dtype, (None, *value.shape), is_list=True)


def _nullable(layout: layouts.NullableLayout) -> RowType:
    return _of(layout.values)


def _dictionary(layout: layouts.DictionaryLayout) -> RowType:
    value = _of(layout.values)
    return value._replace(is_list=False, is_empty=False)


def _null(layout: layouts.NullLayout) -> RowType:
    return RowType(np.dtype(object), (), is_untyped=True)


def _objects(layout: layouts.ObjectLayout | layouts.ObjectListLayout) -> RowType:
    return RowType(np.dtype(object), ())


def _mapped(layout: layouts.MappedLayout) -> RowType:
    return _result(layout, _of(layout.values))


def _result(layout: layouts.MappedLayout, stored: RowType) -> RowType:
    shape = stored.shape[:-1] if layout.drops_axis else stored.shape
    return stored._replace(dtype=layout.dtype, shape=shape)


def _library(layout: layouts.LibraryLayout) -> RowType:
    return RowType(layout.dtype.newbyteorder("="), layout.shape[1:])


def _chunks(layout: layouts.ChunkedLayout) -> RowType:
    return RowType(
        layout.dtype,
        layout.row_shape,
        is_list=layout.may_vary,
        is_empty=layout.may_vary and layout.row_shape[0] in (0, layouts.ANY_LENGTH),
        is_untyped=layout.is_untyped,
        is_bytes=layout.is_bytes,
        is_text=layout.dtype.hasobject and not layout.is_bytes,
    )


def _parsed(layout: layouts.ParsedLayout) -> RowType:
    shape = layout.row_shape
    is_empty = shape[:1] in ((0,), (layouts.ANY_LENGTH,))
    return RowType(layout.dtype, shape, bool(shape), is_empty, is_untyped=layout.is_untyped)


def _sparse(layout: layouts.SparseLayout) -> RowType:
    return RowType(_of(layout.data).dtype, (layout.width,))


def _volume(layout: layouts.VolumeLayout) -> RowType:
    if layout.damage:
        return _null(layouts.NullLayout(1))
    return RowType(layout.served_dtype, layout.shape, is_volume=True)


_ROW_TYPES: dict[type, Callable[[Any], RowType]] = {
    Segment: _segment,
    OffsetLists: _offset_lists,
    layouts.ArrayLayout: _array,
    layouts.BitLayout: _bits,
    layouts.StringLayout: _strings,
    layouts.ListLayout: _lists,
    layouts.NullableLayout: _nullable,
    layouts.DictionaryLayout: _dictionary,
    layouts.NullLayout: _null,
    layouts.MappedLayout: _mapped,
    layouts.ObjectLayout: _objects,
    layouts.ObjectListLayout: _objects,
    layouts.LibraryLayout: _library,
    layouts.ChunkedLayout: _chunks,
    layouts.ParsedLayout: _parsed,
    layouts.SparseLayout: _sparse,
    layouts.VolumeLayout: _volume,
}
