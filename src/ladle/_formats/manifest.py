"""The manifest of a saved dataset. A stored format: see docs/formats.md."""

import json
import operator
import os
from typing import IO, NamedTuple

from ladle._errors import DataError

NAME = "ladle.json"
_FORMAT = "ladle dataset"
_VERSION = 1
_MAX_BYTES = 2**29


class Manifest(NamedTuple):
    rows: int
    files: dict[str, str]  # field -> file name
    classes: list[str] | dict[int, str] | None


def write(folder: str, manifest: Manifest) -> None:
    fields = [{"name": name, "file": file} for name, file in manifest.files.items()]
    keys = {"format": _FORMAT, "version": _VERSION, "rows": manifest.rows, "fields": fields}
    if isinstance(manifest.classes, dict):
        keys |= {"classes": list(manifest.classes.values()), "labels": list(manifest.classes)}
    elif manifest.classes is not None:
        keys["classes"] = manifest.classes
    with open(os.path.join(folder, NAME), "x", encoding="ascii") as stream:
        json.dump(keys, stream, indent=1)
        stream.flush()
        os.fsync(stream.fileno())


def parse(stream: IO[bytes], size: int, path: str) -> Manifest:
    try:
        keys = json.loads(stream.read(min(size, _MAX_BYTES)))
        if keys["format"] != _FORMAT:
            raise ValueError("it names another format")
        if keys["version"] != _VERSION:
            raise DataError(
                f"{path} has format version {keys['version']!r}, and this ladle reads version "
                f"{_VERSION}. Upgrade ladle."
            )
        files = {field["name"]: field["file"] for field in keys["fields"]}
        if not files or len(files) != len(keys["fields"]) or type(keys["rows"]) is not int:
            raise ValueError("its fields or rows are missing or repeated")
        for name, file in files.items():
            if not isinstance(name, str) or os.path.basename(file) != file or "\0" in file:
                raise ValueError(f"{file!r} is not a plain file name")
        classes = keys.get("classes")
        if classes is not None and (type(classes) is not list or set(map(type, classes)) - {str}):
            raise ValueError("its classes are not a list of names")
        if "labels" in keys:
            classes = dict(zip(map(operator.index, keys["labels"]), classes or [], strict=True))
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise DataError(
            f"{path} is not a valid ladle manifest ({error!s:.200}). Save the dataset again, or "
            "open its .npy files as a dict of fields."
        ) from None
    return Manifest(keys["rows"], files, classes)
