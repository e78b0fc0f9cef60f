"""ladle.open_images: finds the classes and their files."""

import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ladle._arguments import checked_int, height_and_width
from ladle._arrays import starts_of
from ladle._columns.column_set import ColumnSet
from ladle._columns.encoded import is_vocabulary
from ladle._columns.fields import Classes, by_label
from ladle._dataset.dataset import Dataset
from ladle._errors import DataError, count_text, list_text
from ladle._images.paths import Paths
from ladle._opening.listing import natural_key, visible_entries, walk
from ladle._opening.local import LocalFileSystem, absolute

_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm pnm avif jp2".split()  # noqa: SIM905
)
# Image formats that cannot be decoded. They raise an error rather than being skipped silently.
_UNREADABLE = (".heic", ".heif", ".jxl")


def open_images(
    folder: str | os.PathLike[str],
    size: int | Sequence[int] | None = None,
    *,
    classes: Any = None,
) -> Dataset:
    """Open a folder with one subfolder of images per class, like torchvision's `ImageFolder`.

    The fields are "image" (uint8 RGB, channels first) and "label" (int64, indexing `ds.classes`).

    >>> import os, PIL.Image
    >>> os.makedirs("train/cat")
    >>> PIL.Image.new("RGB", (640, 480)).save("train/cat/1.jpg")
    >>> ds = ladle.open_images("train", size=224)
    >>> ds[0]["image"].shape, ds.classes
    ((3, 224, 224), ['cat'])

    Args:
        size: The (height, width), or the side of a square, to resize each image to. The aspect
            ratio is not kept. Without it, all images must have the same size.
        classes: Another split's `ds.classes`, or a `Vocab`, so that labels match across splits.
            Defaults to the sorted folder names.
    """
    from ladle._images.column import ImageColumn, LabelColumn  # imports Pillow

    sides = None if size is None else height_and_width("size", size, 1)
    is_vocab = is_vocabulary(classes)
    given = None if classes is None or is_vocab else _checked_classes(classes)
    root = absolute(folder)
    names = _class_folders(root)
    paths, counts, suffixes = Paths(root), [], _SUFFIXES + _UNREADABLE
    for name in names:
        found = walk(LocalFileSystem(), os.path.join(root, name), suffixes, arrays=False)
        files = sorted(found, key=natural_key)
        if unreadable := [file for file in files if file.lower().endswith(_UNREADABLE)]:
            raise DataError(f"{unreadable[0]} is in a format that ladle cannot read. Convert it.")
        paths.extend(files)
        counts.append(len(files))
    if not paths:
        raise DataError(
            f"{root} has no folder with images in it. Put each class's images in a folder of its "
            "own, such as train/cat/1.jpg, and open the parent folder (train)."
        )
    if is_vocab:
        ids = classes.encode(names, unknown=-1).tolist()
        given = {label: name for label, name in zip(ids, names, strict=True) if label >= 0}
        # Not the inverse of `given`: an existing Redis hash may map two names to one id.
        label_of = {name: label for label, name in zip(ids, names, strict=True) if label >= 0}
    else:
        given = names if given is None else given
        label_of = {name: label for label, name in by_label(given).items()}
    if unknown := [name for name in itertools.compress(names, counts) if name not in label_of]:
        raise DataError(
            f"{root} has {count_text(len(unknown), 'folder')} not listed in classes=: "
            f"{list_text(map(repr, unknown))}. Add each to the classes, or rename or move it."
        )
    labels = np.array([label_of.get(name, -1) for name in names], np.int64)
    images, labelled = ImageColumn(paths, sides), LabelColumn(starts_of(counts), labels)
    return Dataset(ColumnSet({"image": images, "label": labelled}, given))


def _checked_classes(classes: Any) -> Classes:
    checked: Classes
    if isinstance(classes, Mapping):
        checked = {checked_int("A label in classes", k, 0): v for k, v in classes.items()}
    elif isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str):
        checked = classes.tolist() if isinstance(classes, np.ndarray) else list(classes)
    else:
        kind = type(classes).__name__
        raise TypeError(f"classes must be a list of names or a Vocab, not {kind}.")
    names = by_label(checked).values()
    if not all(isinstance(name, str) for name in names):
        raise TypeError("classes must hold the names of folders, as strings.")
    if len(set(names)) < len(names):
        raise ValueError("classes contains the same name twice.")
    return checked


def _class_folders(root: str) -> list[str]:
    """Sorted as torchvision's ImageFolder sorts them, so that its labels carry over."""
    entries = {one.name: one for one in visible_entries(LocalFileSystem(), root)}
    names = sorted(name for name, one in entries.items() if one.is_folder and name != "__MACOSX")
    loose = [n for n, one in entries.items() if n.lower().endswith(_SUFFIXES) and not one.is_folder]
    if names and loose:
        warnings.warn(
            f"{root} has {count_text(len(loose), 'image')} outside the class folders, which will "
            f"be skipped: {list_text(loose, 3)}.",
            stacklevel=3,
        )
    return names
