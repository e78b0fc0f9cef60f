"""Divides a process's limited number of memory mappings among its datasets."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from ladle._native import kernel

_BUDGET = 40_000  # Linux allows a process 65,530
_FEW_FILES = 64  # datasets this small are exempt, and have only the C kernel's overall limit
_REBALANCE_SECONDS, _IDLE_SECONDS = 1, 10


class Mappings:
    """A kernel file handle that maps at most its share of files, and reads the rest unmapped."""

    def __init__(self, open_handle: Callable[[], Any], files: int) -> None:
        self._open_handle, self.handle = open_handle, open_handle()
        self.files, self.last_read = files, 0.0
        self._next_rebalance = 0.0 if files > _FEW_FILES else float("inf")

    def for_reading(self) -> Any:
        now = self.last_read = time.monotonic()
        if now >= self._next_rebalance:
            _counted.add(weakref.ref(self, _counted.discard))
            self._next_rebalance = now + _REBALANCE_SECONDS
            _rebalance([one for ref in _counted.copy() if (one := ref())], now)
        return self.handle

    def limit(self, max_files: int) -> None:
        if kernel.limit_mappings(self.handle, max_files) > max_files + _FEW_FILES:
            # The old handle unmaps its files once no thread is reading from it.
            handle = self._open_handle()
            kernel.limit_mappings(handle, max_files)
            self.handle = handle


_counted: set[weakref.ref[Mappings]] = set()


def _rebalance(mappings: list[Mappings], now: float) -> None:
    """Busy datasets get equal shares, up to what they need. Idle ones share the remainder."""
    left, busy = _BUDGET, {one for one in mappings if now - one.last_read < _IDLE_SECONDS}
    for group in (busy, set(mappings) - busy):
        for done, one in enumerate(sorted(group, key=lambda one: one.files)):
            share = min(one.files, left // (len(group) - done))
            one.limit(share)
            left -= share
