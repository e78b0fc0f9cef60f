"""Puts many reads in flight for files that are not in memory."""

import resource
from typing import Any

from ladle._memory import available_memory
from ladle._native import kernel
from ladle._storage.ranges import Ranges, merged
from ladle._types import Index

_GAP = 2**14  # reading this much more costs a disk less than another request
_REQUEST_BYTES = 2**15  # what it could read in sequence in the time of one small request
_EXTENT = 2**21
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def disk_activity() -> int:
    """A count that grows whenever this thread starts a read from a disk, or waits for one."""
    usage = resource.getrusage(_THIS_THREAD)
    return usage.ru_inblock + usage.ru_majflt


class ReadAhead:
    def __init__(self, files: Any, sizes: Index) -> None:
        self._files, self._sizes = files, sizes
        self._total = int(sizes.sum())
        self._requests = 0
        self._is_filling = False

    def start(self, ranges: Ranges) -> bool:
        """Returns whether anything had to come from a disk."""
        before = disk_activity()
        ranges = merged(ranges, _GAP)
        kernel.advise(self._files, self._widened(ranges) if self._is_filling else ranges)
        if disk_activity() == before:
            return False
        # Once small reads have cost as much as reading everything would, and everything fits, the
        # rest is read in long stretches. That is never more than twice as slow as the best choice.
        self._requests += len(ranges)
        if self._requests * _REQUEST_BYTES > self._total:
            self._requests = 0
            self._is_filling = self._total < available_memory() // 2
        return True

    def _widened(self, ranges: Ranges) -> Ranges:
        ends = -(-(ranges[:, 1] + ranges[:, 2]) // _EXTENT) * _EXTENT
        ranges[:, 1] -= ranges[:, 1] % _EXTENT
        ranges[:, 2] = ends.clip(max=self._sizes[ranges[:, 0]]) - ranges[:, 1]
        return merged(ranges, 0)
