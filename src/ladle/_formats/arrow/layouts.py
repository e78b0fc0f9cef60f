"""Turns pyarrow's arrays into layouts, by where their buffers are. It copies no values."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ladle._arrays import Array, DType, Shape
from ladle._errors import DataError
from ladle._formats.arrow import records
from ladle._formats.arrow.decimals import FLOAT, DecimalToFloat
from ladle._formats.arrow.features import with_meanings
from ladle._formats.arrow.kinds import dtype_of, is_list, is_records, is_string, without_views
from ladle._formats.format import Contents, Members, Unsupported, Values, usable
from ladle._formats.layouts import (
    ANY_LENGTH,
    BYTE,
    ArrayLayout,
    BitLayout,
    DictionaryLayout,
    Layout,
    ListLayout,
    MappedLayout,
    Member,
    NullableLayout,
    NullLayout,
    ObjectLayout,
    ObjectListLayout,
    StringLayout,
    StringViews,
)

_NOTHING = np.zeros(8, BYTE)  # the source of empty arrays
_INT32, _INT64 = np.dtype("<i4"), np.dtype("<i8")
_OFFSETS: dict[str, DType] = {
    "string": _INT32,
    "binary": _INT32,
    "large_string": _INT64,
    "large_binary": _INT64,
}
_VIEWS = ("string_view", "binary_view")

# By field name. A string says what the field is, if ladle cannot serve it.
_Found = Iterator[tuple[str, Layout | str]]
_RowOf = Callable[[int], int]  # from a position in an array to its row in the file


class NotInPlace(Exception):
    """pyarrow had to copy a buffer, to decompress it or to change its byte order."""


class Memory:
    """`whole` maps the file with these contents. Without them, buffers are served from memory.

    The children of a list of structs are described only if they are `named`.
    """

    def __init__(
        self, whole: Any = None, contents: Contents | None = None, *, named: Collection[str] = ()
    ) -> None:
        self.named = named
        self._first: int = whole.address if contents else 0
        self._size: int = whole.size if contents else 0
        self.contents = contents
        self.dictionaries: dict[Any, tuple[Any, list[tuple[str, Layout | str]]]] = {}

    def has(self, buffer: Any) -> bool:
        return bool(0 <= buffer.address - self._first <= self._size - buffer.size)

    def array(self, buffer: Any, dtype: DType, shape: Shape, first: int = 0) -> ArrayLayout:
        if not (size := math.prod(shape) * dtype.itemsize):
            return ArrayLayout(dtype, shape, 0, source=_NOTHING)
        if buffer is None or first * dtype.itemsize + size > buffer.size:
            raise ValueError("a buffer is too short")
        if self.contents is None:
            return ArrayLayout(
                dtype, shape, first * dtype.itemsize, source=np.frombuffer(buffer, BYTE)
            )
        if not self.has(buffer):
            raise NotInPlace
        offset = buffer.address - self._first + first * dtype.itemsize
        return ArrayLayout(dtype, shape, offset, source=self.contents.source)

    def read(self, array: ArrayLayout) -> Array:
        if isinstance(array.source, np.ndarray) or self.contents is None:
            return np.frombuffer(array.source, array.dtype, array.rows, array.offset)
        self.contents.stream.seek(array.offset)
        return np.frombuffer(self.contents.stream.read(array.nbytes), array.dtype)


def members_of(path: str, batches: Iterable[Any], memory: Memory) -> Members:
    columns: dict[str, list[Layout]] = {}
    errors, row = Members(), 0
    for number, batch in enumerate(batches):
        batch.validate()  # sizes only. On a wrong one, pyarrow may abort the process.
        found = [
            one
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
            for one in _layouts(name, column, memory, row.__add__)
        ]
        for name, layout in found:
            parts = columns.setdefault(name, [])
            if isinstance(layout, str):
                errors[name] = Unsupported.member(path, name, layout)
            elif len(parts) <= number:
                parts.append(layout)
            elif name not in errors:
                errors[name] = named_twice(path, name)
        row, schema = row + batch.num_rows, batch.schema
    for name, parts in columns.items():
        if name not in errors and _varies_inside(parts):
            what = "made of inner lists that differ in length"
            errors[name] = Unsupported.member(path, name, what)
    members: Members = {name: errors.get(name, Member(parts)) for name, parts in columns.items()}
    return with_meanings(path, members, schema) if columns else members


def named_twice(path: str, name: str) -> DataError:
    return DataError(f"{path} has two columns named {name!r}. Rename one.")


def _varies_inside(parts: list[Any]) -> bool:
    """Only a row's first axis can be padded."""
    is_inside = False
    while isinstance(parts[0], ListLayout | NullableLayout | DictionaryLayout):
        if is_inside and isinstance(parts[0], ListLayout):
            lengths = {part.length for part in parts} - {ANY_LENGTH}
            if None in lengths or len(lengths) > 1:
                return True
        is_inside |= not isinstance(parts[0], NullableLayout)
        parts = [part.values for part in parts]
    return False


