"""Converts batches for delivery. A framework's loader subclasses this."""

from collections.abc import Iterator, Sequence

from ladle._arrays import Allocate, Batch


class OutputConverter:
    """Leaves batches as NumPy arrays. `allocate` provides the memory that they are read into."""

    def __init__(self, allocate: Allocate) -> None:
        self.allocate = allocate

    def prepare(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Runs on a worker thread of this process."""
        return batches

    def start(self, *prepared: Sequence[Batch]) -> None:
        """May run on the iterating thread, with the groups that will be delivered next."""

    def deliver(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Runs on the iterating thread, with what `prepare` returned."""
        return iter(batches)
