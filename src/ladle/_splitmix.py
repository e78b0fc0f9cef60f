"""SplitMix64, from which all orders and seeds are derived."""

import numpy as np

from ladle._arrays import Array

GAMMA = 0x9E3779B97F4A7C15


def mix64(x: int) -> int:
    """SplitMix64's output function, for one Python integer."""
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def splitmix64(key: int | Array, positions: Array) -> Array:
    """The outputs of SplitMix64, started from `key`, at these positions."""
    steps = positions.astype(np.uint64) + np.uint64(1)
    x: Array = steps * np.uint64(GAMMA) + np.asarray(key, np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))
