"""Crops, resizes and flips that are worked out for each image, from its own size."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Allocate, Array, Index
from ladle._fields import Field

Size = tuple[int, int]  # height, width

SIZE_ADVICE = (
    "Pass size=, or begin the loader's transforms with some that end in one size, such as "
    "RandomResizedCrop, or Resize and CenterCrop. To keep each size, give it only a collate_fn=."
)


class Crop(NamedTuple):
    """Whatever lies outside the image is zeros."""

    top: int
    left: int
    height: int
    width: int

    def is_inside(self, size: Sequence[int]) -> bool:
        return 0 <= self.top <= size[0] - self.height and 0 <= self.left <= size[1] - self.width

    def in_plan(self, size: Size, is_mirrored: bool, is_nearest: bool) -> "Crop":
        """The same part of an image of `size` whose mirroring is still to come."""
        return self._replace(left=size[1] - self.left - self.width) if is_mirrored else self

    def reduction(self, size: Size) -> int:
        return 1

    def apply(self, values: Array) -> Array:
        top, left, height, width = self
        part = values[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
        if self.is_inside(values.shape):
            return part
        out = np.zeros((height, width, values.shape[2]), values.dtype)
        from_corner = out[max(-top, 0) :, max(-left, 0) :]
        from_corner[: part.shape[0], : part.shape[1]] = part
        return out


class Scale(NamedTuple):
    height: int
    width: int
    is_nearest: bool = False
    is_mirrored: bool = False  # already, which decides between two equally near pixels

    def in_plan(self, size: Size, is_mirrored: bool, is_nearest: bool) -> "Scale":
        return Scale(self.height, self.width, is_nearest, is_mirrored)

    def reduction(self, size: Size) -> int:
        """By how much a JPEG of `size` may be decoded smaller, with no loss of resolution."""
        if self.is_nearest:
            return 1
        ratio = min(size[0] // self.height, size[1] // self.width)
        return next((factor for factor in (8, 4, 2) if factor <= ratio), 1)

    def apply(self, values: Array) -> Array:
        size = self.height, self.width
        if not self.is_nearest:
            return np.asarray(_resizing().bilinear(values, size))
        across = slice(None, None, -1 if self.is_mirrored else 1)
        return np.asarray(_resizing().nearest(values[:, across], size)[:, across])


class Mirror:
    """Left to right."""


Move = Crop | Scale | Mirror


class BatchMoves:
    """What one transform does to each image of a batch. Fields that share it get the same moves."""

    def __init__(
        self, name: object, moves: Callable[[int, Size], Sequence[Move]], *, crops: bool = False
    ) -> None:
        self._name, self._moves, self._crops = name, moves, crops
        self._sizes: dict[int, Size] = {}

    def of_row(self, row: int, size: Size) -> Sequence[Move]:
        """Raises ValueError, with the cause, for an image that it cannot be applied to."""
        if self._crops and (other := self._sizes.setdefault(row, size)) != size:
            raise ValueError(
                f"has height and width {size}, but another field of its row has {other}, so "
                f"{self._name} cannot treat them alike. Make the two the same size."
            )
        return self._moves(row, size)


class Plan(NamedTuple):
    """What is done to one image. The mirroring comes last."""

    moves: list[Crop | Scale]
    is_mirrored: bool
    size: Size  # of the result

    def needs(self, size: Size) -> tuple[int, int]:
        """The factor by which a JPEG may be decoded smaller, and how many of its lines are used."""
        crop, moves = self._first_crop(size)
        factor = moves[0].reduction((crop.height, crop.width)) if moves else 1
        return factor, crop.top + crop.height

    def _first_crop(self, size: Size) -> tuple[Crop, list[Crop | Scale]]:
        """The part of the image that is used, and the moves that follow."""
        first = self.moves[0] if self.moves else None
        if isinstance(first, Crop) and first.is_inside(size):
            return first, self.moves[1:]
        return Crop(0, 0, *size), self.moves

    def run(
        self,
        values: Array,
        size: Size | None = None,
        factor: int = 1,
        corner: Sequence[float] = (0, 0),
    ) -> Array:
        """`values` are (height, width, bands). They show an image of `size` from `corner` on, but
        `factor` times smaller."""
        moves = self.moves
        if factor > 1 and size:  # so a Scale comes first, or just after a Crop
            crop, moves = self._first_crop(size)
            scale, *moves = moves
            top, left = crop.top / factor + corner[0], crop.left / factor + corner[1]
            height, width = crop.height / factor, crop.width / factor
            rows = slice(int(top), math.ceil(top + height))
            columns = slice(int(left), math.ceil(left + width))
            box = top - rows.start, left - columns.start, height, width
            values = _resizing().bilinear(values[rows, columns], (scale.height, scale.width), box)
        for move in moves:
            values = move.apply(values)
        return _mirrored(values) if self.is_mirrored else values


def _resizing() -> Any:
    """Imported late, since crops and flips work without the images extra."""
    from ladle._fused import resizing

    return resizing


def _mirrored(values: Array) -> Array:
    """Moves whole pixels, which is many times faster than moving each value."""
    values = np.ascontiguousarray(values)
    pixels = values.view(f"V{values.shape[2] * values.itemsize}")
    return np.ascontiguousarray(pixels[:, ::-1]).view(values.dtype)


def height_axis(field: Field, channels_last: bool) -> int:
    """The width axis follows it. A 2-D row has no channel axis."""
    return max(len(field.shape) - (3 if channels_last else 2), 0)


class Resampling(NamedTuple):
    """The first stage of a field's FusedOps."""

    source: Field
    channels_last: bool
    transforms: tuple[tuple[BatchMoves, bool], ...] = ()  # each, and whether it must not blend
    rows: Index | None = None  # if this is for part of the batch, the rows in that part

    def plan(self, row: int, size: Size) -> Plan:
        moves, is_mirrored = list[Crop | Scale](), False
        if self.rows is not None:
            row = int(self.rows[row])
        for transform, is_nearest in self.transforms:
            for move in transform.of_row(row, size):
                if isinstance(move, Mirror):
                    is_mirrored = not is_mirrored
                else:
                    moves.append(move.in_plan(size, is_mirrored, is_nearest))
                    size = move.height, move.width
        return Plan(moves, is_mirrored, size)

    def apply(self, values: Array, result: Field, allocate: Allocate, lengths: object) -> Array:
        out = allocate((len(values), *result.shape), result.dtype)
        if not out.size:
            return out
        axis = height_axis(result, self.channels_last)
        for row, stored in enumerate(values):
            image = np.moveaxis(stored, (axis, axis + 1), (0, 1))
            target = np.moveaxis(out[row], (axis, axis + 1), (0, 1))
            try:
                plan = self.plan(row, (image.shape[0], image.shape[1]))
            except ValueError as error:
                raise ValueError(f"An image {error}") from None
            bands = image.reshape(*image.shape[:2], -1).astype(result.dtype, copy=False)
            if plan.size != target.shape[:2]:  # an array, joined with images of other sizes
                raise ValueError(
                    f"An image comes out as {plan.size}, not {target.shape[:2]}. {SIZE_ADVICE}"
                )
            target[...] = plan.run(bands).reshape(target.shape)
        return out
