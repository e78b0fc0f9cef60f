"""Finds a medium's files in a folder, a glob or a list, and warns of folders that mislead."""

import glob
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ladle._errors import DataError, count_text, list_text
from ladle._opening.listing import FileSystem, in_natural_order, visible_entries, walk
from ladle._opening.local import LocalFileSystem
from ladle._opening.specs import FileSystems, in_order, is_path, path_or_url
from ladle._paths import Paths, join_path, with_slashes
from ladle._storage.remote.store import CONNECTIONS
from ladle._storage.remote.urls import Url
from ladle._threads import parallel_map

_MAX_OTHER_SUFFIXES = 64

_Files = list[tuple[FileSystem, str]]


class Medium(NamedTuple):
    """Which files are of one medium, and the words for them in messages."""

    noun: str  # for one file. It is also the field's name.
    opener: str  # the public function
    library: str  # that knows the suffixes
    suffixes: tuple[str, ...]
    unreadable: tuple[str, ...]  # suffixes that raise an error, and are not skipped
    format_of: Callable[[str], str | None]  # from a local file's header
    # For a root and its folders: what to do instead, if they do not look like classes.
    folder_advice: Callable[[str, list[str]], str | None]


class Found(NamedTuple):
    """The files by class folder or, if there are no classes, all under None."""

    root: str  # that all paths start with
    files: dict[str | None, _Files]
    is_listed: bool = False  # the user gave their order

    @property
    def used_folders(self) -> list[str]:
        return [str(name) for name, some in self.files.items() if some]


def find_files(
    source: Any, medium: Medium, has_classes: bool, storage_options: Mapping[str, Any] | None
) -> Found:
    systems, finder = FileSystems(storage_options), _Finder(medium)
    if is_path(source):
        system, path = systems.find(path_or_url(source))
        kind = system.classify(path)
        root = path if kind == "folder" else ""
        if root and has_classes:
            found = Found(root, finder.classes(system, path))
        else:
            found = Found(root, {None: finder.files(system, path, kind)})
    else:
        items = in_order(source)
        if not items or not all(map(is_path, items)):
            raise ValueError(
                f"{medium.opener} takes a folder, a glob, or a list of at least one path."
            )
        places = [systems.find(path_or_url(item)) for item in items]
        threads = CONNECTIONS if isinstance(path_or_url(items[0]), Url) else 1
        each = parallel_map(lambda place: finder.files(*place), places, threads)
        files = [file for some in each for file in some]
        found = Found("", {None: files}, is_listed=len(items) > 1 or len(files) == 1)
    finder.warn_of_skipped()
    if not any(found.files.values()):
        place = found.root or f"The source of {medium.opener}"
        raise DataError(
            f"{place} has no {medium.noun}s: no file has a suffix that {medium.library} knows. If "
            "they have another suffix or none, pass a list of their paths."
        )
    return found


def has_files(path: str, medium: Medium) -> bool:
    system, path = FileSystems().find(path_or_url(path))
    found = _Finder(medium).files(system, path)
    return bool(found) and found[0][1].lower().endswith(medium.suffixes)


class _Finder:
    def __init__(self, medium: Medium) -> None:
        self._medium, self._suffixes = medium, medium.suffixes
        self._skipped: dict[str, str] = {}  # a local file for each suffix

    def classes(self, system: FileSystem, root: str) -> dict[str | None, _Files]:
        """Sorted as torchvision's ImageFolder sorts them, so that its labels carry over."""
        files, folders, _ = visible_entries(system, root)
        loose = self._of_medium(system, Paths(join_path(root, name) for name in files))
        folders = sorted(set(folders) - {"__MACOSX"})
        found = {name: self.files(system, join_path(root, name), "folder") for name in folders}
        if not any(found.values()):
            return {None: loose}
        noun, inside = self._medium.noun, sum(map(len, found.values()))
        if len(loose) > inside:
            pattern = join_path(glob.escape(root), "*" + os.path.splitext(loose[0][1])[1])
            raise DataError(
                f"{root} has {count_text(len(loose), noun)} of its own, but only {inside:,} in "
                "its subfolders, so those do not look like classes. If they are, move the other "
                f"{noun}s out. If not, open a glob: ladle.{self._medium.opener}({pattern!r})"
            )
        if loose:
            names = list_text((os.path.basename(path) for _, path in loose), 3)
            warnings.warn(
                f"{root} has {count_text(len(loose), noun)} outside the class folders, which "
                f"will be skipped: {names}.",
                stacklevel=5,
            )
        return dict(found.items())

    def files(self, system: FileSystem, path: str, kind: str = "") -> _Files:
        if (kind := kind or system.classify(path)) == "file":
            return [(system, path)]
        files, folders = (Paths(), [path]) if kind == "folder" else system.glob(path)
        for folder in folders:
            files.extend(walk(system, folder, ("",), needed=self._suffixes))
        kept = (one for one in files if "/__MACOSX/" not in with_slashes(one[len(path) :]))
        return self._of_medium(system, Paths(kept))

    def _of_medium(self, system: FileSystem, paths: Paths) -> _Files:
        found = []
        for path in in_natural_order(paths):
            if path.lower().endswith(self._suffixes):
                found.append((system, path))
            elif path.lower().endswith(self._medium.unreadable):
                raise DataError(f"{path} is in a format that ladle cannot read. Convert it.")
            elif isinstance(system, LocalFileSystem) and len(self._skipped) < _MAX_OTHER_SUFFIXES:
                self._skipped.setdefault(os.path.splitext(path)[1], path)
        return found

    def warn_of_skipped(self) -> None:
        for path in filter(os.path.isfile, self._skipped.values()):
            if kind := self._medium.format_of(path):
                warnings.warn(
                    f"{path} is a {kind} {self._medium.noun}, but files with its suffix are "
                    "skipped. To read them, rename them, or pass a list of paths.",
                    stacklevel=5,
                )