def _layouts(
    name: str, array: Any, memory: Memory, row_of: _RowOf, parent_mask: Array | None = None
) -> _Found:
    """One layout, or one for each child of a struct. A mask is False for null rows."""
    shape, is_bool8 = None, False
    while isinstance(array, pa.ExtensionArray):
        if isinstance(array.type, pa.FixedShapeTensorType):
            if (order := list(array.type.permutation or ())) != sorted(order):
                yield name, "a tensor with permuted axes"
                return
            shape = tuple(array.type.shape)
        array, is_bool8 = array.storage, array.type.extension_name == "arrow.bool8"
    if pa.types.is_null(array.type):
        yield name, NullLayout(len(array))
        return
    rows, valid, mask = len(array), _validity(array, memory), None
    if valid:
        flags = np.unpackbits(memory.read(valid.data), bitorder="little").view(bool)
        mask = flags[valid.first_bit :][:rows]
    first_null = 0 if mask is None else row_of(int(mask.argmin()))
    if is_records(array.type):
        yield name, _records(array, memory)
        if not any(one.startswith(f"{name}/") for one in memory.named):
            return
    if parent_mask is not None:
        mask = parent_mask if mask is None else mask & parent_mask
    for field, layout in _values(name, array, memory, row_of, mask, shape):
        if is_bool8 and isinstance(layout, ArrayLayout):
            layout = dataclasses.replace(layout, cast=np.dtype(bool))
        if not isinstance(layout, str):
            layout = NullableLayout(rows, layout, valid, first_null)
        yield field, layout


def _validity(array: Any, memory: Memory) -> BitLayout | None:
    bits = array.buffers()[0] if array.null_count else None
    return None if bits is None else _bits(bits, array, memory)


