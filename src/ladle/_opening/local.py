"""The local FileSystem."""

import bisect
import contextlib
import errno
import fnmatch
import glob
import os
import stat
from collections.abc import Hashable, Iterator

from ladle._errors import DataError
from ladle._opening.listing import WILDCARD, Entry, FileSystem, Kind, OpenFile, with_any_case
from ladle._platform import open_file
from ladle._storage.local import LocalFile


class LocalFileSystem(FileSystem):
    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}  # so that thousands of globs list their folder once

    def classify(self, path: str) -> Kind:
        if not os.path.lexists(path) and WILDCARD.search(os.path.splitdrive(path)[1]):
            return "glob"
        return "folder" if stat.S_ISDIR(os.stat(path).st_mode) else "file"

    def glob(self, pattern: str) -> list[tuple[str, bool]]:
        root = os.path.dirname(pattern)
        # Folders that exist are taken literally, brackets included.
        while not os.path.isdir(root) and root != os.path.dirname(root):
            root = os.path.dirname(root)
        os.stat(root)  # raises for a drive or a share that is not there
        if not (found := self._glob(with_any_case(pattern[len(root) :].lstrip(os.sep))[0], root)):
            raise FileNotFoundError(errno.ENOENT, "No file matches", pattern)
        paths = [os.path.normpath(os.path.join(root, match)) for match in found]
        return [(path, os.path.isdir(path)) for path in paths]

    def _glob(self, pattern: str, root: str) -> list[str]:
        if os.sep in pattern or "**" in pattern:
            return glob.glob(pattern, root_dir=root, recursive=True)
        if root not in self._names:
            self._names[root] = sorted(os.listdir(root))
        names, prefix = self._names[root], WILDCARD.split(pattern, 1)[0]
        first = bisect.bisect_left(names, prefix)
        end = bisect.bisect_right(names, prefix, first, key=lambda name: name[: len(prefix)])
        if os.path.normcase("A") != "A":  # letter case does not matter here
            first, end = 0, len(names)
        return [one for one in fnmatch.filter(names[first:end], pattern) if prefix or one[0] != "."]

    def entries(self, folder: str) -> list[Entry]:
        try:
            with os.scandir(folder) as listing:
                return [Entry(e.name, e.path, _is_folder(e), e.is_symlink()) for e in listing]
        except PermissionError:
            raise DataError(
                f"{folder} cannot be listed: permission denied. Give this user access, or leave "
                "the folder out with a glob."
            ) from None

    def identity(self, folder: str) -> Hashable:
        status = os.stat(folder)
        return status.st_dev, status.st_ino

    def size(self, path: str) -> int | None:
        return os.path.getsize(path) if os.access(path, os.F_OK) else None

    def file(self, path: str) -> LocalFile:
        return LocalFile.of(path, os.stat(path))

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[OpenFile]:
        try:
            with open(path, "rb", opener=open_file) as stream:
                status = os.fstat(stream.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise DataError(f"{path} is a pipe or a device. Write its contents to a file.")
                yield LocalFile.of(path, status), stream
        except PermissionError:
            raise DataError(
                f"{path} cannot be read: permission denied. Give this user read access."
            ) from None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # a link may be a loop


def absolute(path: str | os.PathLike[str]) -> str:
    path = os.path.expanduser(path)
    # abspath would simply drop "link/..", which is not where the system goes.
    if os.pardir in path.split(os.sep) and not os.altsep:  # except on Windows
        above, _, below = f"{path}{os.sep}".rpartition(os.pardir + os.sep)
        path = os.path.join(os.path.realpath(above + os.pardir), below)
    return os.path.abspath(path)
