"""Writes a dataset as plain .npy files, atomically."""

import contextlib
import errno
import os
import re
import shutil
import warnings
from collections.abc import Iterator

from ladle._columns.breaks import saved_run_starts
from ladle._dataset.copies import has_copies
from ladle._dataset.field_writers import FieldWriter
from ladle._dataset.overlaps import has_overlaps
from ladle._dataset.save_tasks import encoded_parts
from ladle._dataset.table import Table
from ladle._fields import Field, without_lengths
from ladle._formats.saved import manifest
from ladle._formats.saved.runs import encode_runs
from ladle._platform import locked
from ladle._progress import progress
from ladle._storage.remote.urls import is_url
from ladle._user_code.executors import (
    RANDOM_ON_THREADS,
    ExecutorChoice,
    check_executor,
    uses_threads,
)

_DEVICE = re.compile(r"aux|con|nul|prn|(com|lpt)\d", re.I)  # names that Windows reserves
_STAGE = ".ladle-saving"  # hidden, so that ladle.open skips what a killed save leaves
_LOCK = ".lock"
_FIELDS_PER_PASS = 256  # more would leave few rows for each read


def save(folder: str, table: Table, executor: ExecutorChoice) -> None:
    columns, rows = table.columns, len(table)
    check_executor(executor)
    if columns.traits.is_random and uses_threads(executor):
        raise ValueError(RANDOM_ON_THREADS)
    if is_url(folder):
        raise ValueError("save writes only to a local folder, not to a URL. Upload that folder.")
    folder, fields = os.path.realpath(os.path.expanduser(folder)), without_lengths(columns.fields)
    if not rows:
        raise ValueError("This dataset has no rows, so there is nothing to save.")
    if columns.traits.is_random:
        warnings.warn(
            "The wrapped dataset or map draws random numbers, and saving it freezes one draw for "
            "every epoch. Save it without its augmentation, and augment in the loader.",
            stacklevel=3,
        )
    _refuse_occupied(folder)
    parent, name = os.path.split(folder)
    # A folder that exists may be a mount point or somebody's working directory, so it is kept.
    exists = os.path.isdir(folder)
    stage = os.path.join(folder, _STAGE) if exists else os.path.join(parent, f".{name}{_STAGE}")
    stems, saved = file_stems(fields), dict[str, manifest.SavedField]()
    with _staging(stage, folder) as staged:
        _refuse_occupied(folder)
        names = list(fields)
        # Each pass would run the user's code again.
        per_pass = len(names) if columns.traits.is_wrapped else _FIELDS_PER_PASS
        with progress("ladle: saving", rows, " rows") as advance:
            for first in range(0, len(names), per_pass):
                writers = {
                    name: FieldWriter(os.path.join(staged, stems[name]), name, fields[name], rows)
                    for name in names[first : first + per_pass]
                }
                with contextlib.closing(encoded_parts(table, list(writers), executor)) as parts:
                    for part in parts:
                        for name, writer in writers.items():
                            writer.write(part.fields[name])
                        advance(part.rows * len(writers) / len(names))
                saved |= {name: writer.finish() for name, writer in writers.items()}
        listed = manifest.Manifest(rows, saved, columns.classes, _past(table))
        manifest.write(staged, listed)
        if exists:
            # The manifest goes first: until the rest has followed, it makes open refuse the folder.
            for file in (manifest.NAME, *listed.files):
                os.rename(os.path.join(staged, file), os.path.join(folder, file))
        else:
            os.rename(staged, folder)


def _past(table: Table) -> manifest.Past:
    history = table.history()
    return manifest.Past(
        encode_runs(saved_run_starts(table.columns, table.rows), len(table)),
        overlaps=history.has_overlaps or has_overlaps(table),
        copies=history.has_copies or has_copies(table) or bool(history.repeated_times()),
    )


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
        stack.callback(_remove_if_empty, stage)  # Windows may keep the lock file until it is closed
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
            if error.filename or error.errno is None:  # or it may be the user's own
                raise
            raise OSError(
                error.errno, f"{error.strerror}, so nothing was saved to", folder
            ) from None


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def file_stems(fields: dict[str, Field]) -> dict[str, str]:
    """A field's name is its file's only where that is safe on any file system."""
    files, taken = {}, set()
    for number, name in enumerate(fields):
        safe = re.fullmatch(r"\w[\w-]{0,99}", name, re.ASCII) and name.lower() not in taken
        taken.add(name.lower())
        files[name] = name if safe and not _DEVICE.fullmatch(name) else f"field.{number}"
    return files
