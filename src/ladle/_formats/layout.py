"""What every format reports: which arrays a file holds, and where their bytes lie."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ladle._arrays import DType, Shape
from ladle._errors import DataError

DEFAULT_FIELD = "data"  # the name of an array that has none of its own


class Deflated(NamedTuple):
    """A raw deflate stream in a file."""

    offset: int
    size: int
    crc: int  # of the inflated bytes


@dataclass(frozen=True, slots=True)
class StoredArray:
    dtype: DType
    shape: Shape
    offset: int  # of the first value: in the file or, if deflated, in the inflated bytes
    fortran: bool = False
    deflated: Deflated | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def transposed(self) -> bool:
        """Whether the values lie in another order than C's. For one long axis the two agree."""
        return self.fortran and self.nbytes > 0 and sum(size > 1 for size in self.shape) > 1


# A member that cannot be used is an error only once somebody asks for it.
Members = dict[str, list[StoredArray] | DataError]
