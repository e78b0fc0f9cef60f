"""Where a loader stands: its epoch, how far that has got, and whether it is being replayed."""

import warnings
from collections.abc import Callable

from ladle._order.schedule import START, Position, Schedule


class Pass:
    """One run through an epoch. `step` is the next to be delivered."""

    def __init__(self, epoch: int, start: Position, schedule: Schedule) -> None:
        self.epoch, self.start, self.schedule = epoch, start, schedule
        self.step = schedule.first_step

    @property
    def is_complete(self) -> bool:
        return self.step == self.schedule.steps

    @property
    def position(self) -> Position:
        if self.step == self.schedule.first_step and not self.is_complete:
            return self.start
        return self.schedule.position_after(self.step - 1)


class Cursor:
    def __init__(self, length: int, is_random: bool) -> None:
        self._length = length
        self._may_warn = is_random
        self.epoch = 0
        self._latest: Pass | None = None  # since the epoch was last set or loaded
        self._loaded: tuple[int, Position] | None = None  # until a pass takes it up
        self._epoch_was_set = False
        self._indexed = 0
        self._last_indexed = -1

    @property
    def position(self) -> Position:
        if self._latest is not None:
            return self._latest.position
        if self._loaded is not None and self._loaded[0] == self.epoch:
            return self._loaded[1]
        return START

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._latest, self._epoch_was_set = epoch, None, True
        self._indexed, self._last_indexed = 0, -1

    def load(self, epoch: int, position: Position) -> None:
        self.set_epoch(epoch)
        self._loaded, self._epoch_was_set = (epoch, position), False

    def begin(self, schedule_from: Callable[[Position], Schedule]) -> Pass:
        latest, start = self._latest, self.position
        if start.rows == self._length and (latest is not None or not self._epoch_was_set):
            self.set_epoch(self.epoch + 1)
            start = START
        elif latest is not None and start != latest.start:
            if latest.step > 1:  # more than a peek
                self._warn(
                    f"The last pass over epoch {self.epoch} stopped at step {latest.step} of "
                    f"{latest.schedule.steps}, so this one replays the same order and randomness",
                    stacklevel=4,
                )
            start = START
        self._latest, self._loaded = Pass(self.epoch, start, schedule_from(start)), None
        return self._latest

    def note_indexed(self, step: int, steps: int) -> None:
        """Looking at a batch again is fine. Going through the whole epoch again is a mistake."""
        if step == self._last_indexed:
            return
        sweeping = (self._last_indexed, step) == (0, 1)
        self._indexed, self._last_indexed = self._indexed + 1, step
        if self._indexed >= (steps + 2 if sweeping else 2 * steps):
            self._warn(
                f"Indexing has gone over epoch {self.epoch} before, and replays the same order "
                "and randomness",
                stacklevel=5,
            )

    def _warn(self, what: str, stacklevel: int) -> None:
        if self._may_warn:
            self._may_warn = False
            warnings.warn(
                f"{what}. Call loader.set_epoch(e) before each epoch.", stacklevel=stacklevel
            )
