"""The Order protocol: from the positions of one epoch to row numbers."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ladle._arrays import Index

if TYPE_CHECKING:
    from ladle._order.blocks import WindowSpan


class Order(Protocol):
    """A pure function of its arguments. Saved states refer to it, so it must never change."""

    lanes: int = 1  # under a block shuffle, positions this far apart read from the same block

    def rows_at(self, positions: Index) -> Index:
        """The row number at each position. May overwrite `positions`."""

    def share_out(self, positions: Index, boundaries: Iterable[int], ends: Sequence[int]) -> Index:
        """The positions that a rank takes at some steps, instead of those of its schedule.

        It may permute each global batch, which does not change what a state refers to. Those
        begin at `boundaries`, and `ends` divides `positions` among them.
        """
        return positions

    def fingerprint(self) -> dict[str, Any]:
        """The order's parameters, except length, seed and epoch, for the loader's state."""

    def windows(self, first: int, last: int) -> list["WindowSpan"]:
        """Under a block shuffle, roughly the windows that these positions use, for prefetching."""
        return []
