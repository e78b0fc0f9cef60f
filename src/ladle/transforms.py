"""Built-in transforms. Most fuse into the copy, at the start of a loader's list."""

from ladle._transforms.geometry import RandomCrop, RandomFlip
from ladle._transforms.sequences import Prepend, TrimPadding
from ladle._transforms.values import Cast, Normalize

__all__ = ["Cast", "Normalize", "Prepend", "RandomCrop", "RandomFlip", "TrimPadding"]
