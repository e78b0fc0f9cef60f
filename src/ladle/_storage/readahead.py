"""Puts many reads in flight for files that are not in memory."""

import resource

import numpy as np

from ladle._arrays import Index
from ladle._memory import available_memory, can_stay_cached
from ladle._native import kernel
from ladle._storage.mappings import Mappings
from ladle._storage.ranges import Ranges, merged

_GAP = 2**14  # reading this much more costs a disk less than another request
_REQUEST_BYTES = 2**15  # what it could read in sequence in the time of one small request
_EXTENT = 2**21
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def disk_activity() -> int:
    """A count that grows whenever this thread starts a read from a disk, or waits for one."""
    usage = resource.getrusage(_THIS_THREAD)
    return usage.ru_inblock + usage.ru_majflt


class ReadAhead:
    """Threads share one without a lock: a lost update only changes a hint."""

    def __init__(self, files: Mappings, sizes: Index) -> None:
        self._files, self._sizes = files, sizes
        self._total = int(sizes.sum())
        self._requests = 0
        self._fits: bool | None = None

    @property
    def fits(self) -> bool:
        """Whether all the files can stay in the page cache."""
        if self._fits is None:
            self._fits = self._total < 2**24 or can_stay_cached(self._total, available_memory())
        return self._fits

    def start(self, ranges: Ranges) -> None:
        """For scattered rows."""
        ranges = merged(ranges, _GAP)
        # Once small reads have cost as much as reading everything would, and everything fits, the
        # rest is read in long stretches. That is never more than twice as slow as the best choice.
        if self._requests * _REQUEST_BYTES > self._total and self.fits:
            self._fill_around(ranges)
        elif self._advise(ranges):
            self._requests += len(ranges)

    def start_blocks(self, ranges: Ranges, wanted: bool) -> bool:
        """For blocks that are read for a while. Returns whether any had to come from a disk."""
        if wanted:
            return self._advise(merged(ranges, _GAP))
        # The system spares pages that have been used, and would evict those still to be used.
        if not self.fits:
            kernel.advise(self._files.for_reading(), merged(ranges, 0), False)
        return False

    def _advise(self, ranges: Ranges) -> bool:
        before = disk_activity()
        kernel.advise(self._files.for_reading(), ranges, True)
        return disk_activity() != before

    def _fill_around(self, ranges: Ranges) -> None:
        """Reads whole extents, which only pays if the rest of them is wanted later."""
        wide = ranges.copy()
        wide[:, 1] -= wide[:, 1] % _EXTENT
        wide[:, 2] = -(-(ranges[:, 1] + ranges[:, 2]) // _EXTENT) * _EXTENT - wide[:, 1]
        wide = merged(wide, 0)
        counts = wide[:, 2] // _EXTENT
        extents = wide.repeat(counts, axis=0)
        extents[:, 1] += (
            np.arange(len(extents)) - (counts.cumsum() - counts).repeat(counts)
        ) * _EXTENT
        extents[:, 2] = (self._sizes[extents[:, 0]] - extents[:, 1]).clip(max=_EXTENT)
        kernel.load_huge_pages(self._files.for_reading(), extents)
        kernel.advise(self._files.for_reading(), extents, True)
