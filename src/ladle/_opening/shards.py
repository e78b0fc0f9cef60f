"""One file, saved dataset or array in memory, as the segments of rows in each field."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ladle import _formats
from ladle._arrays import Array
from ladle._columns.fields import Classes
from ladle._columns.strided import RowFormat
from ladle._errors import DataError, count_text, list_text
from ladle._formats import manifest, raw
from ladle._formats.format import DEFAULT_FIELD, ArrayLayout, DataFile, OpenOptions
from ladle._opening.listing import FileSystem, has_sidecar, is_manifest, read_manifest
from ladle._platform import mapped_inode
from ladle._storage.cache import HEADER_BYTES
from ladle._storage.files import Storage
from ladle._storage.local import LocalFile
from ladle._storage.remote.store import RemoteFile
from ladle._storage.unpack import CachedArray

IN_MEMORY = "the array passed to ladle.open"


class Segment(NamedTuple):
    """Rows at regular offsets."""

    storage: Storage
    offset: int
    stride: int
    rows: int
    row_format: RowFormat


class Shard(NamedTuple):
    name: str
    fields: dict[str, list[Segment] | DataError]  # an error is raised if its field is asked for
    is_unnamed: bool  # one array with no name, as opposed to named fields
    classes: Classes | None = None


@contextlib.contextmanager
def open_data_file(
    system: FileSystem, path: str, options: OpenOptions
) -> Iterator[tuple[LocalFile | RemoteFile, DataFile]]:
    with system.open(path) as (file, stream):
        sidecar = None
        if has_sidecar(system, path):
            with system.open(path + raw.SIDECAR) as (_, text):
                sidecar = raw.parse_sidecar(text, path + raw.SIDECAR)
        yield file, DataFile(path, file.size, stream, stream.read(512), options, sidecar)


def read_shard(system: FileSystem, path: str, options: OpenOptions) -> Shard:
    if is_manifest(path):
        return _saved_shard(system, path, options)
    with open_data_file(system, path, options) as (file, data):
        members = _formats.describe(data)
    fields: dict[str, list[Segment] | DataError] = {}
    for member, arrays in members.items():
        name = DEFAULT_FIELD if member is None else member
        if isinstance(arrays, DataError):
            fields[name] = arrays
        elif options.row_per_file and len(arrays) > 1:
            raise DataError(
                f"{path} holds {len(arrays):,} arrays, so it is not one row. Open it without "
                "row_per_file, or save each array to its own file."
            )
        elif options.row_per_file or all(array.shape for array in arrays):
            fields[name] = [_segment(file, member, array, options) for array in arrays]
        elif member is None:
            raise DataError(
                f"{path} holds a single value (a 0-d array), so it has no rows. If each file is "
                "one row, pass row_per_file=True; otherwise leave this file out with a glob."
            )
    if not fields:
        raise DataError(f"{path} holds no array with rows. Write it again, or leave it out.")
    return Shard(path, fields, None in members)


def _segment(
    file: LocalFile | RemoteFile, member: str | None, array: ArrayLayout, options: OpenOptions
) -> Segment:
    if options.row_per_file:  # the array is read whole, so it can be transposed then
        fortran = array.transposed and not options.padded
        rows, row_format = 1, RowFormat(array.dtype, array.shape, fortran=fortran)
    else:
        rows, row_format = array.shape[0], RowFormat(array.dtype, array.shape[1:])
    fortran_shape = array.shape if array.transposed and not row_format.fortran else None
    if not array.nbytes or not (array.deflated or fortran_shape):
        return Segment(file, array.offset, row_format.nbytes, rows, row_format)
    cached = CachedArray(file, member, array.offset, array.nbytes, array.deflated, fortran_shape)
    return Segment(cached, HEADER_BYTES, row_format.nbytes, rows, row_format)


def _saved_shard(system: FileSystem, path: str, options: OpenOptions) -> Shard:
    saved, folder = read_manifest(system, path), os.path.dirname(path)
    if options.row_per_file:
        raise DataError(f"{folder} is a saved dataset of many rows. Leave out row_per_file.")
    fields: dict[str, list[Segment] | DataError] = {}
    for name, file in saved.files.items():
        if file == manifest.NAME or system.size(file := os.path.join(folder, file)) is None:
            raise DataError(f"{file} is missing from its saved dataset. Copy or save it again.")
        segments = read_shard(system, file, OpenOptions()).fields.get(DEFAULT_FIELD)
        if not isinstance(segments, list) or rows_in(segments) != saved.rows:
            raise DataError(
                f"{file} does not hold the {count_text(saved.rows, 'row')} that {path} lists. "
                "Copy or save the dataset again."
            )
        fields[name] = segments
    return Shard(folder, fields, False, saved.classes)


def memory_shard(array: Array) -> Shard:
    if array.dtype.hasobject or not array.ndim or np.ma.is_masked(array):
        raise DataError(
            f"An array passed to ladle.open is {array.dtype} {array.shape}, and has no rows of "
            "plain values: it is 0-d, masked or made of objects. Convert it, with np.stack, "
            ".filled() or .astype(str) for example."
        )
    row_format = RowFormat(array.dtype, array.shape[1:])
    storage, offset = _mapped_file(array) or (np.ascontiguousarray(array).reshape(-1).view("u1"), 0)
    segment = Segment(storage, offset, row_format.nbytes, len(array), row_format)
    return Shard(IN_MEMORY, {DEFAULT_FIELD: [segment]}, True)


def _mapped_file(array: Array) -> tuple[LocalFile, int] | None:
    """The file and offset of a read-only np.memmap, so that a pickle need not copy it."""
    root = array.base if isinstance(array.base, np.memmap) else array
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
        return None
    if root.mode != "r" or not array.flags.c_contiguous or not array.nbytes:
        return None
    path, offset = str(root.filename), root.offset + array.ctypes.data - root.ctypes.data
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        status = os.fstat(stream.fileno())
        # By now the name may belong to another file. Only the system knows which one is mapped.
        is_same = mapped_inode(array.ctypes.data) == status.st_ino
        if is_same and offset + array.nbytes <= status.st_size:
            return LocalFile.of(path, status), offset
    return None


def split_structured(shard: Shard) -> Shard:
    """The names of a bare array's structured dtype become fields."""
    if not shard.is_unnamed:
        return shard
    segments = shard.fields[DEFAULT_FIELD]
    assert isinstance(segments, list)
    segments = [segment for segment in segments if segment.rows] or segments
    names = {segment.row_format.dtype.names for segment in segments}
    if len(names) > 1 or not segments[0].row_format.dtype.names:
        return shard
    fields: dict[str, list[Segment] | DataError] = {
        name: [_part(segment, name) for segment in segments]
        for name in segments[0].row_format.dtype.names
    }
    return Shard(shard.name, fields, False)


