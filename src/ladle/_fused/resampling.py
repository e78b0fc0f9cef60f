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


class Scale(NamedTuple):
    height: int
    width: int
    is_nearest: bool = False
    is_mirrored: bool = False  # already, which decides between two equally near pixels


class Mirror:
    """Left to right."""


Move = Crop | Scale | Mirror


class Step:
    """One transform on one batch. Fields that share it get the same moves."""

    def __init__(
        self, name: object, moves: Callable[[int, Size], Sequence[Move]], crops: bool = False
    ) -> None:
        self._name, self._moves, self._crops = name, moves, crops
        self._sizes: dict[int, Size] = {}

    def moves(self, row: int, size: Size) -> Sequence[Move]:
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
        """By how much a JPEG may be decoded smaller with no loss of resolution, and how many of
        its lines are used, from the top."""
        moves, lines = self.moves, size[0]
        if moves and isinstance(crop := moves[0], Crop) and crop.is_inside(size):
            size, moves, lines = (crop.height, crop.width), moves[1:], crop.top + crop.height
        if not moves or isinstance(moves[0], Crop) or moves[0].is_nearest:
            return 1, lines
        ratio = min(size[0] // moves[0].height, size[1] // moves[0].width)
        return next(factor for factor in (8, 4, 2, 1) if factor <= max(ratio, 1)), lines

    def run(
        self,
        values: Array,
        size: Size | None = None,
        factor: int = 1,
        corner: Sequence[float] = (0, 0),
    ) -> Array:
        """`values` are (height, width, bands). They show an image of `size` from `corner` on, but
        `factor` times smaller."""
        moves = list(self.moves)
        if factor > 1 and size:
            crop = moves.pop(0) if isinstance(moves[0], Crop) else Crop(0, 0, *size)
            (top, left, height, width), scale = (one / factor for one in crop), moves.pop(0)
            top, left = top + corner[0], left + corner[1]
            rows = slice(int(top), math.ceil(top + height))
            columns = slice(int(left), math.ceil(left + width))
            box = top - rows.start, left - columns.start, height, width
            values = _resizing().bilinear(values[rows, columns], (scale.height, scale.width), box)
        for move in moves:
            if isinstance(move, Crop):
                values = _cropped(values, move)
            elif move.is_nearest:
                across = slice(None, None, -1 if move.is_mirrored else 1)
                values = _resizing().nearest(values[:, across], move[:2])[:, across]
            else:
                values = _resizing().bilinear(values, (move.height, move.width))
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


def _cropped(values: Array, crop: Crop) -> Array:
    top, left, height, width = crop
    part = values[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    if crop.is_inside(values.shape):
        return part
    out = np.zeros((height, width, values.shape[2]), values.dtype)
    out[max(-top, 0) :, max(-left, 0) :][: part.shape[0], : part.shape[1]] = part
    return out


class Resampling(NamedTuple):
    """The first stage of a field's FusedOps."""

    source: Field
    channels_last: bool
    steps: tuple[tuple[Step, bool], ...] = ()  # each, and whether it must not blend values
    rows: Index | None = None  # if this is for part of the batch, the rows in that part

    def plan(self, row: int, size: Size) -> Plan:
        moves, is_mirrored = list[Crop | Scale](), False
        for step, is_nearest in self.steps:
            for move in step.moves(row if self.rows is None else int(self.rows[row]), size):
                if isinstance(move, Mirror):
                    is_mirrored = not is_mirrored
                    continue
                if isinstance(move, Crop) and is_mirrored:
                    move = move._replace(left=size[1] - move.left - move.width)
                if isinstance(move, Scale):
                    move = move._replace(is_nearest=is_nearest, is_mirrored=is_mirrored)
                moves.append(move)
                size = move.height, move.width
        return Plan(moves, is_mirrored, size)

    def apply(self, values: Array, result: Field, allocate: Allocate, lengths: object) -> Array:
        out = allocate((len(values), *result.shape), result.dtype)
        axis = max(len(result.shape) - (3 if self.channels_last else 2), 0)
        for row, image in enumerate(values if out.size else ()):
            image, target = (
                np.moveaxis(one, (axis, axis + 1), (0, 1)) for one in (image, out[row])
            )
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
