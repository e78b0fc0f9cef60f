"""The manifest of a saved dataset. A stored format: see docs/formats.md."""

import json
import operator
import os
from typing import IO, Any, NamedTuple

from ladle._dtypes import ML_FLOATS
from ladle._errors import DataError
from ladle._formats.folders import Files
from ladle._formats.format import checked_shape
from ladle._formats.layouts import BYTE

NAME = "ladle.json"
_FORMAT = "ladle dataset"
_VERSION = 2
_MAX_BYTES = 2**29


class SavedField(NamedTuple):
    """All but `file` need version 2."""

    file: str
    dtype: str | None = None  # if .npy has no name for it
    offsets: str | None = None  # the file that divides the values into variable-length rows
    pad_bytes: str | None = None  # in hexadecimal
    pad_value: Any = None  # instead, for strings that are not padded with bytes
    strings: str | None = None  # "text" or "bytes"
    string_offsets: str | None = None  # the file that divides the bytes into strings
    valid: str | None = None  # the file with a bit per string, which is 0 for None
    shape: tuple[int, ...] = ()  # of the strings in one value
    mask: bool | None = None  # whether its values are class numbers, which resizing must not blend

    @property
    def files(self) -> list[str]:
        others = self.offsets, self.string_offsets, self.valid
        return [self.file, *(one for one in others if one is not None)]


class Manifest(NamedTuple):
    rows: int
    fields: dict[str, SavedField]
    classes: list[str] | dict[int, str] | None

    @property
    def files(self) -> list[str]:
        return [file for field in self.fields.values() for file in field.files]


def write(folder: str, manifest: Manifest) -> None:
    fields = [
        {"name": name} | {key: one for key, one in field._asdict().items() if one not in (None, ())}
        for name, field in manifest.fields.items()
    ]
    version = 1 if all(len(field) == 2 for field in fields) else _VERSION  # for older releases
    keys = {"format": _FORMAT, "version": version, "rows": manifest.rows, "fields": fields}
    if isinstance(manifest.classes, dict):
        keys |= {"classes": list(manifest.classes.values()), "labels": list(manifest.classes)}
    elif manifest.classes is not None:
        keys["classes"] = manifest.classes
    with open(os.path.join(folder, NAME), "x", encoding="ascii", newline="\n") as stream:
        json.dump(keys, stream, indent=1)
        stream.flush()
        os.fsync(stream.fileno())


def is_manifest(path: str) -> bool:
    return os.path.basename(path) == NAME


def read_manifest(system: Files, path: str) -> Manifest:
    with system.open(path) as (file, stream):
        return parse(stream, file.size, path)


def parse(stream: IO[bytes], size: int, path: str) -> Manifest:
    try:
        keys = json.loads(stream.read(min(size, _MAX_BYTES)))
        if keys["format"] != _FORMAT:
            raise ValueError("it names another format")
        if keys["version"] not in (1, _VERSION):
            raise DataError(
                f"{path} has format version {keys['version']!r}, and this ladle reads up to "
                f"version {_VERSION}. Upgrade ladle."
            )
        fields = {one["name"]: _field(one, keys["version"]) for one in keys["fields"]}
        if not fields or len(fields) != len(keys["fields"]) or type(keys["rows"]) is not int:
            raise ValueError("its fields or rows are missing or repeated")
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
    return Manifest(keys["rows"], fields, classes)


def _field(keys: Any, version: int) -> SavedField:
    known = SavedField._fields if version > 1 else ["file"]
    field = SavedField(**{key: keys[key] for key in known if key in keys})
    for file in field.files:
        if not isinstance(keys["name"], str) or os.path.basename(file) != file or "\0" in file:
            raise ValueError(f"{file!r} is not a plain file name")
    is_known = field.dtype in (None, *ML_FLOATS) and field.strings in (None, "text", "bytes")
    is_scalar = isinstance(field.pad_value, str | int | float | None)
    if not (is_known and is_scalar and isinstance(field.pad_bytes, str | None)):
        raise ValueError(f"the field {keys['name']!r} has an unknown type or pad value")
    if bool(field.strings) != bool(field.string_offsets) or 0 in field.shape:
        raise ValueError(f"the strings of {keys['name']!r} are not described")
    return field._replace(shape=checked_shape(field.shape, BYTE))
