"""Built-in transforms that give images a size, with torchvision's meanings."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ladle._arguments import checked_int, field_names, height_and_width
from ladle._arrays import Batch, Index
from ladle._fields import Field
from ladle._fused.ops import FusedOps
from ladle._fused.resampling import BatchMoves, Crop, Move, Scale, Size, height_axis
from ladle._transforms.fusion import Extended, FieldNames, FieldOps, Place
from ladle._transforms.geometry import Geometric
from ladle._transforms.known import Known
from ladle._transforms.meanings import Meanings, PixelMeaning, has_word
from ladle._transforms.pairs import looks_like_mask_of

_ATTEMPTS = 10
_RESIZED_CROP_KEY = 0x5253_4352_4F50  # so that its numbers differ from other transforms'
_IMAGE_WORDS = {"image", "img", "photo", "picture", "frame", "scan", "pixel"}

Nearest = bool | str | Iterable[str] | None


class _Resizing(Geometric):
    _blends = True

    def __init__(
        self,
        field: FieldNames,
        channels_last: bool | None,
        nearest: Nearest,
        independent: bool = False,
        **shown: Any,
    ) -> None:
        self._is_all_nearest = nearest is True
        self._nearest = () if isinstance(nearest, bool | None) else field_names(nearest)
        super().__init__(field, channels_last, independent, **shown, nearest=nearest)
        if self._names is not None and (others := set(self._nearest) - set(self._names)):
            raise ValueError(f"nearest= names {others.pop()!r}, which field= does not list.")

    def _targets(self, fields: Mapping[str, Field]) -> Sequence[str]:
        if missing := [name for name in self._nearest if name not in fields]:
            raise ValueError(f"{self} needs a field {missing[0]!r}, but has only {list(fields)}.")
        if self._names is None and self._nearest:  # leaving out a mask would misalign it
            others = {name: one for name, one in fields.items() if name not in self._nearest}
            has_images = any(len(one.shape) > 1 for one in others.values())
            return [*(super()._targets(others) if has_images else ()), *self._nearest]
        return super()._targets(fields)

    def _settled(
        self, names: Sequence[str], fields: Mapping[str, Field], known: Known, values: Batch
    ) -> Meanings:
        targets = super()._settled(names, fields, known, values)
        if not self._blends:
            return targets
        # With nearest=, the user has said which are masks.
        is_told, meanings = self._shown["nearest"] is not None, known.meanings(fields) | targets
        for name, meaning in targets.items():
            images = () if is_told else known.pairs.aligned_with(name, fields)
            if name in self._nearest or (
                not has_word(name, _IMAGE_WORDS)
                and any(looks_like_mask_of(name, image, fields, meanings) for image in images)
            ):
                targets[name] = meaning._replace(is_mask=True)
        others = [name for name, meaning in targets.items() if not meaning.is_mask]
        unclear = [name for name in others if _may_be_mask(name, fields[name], targets[name])]
        if unclear and len(others) > 1 and not is_told:
            raise ValueError(
                f"{self} cannot tell whether the integers of {unclear[-1]!r} are classes, which "
                f"must not be blended. If so, write {self._with(nearest=unclear[-1])}, and if no "
                f"field is a mask, {self._with(nearest=False)}."
            )
        return targets

    def _follows_length(self, name: str, ops: FusedOps, meaning: PixelMeaning) -> bool:
        if ops.is_padded and not height_axis(ops.result, meaning.channels_last):
            raise ValueError(
                f"{self} would take the padding of {name!r} for data, since its rows differ in "
                "the length of an axis that it changes. Use RandomCrop, which follows each row's "
                "length."
            )
        return False

    def _resampled(
        self,
        field_ops: FieldOps,
        meanings: Meanings,
        step: BatchMoves,
        size: Size | Callable[[Size], Size],
    ) -> Extended:
        extended = {}
        for name, ops in field_ops.items():
            if ops.result.dtype.kind == "c":
                raise ValueError(f"{self} needs real numbers, but {name!r} is {ops.result.dtype}.")
            is_mask = self._is_all_nearest or meanings[name].is_mask
            extended[name] = ops.resampled(step, size, meanings[name].channels_last, is_mask)
        return extended


def _may_be_mask(name: str, field: Field, meaning: PixelMeaning) -> bool:
    if field.dtype.kind not in "iu" or meaning.is_decoded or has_word(name, _IMAGE_WORDS):
        return False
    return len(field.shape) < 3 or field.shape[-1 if meaning.channels_last else -3] != 3


class RandomResizedCrop(_Resizing):
    """Crops a random area with a random aspect ratio, and resizes it with antialiasing.

    >>> crop = ladle.transforms.RandomResizedCrop(4)
    >>> ladle.Loader(ladle.open(np.ones((6, 3, 8, 9))), 2, transform=crop)[0]["data"].shape
    (2, 3, 4, 4)

    Args:
        size: The side of the result, or its (height, width).
        scale: The least and the greatest fraction of the image's area.
        ratio: The least and the greatest width of the crop, over its height.
        field: Needed unless there is just one image field. Fields in a list get the same crop.
        channels_last: Rows are (height, width, channels).
        nearest: The fields that are masks, whose values are never blended.
        independent: Other fields need not line up with these, even if they have their size.
    """

    __module__ = "ladle.transforms"
    _random_kind = "resized crop"

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        field: FieldNames = None,
        *,
        channels_last: bool | None = None,
        nearest: Nearest = None,
        independent: bool = False,
    ) -> None:
        self._size = height_and_width("size", size, 1)
        self._scale, self._ratio = _checked_range("scale", scale), _checked_range("ratio", ratio)
        if not self._ratio[0]:
            raise ValueError(f"ratio must be above 0, not {ratio!r}.")
        super().__init__(
            field, channels_last, nearest, independent, size=size, scale=scale, ratio=ratio
        )

    def _extend(
        self, field_ops: FieldOps, seeds: Index | None, place: Place, meanings: Meanings
    ) -> Extended:
        draws = self._draws(seeds, place, _RESIZED_CROP_KEY, 2 * _ATTEMPTS + 2)
        areas = np.interp(draws[:, :_ATTEMPTS], (0, 1), self._scale).tolist()
        ratios = np.exp(np.interp(draws[:, _ATTEMPTS:-2], (0, 1), np.log(self._ratio))).tolist()
        corners = draws[:, -2:].tolist()

        def moves(row: int, size: Size) -> Sequence[Move]:
            return self._crop(size, areas[row], ratios[row], corners[row]), Scale(*self._size)

        return self._resampled(field_ops, meanings, BatchMoves(self, moves, crops=True), self._size)

    def _crop(
        self, size: Size, areas: list[float], ratios: list[float], corner: list[float]
    ) -> Crop:
        for area, ratio in zip(areas, ratios, strict=True):
            area *= size[0] * size[1]
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= size[0] and 0 < width <= size[1]:
                top, left = corner[0] * (size[0] - height + 1), corner[1] * (size[1] - width + 1)
                return Crop(int(top), int(left), height, width)
        # The largest central crop that has an allowed ratio.
        height = max(min(size[0], round(size[1] / self._ratio[0])), 1)
        width = max(min(size[1], round(size[0] * self._ratio[1])), 1)
        return Crop((size[0] - height) // 2, (size[1] - width) // 2, height, width)


class Resize(_Resizing):
    """Resizes each image, with an antialiased bilinear filter.

    >>> ladle.transforms.Resize(4)({"x": np.ones((2, 3, 8, 12))})["x"].shape
    (2, 3, 4, 6)

    Args:
        size: The length of the shorter side, which keeps the aspect ratio; or (height, width).
        field: Needed unless there is just one image field.
        channels_last: Rows are (height, width, channels).
        nearest: The fields that are masks, whose values are never blended.
    """

    __module__ = "ladle.transforms"

    def __init__(
        self,
        size: int | Sequence[int],
        field: FieldNames = None,
        *,
        channels_last: bool | None = None,
        nearest: Nearest = None,
    ) -> None:
        sides = list(size) if np.iterable(size) else [size]
        self._shorter = checked_int("size", sides[0], 1) if len(sides) == 1 else None
        self._size = height_and_width("size", self._shorter or size, 1)
        super().__init__(field, channels_last, nearest, size=size)

    def _size_of(self, size: Size) -> Size:
        if self._shorter is None:
            return self._size
        longer = int(self._shorter * max(size) / min(size))
        return (longer, self._shorter) if size[1] <= size[0] else (self._shorter, longer)

    def _extend(
        self, field_ops: FieldOps, seeds: Index | None, place: Place, meanings: Meanings
    ) -> Extended:
        step = BatchMoves(self, lambda row, size: [Scale(*self._size_of(size))])
        return self._resampled(
            field_ops, meanings, step, self._size_of if self._shorter else self._size
        )


class CenterCrop(_Resizing):
    """Crops the middle of each image. One that is too small is padded with zeros.

    >>> ladle.transforms.CenterCrop((1, 2))({"x": np.arange(12).reshape(1, 3, 4)})
    {'x': array([[[5, 6]]])}

    Args:
        size: The side of the crop, or its (height, width).
        field: Needed unless there is just one image field.
        channels_last: Rows are (height, width, channels).
    """

    __module__ = "ladle.transforms"
    _blends = False

    def __init__(
        self,
        size: int | Sequence[int],
        field: FieldNames = None,
        *,
        channels_last: bool | None = None,
    ) -> None:
        self._size = height_and_width("size", size, 1)
        super().__init__(field, channels_last, None, size=size)

    def _crop(self, size: Sequence[int]) -> Crop:
        spare = (side - wanted for side, wanted in zip(size, self._size, strict=True))
        top, left = (round(one / 2) if one >= 0 else -(-one // 2) for one in spare)
        return Crop(top, left, *self._size)

    def _extend(
        self, field_ops: FieldOps, seeds: Index | None, place: Place, meanings: Meanings
    ) -> Extended:
        step, extended = BatchMoves(self, lambda row, size: [self._crop(size)], crops=True), {}
        lasts = {name: meaning.channels_last for name, meaning in meanings.items()}
        is_unsized = any(ops.result.is_unsized for ops in field_ops.values())
        each = {name: ops.sides(lasts[name]) for name, ops in field_ops.items()}
        if not is_unsized and len(set(each.values())) > 1:
            raise ValueError(f"{self} needs fields of one height and width, not {each}.")
        for name, ops in field_ops.items():
            last = lasts[name]
            if is_unsized or seeds is None:
                extended[name] = ops.resampled(step, self._size, last, False)
                continue
            crop = self._crop(sides := each[name])
            top, left = np.full(len(seeds), crop.top), np.full(len(seeds), crop.left)
            extended[name] = ops.cropped(top, left, self._size, not crop.is_inside(sides), last)
        return extended


def _checked_range(name: str, given: Any) -> tuple[float, float]:
    pair = list(given) if np.iterable(given) else []
    if len(pair) != 2 or not all(isinstance(one, numbers.Real) for one in pair):
        raise TypeError(f"{name} must be two numbers, the least and the greatest, not {given!r}.")
    if not 0 <= pair[0] <= pair[1] < math.inf:
        raise ValueError(f"{name} must be two finite numbers from 0 up, in order, not {given!r}.")
    return float(pair[0]), float(pair[1])
