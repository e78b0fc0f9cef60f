"""Built-in transforms that move pixels. Their randomness comes from each row's `_seed`."""

import numbers
from collections.abc import Sequence

import numpy as np

from ladle._arguments import checked_sides
from ladle._arrays import Array, Index
from ladle._columns.cropping import CroppedLengths, Cropping
from ladle._columns.fields import Field, RaggedField, length_name, pad_of
from ladle._columns.fused_ops import FusedOps
from ladle._columns.resampling import Crop, Mirror, Size, Step
from ladle._native.fallback import splitmix64
from ladle._order.epoch import SEED
from ladle._transforms.fusion import BuiltIn, Extended, FieldNames, FieldOps, Place

_TOP, _LEFT, _FLIP, _DRAWS = range(4)
_CROP_KEY = 0x4352_4F50  # for crops of one or three axes


class Geometric(BuiltIn):
    _min_axes = 2

    def _draw(self, seeds: Index | None, place: Place, which: int) -> Array:
        """A uniform number in [0, 1) for each row."""
        return _uniform(self._keys(seeds), np.atleast_1d(place * _DRAWS + which))

    def _draws(self, seeds: Index | None, place: Place, key: int, count: int) -> Array:
        """`count` such numbers for each row. Each key gives others."""
        keys = splitmix64(self._keys(seeds) ^ np.uint64(key), np.atleast_1d(place))
        return _uniform(keys[:, None], np.arange(count))

    def _keys(self, seeds: Index | None) -> Array:
        if seeds is None:
            raise ValueError(f"{self} needs a batch from a Loader, with its {SEED!r} key.")
        return seeds.astype(np.uint64)


def _uniform(keys: Array, positions: Index) -> Array:
    return np.asarray((splitmix64(keys, positions) >> np.uint64(11)) * 2.0**-53)


def _has_unsized(field_ops: FieldOps) -> bool:
    return any(ops.result._is_unsized for ops in field_ops.values())


class RandomCrop(Geometric):
    """Pads each image with zeros on every side, then crops it at a uniformly random position.

    A variable-length row is cropped within its own length, and `<field>_length` follows.

    >>> crop = ladle.transforms.RandomCrop(4, padding=1)
    >>> ladle.Loader(ladle.open(np.ones((6, 3, 8, 8))), 2, transform=crop)[0]["data"].shape
    (2, 3, 4, 4)

    Args:
        size: The side of the crop, or its (height, width). A tuple of one or three numbers crops
            a row's last one or three axes, as in audio, volumes and clips.
        padding: Number of pixels on each side, or one such number per cropped axis.
        field: Needed unless there is just one image field. Fields in a list get the same crop.
        channels_last: Rows are (height, width, channels).
    """

    __module__ = "ladle.transforms"
    _random_kind = "crop"

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] = 0,
        field: FieldNames = None,
        *,
        channels_last: bool | None = None,
    ) -> None:
        axes = len(size) if isinstance(size, Sequence | np.ndarray) and np.ndim(size) else 2
        if axes not in (1, 2, 3):
            raise ValueError(f"size must be one number, or a tuple of up to three, not {size!r}.")
        self._size = checked_sides("size", size, 1, axes)
        self._padding = checked_sides("padding", padding, 0, axes)
        self._min_axes = axes
        super().__init__(field, channels_last, size=size, padding=padding)

    def _first_axis(self, name: str, field: Field) -> int:
        axes = len(self._size)
        last = self._is_channels_last(name, field) if axes == 2 else bool(self._channels_last)
        return max(len(field.shape) - axes - last, 0)

    def _follows_length(self, name: str, ops: FusedOps) -> bool:
        return ops.is_padded and not self._first_axis(name, ops.result)

    def _extend(self, field_ops: FieldOps, seeds: Index | None, place: Place) -> Extended:
        targets = {name: ops for name, ops in field_ops.items() if ops.result.shape}
        following = [name for name, ops in targets.items() if self._follows_length(name, ops)]
        self._check_sides(targets, bool(following))
        if len(self._size) == 2:
            draws = np.column_stack([self._draw(seeds, place, which) for which in (_TOP, _LEFT)])
            if not following:
                return self._cropped_images(targets, draws)
        else:
            draws = self._draws(seeds, place, _CROP_KEY, len(self._size))
        extended, shared = Extended(), dict[str, Index]()
        for name, ops in targets.items():
            field, first = ops.result, self._first_axis(name, ops.result)
            pad = pad_of(field) if isinstance(field, RaggedField) else field._pad_value
            pad = pad if name in following else None
            crop = Cropping(field, first, self._size, self._padding, draws, pad, shared)
            shape = (*field.shape[:first], *self._size, *field.shape[first + len(self._size) :])
            extended[name] = ops.begun_with(crop, Field(field.dtype, shape))
            if name in following:
                lengths = field_ops[length_name(name)]
                cropped = CroppedLengths(lengths.result, crop)
                extended[length_name(name)] = lengths.begun_with(cropped, lengths.result)
        return extended

    def _check_sides(self, targets: FieldOps, follows_lengths: bool) -> None:
        sides = {
            name: ops.result.shape[self._first_axis(name, ops.result) :][: len(self._size)]
            for name, ops in targets.items()
        }
        fixed = {one[follows_lengths:] for one in sides.values()}
        if len(fixed) > 1:
            what = "height and width" if len(self._size) == 2 else "size"
            raise ValueError(f"{self} needs fields of one {what}, not {sides}.")
        for side, size, padding in zip(
            fixed.pop()[::-1], self._size[::-1], self._padding[::-1], strict=False
        ):
            if side + 2 * padding < size:
                raise ValueError(f"{self} is larger than its padded images, which are {sides}.")

    def _cropped_images(self, targets: FieldOps, draws: Array) -> Extended:
        size, padding = (self._size[0], self._size[1]), np.array(self._padding)
        last = {name: self._is_channels_last(name, ops.result) for name, ops in targets.items()}

        def corners(draws: Array, sides: Size) -> Index:
            if ((choices := sides + 2 * padding - size + 1) < 1).any():
                raise ValueError(
                    f"has height and width {sides}, too small for {self}. Put a Resize before it."
                )
            return np.asarray((draws * choices).astype(np.int64) - padding)

        if _has_unsized(targets):

            def moves(row: int, sides: Size) -> list[Crop]:
                top, left = corners(draws[row], sides).tolist()
                return [Crop(top, left, *size)]

            step = Step(self, moves, True)
            return {
                name: ops.resampled(step, size, last[name], False) for name, ops in targets.items()
            }
        name, first = next(iter(targets.items()))
        top, left = corners(draws, first.sides(last[name])).T
        pads = any(self._padding)
        return {
            name: ops.cropped(top, left, size, pads, last[name]) for name, ops in targets.items()
        }


