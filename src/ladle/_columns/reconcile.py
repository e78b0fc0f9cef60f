"""The rules for whether shards can be served together, for open, concat and mix alike."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Array, DType
from ladle._columns.alignment import Alignment
from ladle._errors import DataError, argument
from ladle._fields import Classes, Field, RaggedField, by_label, pad_of, values_field
from ladle._formats.layouts import ANY_LENGTH, Meaning
from ladle._grids import GridCheck
from ladle._promotion import is_promotable, promoted


class RowType(NamedTuple):
    """The rows of one shard's field."""

    dtype: DType
    # A size is None if the rows differ in it, and ANY_LENGTH if no row tells.
    shape: tuple[Any, ...]
    is_list: bool = False  # the first axis can be padded, if other shards have other lengths
    is_empty: bool = False  # its lists have no values at all
    is_unsized: bool = False  # images, which may differ in height and width
    is_volume: bool = False
    is_untyped: bool = False  # it has only nulls, and its shape only the axes of their lists
    is_bytes: bool = False  # its objects are bytes, as opposed to text
    is_text: bool = False  # neither is set for other objects, or if it is unknown
    is_packed: bool = False  # it has a fixed shape, which padding has filled up

    @property
    def is_ragged(self) -> bool:
        return self.shape[:1] == (None,)

    @property
    def has_values(self) -> bool:
        return not (self.is_empty or self.is_untyped)

    def __str__(self) -> str:
        return f"{self.dtype} {_known_sizes(self.shape)}"


