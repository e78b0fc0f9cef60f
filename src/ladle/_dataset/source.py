"""What a dataset asks of the thing that holds its rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from ladle._types import Allocate, Batch, DType, Index, Shape


@dataclass(frozen=True)
class Field:
    """The dtype and shape of one row of a field."""

    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


@dataclass(frozen=True)
class File:
    """A file behind a dataset, and how many of the dataset's rows come from it."""

    path: Path
    rows: int


def field_bytes(field: Field) -> int:
    return math.prod(field.shape) * field.dtype.itemsize


class Partition(NamedTuple):
    """A field's rows by file: paths[i] has those from starts[i] up to starts[i + 1]."""

    paths: list[str]  # "" for rows that are in no file
    starts: Index


class Source(Protocol):
    """Immutable, and pickles without its files' contents."""

    @property
    def fields(self) -> dict[str, Field]: ...

    def __len__(self) -> int: ...

    def read(self, index: Index, names: Sequence[str], allocate: Allocate) -> Batch:
        """The rows `index`, which are in range, of the named fields."""

    def partitions(self) -> list[Partition]:
        """One for each field."""

    def check(self) -> None:
        """Raise DataError if a file has changed since it was opened."""
