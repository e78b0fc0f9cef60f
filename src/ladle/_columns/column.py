"""What a dataset asks of the thing that holds its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from ladle._arrays import Allocate, Batch, Index, PathFilter
from ladle._columns.fields import Classes, Field
from ladle._columns.fused_ops import FusedOps
from ladle._rowmaps import Runs


@dataclass(frozen=True)
class File:
    """A file behind a dataset, and how many of the dataset's rows come from it."""

    path: Path
    rows: int


class Boundaries(NamedTuple):
    """A field's rows by file: paths[i] has those from starts[i] up to starts[i + 1]."""

    paths: Sequence[str]  # "" for rows that are in no file
    starts: Index
    is_distinct: bool = False  # known to be files that all differ, so they count without a look


class ReadContext(NamedTuple):
    """What to read of the rows that are asked for."""

    names: Sequence[str]
    allocate: Allocate = np.empty
    seeds: Index | None = None  # one a row, under a loader
    field_ops: Mapping[str, FusedOps] = MappingProxyType({})  # for the source to apply
    planned: bool = False  # `expect` has been told of these rows

    def empty_batch(self, fields: Mapping[str, Field], rows: int) -> Batch:
        """Arrays to fill, for the named fields as they are before any recipe."""
        return {
            name: self.allocate((rows, *fields[name].shape), fields[name].dtype)
            for name in self.names
        }


class Traits(NamedTuple):
    is_slow: bool = False  # a row takes computing, not just copying
    is_wrapped: bool = False  # reading runs the user's code, which may use global generators
    is_random: bool = False  # and has been seen to
    classes: Classes | None = None


class Source(Protocol):
    """Immutable, and pickles without its files' contents."""

    @property
    def fields(self) -> dict[str, Field]: ...

    @property
    def traits(self) -> Traits: ...

    def __len__(self) -> int: ...

    def read(self, index: Index, reading: ReadContext) -> Batch:
        """The rows `index`, which are in range."""

    def boundaries(self) -> list[Boundaries]:
        """One for each field, or one for all."""

    def check(self, also: PathFilter | None = None) -> None:
        """Raise DataError if a file that was read here, or that `also` accepts, has changed."""


@runtime_checkable
class ReadsAhead(Protocol):
    def expect(self, rows: Runs, wanted: bool) -> bool:
        """As `Table.expect`, for rows."""


def expect(source: Source, rows: Runs, wanted: bool) -> bool:
    return isinstance(source, ReadsAhead) and source.expect(rows, wanted)


def file_count(*boundaries: Boundaries) -> int:
    if len(boundaries) == 1 and boundaries[0].is_distinct:
        return len(boundaries[0].paths)
    return len(set().union(*(partition.paths for partition in boundaries)) - {""})
