"""Warns when a loader that is built anew for each epoch repeats the one before it."""

import contextlib
import dis
import inspect
import itertools
import warnings
import weakref
from collections.abc import Hashable
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Index
from ladle._dataset.epochs import Epochs
from ladle._user_code.references import is_library_code

_MAX_REMEMBERED, _COMPARED_ROWS = 64, 2**14
_MAX_NESTING = 16


class _FirstEpoch(NamedTuple):
    settings: Hashable
    origin: "str | weakref.ref[Any]"
    data: "weakref.ref[Epochs]"
    rows: Index  # the first ones, as they are numbered beneath all views


# By the calls that built it: the latest loader, if it has served epoch 0 and no other.
_first_epochs: dict[int, _FirstEpoch] = {}


class ReplayCheck:
    """Created along with its loader. Loaders that are built elsewhere have another purpose."""

    def __init__(self) -> None:
        self._calls, frame = list[tuple[CodeType, int]](), inspect.currentframe()
        while frame is not None:
            if not frame.f_globals.get("__name__", "").startswith("ladle."):
                self._calls.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        self._key = hash(tuple((id(code), offset) for code, offset in self._calls))
        self._before = _first_epochs.pop(self._key, None)
        self.is_due = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_before": None, "_calls": []}

    def cancel(self) -> None:
        """For when the user chooses an epoch, or the loader goes on to another."""
        self.is_due = False
        _first_epochs.pop(self._key, None)

    def run(self, data: Epochs, settings: Hashable, is_random: bool, may_be_random: bool) -> None:
        """Call it when the first pass has proved to be more than a peek.

        A validation loader is often rebuilt, and should repeat itself. So code that only
        `may_be_random` counts if the rows were chosen anew.
        """
        self.is_due, before, table = False, self._before, data.table
        rows = table.rows(np.arange(min(len(table), _COMPARED_ROWS)))
        kind = str(data) if data.is_weighted else len(data)
        now = _FirstEpoch(
            (settings, kind, *table.fields.items()), _origin(data), weakref.ref(data), rows
        )
        _first_epochs[self._key] = now
        for key in list(_first_epochs)[:-_MAX_REMEMBERED]:
            _first_epochs.pop(key, None)
        if before is None or before.settings != now.settings:
            return
        is_replay = (
            (is_random or (may_be_random and before.data() is not data))
            and _is_same(before.origin, now.origin)
            and np.isin(rows, before.rows).any()  # unlike the parts of a split
            and any(itertools.starmap(_is_in_users_loop, self._calls))
        )
        if is_replay:
            warnings.warn(
                "This loop has built the same loader before. Each new loader starts at epoch 0, so "
                "this one replays the same order and randomness. Keep one loader for all epochs, "
                "or call loader.set_epoch(epoch) on each new one.",
                stacklevel=4,
            )


def _is_in_users_loop(code: CodeType, offset: int) -> bool:
    """A test runner's loop, or a notebook's, also repeats code, but not once per epoch."""
    if is_library_code(code):
        return False
    jumps = (one for one in dis.get_instructions(code) if one.opcode in dis.hasjrel + dis.hasjabs)
    return any(jump.argval <= offset <= jump.offset for jump in jumps)


def _origin(data: Epochs) -> "str | weakref.ref[Any]":
    """What all views of the data have in common, even if it was opened or wrapped again."""
    columns = data.table.columns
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
