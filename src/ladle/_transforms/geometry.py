"""Built-in transforms that move pixels. A row's draws follow from its `_seed` alone."""

import numbers
from collections.abc import Sequence

import numpy as np

from ladle._arguments import height_and_width
from ladle._arrays import Array, Index
from ladle._columns.fused_ops import FusedOps, height_axis
from ladle._native.fallback import splitmix64
from ladle._order.epoch import SEED
from ladle._transforms.fusion import BuiltIn, FieldNames, Place

_TOP, _LEFT, _FLIP, _DRAWS = range(4)


class _Geometric(BuiltIn):
    _min_axes = 2

    def _draw(self, seeds: Index | None, place: Place, which: int) -> Array:
        """A number from 0 up to 1 for each row."""
        if seeds is None:
            raise ValueError(f"{self} needs a batch from a Loader, with its {SEED!r} key.")
        bits = splitmix64(seeds.astype(np.uint64), np.atleast_1d(place * _DRAWS + which))
        return np.asarray((bits >> np.uint64(11)) * 2.0**-53)


class RandomCrop(_Geometric):
    """Pads with zeros on every side, then takes a window at a uniformly random place.

    Args:
        size: The window's side, or its (height, width).
        padding: Pixels on each side; or (above and below, left and right).
        field: The field, unless there is only one of images. A list shares each row's window.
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

    def _extend(
        self, field_ops: dict[str, FusedOps], seeds: Index | None, place: Place
    ) -> dict[str, FusedOps | None]:
        last = {name: self._is_channels_last(name, one.result) for name, one in field_ops.items()}
        sides = {
            name: one.result.shape[height_axis(one.result, last[name]) :][:2]
            for name, one in field_ops.items()
        }
        if len(set(sides.values())) > 1:
            raise ValueError(f"{self} needs fields of one height and width, not {sides}.")
        offsets = []
        for which, side in enumerate(next(iter(sides.values()))):
            places = side + 2 * self._padding[which] - self._size[which] + 1
            if places < 1:
                raise ValueError(f"{self} is larger than its padded images, which are {sides}.")
            drawn = (self._draw(seeds, place, (_TOP, _LEFT)[which]) * places).astype(np.int64)
            offsets.append(drawn - self._padding[which])
        top, left = offsets
        return {
            name: one.cropped(top, left, self._size, any(self._padding), last[name])
            for name, one in field_ops.items()
        }


class RandomFlip(_Geometric):
    """Mirrors each row left to right, with probability `p`.

    Args:
        field: The field, unless there is only one of images. A list is flipped together.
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

    def _extend(
        self, field_ops: dict[str, FusedOps], seeds: Index | None, place: Place
    ) -> dict[str, FusedOps | None]:
        which = self._draw(seeds, place, _FLIP) < self._p
        return {
            name: one.flipped(which, self._is_channels_last(name, one.result))
            for name, one in field_ops.items()
        }
