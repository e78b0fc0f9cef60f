"""Kernels over plain buffers: the C extension where it was built, else its NumPy fallback."""

import os
import warnings
from typing import TYPE_CHECKING

import numpy as np

from ladle._arrays import Index
from ladle._native import fallback

if TYPE_CHECKING or os.environ.get("LADLE_KERNEL") == "numpy":
    from ladle._native import fallback as kernel
else:
    try:
        import ladle._native._kernel as kernel
    except ImportError as error:
        warnings.warn(
            f"ladle's C kernel is not available ({error}), so its NumPy fallback runs instead: the "
            "same batches, many times slower. Install a C compiler and reinstall ladle.",
            RuntimeWarning,
            stacklevel=2,
        )
        kernel = fallback

KERNEL_NAME = "numpy" if kernel is fallback else "native"

__all__ = ["KERNEL_NAME", "kernel", "locate"]


def locate(starts: Index, index: Index) -> Index:
    """For each row in `index`, the s for which starts[s] <= row < starts[s + 1]."""
    found = np.empty(len(index), np.int64)
    kernel.locate(starts[:-1], index, found)
    return found
