"""The Codec for images."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ladle._arrays import Array
from ladle._errors import DataError
from ladle._fields import Field
from ladle._fused.ops import FirstStage, FusedOps
from ladle._fused.resampling import SIZE_ADVICE, Plan, Resampling, Scale, Size
from ladle._media.codec import EncodedRow, RowError
from ladle._media.images import decoding
from ladle._media.images.orientation import Header, ImageMode, OrientedCodec
from ladle._native.interface import KernelOps

_BANDS = {"RGB": 3, "L": 1}

T = TypeVar("T")


class ImageWarning(UserWarning):
    """Its own class, so that it is not taken for damage when warnings are errors."""


class ImageCodec(OrientedCodec):
    """It decodes to (height, width, bands). In RGB mode a fourth band means nothing."""

    def __init__(self, size: Size | None, mode: ImageMode, upright: bool | None) -> None:
        self.size, self.mode, self.upright = size, mode, upright
        self._warned = set[str]()

    def field(self, first: Callable[[], Array]) -> Field:
        if self.size and self.mode in _BANDS:
            return Field(np.dtype(np.uint8), (_BANDS[self.mode], *self.size), is_decoded=True)
        image = first()
        return Field(
            image.dtype.newbyteorder("="),
            image.shape,
            is_mask=self.mode == "mask",
            is_decoded=True,
            is_unsized=self.size is None,
        )

    def probe(self, row: EncodedRow) -> Header:
        return _parsed(decoding.read_header, row)

    def takes(self, stage: FirstStage) -> bool:
        return isinstance(stage, Resampling) and not stage.channels_last

    def decode(self, row: EncodedRow, stage: Any) -> Array:
        plan_for = functools.cache(functools.partial(self._plan, stage, row))
        pixels = self._pixels(row, plan_for)
        return plan_for(pixels.size).run(*pixels)

    def examine(self, row: EncodedRow) -> Field:
        """The image at its own size. A JPEG is decoded small, which still reads all of it."""
        smallest = Plan([Scale(1, 1)], is_mirrored=False, size=(1, 1))
        pixels = self._pixels(row, lambda size: smallest)
        bands = self.arranged(pixels.values).shape[:-2]
        return Field(pixels.values.dtype, (*bands, *pixels.size))

    def _pixels(self, row: EncodedRow, plan_for: Callable[[Size], Plan]) -> decoding.Pixels:
        request = decoding.Request(
            self.mode,
            needs=lambda size: plan_for(size).needs(size),
            warn=functools.partial(self._warn, row),
            turns_upright=functools.partial(self.turns_upright, row),
        )
        return _parsed(decoding.decode, row, request)

    def _plan(self, resampling: Resampling | None, row: EncodedRow, size: Size) -> Plan:
        size = self.size or size
        try:
            plan = resampling.plan(row.slot, size) if resampling else Plan([], False, size)
        except ValueError as error:
            raise RowError(f"{row.name} {error}") from None
        if self.size is None:
            return plan
        return plan._replace(moves=[Scale(*size, is_nearest=self.mode == "mask"), *plan.moves])

    def _warn(self, row: EncodedRow, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{row.name} {text}", ImageWarning, stacklevel=2)

    def arranged(self, decoded: Array) -> Array:
        planes = decoded[..., : _BANDS.get(self.mode)].transpose(2, 0, 1)
        return planes[0] if self.mode == "mask" else planes

    def kernel_ops(self, ops: FusedOps) -> KernelOps | None:
        if self.mode != "RGB" or not ops.is_native or ops.channels_last:
            return None
        decoded = Field(ops.stored.dtype, (*ops.stored.shape[1:], 4))
        return ops._replace(stored=decoded, channels_last=True, is_transposed=True).for_kernel()

    def check_fits(self, row: EncodedRow, values: Array, field: Field, first_row: int) -> None:
        fits = np.can_cast(values.dtype, field.dtype, "safe" if self.mode == "mask" else "equiv")
        if values.shape == field.shape and fits:
            return
        first = row.name_of(first_row)
        if values.shape[-2:] == field.shape[-2:]:
            raise RowError(
                f"{row.name} is {Field(values.dtype, values.shape)}, but {first} is {field}. Save "
                "them all with the same bands and depth."
            )
        raise RowError(
            f"{row.name} has height and width {values.shape[-2:]}, but {first} has "
            f"{field.shape[-2:]}. {SIZE_ADVICE}"
        )


def _parsed(parse: Callable[..., T], row: EncodedRow, *arguments: Any) -> T:
    try:
        return parse(row.data, *arguments)
    except (DataError, ImportError, ImageWarning):
        raise
    except Exception as error:
        raise RowError(f"{row.name} {decoding.explain(error, row.data)}") from None
