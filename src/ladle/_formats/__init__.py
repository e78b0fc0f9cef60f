"""From a file's header to where its rows lie."""

import os
import stat
import zipfile
from typing import IO, NamedTuple

from ladle._errors import DataError
from ladle._formats import npy, npz, raw
from ladle._formats.layout import DEFAULT_FIELD, Members, StoredArray


class Contents(NamedTuple):
    status: os.stat_result
    members: Members
    is_archive: bool


def read_contents(path: str, options: raw.OpenOptions) -> Contents:
    """What a file holds, going by its first bytes rather than its name."""
    try:
        with open(path, "rb", opener=_without_blocking) as stream:
            status = os.fstat(stream.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{path} is a pipe or a device. Write its contents to a file.")
            sidecar = raw.read_sidecar(path)
            return Contents(status, *read_members(stream, status.st_size, path, sidecar, options))
    except PermissionError as error:
        raise DataError(
            f"{error.filename} cannot be read: permission denied. Give this user read access."
        ) from None


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def read_members(
    stream: IO[bytes],
    size: int,
    path: str,
    sidecar: StoredArray | None,
    options: raw.OpenOptions,
) -> tuple[Members, bool]:
    """The arrays in a stream, and whether it is an archive."""
    described = sidecar is not None or options.dtype is not None
    suffix = os.path.splitext(path)[1].lower()
    if size == 0 and (not described or suffix in (".npy", ".npz")):
        raise DataError(f"{path} is empty (0 bytes). Copy or write it again, or remove it.")
    start = stream.read(len(npy.MAGIC))
    if start == npy.MAGIC:
        arrays = npy.read_arrays(stream, size, path)
    # Raw values can begin with zip's four bytes by chance.
    elif suffix == ".npz" or (
        start.startswith(npz.MAGICS) and (not described or zipfile.is_zipfile(stream))
    ):
        return npz.read_members(stream, size, path), True
    else:
        arrays = [raw.describe(size, path, sidecar, options)]
    for array in arrays:
        raw.refuse_disagreement(array, path, sidecar, options)
    return {DEFAULT_FIELD: arrays}, False