class Reconciler:
    """Finds the field that holds the rows of all shards, or says which shard does not fit.

    A shard is named by anything that prints as its name.
    """

    def __init__(self, name: str, *, by_file: bool = False, are_offsets: bool = False) -> None:
        self._name, self._by_file, self.are_offsets = name, by_file, are_offsets
        self._type: RowType | None = None
        self._first: object = None  # the shard that the type is from
        self._dtypes: dict[DType, None] = {}  # of the shards that have values
        self._pads: dict[str, tuple[object, Array]] = {}  # each with the first shard that has it
        self._is_mask = self._has_images = self._pad_is_token = False
        self._rates: dict[int, object] = {}  # of audio, each with the first shard that has it
        self.first_ragged: object = None  # the shard with which the rows began to differ in length
        self.alignment, self.grids = Alignment(name), GridCheck(name)

    def add(self, shard: object, theirs: RowType, meaning: Meaning, rows: int) -> None:
        self.alignment.check_axis(shard, meaning.axis_names)  # which says more than the shapes
        if meaning.grid:
            self.grids.add(shard, meaning.grid)
        self._add_type(shard, theirs, meaning.pad, meaning.is_mask)
        self._pad_is_token |= meaning.pad_is_token
        if meaning.sample_rate:
            self._add_rate(shard, meaning.sample_rate)
        if theirs.has_values:
            classes = meaning.classes if theirs.dtype.kind in "iu" else None
            self.alignment.add(shard, rows, classes, meaning.axis_names)
        else:
            self.alignment.skip(rows)

    def add_field(self, shard: object, field: Field, rows: int = 0) -> None:
        """For a dataset that is open already, and so has its pad value."""
        self.alignment.check_axis(shard, field.axis_names)
        if field.grid:
            self.grids.add(shard, field.grid)
        self._has_images |= field.is_decoded
        if field.sample_rate:
            self._add_rate(shard, field.sample_rate)
        theirs = RowType(field.dtype, field.shape, field.is_ragged, is_unsized=field.is_unsized)
        theirs = theirs._replace(is_volume=field.is_volume)
        if field.is_untyped:
            is_list = field.shape[:1] in ((None,), (0,))
            theirs = theirs._replace(is_list=is_list, is_empty=bool(field.shape), is_untyped=True)
            self._add_type(shard, theirs, None, field.is_mask)
            self.alignment.skip(rows)
            return
        pad = pad_of(field) if isinstance(field, RaggedField) else field.pad_value
        self._add_type(shard, theirs, pad, field.is_mask)
        self._pad_is_token |= field.pad_is_token
        self.pad()
        self.alignment.add_field(shard, rows, field)

    def _add_rate(self, shard: object, theirs: int) -> None:
        self._rates.setdefault(theirs, shard)
        ours, first = next(iter(self._rates.items()))
        if theirs != ours:
            raise DataError(
                f"{shard} has {self._name!r} at {theirs:,} Hz, but {first} has it at {ours:,} Hz. "
                f"Open or decode both with {argument('rate', min(ours, theirs))}."
            )

    def _add_type(self, shard: object, theirs: RowType, pad: Array | None, is_mask: bool) -> None:
        self._is_mask |= is_mask
        if pad is not None and not theirs.is_list:
            theirs = theirs._replace(is_packed=True)
        if pad is not None:
            self._pads.setdefault(repr(pad.item()), (shard, pad))
        ours = self._type
        if theirs.has_values:
            self._dtypes[theirs.dtype] = None
        if theirs == ours:
            return
        if ours is None:
            self._type, self._first = theirs, shard
        elif _are_text_and_bytes(ours, theirs):
            one, other = ("text", "bytes") if theirs.is_text else ("bytes", "text")
            raise DataError(
                f"{shard} has {one} in field {self._name!r}, but {self._first} has {other}. Cast "
                "one to the other's type, or leave it out."
            )
        elif common := _common_type(ours, theirs, promotes=not self._has_images):
            self._type = common
            if theirs.has_values and (not ours.has_values or ours.dtype != common.dtype):
                self._first = shard
        else:
            raise self._disagreement(shard, theirs, ours)
        if self.first_ragged is None and self._type.is_ragged:
            self.first_ragged = shard

    @property
    def row_type(self) -> RowType:
        assert self._type is not None
        return self._type

    @property
    def promoted_dtypes(self) -> list[DType]:
        """Those of the shards whose values are cast to the field's."""
        return [one for one in self._dtypes if is_promotable(one) and one != self.row_type.dtype]

    def field(self) -> Field:
        """If the rows differ in length, its shape starts with None, and it has no pad value yet."""
        row_type = self.row_type
        field = Field(
            row_type.dtype,
            _known_sizes(row_type.shape),
            is_mask=self._is_mask,
            grid=self.grids.grid,
            pad_is_token=self._pad_is_token,
            sample_rate=next(iter(self._rates), None),
            is_unsized=row_type.is_unsized,
            is_volume=row_type.is_volume,
            pad_value=None if row_type.is_list else self.pad(),
            is_untyped=row_type.is_empty or (row_type.is_untyped and not row_type.shape),
        )
        return self.alignment.named(field)

    def pad(self) -> Array | None:
        """The pad value that the shards bring. Those that bring none accept any."""
        if not self._pads:
            return None
        dtype = self.row_type.dtype
        (first, ours), *others = self._pads.values()
        for shard, theirs in others:
            if repr(theirs.astype(dtype).item()) != repr(ours.astype(dtype).item()):
                advice = "Pack and save them with one pad_value."
                if self.row_type.is_list:
                    advice = f"Pass {argument('pad_value')} to choose one."
                raise DataError(
                    f"{shard} has {self._name!r} padded with {theirs}, but {first} has it padded "
                    f"with {ours}. {advice}"
                )
        return ours.astype(dtype)

    def _disagreement(self, shard: object, theirs: RowType, ours: RowType) -> DataError:
        advice = "Rows must agree in dtype and shape: convert it, or leave it out."
        if ours.is_list and theirs.is_list and ours.shape[1:] != theirs.shape[1:]:
            advice = "Only a row's first axis is padded: convert or transpose it, or leave it out."
        elif self._by_file and _differ_in_length(ours, theirs):
            advice = f"To pad each batch to its longest row, pass {argument('pad_value', 0)}."
        elif (ours.is_ragged and theirs.is_packed) or (theirs.is_ragged and ours.is_packed):
            advice = "Packs do not vary in length. Pack both, or neither."
        other = "an earlier array in it" if shard == self._first else self._first
        return DataError(
            f"{shard} has rows of {theirs} in field {self._name!r}, but {other} has {ours}. "
            f"{advice}"
        )


def fields_agree(one: Field, other: Field) -> bool:
    try:
        widest_field([one, other])
    except DataError:
        return False
    return True


def widest_field(fields: Sequence[Field]) -> Field:
    """The field of columns that are concatenated, once they are known to agree."""
    reconciler = Reconciler("")
    for number, field in enumerate(fields):
        reconciler.add_field(number, field)
    return common_field(reconciler, fields)


def common_field(reconciler: Reconciler, fields: Sequence[Field]) -> Field:
    """`reconciler` has been given these fields."""
    common = reconciler.field()
    if ragged := [one for one in fields if isinstance(one, RaggedField)]:
        first = next((one for one in ragged if not one.is_untyped), ragged[0])
        value = dataclasses.replace(values_field(common), object_bytes=first.object_bytes)
        field = RaggedField.of(value, pad_of(first).astype(value.dtype), first.mean_length)
        return dataclasses.replace(field, id_pad=first.id_pad)
    return dataclasses.replace(
        common,
        object_bytes=max(field.object_bytes for field in fields),
        is_decoded=any(field.is_decoded for field in fields),
        is_stretched=any(field.is_stretched for field in fields),
    )


def offsets_field(fields: Iterable[Field]) -> Field:
    """The field of offsets or codes, whose width writers pick shard by shard."""
    return widest_field(list(fields))


