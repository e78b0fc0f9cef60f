"""Built-in transforms. At the start of a loader's list, most are fused into the read."""

from ladle._transforms.geometry import RandomCrop, RandomFlip
from ladle._transforms.sequences import Prepend, TrimPadding
from ladle._transforms.values import Cast, Normalize

__all__ = ["Cast", "Normalize", "Prepend", "RandomCrop", "RandomFlip", "TrimPadding"]
