"""The kernel's table of open files, with its faults put into words."""

import errno
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ladle._errors import DataError
from ladle._native import kernel, twin
from ladle._types import Array, Index


class Stamp(NamedTuple):
    """What tells one version of a file from the next."""

    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, _as_int64(status.st_mtime_ns), _as_int64(status.st_ino))


def _as_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class FileTable:
    """Paths and in-memory arrays to gather from. Each path has a stamp and a kind of check."""

    def __init__(self, sources: Sequence[str | Array], stamps: Index) -> None:
        self._sources, self._stamps = sources, stamps
        self._handle = kernel.open_files(
            tuple(
                os.fsencode(source) if isinstance(source, str) else source.data
                for source in sources
            ),
            stamps,
        )

    def gather(self, index: Index, columns: list[twin.Column]) -> None:
        if fault := kernel.gather(self._handle, index, columns):
            raise self._explain(*fault)

    def sweep(self) -> None:
        if fault := kernel.sweep(self._handle):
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
        size, mtime_ns, inode, check = self._stamps[file].tolist()
        if check == twin.CHECK_SIZE:
            return DataError(
                f"{path}, in ladle's cache, was removed or damaged while in use. Open the dataset "
                "again to unpack it afresh."
            )
        return changed(path, Stamp(size, mtime_ns, inode), code)


def changed(path: str, stamp: Stamp, code: int = 0) -> DataError:
    """The error for a file that a read found to be no longer the one that was opened."""
    try:
        now = Stamp.of(os.stat(path))
    except FileNotFoundError:
        return DataError(
            f"{path} has vanished since the dataset was opened. Put it back, or open the dataset "
            "again without it."
        )
    except OSError as error:
        now, code = stamp, error.errno or code
    if now == stamp:
        return DataError(
            f"{path} could not be read: {os.strerror(code or errno.EIO)}. Check its permissions, "
            "and the disk or mount that it is on."
        )
    what = "has been rewritten"
    if now.size < stamp.size:
        what = f"has shrunk from {stamp.size:,} to {now.size:,} bytes"
    return DataError(
        f"{path} {what} since the dataset was opened. Wait until it is completely written, then "
        "open the dataset again."
    )


def single_file(path: str, stamp: Stamp) -> FileTable:
    return FileTable([path], np.array([[*stamp, twin.CHECK_ALL]], np.int64))