def common_classes(parts: Iterable[tuple[str, Classes | None]]) -> Classes | None:
    """For classes that no field carries, which cannot be aligned and so must mean the same."""
    known = [(part, classes) for part, classes in parts if classes is not None]
    if not known:
        return None
    first = known[0][1]
    if all(classes == first for _, classes in known):
        return first
    names: dict[int, str] = {}
    labels: dict[str, int] = {}
    for part, classes in known:
        for label, name in by_label(classes).items():
            if names.setdefault(label, name) != name or labels.setdefault(name, label) != label:
                raise DataError(
                    f"{part} gives the class {name!r} the label {label}, but what comes before it "
                    "numbers the classes otherwise. Give open_images the same classes= for all, or "
                    "encode the labels of each with one Vocab."
                )
    return list(names.values()) if all(isinstance(one, list) for _, one in known) else names


def _are_text_and_bytes(one: RowType, other: RowType) -> bool:
    differ = (one.is_text and other.is_bytes) or (one.is_bytes and other.is_text)
    return differ and one.has_values and other.has_values


def _common_type(one: RowType, other: RowType, *, promotes: bool) -> RowType | None:
    if other.is_untyped and len(other.shape) <= len(one.shape):
        other = _with_type_of(other, one)
    elif one.is_untyped:
        one = _with_type_of(one, other)
    elif other.is_empty:
        other = _with_values_of(other, one)
    elif one.is_empty:
        one = _with_values_of(one, other)
    dtype, shape = _common_dtype(one.dtype, other.dtype), _common_shape(one, other)
    if dtype is None and promotes:
        dtype = promoted(one.dtype, other.dtype)
    if dtype is None or shape is None:
        return None
    is_volume = one.is_volume or other.is_volume
    common = RowType(
        dtype,
        shape,
        is_list=(one.is_list and other.is_list) or _extends(one, other) or _extends(other, one),
        is_packed=one.is_packed or other.is_packed,
        is_empty=one.is_empty and other.is_empty,
        is_unsized=one.is_unsized or other.is_unsized or (is_volume and one.shape != other.shape),
        is_volume=is_volume,
        is_untyped=one.is_untyped and other.is_untyped,
        is_bytes=one.is_bytes and other.is_bytes,
        is_text=one.is_text and other.is_text,
    )
    return None if common.is_ragged and not common.is_list else common


def _extends(lists: RowType, fixed: RowType) -> bool:
    """Beside lists of any length, rows of a fixed shape are lists too."""
    return lists.is_ragged and lists.has_values and not (fixed.is_packed or fixed.is_unsized)


def _with_type_of(nulls: RowType, other: RowType) -> RowType:
    if not nulls.shape:
        return other
    shape = (*nulls.shape, *other.shape[len(nulls.shape) :])
    return _with_values(nulls, other)._replace(shape=shape)


def _with_values_of(empty: RowType, other: RowType) -> RowType:
    """np.save of an empty list gives float64, whatever the other rows hold."""
    if not other.shape:
        return empty
    shape = (empty.shape[0], *other.shape[1:])
    return _with_values(empty, other)._replace(shape=shape)


def _with_values(one: RowType, other: RowType) -> RowType:
    return one._replace(dtype=other.dtype, is_bytes=other.is_bytes, is_text=other.is_text)


def _common_dtype(one: DType, other: DType) -> DType | None:
    """They may differ only in the width of strings."""
    if one == other:
        return one
    if one.kind == other.kind and one.kind in "SU":
        return max(one, other, key=lambda dtype: dtype.itemsize)
    if not one.names or one.names != other.names:
        return None
    parts = []
    for name in one.names:
        part = _common_dtype(one[name].base, other[name].base)
        if part is None or one[name].shape != other[name].shape:
            return None
        parts.append((name, part, one[name].shape))
    return np.dtype(parts)


def _common_shape(one: RowType, other: RowType) -> tuple[Any, ...] | None:
    axes = len(one.shape)
    if len(other.shape) != axes:
        return None
    if one.is_volume or other.is_volume:
        is_same = one.shape == other.shape and not (one.is_unsized or other.is_unsized)
        return one.shape if is_same or (one.is_volume and other.is_volume) else None
    shape = list(one.shape)
    compared = axes - 2 if one.is_unsized or other.is_unsized else axes
    for axis in range(compared):
        ours, theirs = one.shape[axis], other.shape[axis]
        if ours == ANY_LENGTH:
            shape[axis] = theirs
        elif theirs not in (ours, ANY_LENGTH):
            if axis > 0:
                return None
            shape[axis] = None
    return tuple(shape)


def _known_sizes(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(0 if size == ANY_LENGTH else size for size in shape)


def _differ_in_length(one: RowType, other: RowType) -> bool:
    if not (one.shape and other.shape) or one.shape[0] == other.shape[0]:
        return False
    return one.shape[1:] == other.shape[1:] or 0 in (one.shape[0], other.shape[0])
