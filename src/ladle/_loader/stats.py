"""Whether loading is the bottleneck."""

from dataclasses import dataclass

from ladle._errors import count_text


@dataclass(slots=True)
class Stats:
    """The consumer's seconds in one pass: waiting for batches, and working between them."""

    batches: int = 0
    waited: float = 0.0
    worked: float = 0.0

    @property
    def wait_fraction(self) -> float:
        return self.waited / (self.waited + self.worked) if self.waited else 0.0

    def __str__(self) -> str:
        return (
            f"{count_text(self.batches, 'step')}: waited {self.waited:.3g} s for batches "
            f"({self.wait_fraction:.1%} of the time), worked {self.worked:.3g} s"
        )
