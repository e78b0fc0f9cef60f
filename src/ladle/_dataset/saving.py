"""Writes a dataset as plain .npy files, atomically."""

import contextlib
import errno
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from ladle._arrays import Batch, Index
from ladle._columns.column_set import ColumnSet
from ladle._columns.fields import Field, field_bytes
from ladle._formats import manifest, npy
from ladle._platform import locked
from ladle._progress import Advance, progress

Scan = Callable[[list[str]], Iterator[tuple[Index, Batch]]]

_STAGE = ".ladle-saving"  # hidden, so that ladle.open skips what a killed save leaves
_LOCK = ".lock"
_OPEN_FILES = 32  # fields that share one pass over the rows


def save(folder: str, columns: ColumnSet, rows: int, scan: Scan) -> None:
    folder, fields = os.path.realpath(os.path.expanduser(folder)), columns.fields
    if not rows:
        raise ValueError("This dataset has no rows, so there is nothing to save.")
    if objects := [name for name, field in fields.items() if field.dtype.hasobject]:
        raise ValueError(
            f"The field {objects[0]!r} holds text or other Python objects, which have no fixed "
            "size. Leave it out with wrap's fields=, or turn it into ids with ds.encode."
        )
    if ragged := [name for name, field in fields.items() if field._is_ragged]:
        raise ValueError(
            f"The rows of {ragged[0]!r} differ in length, and a saved field is one array. Save its "
            "values end to end with np.save, and open them with offsets=."
        )
    if columns.traits.is_random:
        warnings.warn(
            "The wrapped dataset draws random numbers, and saving it freezes one draw for every "
            "epoch. Save it without its augmentation, and augment in the loader.",
            stacklevel=3,
        )
    _refuse_occupied(folder)
    parent, name = os.path.split(folder)
    # A folder that exists may be a mount point or somebody's working directory, so it is kept.
    exists = os.path.isdir(folder)
    stage = os.path.join(folder, _STAGE) if exists else os.path.join(parent, f".{name}{_STAGE}")
    files = _file_names(fields)
    with _staging(stage, folder) as staged:
        _refuse_occupied(folder)
        with progress("ladle: saving", rows * sum(map(field_bytes, fields.values()))) as advance:
            names = list(fields)
            for first in range(0, len(names), _OPEN_FILES):
                some = names[first : first + _OPEN_FILES]
                paths = {name: os.path.join(staged, files[name]) for name in some}
                _write_fields(paths, fields, rows, scan, advance)
        manifest.write(staged, manifest.Manifest(rows, files, columns.classes))
        if exists:
            # The manifest goes first: until the rest has followed, it makes open refuse the folder.
            for file in (manifest.NAME, *files.values()):
                os.rename(os.path.join(staged, file), os.path.join(folder, file))
        else:
            os.rename(staged, folder)


def _write_fields(
    paths: dict[str, str], fields: dict[str, Field], rows: int, scan: Scan, advance: Advance
) -> None:
    with contextlib.ExitStack() as stack:
        outs = {name: stack.enter_context(open(path, "xb")) for name, path in paths.items()}
        for name, out in outs.items():
            out.write(npy.header(fields[name].dtype, (rows, *fields[name].shape)))
        for _, batch in scan(list(paths)):
            for name, out in outs.items():
                advance(out.write(batch[name].reshape(-1).view(np.uint8).data))
        for out in outs.values():
            out.flush()
            os.fsync(out.fileno())


def _refuse_occupied(folder: str) -> None:
    if os.path.lexists(folder) and (
        not os.path.isdir(folder) or set(os.listdir(folder)) - {_STAGE, "lost+found"}
    ):
        raise FileExistsError(
            errno.EEXIST, "save never overwrites. Give it a new or empty folder, not", folder
        )


@contextlib.contextmanager
def _staging(stage: str, folder: str) -> Iterator[str]:
    """An empty folder to write into. What a killed save left there is removed."""
    os.makedirs(stage, exist_ok=True)
    staged = os.path.join(stage, "files")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(os.path.join(stage, _LOCK), wait=False))
        except BlockingIOError:
            raise FileExistsError(errno.EEXIST, "Another save is writing to", folder) from None
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        shutil.rmtree(staged, ignore_errors=True)
        os.mkdir(staged)
        try:
            yield staged
        except OSError as error:
            if error.filename:
                raise
            raise OSError(
                error.errno, f"{error.strerror}, so nothing was saved to", folder
            ) from None


def _file_names(fields: dict[str, Field]) -> dict[str, str]:
    """A field's name is its file's only where that is safe on any file system."""
    files, taken = {}, set()
    for number, name in enumerate(fields):
        safe = re.fullmatch(r"\w[\w-]{0,99}", name, re.ASCII) and name.lower() not in taken
        taken.add(name.lower())
        files[name] = f"{name}.npy" if safe else f"field.{number}.npy"
    return files
