"""bfloat16 and float8, which NumPy lacks and ml_dtypes supplies. It is imported on first use."""

from typing import Any

import numpy as np

from ladle._arrays import Array, DType

# PyTorch and ml_dtypes use the same names.
_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
ML_FLOATS = frozenset(["bfloat16", *(f"float8_{name}" for name in _FLOAT8)])


def as_dtype(value: Any) -> DType:
    """Like np.dtype, but it also takes those names, and PyTorch's dtypes."""
    name = str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
    if isinstance(name, str) and name in ML_FLOATS:
        import ml_dtypes

        name = getattr(ml_dtypes, name)
    dtype: DType = np.dtype(name)
    return dtype


def is_ml_float(dtype: DType) -> bool:
    return dtype.type.__name__ in ML_FLOATS


def kind_of(dtype: DType) -> str:
    """`dtype.kind`, which for most of these floats is "V", as for raw bytes."""
    return "f" if is_ml_float(dtype) else dtype.kind


def tensor_as_array(tensor: Any) -> Array:
    """Shares the memory of a CPU tensor."""
    if str(tensor.dtype).removeprefix("torch.") not in ML_FLOATS:
        array: Array = tensor.numpy(force=True)
        return array
    import torch

    bits = tensor.detach().view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
    return tensor_as_array(bits).view(as_dtype(tensor.dtype))
