"""Keeps a photo with an EXIF orientation aligned with the masks in its row.

A mask may have been drawn on the stored pixels or on the upright ones. The photo is served to match
it, since a mask that is an array has a fixed shape. Only a photo that is not stored upright has its
masks looked at.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ladle._arrays import Array, Index
from ladle._columns.column import Column, Input, ReadContext, input_column
from ladle._columns.sources import Readers
from ladle._columns.stored import StoredColumn
from ladle._errors import DataError, argument
from ladle._fields import Field
from ladle._fused.ops import FusedOps
from ladle._fused.resampling import Resampling, Size

if TYPE_CHECKING:  # it imports Pillow
    from ladle._formats.images import Header, Mode

_MASK_NAME = re.compile(
    r"(?<!attention_)mask(?!ed)|(?<![a-z])(seg|depth|trimap|matte|alpha|gt(?![a-z]))", re.IGNORECASE
)
_LABEL_NAME = re.compile("label|target|annotation", re.IGNORECASE)  # a mask, if it is an image
_MIN_SIDE = 8  # a shorter axis holds channels or coordinates


class EncodedImages(Column):
    """What this module needs of an ImageColumn."""

    mode: "Mode"

    def header(self, row: int, readers: Readers) -> "tuple[Header, bool]":
        """Also whether its orientation is applied."""
        raise NotImplementedError

    def turns_upright(self, row: int, readers: Readers, header: "Header") -> bool:
        raise NotImplementedError


class Photo(NamedTuple):
    place: str
    header: "Header"
    mode: "Mode"
    resized_to: Size | None  # by size=
    upright: bool | None  # as the user has said


class Partner(NamedTuple):
    """Another field's value in a photo's row, which may be a mask."""

    field: str
    is_mask: bool  # by its mode or name, and so whatever its size
    sizes: list[Size]  # as stored. An array may have its channels first or last.
    mode: "Mode | None" = None  # of an encoded image
    is_turned: bool | None = None  # None if it is stored upright, or does not say


def turns_upright(photo: Photo, partners: Iterator[Partner]) -> bool:
    if photo.mode == "mask":
        return photo.upright is not False
    masks = [one for one in partners if _is_mask_of(photo, one)]
    answers = {_is_drawn_upright(photo, mask): mask.field for mask in masks}
    if len(answers) > 1:
        raise DataError(
            f"{photo.place} has the EXIF orientation {photo.header.orientation}. Field "
            f"{answers[True]!r} matches it once it is turned upright, but field {answers[False]!r} "
            "matches it as it is stored. Save one of the two again, turned like the other."
        )
    return next(iter(answers), photo.upright is not False)


def _is_mask_of(photo: Photo, partner: Partner) -> bool:
    if partner.is_mask:
        return True
    if partner.mode in ("RGB", photo.mode):  # another photo, as in pairs of faces
        return False
    sizes = photo.header.stored_size, photo.header.upright_size, photo.resized_to
    return any(size in sizes for size in partner.sizes)


def _is_drawn_upright(photo: Photo, mask: Partner) -> bool:
    if mask.is_turned is not None:
        return mask.is_turned
    if photo.upright is not None:
        return photo.upright
    stored, upright = photo.header.stored_size, photo.header.upright_size
    # Upright masks may have been stretched to the stored size, so that they stack into one array.
    may_be_stretched = mask.mode is None and photo.resized_to == stored
    if stored == upright:
        cause = "the image has the same size either way"
    elif any(_is_proportional(size, upright) for size in mask.sizes):
        return True
    elif stored in mask.sizes and not may_be_stretched:
        return False
    else:
        cause = "the mask may have been resized"
    raise DataError(
        f"{photo.place} has the EXIF orientation {photo.header.orientation}, but its mask (field "
        f"{mask.field!r}) has none. Their sizes cannot tell whether the mask is turned too, since "
        f"{cause}. Where you open or decode the images, pass {argument('upright', True)} if the "
        "masks were drawn on them as a viewer or cv2.imread shows them, or "
        f"{argument('upright', False)} if on the stored pixels, as PIL.Image.open gives them."
    )


def _is_proportional(size: Size, other: Size) -> bool:
    """But for rounding, and with the same longer side."""
    if np.sign(size[0] - size[1]) != np.sign(other[0] - other[1]):
        return False
    return abs(size[0] * other[1] - size[1] * other[0]) < max(other)


class _Read:
    """One read of a MaskedImages. It reaches the ImageColumns inside through `Readers.held`."""

    def __init__(self, images: Column, partners: Mapping[str, Column], index: Index) -> None:
        self._images, self._partners, self._index = images, partners, index
        self._rows: dict[tuple[Column, int], list[int]] | None = None

    def partners_of(self, column: Column, row: int, readers: Readers) -> Iterator[Partner]:
        if self._rows is None:
            self._rows = {}
            for one in self._index.tolist():
                self._rows.setdefault(_stored_row(self._images, one), []).append(one)
        for joined_row in self._rows.get((column, row), ()):
            for name, partner in self._partners.items():
                yield _partner(name, partner, joined_row, readers)


def masks_beside(column: Column, row: int, readers: Readers) -> Iterator[Partner]:
    for read in readers.held.get(_Read, ()):
        yield from read.partners_of(column, row, readers)


def _partner(name: str, column: Column, row: int, readers: Readers) -> Partner:
    is_mask = column.field._is_mask or bool(_MASK_NAME.search(name))
    stored, row = _stored_row(column, row)
    if not isinstance(stored, EncodedImages):
        sizes = _sizes(stored.field)
        is_large = any(min(size) >= _MIN_SIDE for size in sizes)
        return Partner(name, column.field._is_mask or (is_mask and is_large), sizes)
    header, is_applied = stored.header(row, readers)
    is_turned = is_applied if header.orientation > 1 else None
    is_mask = is_mask or bool(_LABEL_NAME.search(name))
    return Partner(name, is_mask, [header.stored_size], stored.mode, is_turned)


def _sizes(field: Field) -> list[Size]:
    """Each pair of neighbouring axes. Variable-length rows, such as instances, have their last."""
    axes = field.shape[1:] if field._is_ragged else field.shape
    return list(itertools.pairwise(axes)) if field.dtype.kind not in "OSU" else []


class MaskedImages(Column):
    """The same images, which can look at other fields of their rows while they are read."""

    _inner: Column = input_column(0)

    def __init__(self, images: Column, partners: Mapping[str, Column], first_row: int) -> None:
        self.inputs, self._partners = [Input(images)], partners
        self.field, self.length = images.field, images.length
        if self.field._is_unsized:  # it has the size of its first image, which may now be turned
            context = ReadContext(np.array([first_row]))
            context.is_single_row = True
            self.field = dataclasses.replace(self.field, shape=self.read(context).shape[1:])

    def _context(self, context: ReadContext) -> ReadContext:
        inner, held = context.for_rows(context.index, context.seeds), context.readers.held
        reads = *held.get(_Read, ()), _Read(self._inner, self._partners, context.index)
        inner.readers = context.readers._replace(held={**held, _Read: reads})
        return inner

    def read(self, context: ReadContext) -> Array:
        if self.field == self._inner.field or context.is_single_row:
            return self._inner.read(self._context(context))
        ops = FusedOps(self.field, self.field, first=Resampling(self.field, False))
        values = self.read_fused(context, ops)
        assert values is not None
        return values

    def read_fused(self, context: ReadContext, ops: FusedOps) -> Array | None:
        return self._inner.read_fused(self._context(context), ops)


def with_masks(by_name: dict[str, Column], first_row: int = 0) -> dict[str, Column]:
    """The same columns, with those of photos aware of the others that may be their masks."""
    planes = {name: one for name, one in by_name.items() if _sizes(one.field)}
    if len(planes) < 2:
        return by_name
    masked: dict[str, Column] = {}
    for name, column in planes.items():
        if not column.field._is_mask and not _MASK_NAME.search(name) and _has_images(column):
            partners = {other: one for other, one in planes.items() if other != name}
            masked[name] = MaskedImages(column, partners, first_row)
    return by_name | masked


def served_size(column: Column, row: int) -> Size:
    """An image's height and width before any size=, from headers alone."""
    context = ReadContext(np.array([row]))
    context = column._context(context) if isinstance(column, MaskedImages) else context
    images, row = _stored_row(column, row)
    assert isinstance(images, EncodedImages)
    header, _ = images.header(row, context.readers)
    is_turned = header.orientation > 1 and images.turns_upright(row, context.readers, header)
    return header.upright_size if is_turned else header.stored_size


def _stored_row(column: Column, row: int) -> tuple[Column, int]:
    """Beneath all views and concatenations."""
    if not isinstance(column, EncodedImages | StoredColumn):
        for inner, link in column.inputs:
            if link.is_one_to_one and len(rows := link.first_rows(np.array([row]))[1]):
                return _stored_row(inner, int(rows[0]))
    return column, row


def _has_images(column: Column) -> bool:
    inputs = (inner for inner, link in column.inputs if link.is_one_to_one)
    return isinstance(column, EncodedImages) or any(map(_has_images, inputs))
