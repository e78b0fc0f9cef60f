"""The Format protocol: from a file's header to where its arrays are stored."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, Protocol

import numpy as np

from ladle._arrays import Array, DType, Shape
from ladle._errors import DataError

DEFAULT_FIELD = "data"  # for an array that has no name
# What a damaged header can raise on its way to a dtype and a shape.
PARSE_ERRORS = (ValueError, TypeError, SyntaxError, LookupError, OverflowError, RecursionError)
_MAX_AXES = 31  # NumPy 1 allows 32, and row_per_file adds one
_MAX_BYTES = 2**62
_READ_BYTES = 2**23


class Deflated(NamedTuple):
    """A raw deflate stream in a file."""

    offset: int
    size: int
    crc: int  # of the inflated bytes


@dataclass(frozen=True, slots=True)
class ArrayLayout:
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
        """Whether the values are not in C order. With one long axis, the two orders agree."""
        return self.fortran and self.nbytes > 0 and sum(size > 1 for size in self.shape) > 1


class OpenOptions(NamedTuple):
    """The arguments of ladle.open that describe the files."""

    dtype: DType | None = None
    row_shape: Shape | None = None
    row_per_file: bool = False
    padded: bool = False  # with row_per_file: the files may differ in length

    @property
    def shape_is_whole(self) -> bool:
        """Whether `row_shape` includes a file's first axis."""
        return self.row_per_file and not self.padded


class DataFile(NamedTuple):
    """An open file, local or remote."""

    path: str
    size: int
    stream: IO[bytes]  # seekable, and at any position
    head: bytes  # the first 512 bytes
    options: OpenOptions
    sidecar: ArrayLayout | None

    @property
    def may_be_raw(self) -> bool:
        return self.sidecar is not None or self.options.dtype is not None


# By name, or under None in a file with one unnamed array. A member's arrays follow one another.
# A member that cannot be used is a DataError, which is raised only if that member is asked for.
Members = dict[str | None, list[ArrayLayout] | DataError]
Values = Iterator[tuple[str | None, Array]]


class Format(Protocol):
    """A module with these four names."""

    SUFFIXES: tuple[str, ...]  # lower case, for finding its files in a folder

    def sniff(self, file: DataFile) -> bool:
        """Whether the file is in this format, or claims to be."""

    def describe(self, file: DataFile) -> Members:
        """Reads headers only. Raises DataError if they are damaged."""

    def verify(self, file: DataFile, members: Members) -> Values:
        """Yields these members' values in flat parts, and checks any checksums."""


def stored_values(file: DataFile, members: Members) -> Values:
    """`verify` for a format with neither compression nor checksums."""
    for name, arrays in members.items():
        for array in arrays if isinstance(arrays, list) else ():
            file.stream.seek(array.offset)
            yield from ((name, values) for values in read_values(file.stream, array, file.path))


def read_values(stream: IO[bytes], array: ArrayLayout, path: str) -> Iterator[Array]:
    step = max(_READ_BYTES - _READ_BYTES % max(array.dtype.itemsize, 1), array.dtype.itemsize)
    for at in range(0, array.nbytes, step):
        size = min(step, array.nbytes - at)
        if len(data := stream.read(size)) < size:
            raise DataError(f"{path} ended early while it was read. Copy or write it again.")
        yield np.frombuffer(data, array.dtype)


def checked_shape(shape: object, dtype: DType) -> Shape:
    if not isinstance(shape, tuple | list) or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError("the shape is not a list of sizes")
    whole = (*shape, *dtype.shape)
    if len(whole) > _MAX_AXES:
        raise ValueError(f"the shape has more than {_MAX_AXES} axes")
    if math.prod(max(n, 1) for n in whole) * max(dtype.base.itemsize, 1) > _MAX_BYTES:
        raise ValueError("the shape is impossibly large")
    return whole
