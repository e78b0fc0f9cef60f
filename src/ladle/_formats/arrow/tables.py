"""Describes the columns of Parquet and compressed Arrow files, with as little decoding as it can.

A chunk is a row group or a record batch. Whether all of a column's lists have one length is told
from its first rows and each chunk's number of values. Decoding checks it again.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ladle._arrays import DType, Index
from ladle._errors import DataError
from ladle._formats.arrow import records
from ladle._formats.arrow.features import with_meanings
from ladle._formats.arrow.kinds import leaves_of
from ladle._formats.arrow.layouts import Memory, members_of, named_twice
from ladle._formats.chunks import MAX_CHUNK_BYTES, decoding, too_large
from ladle._formats.format import Members, Unsupported, usable
from ladle._formats.layouts import (
    ANY_LENGTH,
    ArrayLayout,
    BitLayout,
    ChunkedLayout,
    Decoder,
    Layout,
    ListLayout,
    MappedLayout,
    Member,
    NullLayout,
    ObjectLayout,
    ObjectListLayout,
    StringLayout,
)

_SMALL_BYTES = 2**20  # a column this small is decoded whole
_MINOR_RATIO = 8
_PICKLED_VALUE_BYTES = 12
_VALUE_LAYOUTS = (ArrayLayout, BitLayout, StringLayout, MappedLayout, NullLayout, ObjectListLayout)


class Leaf(NamedTuple):
    """For each chunk, what the metadata says about one column of plain values."""

    values: Index  # an empty or null list may count as one
    nulls: Index  # 0 if it is unknown
    nbytes: Index  # roughly, before compression


class Text(NamedTuple):
    """What a look at the values tells of a leaf of strings."""

    nbytes: int = 0  # with each value at its full length
    has_repeats: bool = False  # it is decoded as a dictionary and its codes


class TableColumn(Protocol):
    """One column of the schema. Its leaves are numbered from 0."""

    field: Any
    leaves: list[Leaf]

    def read(self, chunk: int | None) -> Any:
        """A chunk as a table, or with None the first rows."""

    def text(self, leaf: int) -> Text: ...

    def decoder(self, path: str, leaves: Sequence[int], has_repeats: bool) -> Decoder:
        """For the field at `path` within the column, which is stored in these leaves."""

    def with_shortcuts(self, leaf: int, layout: ChunkedLayout) -> ChunkedLayout:
        """With its pages if they can be read in place, and a faster decoder if there is one."""
        return layout


def table_members(
    path: str, schema: Any, starts: Index, columns: Iterable[TableColumn], named: Collection[str]
) -> Members:
    members: Members = {}
    # The key of a dict may also be just a new name for a file's only field.
    names = {name for field in schema for name, _ in leaves_of(field.name, field.type)}
    table = _Table(path, starts, named, is_picked=not names.isdisjoint(named))
    for column in columns:
        for name, found in _column_members(table, column):
            members[name] = named_twice(path, name) if name in members else found
    return with_meanings(path, _with_minor_columns(table, members), schema)


def _with_minor_columns(table: "_Table", members: Members) -> Members:
    """Marks the compressed columns, if they are a small part of a file that is read in place."""
    found = {name: _chunks_of(one.layouts[0]) for name, one in usable(members).items()}
    chunked = {name: one for name, one in found.items() if one and table.wants(name)}
    in_place = sum(one.total for one in chunked.values() if one.pages)
    others = {name: one for name, one in chunked.items() if not one.pages}
    if not in_place or sum(one.total for one in others.values()) * _MINOR_RATIO > in_place:
        return members
    for name, member in usable(members).items():
        if name in others:
            (layout,), minor = member.layouts, others[name]._replace(is_minor=True)
            layout = layout._replace(inputs=(minor,)) if isinstance(layout, ObjectLayout) else minor
            members[name] = member._replace(layouts=[layout])
    return members


def _chunks_of(layout: Layout) -> ChunkedLayout | None:
    layout = layout.inputs[0] if isinstance(layout, ObjectLayout) else layout
    return layout if isinstance(layout, ChunkedLayout) else None


class _Table(NamedTuple):
    path: str
    starts: Index
    named: Collection[str]
    is_picked: bool  # only the named fields will be read

    def wants(self, name: str | None) -> bool:
        return not self.is_picked or name in self.named

    def members_of(self, batches: Sequence[Any]) -> Members:
        return members_of(self.path, batches, Memory(named=self.named))


def _column_members(table: _Table, column: TableColumn) -> Iterator[tuple[str, Member | DataError]]:
    empty = pa.RecordBatch.from_arrays([pa.nulls(0, column.field.type)], [column.field.name])
    for name, member in table.members_of([empty]).items():
        assert name is not None
        try:
            if isinstance(member, DataError):
                raise member
            yield name, Member([_layout(table, name, column, member.layouts[0])])
        except DataError as error:
            yield name, error


def _innermost(layout: Any) -> tuple[Layout, list[int | None]]:
    """The layout of the values, and the length of the lists at each level."""
    lengths = []
    while not isinstance(layout, _VALUE_LAYOUTS):
        if isinstance(layout, ListLayout):
            lengths.append(layout.length)
        layout = layout.values
    return layout, lengths


def _dtype(values: Layout) -> DType:
    if isinstance(values, ArrayLayout):
        return (values.cast or values.dtype).newbyteorder("=")
    if isinstance(values, MappedLayout):
        return values.dtype
    return np.dtype(bool if isinstance(values, BitLayout) else object)


def _own_leaves(name: str, column: TableColumn, are_records: bool) -> list[int]:
    names = [one for one, _ in leaves_of(column.field.name, column.field.type)]
    if are_records:
        return [number for number, one in enumerate(names) if one.startswith(f"{name}/")]
    return [names.index(name)] if name in names else list(range(len(names)))


def _layout(table: _Table, name: str, column: TableColumn, empty: Layout) -> Layout:
    values, lengths = _innermost(empty)
    rows, are_records = int(table.starts[-1]), isinstance(values, ObjectListLayout)
    if isinstance(values, NullLayout) and not lengths:
        return NullLayout(rows)
    numbers, dtype = _own_leaves(name, column, are_records), _dtype(values)
    leaf = column.leaves[numbers[0]]
    place, may_vary = f"{table.path}, member {name!r},", lengths[:1] == [ANY_LENGTH]
    sizes = np.maximum(leaf.values * float(dtype.itemsize), leaf.nbytes)
    if sizes.max(initial=0) > MAX_CHUNK_BYTES:
        raise too_large(place, int(sizes.max()))
    has_variable_lists = ANY_LENGTH in lengths
    if has_variable_lists and rows:
        with decoding(place, 0):
            lengths = _list_lengths(table, name, column, leaf, sizes, lengths)
    total, text = int(leaf.values.sum()) * dtype.itemsize, Text()
    if are_records:
        total = sum(_record_bytes(column, number) for number in numbers)
    elif dtype.hasobject:
        total += int(leaf.nbytes.sum())
    if isinstance(values, StringLayout) and rows:
        text = column.text(numbers[0])
    layout = ChunkedLayout(
        dtype,
        tuple(lengths),
        table.starts,
        total,
        column.decoder(name.removeprefix(column.field.name), numbers, text.has_repeats),
        is_nullable=True,
        may_vary=may_vary,
        with_nulls=[] if are_records else np.flatnonzero(leaf.nulls)[:1].tolist(),
        is_untyped=isinstance(values, NullLayout),
        is_bytes=isinstance(values, StringLayout) and not values.is_text,
        text_bytes=text.nbytes,
        has_repeats=text.has_repeats,
        is_canonical=not are_records,
        has_variable_lists=has_variable_lists,
    )
    if are_records:
        return ObjectLayout(rows, (layout,), records.unpickled)
    return column.with_shortcuts(numbers[0], layout) if table.wants(name) else layout


def _record_bytes(column: TableColumn, number: int) -> int:
    """About what one leaf adds to the pickled rows."""
    leaf = column.leaves[number]
    stored = max(int(leaf.nbytes.sum()), column.text(number).nbytes)
    return stored + int(leaf.values.sum()) * _PICKLED_VALUE_BYTES


def _list_lengths(
    table: _Table,
    name: str,
    column: TableColumn,
    leaf: Leaf,
    sizes: Any,
    lengths: list[int | None],
) -> list[int | None]:
    """None for a level at which they differ."""
    path, rows = table.path, np.diff(table.starts)

    def look_at(chunk: int | None) -> None:
        member = table.members_of(column.read(chunk).to_batches()).get(name, Member([]))
        if isinstance(member, DataError):
            raise member
        for layout in member.layouts:
            for level, length in enumerate(_innermost(layout)[1]):
                if length != ANY_LENGTH:
                    lengths[level] = length if lengths[level] in (ANY_LENGTH, length) else None
        if None in lengths[1:]:
            raise Unsupported.member(path, name, "made of inner lists that differ in length")

    is_small = sizes.sum() <= _SMALL_BYTES
    if not is_small:
        look_at(None)
    for chunk in range(len(rows)):
        if lengths == [None] or (None in lengths and ANY_LENGTH not in lengths and not is_small):
            break
        expected = int(rows[chunk]) * math.prod(one or 0 for one in lengths)
        # Parquet counts an empty list as one value, which is null.
        is_unclear = ANY_LENGTH in lengths or (expected == rows[chunk] and leaf.nulls[chunk])
        if is_small or is_unclear or leaf.values[chunk] != expected:
            look_at(chunk)
    return lengths
