"""The column for encoded images, which are files or the bytes of another column."""

import errno
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from ladle._arrays import Array, Index
from ladle._columns import orientation
from ladle._columns.column import Column, Input, ReadContext, input_column, read_now
from ladle._columns.orientation import EncodedImages, Photo, masks_beside
from ladle._columns.sources import PLAIN_READERS, Readers, Traits
from ladle._errors import DataError
from ladle._fields import Field
from ladle._formats import images
from ladle._fused.ops import FusedOps, run_kernel_ops
from ladle._fused.resampling import SIZE_ADVICE, Plan, Resampling, Scale, Size

_BANDS = {"RGB": 3, "L": 1}

T = TypeVar("T")


class ImageColumn(EncodedImages):
    """A value of `encoded` is an image's bytes or, with `are_files`, its local path.

    Without a size, the field has that of the row `first_row`.
    """

    encoded: Column = input_column(0)
    traits = Traits(is_slow=True)

    def __init__(
        self,
        encoded: Column,
        name_of: Callable[[int], str],
        size: Size | None,
        mode: images.Mode,
        first_row: int = 0,
        are_files: bool = False,
        upright: bool | None = None,
    ) -> None:
        self.inputs, self.name_of, self._size, self.mode = [Input(encoded)], name_of, size, mode
        self._first_row, self._are_files, self._warned = first_row, are_files, set[str]()
        self._upright = upright
        self.length = encoded.length
        if size and mode in _BANDS:
            self.field = Field(np.dtype(np.uint8), (_BANDS[mode], *size), _is_decoded=True)
            return
        first = self._planes(next(self._pixels(ReadContext(np.array([first_row])), None)))
        dtype = first.dtype.newbyteorder("=")
        self.field = Field(
            dtype, first.shape, _is_mask=mode == "mask", _is_decoded=True, _is_unsized=size is None
        )

    def read(self, context: ReadContext) -> Array:
        if context.is_single_row and self.field._is_unsized:
            return self._planes(next(self._pixels(context, None)))[None].copy()
        return self._read(context, FusedOps.empty(self.field), None)

    def read_fused(self, context: ReadContext, ops: FusedOps) -> Array | None:
        if ops.first is None or (isinstance(ops.first, Resampling) and not ops.first.channels_last):
            return self._read(context, ops._replace(first=None), ops.first)
        return None

    def _read(self, context: ReadContext, ops: FusedOps, resampling: Resampling | None) -> Array:
        field, rows = ops.stored, context.index.tolist()
        each = map(functools.partial(self._checked, field), rows, self._pixels(context, resampling))
        if self.mode != "RGB" or not ops.is_native or ops.channels_last:
            out = context.empty(field)
            for slot, pixels in enumerate(each):
                out[slot] = self._planes(pixels)
            return ops.apply(out, context.allocate)
        # The kernel finishes each image while it is still in the CPU cache.
        out, stored = context.empty(ops.result), Field(field.dtype, (*field.shape[1:], 4))
        for_all = ops._replace(stored=stored, channels_last=True, is_transposed=True).for_kernel()
        for slot, pixels in enumerate(each):
            own = for_all._replace(geometry=for_all.geometry[slot : slot + 1])
            run_kernel_ops(np.ascontiguousarray(pixels).reshape(-1), pixels.size, own, out[slot])
        return out

    def _pixels(self, context: ReadContext, resampling: Resampling | None) -> Iterator[Array]:
        """Each image, as (height, width, bands)."""
        values = self._encoded_values(context.index, context.readers, context.seeds)
        for slot, (value, row) in enumerate(zip(values, context.index.tolist(), strict=True)):
            plan_for = functools.cache(functools.partial(self._plan, resampling, slot, row))
            pixels = self.decode(value, row, self.mode, plan_for, context.readers)
            yield plan_for(pixels.size).run(*pixels)

    def _encoded_values(self, index: Index, readers: Readers, seeds: Index | None = None) -> Array:
        values = read_now(self.encoded, index, readers, seeds)
        # Items of the dtype "S" would lose the zero bytes that they end in.
        return values.view(f"V{values.itemsize}") if values.dtype.kind == "S" else values

    def _plan(self, resampling: Resampling | None, slot: int, row: int, size: Size) -> Plan:
        sized, size = (
            [Scale(*self._size, self.mode == "mask")] if self._size else [],
            self._size or size,
        )
        try:
            plan = resampling.plan(slot, size) if resampling else Plan([], False, size)
        except ValueError as error:
            raise DataError(f"{self.name_of(row)} {error}") from None
        return plan._replace(moves=[*sized, *plan.moves])

    def decode(
        self,
        value: Any,
        row: int,
        mode: images.Mode,
        plan_for: Callable[[Size], Plan],
        readers: Readers = PLAIN_READERS,
    ) -> images.Pixels:
        request = images.Request(
            mode,
            needs=lambda size: plan_for(size).needs(size),
            warn=functools.partial(self._warn, row),
            turns_upright=functools.partial(self.turns_upright, row, readers),
        )
        return self._parsed(images.decode, value, row, request)

    def header(self, row: int, readers: Readers) -> tuple[images.Header, bool]:
        value = self._encoded_values(np.array([row]), readers)[0]
        return self._parsed(images.read_header, value, row), self._upright is not False

    def _parsed(self, parse: Callable[..., T], value: Any, row: int, *arguments: Any) -> T:
        data = self._bytes(value, row)
        try:
            return parse(data, *arguments)
        except (DataError, ImportError, ImageWarning):
            raise
        except Exception as error:
            raise DataError(f"{self.name_of(row)} {images.explain(error, data)}") from None

    def turns_upright(self, row: int, readers: Readers, header: images.Header) -> bool:
        photo = Photo(self.name_of(row), header, self.mode, self._size, self._upright)
        return orientation.turns_upright(photo, masks_beside(self, row, readers))

    def _planes(self, pixels: Array) -> Array:
        planes = pixels[..., : _BANDS.get(self.mode)].transpose(2, 0, 1)
        return planes[0] if self.mode == "mask" else planes

    def _bytes(self, value: Any, row: int) -> bytes:
        if isinstance(value, str) and self._are_files:
            return _read_file(value)
        if isinstance(value, bytes | np.ndarray | np.void):
            return bytes(value) if isinstance(value, bytes) else value.tobytes()
        raise DataError(
            f"{self.name_of(row)} holds {'a null' if value is None else type(value).__name__}, "
            "not an image's bytes. Leave such rows out with ds.filter, or for paths use "
            "ladle.open_images."
        )

    def _warn(self, row: int, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{self.name_of(row)} {text}", ImageWarning, stacklevel=2)

    def _checked(self, field: Field, row: int, pixels: Array) -> Array:
        image = self._planes(pixels)
        fits = np.can_cast(image.dtype, field.dtype, "safe" if self.mode == "mask" else "equiv")
        if image.shape == field.shape and fits:
            return pixels
        name, first = self.name_of(row), self.name_of(self._first_row)
        if image.shape[-2:] == field.shape[-2:]:
            raise DataError(
                f"{name} is {Field(image.dtype, image.shape)}, but {first} is {field}. Save them "
                "all with the same bands and depth."
            )
        raise DataError(
            f"{name} has height and width {image.shape[-2:]}, but {first} has {field.shape[-2:]}. "
            + SIZE_ADVICE
        )


class ImageWarning(UserWarning):
    """Its own class, so that it is not taken for damage when warnings are errors."""


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as stream:
            return stream.read()
    except FileNotFoundError:
        raise DataError(
            f"{path} has vanished, or is a broken link. Put it back, or open the folder again."
        ) from None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        raise DataError(
            f"{path} could not be read: {error.strerror}. Check its permissions, and its disk."
        ) from None
