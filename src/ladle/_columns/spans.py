"""Where rows lie in what they are made of, which shows whether two of them overlap."""

from typing import NamedTuple

import numpy as np

from ladle._arrays import Index


class Spans(NamedTuple):
    """The row at slots[i] of those asked for covers sources[i] from firsts[i] up to ends[i]."""

    slots: Index
    sources: Index  # a file's hash or a column's id, valid in this process
    firsts: Index
    ends: Index

    @classmethod
    def within(cls, column: object, firsts: Index, size: int) -> "Spans":
        count = len(firsts)
        return cls(np.arange(count), np.full(count, id(column)), firsts, firsts + size)

    @classmethod
    def concat(cls, each: list["Spans"]) -> "Spans":
        return cls(*map(np.concatenate, zip(*each, strict=True)))

    def at(self, slots: Index) -> "Spans":
        """For an outer column, in whose `slots` the rows are."""
        return self._replace(slots=slots[self.slots])
