"""Built-in transforms that change values."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ladle._arrays import Index
from ladle._columns.fused_ops import channel_axis
from ladle._dtypes import as_dtype, kind_of
from ladle._transforms.fusion import BuiltIn, Extended, FieldNames, FieldOps, Place


class Normalize(BuiltIn):
    """Computes (value - mean) / std per channel in float64, and rounds the result to float32.

    >>> ladle.transforms.Normalize(0.5, 0.5)({"x": np.uint8([0, 255])})  # uint8 is scaled to 0..1
    {'x': array([-1.,  1.], dtype=float32)}

    Args:
        mean: One number, or one per channel. In a one-dimensional row, each value is a channel.
        std: Like `mean`.
        field: The field or fields. Needed unless there is just one candidate.
        channels_last: Rows are (height, width, channels).
    """

    __module__ = "ladle.transforms"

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
        super().__init__(field, channels_last, mean=mean, std=std)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_means" not in state:  # the first release pickled other attributes
            Normalize.__init__(self, state["_shown"]["mean"], state["_shown"]["std"])
        vars(self).update(state)

    def _extend(self, field_ops: FieldOps, seeds: Index | None, place: Place) -> Extended:
        extended = {}
        for name, ops in field_ops.items():
            field, channels = ops.result, len(self._means)
            last = channels > 1 and self._is_channels_last(name, field)
            if channels > 1 and field.shape[channel_axis(field, last) :][:1] != (channels,):
                raise ValueError(
                    f"Normalize has {channels} channels, but the rows of {name!r} are "
                    f"{field.shape}, taken as channels {'last' if last else 'first'}. Check mean, "
                    "std and channels_last."
                )
            if field.dtype.kind == "c":
                raise ValueError(f"Normalize needs real numbers, but {name!r} is {field.dtype}.")
            unit = 255 if field.dtype == np.uint8 else 1
            extended[name] = ops.scaled(self._means * unit, self._stds * unit, last)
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

    def _extend(self, field_ops: FieldOps, seeds: Index | None, place: Place) -> Extended:
        return {name: ops.cast(self._dtype) for name, ops in field_ops.items()}
