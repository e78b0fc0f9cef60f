"""Transforms that run in C. At the start of a loader's list, they fuse into the copy."""

from ladle._transforms.geometry import RandomCrop, RandomFlip
from ladle._transforms.values import Cast, Normalize

__all__ = ["Cast", "Normalize", "RandomCrop", "RandomFlip"]
