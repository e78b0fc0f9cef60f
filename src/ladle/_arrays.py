"""Type aliases used throughout."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Index = NDArray[np.int64]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Batch = dict[str, Any]
Allocate = Callable[[Shape, DType], Array]
PathFilter = Callable[[str], bool]