class RandomFlip(Geometric):
    """Mirrors each image left to right, with probability `p`.

    >>> flip = ladle.transforms.RandomFlip(p=1)
    >>> ladle.Loader(ladle.open(np.array([[[1, 2, 3]]])), 1, transform=flip)[0]["data"]
    array([[[3, 2, 1]]])

    Args:
        field: Needed unless there is just one image field. Fields in a list are flipped together.
        channels_last: Rows are (height, width, channels).
    """

    __module__ = "ladle.transforms"
    _random_kind = "flip"

    def __init__(
        self, p: float = 0.5, field: FieldNames = None, *, channels_last: bool | None = None
    ) -> None:
        if not isinstance(p, numbers.Real):
            raise TypeError(f"p must be a number, not {p!r}.")
        self._p: float = float(p)
        if not 0 <= self._p <= 1:
            raise ValueError(f"p must be from 0 to 1, not {p!r}.")
        super().__init__(field, channels_last, p=p)

    def _extend(self, field_ops: FieldOps, seeds: Index | None, place: Place) -> Extended:
        which = self._draw(seeds, place, _FLIP) < self._p
        if _has_unsized(field_ops):
            step = Step(self, lambda row, size: [Mirror()] * int(which[row]))
            return {
                name: one.resampled(
                    step, lambda size: size, self._is_channels_last(name, one.result), False
                )
                for name, one in field_ops.items()
            }
        return {
            name: one.flipped(which, self._is_channels_last(name, one.result))
            for name, one in field_ops.items()
        }


class ChannelsFirst(BuiltIn):
    """Turns rows of (height, width, channels) into (channels, height, width).

    >>> ladle.transforms.ChannelsFirst()({"x": np.ones((2, 8, 12, 3))})["x"].shape
    (2, 3, 8, 12)

    Args:
        field: Needed unless there is just one image field.
    """

    __module__ = "ladle.transforms"
    _min_axes = 3

    def __init__(self, field: FieldNames = None) -> None:
        super().__init__(field)

    def _extend(self, field_ops: FieldOps, seeds: Index | None, place: Place) -> Extended:
        for name, ops in field_ops.items():
            if ops.result.shape[-3] in (1, 3, 4) and min(ops.result.shape[-2:]) >= 16:
                raise ValueError(
                    f"The rows of {name!r} are {ops.result.shape}, so their channels are first "
                    "already. Leave out ChannelsFirst."
                )
        return {name: ops.transposed() for name, ops in field_ops.items()}
