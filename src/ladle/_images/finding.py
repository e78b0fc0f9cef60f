"""Finds the image files in a folder, a glob or a list, and warns of folders that mislead."""

import glob
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from ladle._errors import DataError, count_text, list_text
from ladle._formats import images
from ladle._opening.listing import FileSystem, in_natural_order, visible_entries, walk
from ladle._opening.local import LocalFileSystem
from ladle._opening.specs import FileSystems, in_order, is_path, path_or_url
from ladle._paths import Paths, join_path, with_slashes
from ladle._storage.remote.store import CONNECTIONS
from ladle._storage.remote.urls import Url
from ladle._threads import parallel_map

# Image formats that Pillow lacks without a plug-in. They raise an error, and are not skipped.
_UNREADABLE = (".heic", ".heif", ".jxl")
_MAX_OTHER_SUFFIXES = 64
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "dev", "eval"}
_PICTURES = {"image", "images", "img", "imgs", "jpegimages", "photos"}
_MASKS = {"mask", "masks", "label", "labels", "annotations", "gt", "segmentationclass", "trimaps"}


class Found(NamedTuple):
    """The files by class folder or, if there are no classes, all under None."""

    root: str  # that all paths start with
    files: dict[str | None, list[tuple[FileSystem, str]]]
    is_listed: bool = False  # the user gave their order


def find_images(source: Any, has_classes: bool, storage_options: Mapping[str, Any] | None) -> Found:
    """Without `has_classes`, subfolders are searched but are no classes."""
    systems, finder = FileSystems(storage_options), _Finder()
    if is_path(source):
        system, path = systems.find(path_or_url(source))
        if (kind := system.classify(path)) == "folder" and has_classes:
            found = Found(path, finder.classes(system, path))
        else:
            found = Found(
                path if kind == "folder" else "", {None: finder.files(system, path, kind)}
            )
    else:
        items = in_order(source)
        if not items or not all(map(is_path, items)):
            raise ValueError("open_images takes a folder, a glob, or a list of at least one path.")
        places = [systems.find(path_or_url(item)) for item in items]
        threads = CONNECTIONS if isinstance(path_or_url(items[0]), Url) else 1
        each = parallel_map(lambda place: finder.files(*place), places, threads)
        found = Found(
            "",
            {None: [file for files in each for file in files]},
            len(items) > 1 or len(each[0]) == 1,
        )
    finder.warn_of_skipped()
    if not any(found.files.values()):
        raise DataError(
            f"{found.root or 'The source of open_images'} has no images: no file has a suffix that "
            "Pillow knows. If they have another suffix or none, pass a list of their paths."
        )
    return found


def has_images(path: str) -> bool:
    system, path = FileSystems().find(path_or_url(path))
    found = _Finder().files(system, path)
    return bool(found) and found[0][1].lower().endswith(images.readable_suffixes())


class _Finder:
    def __init__(self) -> None:
        self._suffixes = images.readable_suffixes()
        self._skipped: dict[str, str] = {}  # a local file for each suffix

    def classes(
        self, system: FileSystem, root: str
    ) -> dict[str | None, list[tuple[FileSystem, str]]]:
        """Sorted as torchvision's ImageFolder sorts them, so that its labels carry over."""
        files, folders, _ = visible_entries(system, root)
        loose = self._images(system, Paths(join_path(root, name) for name in files))
        folders = sorted(set(folders) - {"__MACOSX"})
        found = {name: self.files(system, join_path(root, name), "folder") for name in folders}
        if not any(found.values()):
            return {None: loose}
        if len(loose) > (inside := sum(map(len, found.values()))):
            pattern = join_path(glob.escape(root), "*" + os.path.splitext(loose[0][1])[1])
            raise DataError(
                f"{root} has {count_text(len(loose), 'image')} of its own, but only {inside:,} in "
                "its subfolders, so those do not look like classes. If they are, move the other "
                f"images out. If not, open a glob: ladle.open_images({pattern!r})"
            )
        if loose:
            names = list_text((os.path.basename(path) for _, path in loose), 3)
            warnings.warn(
                f"{root} has {count_text(len(loose), 'image')} outside the class folders, which "
                f"will be skipped: {names}.",
                stacklevel=4,
            )
        return dict(found.items())

    def files(self, system: FileSystem, path: str, kind: str = "") -> list[tuple[FileSystem, str]]:
        if (kind := kind or system.classify(path)) == "file":
            return [(system, path)]
        files, folders = (Paths(), [path]) if kind == "folder" else system.glob(path)
        for folder in folders:
            files.extend(walk(system, folder, ("",), arrays=False, needed=self._suffixes))
        kept = (one for one in files if "/__MACOSX/" not in with_slashes(one[len(path) :]))
        return self._images(system, Paths(kept))

    def _images(self, system: FileSystem, paths: Paths) -> list[tuple[FileSystem, str]]:
        found = []
        for path in in_natural_order(paths):
            if path.lower().endswith(self._suffixes):
                found.append((system, path))
            elif path.lower().endswith(_UNREADABLE):
                raise DataError(f"{path} is in a format that ladle cannot read. Convert it.")
            elif isinstance(system, LocalFileSystem) and len(self._skipped) < _MAX_OTHER_SUFFIXES:
                self._skipped.setdefault(os.path.splitext(path)[1], path)
        return found

    def warn_of_skipped(self) -> None:
        for path in filter(os.path.isfile, self._skipped.values()):
            if found := images.header(path):
                warnings.warn(
                    f"{path} is a {found[0]} image, but files with its suffix are skipped. To read "
                    "them, rename them, or pass a list of paths.",
                    stacklevel=4,
                )


def check_class_names(root: str, names: list[str]) -> None:
    """`names` are the folders that have images."""

    def call(name: str, more: str = "") -> str:
        return f"ladle.open_images({join_path(root, name)!r}{more})"

    def message(advice: str) -> str:
        return (
            f"The folders of {root} would be its classes, but {list_text(map(repr, names))} do not "
            f"look like classes. {advice}\nIf they are classes, pass classes={names!r}."
        )

    pictures, masks = (
        [one for one in names if one.lower() in kind] for kind in (_PICTURES, _MASKS)
    )
    if all(name.lower().rstrip("0123456789") in _SPLITS for name in names):
        advice = f"Open one split at a time: {call(max(names, key=lambda n: 'train' in n.lower()))}"
    elif pictures and masks:
        fields = f'"image": {call(pictures[0])}, "mask": {call(masks[0], ", mode=" + repr("mask"))}'
        raise DataError(message(f"To pair them: ladle.open({{{fields}}})"))
    elif pictures == names:
        advice = f"For the images alone, to join with their labels: {call(pictures[0])}"
    else:
        return
    warnings.warn(message(advice), stacklevel=3)