def _bits(buffer: Any, array: Any, memory: Memory) -> BitLayout:
    first, bit = divmod(array.offset, 8)
    return BitLayout(
        len(array), memory.array(buffer, BYTE, (-(-(bit + len(array)) // 8),), first), bit
    )


def _values(
    name: str, array: Any, memory: Memory, row_of: _RowOf, mask: Array | None, shape: Shape | None
) -> _Found:
    kind, rows = array.type, len(array)
    if isinstance(kind, pa.StructType):
        for number, child in enumerate(kind):
            yield from _layouts(f"{name}/{child.name}", array.field(number), memory, row_of, mask)
    elif isinstance(kind, pa.FixedSizeListType):
        size = kind.list_size
        values = _sliced(array.values, array.offset * size, (array.offset + rows) * size)
        inner_mask = None if mask is None else mask.repeat(size)
        for field, inner in _layouts(
            name, values, memory, lambda at: row_of(at // size), inner_mask
        ):
            if _are_objects(inner):
                continue
            if not isinstance(inner, str):
                inner = ListLayout.fixed(inner, rows, (size,) if shape is None else shape)
            yield field, inner
    elif is_list(kind):
        yield from _list(name, array, memory, row_of, mask)
    elif isinstance(kind, pa.DictionaryType):
        yield from _dictionary(name, array, memory)
    else:
        yield name, _flat(array, memory) or f"of the Arrow type {kind!s:.60}"


def _sliced(values: Any, first: int, end: int) -> Any:
    """A slice of lists still has the values of all of them, whose nulls and lengths are not its."""
    if len(values) < end:
        raise ValueError("a list has too few values")
    return values if end - first == len(values) else values.slice(first, end - first)


def _flat(array: Any, memory: Memory) -> Layout | None:
    kind, name, rows = array.type, str(array.type), len(array)
    if name in _VIEWS and memory.contents is None:
        return _flat(without_views(array), memory)
    buffers = array.buffers()
    if name == "bool":
        return _bits(buffers[1], array, memory)
    if name in _OFFSETS:
        size = buffers[2].size if buffers[2] else 0
        bounds = _offsets(array, _OFFSETS[name], memory).as_bounds()
        return StringLayout(
            rows, bounds, memory.array(buffers[2], BYTE, (size,)), "string" in name, size
        )
    if name in _VIEWS:
        assert memory.contents is not None
        views = memory.array(buffers[1], _INT32, (rows, 4), 4 * array.offset)
        data = [memory.array(one, BYTE, (one.size if one else 0,)) for one in buffers[2:]]
        places = np.array([(one.offset, one.rows) for one in data], np.int64).reshape(-1, 2)
        source, _, start, size = memory.contents
        whole, total = ArrayLayout(BYTE, (start + size,), 0, source=source), int(places[:, 1].sum())
        return StringLayout(rows, StringViews(rows, views, places), whole, "string" in name, total)
    if (dtype := dtype_of(kind)) is None:
        return None
    layout = memory.array(buffers[1], dtype, (rows,), array.offset)
    if pa.types.is_decimal(kind):
        return MappedLayout(layout, FLOAT, DecimalToFloat(kind.scale))
    if pa.types.is_date32(kind):
        return dataclasses.replace(layout, cast=np.dtype("M8[D]"))
    return layout


def _offsets(array: Any, dtype: DType, memory: Memory) -> ArrayLayout:
    if not len(array):  # its buffer may be empty
        return ArrayLayout(dtype, (1,), 0, source=_NOTHING)
    return memory.array(array.buffers()[1], dtype, (len(array) + 1,), array.offset)


def _list(name: str, array: Any, memory: Memory, row_of: _RowOf, mask: Array | None) -> _Found:
    stored = _offsets(array, _INT64 if isinstance(array.type, pa.LargeListType) else _INT32, memory)
    offsets, values = memory.read(stored), array.values
    lengths = np.diff(offsets)
    if offsets[0] < 0 or offsets[-1] > len(values) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"the offsets of {name!r} decrease, or point outside its values")
    if memory.contents is None:  # writers do the same for a file
        values = _sliced(values, int(offsets[0]), int(offsets[-1]))
        if offsets[0]:
            stored = ArrayLayout.in_memory(offsets := offsets - offsets[0])
    real = lengths if mask is None else lengths[mask]
    length: int | None = ANY_LENGTH
    if len(real):
        length = int(real[0]) if real.min() == real.max() else None
    first = int(offsets[0]) if (lengths == length).all() else None
    total = int(offsets[-1] - offsets[0]) if len(real) else 0

    def outer_row(at: int) -> int:
        return row_of(int(np.searchsorted(offsets, at, "right")) - 1)

    for field, inner in _layouts(name, values, memory, outer_row):
        if _are_objects(inner):
            continue
        if not isinstance(inner, str):
            inner = ListLayout(len(array), stored.as_bounds(), inner, total, length, first)
        yield field, inner


def _dictionary(name: str, array: Any, memory: Memory) -> _Found:
    """Batches mostly share their dictionary, and then share its layout too."""
    values = array.dictionary
    buffers = [one for one in values.buffers() if one is not None]
    key = name, len(values), values.offset, tuple(one.address for one in buffers)
    if key not in memory.dictionaries:
        # pyarrow joins a dictionary that comes in several parts, so it is no longer in the file.
        inner = memory if all(map(memory.has, buffers)) else Memory()
        memory.dictionaries[key] = values, list(_layouts(name, values, inner, lambda at: 0))
    dtype = dtype_of(array.type.index_type)
    assert dtype is not None
    codes = memory.array(array.buffers()[1], dtype, (len(array),), array.offset)
    for field, found in memory.dictionaries[key][1]:
        if _are_objects(found):
            found = "a dictionary of lists of structs"
        yield field, found if isinstance(found, str) else DictionaryLayout(len(array), codes, found)


def _are_objects(layout: Layout | str) -> bool:
    """Within another list, a list of structs is no field of its own."""
    return isinstance(layout, NullableLayout) and isinstance(layout.values, ObjectListLayout)


class _NoObjects(Exception):
    """Its argument is the type that has no Python objects here."""


def _records(array: Any, memory: Memory) -> Layout | str:
    try:
        return _objects(array, memory)
    except _NoObjects as error:
        return f"a list of structs that holds the Arrow type {error!s:.60}"


def _objects(array: Any, memory: Memory) -> Layout:
    if pa.types.is_null(array.type):
        return NullLayout(len(array))
    return NullableLayout(len(array), _valid_objects(array, memory), _validity(array, memory))


def _valid_objects(array: Any, memory: Memory) -> Layout:
    own_kind, array = array.type, getattr(array, "storage", array)
    kind, rows = array.type, len(array)
    if pa.types.is_struct(kind) and kind.num_fields:
        inputs = tuple(_objects(array.field(n), memory) for n in range(kind.num_fields))
        return ObjectLayout(rows, inputs, records.Dicts(tuple(child.name for child in kind)))
    if pa.types.is_fixed_size_list(kind):
        offsets = ArrayLayout.in_memory((array.offset + np.arange(rows + 1)) * kind.list_size)
        return ObjectListLayout(rows, offsets.as_bounds(), _objects(array.values, memory))
    if pa.types.is_map(kind):
        inputs = _objects(array.keys, memory), _objects(array.items, memory)
        entries = ObjectLayout(len(array.keys), inputs, records.pairs)
        return ObjectListLayout(rows, _offsets(array, _INT32, memory).as_bounds(), entries)
    if is_list(kind):
        offsets = _offsets(array, _INT64 if pa.types.is_large_list(kind) else _INT32, memory)
        return ObjectListLayout(rows, offsets.as_bounds(), _objects(array.values, memory))
    if pa.types.is_dictionary(kind) and is_string(kind.value_type):
        ((_, found),) = _dictionary("", array, memory)
        assert not isinstance(found, str)
        return found
    if pa.types.is_boolean(kind):
        return ObjectLayout(rows, (_bits(array.buffers()[1], array, memory),), records.booleans)
    if is_string(kind) and (strings := _flat(array, memory)):
        return strings
    if dtype_of(kind) is None and not pa.types.is_time(kind):
        raise _NoObjects(kind)
    stored = memory.array(
        array.buffers()[1], np.dtype(f"V{kind.byte_width}"), (rows,), array.offset
    )
    return ObjectLayout(rows, (stored,), records.Scalars(own_kind))


def verified(batch: Any, members: Members) -> Values:
    batch.validate(full=True)
    wanted = usable(members)
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        yield from (one for one in numbers(name, column) if one[0] in wanted)


def numbers(name: str, array: Any) -> Values:
    """The numbers in an array, without its nulls."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        yield from numbers(name, array.storage)
    elif isinstance(kind, pa.StructType):
        for child, values in zip(kind, array.flatten(), strict=True):
            yield from numbers(f"{name}/{child.name}", values)
    elif is_list(kind):
        yield from numbers(name, array.flatten())
    elif isinstance(kind, pa.DictionaryType) and dtype_of(kind.value_type):
        yield from numbers(name, array.dictionary_decode())
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        yield name, array.drop_null().to_numpy()
