"""Kernels over plain buffers: the compiled ones where they were built, else their NumPy twins."""

import os
import warnings
from typing import TYPE_CHECKING

from ladle._native import fallback

if TYPE_CHECKING:
    from ladle._native import _kernel as kernel
elif os.environ.get("LADLE_KERNEL") == "numpy":
    kernel = fallback
else:
    try:
        import ladle._native._kernel as kernel
    except ImportError as error:
        warnings.warn(
            f"ladle's C kernel is not available ({error}), so its NumPy twin runs instead: the "
            "same batches, many times slower. Install a C compiler and reinstall ladle.",
            RuntimeWarning,
            stacklevel=2,
        )
        kernel = fallback

KERNEL_NAME = "numpy" if kernel is fallback else "native"

__all__ = ["KERNEL_NAME", "kernel"]
