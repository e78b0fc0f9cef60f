"""The last stretch of a batch's way, which a framework's loader replaces."""

from collections.abc import Iterator

from ladle._types import Allocate, Batch


class Handover:
    """Leaves batches as NumPy arrays."""

    def __init__(self, allocate: Allocate) -> None:
        self.allocate = allocate

    def prepare(self, batches: list[Batch]) -> list[Batch]:
        """Runs ahead of the consumer, on a thread of this process."""
        return batches

    def deliver(self, batches: list[Batch]) -> Iterator[Batch]:
        """Runs on the consumer's thread, with what `prepare` returned."""
        return iter(batches)
