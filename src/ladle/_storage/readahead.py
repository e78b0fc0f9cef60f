"""Keeps many reads in flight for local files that are not in the page cache."""

import numpy as np

from ladle._arrays import Index, starts_of
from ladle._native import kernel
from ladle._platform import disk_activity, fits_in_page_cache
from ladle._storage.mappings import Mappings
from ladle._storage.reader import Ranges, merged

_GAP = 2**14  # reading through a gap this long is cheaper than another disk request
_REQUEST_BYTES = 2**15  # what a disk reads sequentially in the time of one small request
_EXTENT = 2**21


class ReadAhead:
    """Shared by threads without a lock, since a lost update only affects prefetching."""

    def __init__(self, files: Mappings, sizes: Index, is_cold: bool) -> None:
        self.is_cold = is_cold  # whether the latest read went to a disk
        self._files, self._sizes, self._total = files, sizes, int(sizes.sum())
        self._requests = 0
        self.reads_directly = True  # until that has failed
        self._fits: bool | None = None

    @property
    def fits(self) -> bool:
        """Whether all the files can stay in the page cache."""
        if self._fits is None:
            self._fits = self._total < 2**24 or fits_in_page_cache(self._total)
        return self._fits

    def prefetch_rows(self, ranges: Ranges) -> None:
        ranges = merged(ranges, _GAP)
        # Once small reads have cost as much as reading everything, and everything fits, switch to
        # long reads. That is never more than twice as slow as the best choice.
        if self._requests * _REQUEST_BYTES > self._total and self.fits:
            self._load_extents(ranges)
        elif self._advise(ranges):
            self._requests += len(ranges)

    def prefetch_blocks(self, ranges: Ranges) -> bool:
        """Returns whether any block had to be read from disk."""
        # They stay in 4 KiB pages: huge pages made a block shuffle's first epoch a quarter slower.
        return self._advise(merged(ranges, _GAP))

    def release(self, ranges: Ranges) -> None:
        # By default the system keeps pages that have been used, and evicts prefetched ones.
        if not self.fits:
            kernel.advise(self._files.for_reading(), merged(ranges, 0), False)

    def _advise(self, ranges: Ranges) -> bool:
        before = disk_activity()
        kernel.advise(self._files.for_reading(), ranges, True)
        return disk_activity() != before

    def _load_extents(self, ranges: Ranges) -> None:
        """Read whole extents as huge pages. Later shuffled epochs ran about 40% faster."""
        wide = ranges.copy()
        wide[:, 1] -= wide[:, 1] % _EXTENT
        wide[:, 2] = -(-(ranges[:, 1] + ranges[:, 2]) // _EXTENT) * _EXTENT - wide[:, 1]
        wide = merged(wide, 0)
        counts = wide[:, 2] // _EXTENT
        extents = wide.repeat(counts, axis=0)
        extents[:, 1] += (np.arange(len(extents)) - starts_of(counts)[:-1].repeat(counts)) * _EXTENT
        extents[:, 2] = (self._sizes[extents[:, 0]] - extents[:, 1]).clip(max=_EXTENT)
        kernel.load_huge_pages(self._files.for_reading(), extents)
        kernel.advise(self._files.for_reading(), extents, True)
