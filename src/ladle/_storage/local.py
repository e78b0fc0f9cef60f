"""The kernel's table of open files, with its faults put into words."""

import errno
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Array, Index
from ladle._errors import DataError
from ladle._native import fallback, kernel
from ladle._storage import tuning
from ladle._storage.mappings import Mappings
from ladle._storage.ranges import Ranges, column_ranges, gather_by_ranges, in_file_order
from ladle._storage.readahead import ReadAhead, disk_activity

_LONG_RUN = 256
_READS_IN_FLIGHT = 4096  # each holds a page or more until it is used


class FileVersion(NamedTuple):
    """What tells one version of a file from the next."""

    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileVersion":
        return cls(status.st_size, _as_int64(status.st_mtime_ns), _as_int64(status.st_ino))


def _as_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class LocalReader:
    """Paths and in-memory arrays to gather from. Each path has a stamp and a kind of check.

    While reads go to a disk the table counts as cold, and announces each call's ranges first.
    """

    def __init__(
        self, sources: Sequence[str | Array], file_versions: Index, mmap: bool = True
    ) -> None:
        self._sources, self._file_versions, self._mmap = sources, file_versions, mmap
        names = tuple(os.fsencode(one) if isinstance(one, str) else one.data for one in sources)
        paths, was_read = sum(isinstance(one, bytes) for one in names), np.zeros(len(names), bool)
        # It maps nothing, but shares the record of which files were read, and so can check them.
        self._unmapped = kernel.open_files(names, file_versions, False, was_read)
        opened = functools.partial(kernel.open_files, names, file_versions, mmap, was_read)
        self._mapped = Mappings(opened, paths if mmap else 0)
        self._read_ahead = ReadAhead(self._mapped, file_versions[:, 0])
        self._is_cold = paths > 0

    def _reads_plainly(self, planned: bool) -> bool:
        # Under memory pressure, mapped pages push out those that were read ahead and not yet used.
        return not self._mmap or (self._is_cold and not planned and not self._read_ahead.fits)

    def gather(
        self, index: Index, columns: list[fallback.GatherRequest], planned: bool = False
    ) -> None:
        # For rows that lie together the system's own read-ahead is faster: it uses larger pages.
        planned = planned or (self._is_cold and self._mmap and _lie_together(index))
        if self._reads_plainly(planned):
            gather_by_ranges(self, index, columns, planned)
        elif not self._read_mapped(tuning.gather, (index, columns), planned, column_ranges):
            self.gather(index, columns, planned)

    def copy(self, ranges: Ranges, out: Array, planned: bool = False) -> None:
        if self._reads_plainly(planned):
            self._read_plainly(ranges, out, planned)
        elif not self._read_mapped(kernel.copy, (ranges, out), planned, lambda ranges, _: ranges):
            self.copy(ranges, out, planned)

    def expect(self, ranges: Ranges, wanted: bool = True) -> bool:
        return self._read_ahead.start_blocks(ranges, wanted) or self._is_cold

    def _read_mapped(
        self,
        read: Callable[..., fallback.ReadFailure | None],
        request: tuple[Any, Any],
        planned: bool,
        ranges_in: Callable[[Any, Any], Ranges],
    ) -> bool:
        """Returns False if it gave up, on finding that the table has gone cold."""
        handle = self._mapped.for_reading()
        if not self._is_cold:
            fault = read(handle, *request, True)
            if fault and fault[0] == fallback.COLD:
                self._is_cold = True
                return False
            self._raise(fault)
            return True
        before = disk_activity()
        if not planned:
            self._read_ahead.start(ranges_in(*request))
        self._raise(read(handle, *request, False))
        self._is_cold = disk_activity() != before or kernel is fallback  # which never finds out
        return True

    def _read_plainly(self, ranges: Ranges, out: Array, planned: bool) -> None:
        before, ranges = disk_activity(), in_file_order(ranges)  # so that neighbours share a read
        step = len(ranges) + 1 if planned else _READS_IN_FLIGHT
        for at in range(0, len(ranges), step):
            if not planned:  # whether cold or not, since not every file system reports its reads
                self._read_ahead.start(ranges[at : at + step])
            self._raise(kernel.copy(self._unmapped, ranges[at : at + step], out, False))
        self._is_cold = disk_activity() != before or not self._mmap

    def check_unchanged(self) -> None:
        self._raise(kernel.check_unchanged(self._unmapped))

    def _raise(self, fault: fallback.ReadFailure | None) -> None:
        if fault:
            raise self._explain(*fault)

    def _explain(self, file: int, code: int) -> Exception:
        if file < 0:
            return MemoryError() if code else IndexError("A row lies outside the dataset.")
        path = self._sources[file]
        if not isinstance(path, str):
            return DataError(
                "An array passed to ladle.open maps a file that has shrunk since. Write the file "
                "again, and pass its path."
            )
        if code in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            return OSError(code, os.strerror(code), path)
        size, mtime_ns, inode, check = self._file_versions[file].tolist()
        if check == fallback.CHECK_SIZE:
            return DataError(
                f"{path}, in ladle's cache, was removed or damaged while in use. Open the dataset "
                "again to unpack it afresh."
            )
        return changed(path, FileVersion(size, mtime_ns, inode), code)


def _lie_together(index: Index) -> bool:
    return len(index) >= _LONG_RUN and index.max() - index.min() < 2 * len(index)


def changed(path: str, file_version: FileVersion, code: int = 0) -> DataError:
    """The error for a file that a read found to be no longer the one that was opened."""
    try:
        now = FileVersion.of(os.stat(path))
    except FileNotFoundError:
        return DataError(
            f"{path} has vanished since the dataset was opened. Put it back, or open the dataset "
            "again without it."
        )
    except OSError as error:
        now, code = file_version, error.errno or code
    if now == file_version:
        return DataError(
            f"{path} could not be read: {os.strerror(code or errno.EIO)}. Check its permissions, "
            "and the disk or mount that it is on."
        )
    what = "has been rewritten"
    if now.size < file_version.size:
        what = f"has shrunk from {file_version.size:,} to {now.size:,} bytes"
    return DataError(
        f"{path} {what} since the dataset was opened. Wait until it is completely written, then "
        "open the dataset again."
    )


def single_file(path: str, file_version: FileVersion) -> LocalReader:
    return LocalReader([path], np.array([[*file_version, fallback.CHECK_ALL]], np.int64))
