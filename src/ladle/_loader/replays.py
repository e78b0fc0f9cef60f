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
    settings: Hashable
    origin: "str | weakref.ref[Any]"
    data: "weakref.ref[Loadable]"


# By the calls that built it: the latest loader, if it has served epoch 0 and no other.
_first_epochs: dict[int, _FirstEpoch] = {}


class ReplayCheck:
    """Created along with its loader. Loaders that are built elsewhere have another purpose."""

    def __init__(self) -> None:
        calls, frame = [], inspect.currentframe()
        while frame is not None:
            calls.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        self._key = hash(tuple(calls))
        self._before = _first_epochs.pop(self._key, None)
        self.is_due = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_before": None}

    def cancel(self) -> None:
        """For when the user chooses an epoch, or the loader goes on to another."""
        self.is_due = False
        _first_epochs.pop(self._key, None)

    def run(self, data: Loadable, settings: Hashable, is_random: bool, may_be_random: bool) -> None:
        """Call it when the first pass has proved to be more than a peek.

        A validation loader is often rebuilt, and should repeat itself. So code that only
        `may_be_random` counts if the rows were chosen anew.
        """
        self.is_due, before, origin = False, self._before, _origin(data)
        _first_epochs[self._key] = _FirstEpoch(settings, origin, weakref.ref(data))
        for key in list(_first_epochs)[:-_MAX_REMEMBERED]:
            _first_epochs.pop(key, None)
        if before is None or before.settings != settings or not _is_same(before.origin, origin):
            return
        if is_random or (may_be_random and before.data() is not data):
            warnings.warn(
                "This code has built the same loader before. Each new loader starts at epoch 0, so "
                "this one replays the same order and randomness. Keep one loader for all epochs, "
                "or call loader.set_epoch(epoch) on each new one.",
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
