"""Built-in transforms that change values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ladle._arrays import Batch, Index
from ladle._dtypes import as_dtype, kind_of
from ladle._fields import Field
from ladle._transforms.fusion import BuiltIn, Extended, FieldNames, FieldOps, Place
from ladle._transforms.known import Known
from ladle._transforms.meanings import Layout, Meanings, PixelMeaning, steady_shape


class Normalize(BuiltIn):
    """Computes (value - mean) / std per channel in float64, and rounds the result to float32.

    >>> ladle.transforms.Normalize(0.5, 0.5)({"x": np.uint8([0, 255])})  # uint8 is scaled to 0..1
    {'x': array([-1.,  1.], dtype=float32)}

    Args:
        mean: One number, or one per channel. In a one-dimensional row, each value is a channel.
            For clips of (channels, time, height, width), give it the shape (channels, 1, 1, 1).
        std: Like `mean`.
        field: The field or fields. Needed unless there is just one candidate.
        channels_last: Rows are (height, width, channels).
    """

    __module__ = "ladle.transforms"
    _axis: int | None = None  # from the end, if the shape of mean or std gives it

    def __init__(
        self,
        mean: ArrayLike,
        std: ArrayLike,
        field: FieldNames = None,
        *,
        channels_last: bool | None = None,
    ) -> None:
        means, stds = (np.asarray(one, np.float64).reshape(-1) for one in (mean, std))
        if not means.size or not stds.size or len({means.size, stds.size} - {1}) > 1:
            raise ValueError(f"mean has {means.size} numbers, but std has {stds.size}.")
        if not (np.isfinite(means).all() and np.isfinite(stds).all() and (stds > 0).all()):
            raise ValueError(f"mean must be finite and std above 0, not {mean!r} and {std!r}.")
        self._means, self._stds = np.array(np.broadcast_arrays(means, stds))
        for shape in (np.shape(mean), np.shape(std)):
            if len(shape) > 1 and max(shape) == self._means.size > 1:
                self._axis = int(np.argmax(shape)) - len(shape)
        super().__init__(field, channels_last, mean=mean, std=std)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_means" not in state:  # the first release pickled other attributes
            Normalize.__init__(self, state["_shown"]["mean"], state["_shown"]["std"])
        vars(self).update(state)

    def _settled(
        self, names: Sequence[str], fields: Mapping[str, Field], known: Known, values: Batch
    ) -> Meanings:
        meanings = super()._settled(names, fields, known, values)
        for name, meaning in meanings.items():
            field = fields[name]
            if field.dtype.kind == "c":
                raise ValueError(f"Normalize needs real numbers, but {name!r} is {field.dtype}.")
            if len(self._means) > 1:
                meanings[name] = meaning._replace(layout=self._layout(name, field, meaning))
            self._check_units(name, field, meaning)
        return meanings

    def _check_units(self, name: str, field: Field, meaning: PixelMeaning) -> None:
        means, stds = self._means, self._stds
        is_for_0_to_1 = np.abs(means).max() <= 1 and stds.max() <= 1
        cast = Cast("float32", self._names)
        if field.dtype == np.uint8:
            if not is_for_0_to_1:
                raise ValueError(
                    f"Normalize scales the uint8 of {name!r} to 0..1 first, but its mean or std is "
                    f"above 1. For values from 0 to 255, write [{cast}, {self}]."
                )
        elif meaning.is_from_uint8 and is_for_0_to_1:
            raise ValueError(
                f"{name!r} was converted from uint8 and still goes up to 255, but this mean and "
                "std are for values from 0 to 1. Give Normalize the uint8, which it scales and "
                f"converts to float32, or write {self._times(255)}. If it holds only 0 and 1, give "
                "Normalize the uint8, and divide mean and std by 255."
            )
        elif field.dtype.kind in "iu" and len(field.shape) > 1 and is_for_0_to_1 and means.any():
            top = 65535 if field.dtype == np.uint16 else 255
            raise ValueError(
                f"This mean and std are for values from 0 to 1, but Normalize scales only uint8, "
                f"and {name!r} is {field.dtype}. If it goes up to {top}, write {self._times(top)}. "
                f"To use its values as they are, write [{cast}, {self}]."
            )

    def _times(self, factor: int) -> str:
        mean, std = (
            np.round(np.asarray(self._shown[name], np.float64) * factor, 9)
            for name in ("mean", "std")
        )
        return self._with(mean=mean, std=std)

    def _layout(self, name: str, field: Field, meaning: PixelMeaning) -> Layout:
        """Finds the one axis that can be the channels."""
        shape, channels = steady_shape(field), len(self._means)
        axes: dict[Layout, int] = {"CHW": -min(len(shape), 3), "HWC": -1, "CTHW": -4}
        if len(shape) == 1:
            shape, axes = field.shape, {"HWC" if self._channels_last else "CHW": -1}
        fits = [one for one, at in axes.items() if 0 < -at <= len(shape) and shape[at] == channels]
        if told := [one for one in fits if axes[one] == self._axis]:
            return told[0]
        if self._channels_last is not None:
            fits = [one for one in fits if (one == "HWC") == self._channels_last]
        elif meaning.layout == "HW" and len(shape) > 2:
            fits = [one for one in fits if one != "HWC"]
        if meaning.layout in fits:
            return meaning.layout
        if self._channels_last is None and meaning.layout not in (None, "HW"):
            fits = []
        start = f"Normalize has {channels} channels, but the rows of {name!r} are {shape}"
        if not fits:
            raise ValueError(f"{start}. Check mean, std and channels_last.")
        if "CTHW" in fits:
            raise ValueError(
                f"{start}, so it cannot tell which axis they are on. For (channels, time, height, "
                f"width), write {self._along(-4)}."
                + "".join(self._advice(one) for one in fits if one != "CTHW")
            )
        if len(fits) > 1:
            raise ValueError(
                f"{start}, so they could be first or last. Write "
                f"{self._with(channels_last=False)} or {self._with(channels_last=True)}."
            )
        return fits[0]

    def _advice(self, layout: Layout) -> str:
        if layout == "HWC":
            return f" For channels last, write {self._with(channels_last=True)}."
        return f" For (time, channels, height, width), write {self._along(-3)}."

    def _along(self, axis: int) -> str:
        shape = (-1, *[1] * (-axis - 1))
        return self._with(mean=self._means.reshape(shape), std=self._stds.reshape(shape))

    def _meaning_after(self, meaning: PixelMeaning, field: Field) -> PixelMeaning:
        return meaning._replace(is_from_uint8=False)

    def _extend(
        self, field_ops: FieldOps, seeds: Index | None, place: Place, meanings: Meanings
    ) -> Extended:
        extended = Extended()
        for name, ops in field_ops.items():
            unit = 255 if ops.result.dtype == np.uint8 else 1
            means, stds, meaning = self._means * unit, self._stds * unit, meanings[name]
            if len(means) > 1 and meaning.layout == "CTHW":
                if ops.is_transposed:
                    extended[name] = None
                    continue
                # The kernel takes the planes' numbers in turn, so each frame gets its own.
                means, stds = (one.repeat(ops.result.shape[-3]) for one in (means, stds))
            extended[name] = ops.scaled(means, stds, meaning.channels_last)
        return extended


class Cast(BuiltIn):
    """Converts a field's numbers as `ndarray.astype` does, without scaling them.

    >>> ladle.transforms.Cast("float32")({"x": np.uint8([0, 255])})
    {'x': array([  0., 255.], dtype=float32)}

    Args:
        dtype: A NumPy dtype, "bfloat16", or a float8 such as "float8_e4m3fn".
        field: The field or fields. Needed unless there is just one candidate.
    """

    __module__ = "ladle.transforms"

    def __init__(self, dtype: DTypeLike, field: FieldNames = None) -> None:
        self._dtype = as_dtype(dtype).newbyteorder("=")
        if dtype is None or kind_of(self._dtype) not in "buifc":
            raise ValueError(f"Cast converts to numbers or bool, not to {dtype!r}.")
        super().__init__(field, dtype=str(self._dtype))

    def _meaning_after(self, meaning: PixelMeaning, field: Field) -> PixelMeaning:
        was_uint8 = meaning.is_from_uint8 or field.dtype == np.uint8
        return meaning._replace(is_from_uint8=was_uint8 and self._dtype.kind != "b")

    def _extend(
        self, field_ops: FieldOps, seeds: Index | None, place: Place, meanings: Meanings
    ) -> Extended:
        return {name: ops.cast(self._dtype) for name, ops in field_ops.items()}