def _part(segment: Segment, name: str) -> Segment:
    if segment.row_format.shape:  # a row is several records, so the member is not contiguous
        return segment._replace(row_format=segment.row_format._replace(name=name))
    assert segment.row_format.dtype.fields is not None
    dtype, offset, *_ = segment.row_format.dtype.fields[name]
    return segment._replace(
        offset=segment.offset + offset, row_format=RowFormat(dtype.base, dtype.shape)
    )


def rows_in(segments: list[Segment]) -> int:
    return sum(segment.rows for segment in segments)


def pick(shard: Shard, wanted: dict[str, str] | None) -> dict[str, list[Segment]]:
    """The wanted fields (new name -> the shard's name), or all. They must be equally long."""
    picked = {}
    for new_name, name in (wanted or {name: name for name in shard.fields}).items():
        segments = shard.fields.get(name)
        if segments is None:
            raise DataError(
                f"{shard.name} has no field {name!r}. Pick among those that it has: "
                f"{list_text(map(repr, shard.fields), 30)}."
            )
        if isinstance(segments, DataError):
            others = [other for other, found in shard.fields.items() if isinstance(found, list)]
            advice = f" To do without it, pass fields={others[:30]}." if others else ""
            raise DataError(f"{segments}{advice}")
        picked[new_name] = segments
    if len(picked) > 1:
        _refuse_different_lengths(shard.name, picked, wanted)
    return picked


def _refuse_different_lengths(
    name: str, picked: dict[str, list[Segment]], wanted: dict[str, str] | None
) -> None:
    groups: dict[int, list[str]] = {}
    for field, segments in picked.items():
        groups.setdefault(rows_in(segments), []).append(wanted[field] if wanted else field)
    if len(groups) > 1:
        options = [
            f"\n  fields=[{list_text(map(repr, names), 30)}] for {count_text(rows, 'row')}"
            for rows, names in groups.items()
        ]
        raise DataError(
            f"{name} has members of different lengths, which cannot be fields of the same rows. "
            f"Open one group at a time:{list_text(options, 12)}"
        )
