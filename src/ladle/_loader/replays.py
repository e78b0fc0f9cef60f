"""Warns when a loader that is built anew for each epoch repeats the one before it."""

import contextlib
import inspect
import warnings
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from ladle._loader.ordering import Loadable

_MAX_REMEMBERED = 256
_MAX_NESTING = 16


class _FirstEpoch(NamedTuple):
    check: "ReplayCheck"
    origin: "str | weakref.ref[Any]"
    data: "weakref.ref[Loadable]"


# Of loaders that have served only epoch 0, by the calls that built them and by their settings.
_first_epochs: dict[int, _FirstEpoch] = {}


class ReplayCheck:
    """Created along with its loader. Loaders that are built elsewhere have another purpose."""

    def __init__(self) -> None:
        calls, frame = [], inspect.currentframe()
        while frame is not None:
            calls.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        self._key = hash(tuple(calls))
        self.is_due = True

    def cancel(self) -> None:
        """For when the user chooses an epoch, or the loader goes on to another."""
        self.is_due = False
        if (known := _first_epochs.get(self._key)) and known.check is self:
            _first_epochs.pop(self._key, None)

    def run(self, data: Loadable, settings: Hashable, is_random: bool, may_be_random: bool) -> None:
        """Call it when the first pass has proved to be more than a peek.

        A validation loader is often rebuilt, and should repeat itself. So code that only
        `may_be_random` counts if the rows were chosen anew.
        """
        self.is_due, self._key = False, hash((self._key, settings))
        before, origin = _first_epochs.pop(self._key, None), _origin(data)
        _first_epochs[self._key] = _FirstEpoch(self, origin, weakref.ref(data))
        for key in list(_first_epochs)[:-_MAX_REMEMBERED]:
            _first_epochs.pop(key, None)
        if before is None or not _is_same(before.origin, origin):
            return
        has_new_rows = before.data() is not data
        if is_random or (may_be_random and has_new_rows):
            warnings.warn(
                "This line has built a loader over the same data before. Each new loader starts "
                "at epoch 0, so this one replays the same order and randomness. Keep one loader "
                "for all epochs, or call loader.set_epoch(epoch) on each new one.",
                stacklevel=4,
            )


def _origin(data: Loadable) -> "str | weakref.ref[Any]":
    """What all views of the data have in common, even if it was opened or wrapped again."""
    columns = data._dataset._columns
    source: Any = columns.traits.sources[0] if columns.traits.sources else columns
    if (paths := getattr(source, "paths", None)) and paths[0]:
        return str(paths[0])
    origin = weakref.ref(source)
    with contextlib.suppress(TypeError, KeyError):  # at the innermost dataset, as of a Subset
        for _ in range(_MAX_NESTING):
            source = vars(source)["dataset"]
            origin = weakref.ref(source)
    return origin


def _is_same(one: "str | weakref.ref[Any]", other: "str | weakref.ref[Any]") -> bool:
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    return one() is other()
