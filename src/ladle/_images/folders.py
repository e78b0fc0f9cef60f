"""ladle.open_images."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ladle._arguments import checked_int, unknown_id
from ladle._arrays import starts_of
from ladle._columns.column import Column
from ladle._columns.column_set import ColumnSet
from ladle._columns.encoded import is_vocabulary
from ladle._columns.stored import Pairing
from ladle._dataset.dataset import Dataset
from ladle._dataset.decoding_images import ImageMode, image_options
from ladle._errors import DataError, count_text, list_text
from ladle._fields import Classes, by_label
from ladle._images.columns import LabelColumn, LocalPaths, RemoteBytes
from ladle._opening.dataset_files import note_sorting
from ladle._opening.local import LocalFileSystem
from ladle._opening.pairing import Sorting
from ladle._opening.specs import sorting_of
from ladle._paths import Paths

_Path = str | os.PathLike[str]


def open_images(
    source: _Path | Iterable[_Path] | None = None,
    size: int | Sequence[int] | None = None,
    *,
    classes: Any = None,
    mode: ImageMode = "RGB",
    upright: bool | None = None,
    unknown: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    folder: _Path | None = None,
) -> Dataset:
    """Open image files, as the field "image": by default uint8 RGB, with channels first.

    A folder with one subfolder per class also gives "label" (int64, indexing `ds.classes`).

    >>> import os, PIL.Image
    >>> os.makedirs("train/cat")
    >>> PIL.Image.new("RGB", (640, 480)).save("train/cat/1.jpg")
    >>> ds = ladle.open_images("train", size=224)
    >>> ds[0]["image"].shape, ds.classes
    ((3, 224, 224), ['cat'])

    Args:
        source: A folder, a glob or a list of paths. Any of them may be URLs.
        size: The (height, width), or the side of a square, to stretch each image to. Without it,
            images may differ in size only if the loader's first transforms give them one.
        classes: Another split's `ds.classes`, a dict from names to labels, or a `Vocab`. Defaults
            to the sorted folder names.
        mode: "RGB"; "L" for greyscale; "mask" for class numbers, which are never blended; or
            "unchanged" for every band at its own depth.
        upright: Whether to apply EXIF orientation. By default it is applied, unless the image is
            joined with a mask that was drawn on its stored pixels.
        unknown: The label for a folder that is not in `classes`. Without it, that is an error.
        storage_options: fsspec's options for URLs.
        folder: Another name for `source`.
    """
    from ladle._columns.images import ImageColumn  # imports Pillow
    from ladle._images.finding import check_class_names, find_images

    if (source is None) == (folder is None):
        raise TypeError("open_images needs one source: a folder, a glob or a list of paths.")
    (sides, mode), unknown = image_options(size, mode, upright), unknown_id(unknown)
    given = None if classes is None or is_vocabulary(classes) else _checked_classes(classes)
    if classes is None and unknown is not None:
        raise ValueError("unknown= is the label for folders outside classes=, so pass that too.")
    has_classes = mode != "mask" or classes is not None
    spec: Any = folder if source is None else source
    spec = spec.tolist() if hasattr(spec, "tolist") else spec
    root, files, is_listed = find_images(spec, has_classes, storage_options)
    listed = [file for some in files.values() for file in some]
    encoded, paths = _encoded(listed, "in order" if is_listed else "by name")
    image = ImageColumn(encoded, paths.__getitem__, sides, mode, are_files=True, upright=upright)
    sorting = sorting_of(spec, len(paths))
    if None in files:
        if classes is not None:
            raise ValueError(
                "classes= needs a folder with one subfolder of images per class. To label other "
                'images, join them: ladle.open({"image": ladle.open_images(...), "label": labels})'
            )
        return _dataset(ColumnSet({"image": image}), sorting)
    names, used = list(map(str, files)), [str(name) for name, some in files.items() if some]
    if classes is None:
        check_class_names(root, used)
    known, label_of = given or _labels(names, classes)
    if unknown is None and (missing := [name for name in used if name not in label_of]):
        raise DataError(
            f"{root} has {count_text(len(missing), 'folder')} not listed in classes=: "
            f"{list_text(map(repr, missing))}. Add each to the classes, move it, or pass unknown=."
        )
    labels = np.array([label_of.get(name, unknown or 0) for name in names], np.int64)
    label = LabelColumn(starts_of([len(some) for some in files.values()]), labels)
    return _dataset(ColumnSet({"image": image, "label": label}, known), sorting)


def _dataset(columns: ColumnSet, sorting: Sorting) -> Dataset:
    note_sorting(columns, [sorting])
    return Dataset(columns)


def _encoded(files: list[tuple[Any, str]], pairing: Pairing) -> tuple[Column, Paths]:
    paths = Paths(path for _, path in files)
    are_local = {isinstance(system, LocalFileSystem) for system, _ in files}
    if len(are_local) > 1:
        raise ValueError("Open local images and URLs separately, and use ladle.concat.")
    if all(are_local):
        return LocalPaths(paths, pairing), paths
    return RemoteBytes(paths, pairing, [system.file(path) for system, path in files]), paths


def _labels(names: list[str], vocab: Any) -> tuple[Classes, dict[str, int]]:
    """The classes, and each name's label. Several names may have one label."""
    if vocab is None:
        return names, {name: label for label, name in enumerate(names)}
    ids = vocab.encode(names, unknown=-1).tolist()
    label_of = {name: label for label, name in zip(ids, names, strict=True) if label >= 0}
    return {label: name for name, label in label_of.items()}, label_of


def _checked_classes(classes: Any) -> tuple[Classes, dict[str, int]]:
    checked: Classes
    if isinstance(classes, Mapping) and classes and all(isinstance(key, str) for key in classes):
        label_of = {k: checked_int("A label in classes", v, 0) for k, v in classes.items()}
        checked = dict(sorted({v: k for k, v in reversed(label_of.items())}.items()))
        return (list(checked.values()) if max(checked) < len(checked) else checked), label_of
    if isinstance(classes, Mapping):
        checked = {checked_int("A label in classes", k, 0): v for k, v in classes.items()}
    elif isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str):
        checked = classes.tolist() if isinstance(classes, np.ndarray) else list(classes)
    else:
        kind = type(classes).__name__
        raise TypeError(f"classes must be a list of names, a dict or a Vocab, not {kind}.")
    names = by_label(checked).values()
    if not all(isinstance(name, str) for name in names):
        raise TypeError("classes must hold the names of folders, as strings.")
    if len(set(names)) < len(names):
        raise ValueError("classes contains the same name twice.")
    return checked, {name: label for label, name in by_label(checked).items()}
