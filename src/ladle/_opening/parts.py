"""A field is a sequence of parts, each a layout in a file."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from ladle._arrays import Index, starts_of
from ladle._columns.column import Boundaries
from ladle._formats.layouts import Meaning

IN_MEMORY = "the array passed to ladle.open"
NO_MEANING = Meaning()


class HasRows(Protocol):
    @property
    def rows(self) -> int: ...


L = TypeVar("L", bound=HasRows)


@dataclass(slots=True)
class Part(Generic[L]):
    """Some rows of a field. `file` holds the arrays that name no other source."""

    shard: str
    file: Any
    layout: L
    is_one_row: bool = False  # the layout's first axis is within a row, as with row_per_file
    member: str | None = None  # its name in the file
    meaning: Meaning = NO_MEANING  # of the whole member

    @property
    def rows(self) -> int:
        return 1 if self.is_one_row else int(self.layout.rows)

    def inner(self, name: str) -> "Part[Any]":
        """One of the layouts that this part's is made of."""
        layout = getattr(self.layout, name)
        return Part(self.shard, self.file, layout, member=f"{self.member}/{name}")


def inner_parts(parts: Sequence[Part[L]], name: str) -> list[Part[Any]]:
    return [part.inner(name) for part in parts]


def first_rows(parts: Sequence[Part[L]]) -> Index:
    """Where each part begins, and the end."""
    return starts_of([part.rows for part in parts])


def boundaries_of_parts(parts: Sequence[Part[L]]) -> Boundaries:
    shards = itertools.groupby(parts, lambda part: part.shard)
    return boundaries_of_shards((name, sum(part.rows for part in run)) for name, run in shards)


def boundaries_of_shards(shard_rows: Iterable[tuple[str, int]]) -> Boundaries:
    names, rows = zip(*shard_rows, strict=True)
    return Boundaries(["" if name == IN_MEMORY else name for name in names], starts_of(rows))
