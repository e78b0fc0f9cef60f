"""Built-in transforms that move pixels. Their randomness comes from each row's `_seed`."""

import numbers
from collections.abc import Sequence

import numpy as np

from ladle._arguments import height_and_width
from ladle._arrays import Array, Index
from ladle._columns.fused_ops import height_axis
from ladle._native.fallback import splitmix64
from ladle._order.epoch import SEED
from ladle._transforms.fusion import BuiltIn, Extended, FieldNames, FieldOps, Place

_TOP, _LEFT, _FLIP, _DRAWS = range(4)


class _Geometric(BuiltIn):
    _min_axes = 2

    def _draw(self, seeds: Index | None, place: Place, which: int) -> Array:
        """A uniform number in [0, 1) for each row."""
        if seeds is None:
            raise ValueError(f"{self} needs a batch from a Loader, with its {SEED!r} key.")
        bits = splitmix64(seeds.astype(np.uint64), np.atleast_1d(place * _DRAWS + which))
        return np.asarray((bits >> np.uint64(11)) * 2.0**-53)


class RandomCrop(_Geometric):
    """Pads each image with zeros on every side, then crops it at a uniformly random position.

    >>> crop = ladle.transforms.RandomCrop(4, padding=1)
    >>> ladle.Loader(ladle.open(np.ones((6, 3, 8, 8))), 2, transform=crop)[0]["data"].shape
    (2, 3, 4, 4)

    Args:
        size: The side of the crop, or its (height, width).
        padding: Number of pixels on each side, or (above and below, left and right).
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
        self._size = height_and_width("size", size, 1)
        self._padding = height_and_width("padding", padding, 0)
        super().__init__(field, channels_last, size=size, padding=padding)

    def _extend(self, field_ops: FieldOps, seeds: Index | None, place: Place) -> Extended:
        last, sides, offsets = {}, {}, []
        for name, ops in field_ops.items():
            last[name] = self._is_channels_last(name, ops.result)
            sides[name] = ops.result.shape[height_axis(ops.result, last[name]) :][:2]
        if len(set(sides.values())) > 1:
            raise ValueError(f"{self} needs fields of one height and width, not {sides}.")
        for which, side in enumerate(next(iter(sides.values()))):
            choices = side + 2 * self._padding[which] - self._size[which] + 1
            if choices < 1:
                raise ValueError(f"{self} is larger than its padded images, which are {sides}.")
            drawn = (self._draw(seeds, place, (_TOP, _LEFT)[which]) * choices).astype(np.int64)
            offsets.append(drawn - self._padding[which])
        top, left = offsets
        return {
            name: one.cropped(top, left, self._size, any(self._padding), last[name])
            for name, one in field_ops.items()
        }


class RandomFlip(_Geometric):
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
        return {
            name: one.flipped(which, self._is_channels_last(name, one.result))
            for name, one in field_ops.items()
        }
