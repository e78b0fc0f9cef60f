"""The last stretch of a batch's way, which a framework's loader replaces."""

from collections.abc import Iterator, Sequence

from ladle._arrays import Allocate, Batch


class OutputConverter:
    """Leaves batches as NumPy arrays."""

    starts_early = False  # whether it has a use for `start`

    def __init__(self, allocate: Allocate) -> None:
        self.allocate = allocate

    def prepare(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Runs ahead of the consumer, on a thread of this process."""
        return batches

    def start(self, *prepared: Sequence[Batch]) -> None:
        """May run on the consumer's thread, with what is ready to be delivered next."""

    def deliver(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Runs on the consumer's thread, with what `prepare` returned."""
        return iter(batches)
