"""Changes to a field's rows that the kernel can make while it copies them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ladle._arrays import Allocate, Array, Batch, DType, Index
from ladle._columns.fields import Field, field_bytes
from ladle._dtypes import is_ml_float
from ladle._errors import DataError
from ladle._native import kernel, tuning
from ladle._native.fallback import TYPES, KernelOps

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_NO_GEOMETRY, _NO_SCALE = np.empty(0, np.int64), np.empty(0, np.float64)


class FusedOps(NamedTuple):
    """A crop and flip, then a conversion of values. Each method returns the ops with one more
    added, or None if a single copy cannot apply them all. Empty ops accept any operation."""

    stored: Field
    result: Field
    geometry: Index | None = None  # top, left and step for each row
    scaling: tuple[Array, Array] | None = None  # float64 mean and std, for each channel
    channels_last: bool | None = None  # None until something depends on it
    is_cropped: bool = False

    @classmethod
    def empty(cls, field: Field) -> "FusedOps":
        return cls(field, field)

    def _geometry(self, rows: int) -> Index:
        if self.geometry is None:
            return np.tile(np.array([0, 0, 1], np.int64), (rows, 1))
        return self.geometry.copy()

    def _can_move(self, channels_last: bool) -> bool:
        # In a 2-D row with several channels, a crop or flip would move the channel axis.
        along_channels = self.scaling and len(self.scaling[0]) > 1 and len(self.stored.shape) < 3
        return self.channels_last in (None, channels_last) and not along_channels

    def cropped(
        self, top: Index, left: Index, size: tuple[int, int], pads: bool, channels_last: bool
    ) -> "FusedOps | None":
        # Padding is zeros from beyond the stored row, which are then scaled like any pixel.
        if not self._can_move(channels_last) or (pads and (self.scaling or self.is_cropped)):
            return None
        geometry = self._geometry(len(top))
        geometry[:, 0] += top
        geometry[:, 1] += geometry[:, 2] * left
        shape, axis = self.result.shape, height_axis(self.result, channels_last)
        result = Field(self.result.dtype, (*shape[:axis], *size, *shape[axis + 2 :]))
        return FusedOps(self.stored, result, geometry, self.scaling, channels_last, True)

    def flipped(self, which: Array, channels_last: bool) -> "FusedOps | None":
        if not self._can_move(channels_last):
            return None
        geometry = self._geometry(len(which))
        width = self.result.shape[height_axis(self.result, channels_last) + 1]
        geometry[:, 1] += which * geometry[:, 2] * (width - 1)
        geometry[:, 2] *= 1 - 2 * which
        return self._replace(geometry=geometry, channels_last=channels_last)

    def scaled(self, mean: Array, std: Array, channels_last: bool) -> "FusedOps | None":
        # The kernel starts from the stored values, so a cast before it must have changed none.
        stored, result = self.stored.dtype, self.result.dtype
        if (
            self.scaling
            or not np.can_cast(stored, result)
            or (stored != result and is_ml_float(result))
        ):
            return None
        ops = self._replace(result=Field(_FLOAT32, self.result.shape), scaling=(mean, std))
        if len(mean) == 1:
            return ops
        if self.geometry is not None and not ops._can_move(channels_last):
            return None
        return ops._replace(channels_last=channels_last)

    def cast(self, dtype: DType) -> "FusedOps | None":
        if dtype == self.result.dtype:
            return self
        if self.scaling or self.result.dtype != self.stored.dtype:
            return None
        return self._replace(result=Field(dtype, self.result.shape))

    @property
    def _converts(self) -> bool:
        return self.scaling is not None or self.result.dtype != self.stored.dtype

    @property
    def is_native(self) -> bool:
        """Whether the kernel has this conversion."""
        stored, result = self.stored.dtype, self.result.dtype
        if not field_bytes(self.stored):
            return False
        known = stored in TYPES and result in TYPES[-4:]
        return (known and (stored.kind, result.kind) != ("f", "i")) or not self._converts

    def for_kernel(self) -> KernelOps:
        shape, (mean, std) = self.stored.shape, self.scaling or (_NO_SCALE, _NO_SCALE)
        last = bool(self.channels_last)
        if self.geometry is not None:
            axis = height_axis(self.stored, last)
            planes, depth = math.prod(shape[:axis]), math.prod(shape[axis + 2 :])
            out = self.result.shape
            sides = (shape[axis], shape[axis + 1], depth, out[axis], out[axis + 1])
        else:
            # Without a crop or flip, each run of values of one channel is treated as one line.
            axis = channel_axis(self.stored, last) if len(mean) > 1 else -1
            depth = len(mean) if axis == len(shape) - 1 >= 0 else 1
            planes = math.prod(shape[: axis + 1]) if depth == 1 else 1
            width = math.prod(shape) // (planes * depth)
            sides = (1, width, depth, 1, width)
        if len(mean) == 1:
            mean, std = mean.repeat(depth), std.repeat(depth)
        dtypes = self.stored.dtype, self.result.dtype
        in_type, out_type = map(TYPES.index, dtypes) if self._converts else (0, 0)
        geometry = _NO_GEOMETRY if self.geometry is None else self.geometry
        sizes = dtypes[0].itemsize, dtypes[1].itemsize
        return KernelOps(planes, *sides, *sizes, in_type, out_type, geometry, mean, std)

    def apply(self, values: Array, allocate: Allocate) -> Array:
        """For rows that are in memory already. `values` is not modified."""
        shape = (len(values), *self.result.shape)
        if not values.size:
            return np.zeros(shape, self.result.dtype)
        if not self.is_native:
            converted = Field(_FLOAT64 if self.scaling else self.result.dtype, self.stored.shape)
            return self._replace(stored=converted).apply(values.astype(converted.dtype), allocate)
        if self.geometry is None and not self._converts:
            return values
        stored = np.ascontiguousarray(values, self.stored.dtype).reshape(-1).view(np.uint8)
        out = allocate(shape, self.result.dtype)
        run_kernel_ops(stored, field_bytes(self.stored), self.for_kernel(), out)
        return out


def run_kernel_ops(stored: Array, row_bytes: int, ops: KernelOps, out: Array) -> None:
    """`stored` holds the bytes of consecutive rows."""
    rows = len(stored) // row_bytes
    files = kernel.open_files((stored.data,), np.zeros((1, 4), np.int64), True, np.zeros(1, bool))
    request = np.array([0, rows]), np.array([[0, 0, row_bytes]]), row_bytes, out, ops
    failure = tuning.gather(files, np.arange(rows), [request], False)
    if failure and failure[1]:
        raise MemoryError
    if failure:
        raise DataError(
            "An array given to a built-in transform maps a file that has since shrunk. Write the "
            "file again."
        )


def height_axis(field: Field, channels_last: bool) -> int:
    """The width axis follows it. A 2-D row has no channel axis."""
    return max(len(field.shape) - (3 if channels_last else 2), 0)


def channel_axis(field: Field, channels_last: bool) -> int:
    return len(field.shape) - 1 if channels_last else max(len(field.shape) - 3, 0)


def apply_all_ops(batch: Batch, field_ops: Mapping[str, FusedOps], allocate: Allocate) -> Batch:
    return batch | {name: ops.apply(batch[name], allocate) for name, ops in field_ops.items()}
