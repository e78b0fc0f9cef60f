"""One file, saved dataset or array in memory, as the rows that it gives to each field."""

import mmap
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ladle._arrays import Array
from ladle._columns.fields import Classes
from ladle._dataset.columns import RowFormat
from ladle._errors import DataError, count_text, list_text
from ladle._formats import manifest, read_contents
from ladle._formats.layout import DEFAULT_FIELD, Members, StoredArray
from ladle._formats.raw import OpenOptions
from ladle._opening.listing import is_manifest
from ladle._storage.cache import HEADER_BYTES
from ladle._storage.files import Holder, LocalFile
from ladle._storage.local import FileVersion
from ladle._storage.remote.store import RemoteFile
from ladle._storage.unpack import CachedArray

IN_MEMORY = "the array passed to ladle.open"


class Segment(NamedTuple):
    """Rows at even distances from one another."""

    holder: Holder
    offset: int
    stride: int
    rows: int
    form: RowFormat


class Shard(NamedTuple):
    name: str
    fields: dict[str, list[Segment] | DataError]  # an error waits until its field is asked for
    is_bare: bool  # an array with no name, as opposed to named fields
    classes: Classes | None = None


def read_shard(item: str | Array, open_options: OpenOptions, split_structured: bool) -> Shard:
    if isinstance(item, np.ndarray):
        shard = Shard(IN_MEMORY, {DEFAULT_FIELD: [_memory_piece(item)]}, True)
    elif is_manifest(item):
        return saved_shard(item, manifest.read(item), open_options, _saved_file)
    else:
        shard = _local_shard(item, open_options)
    return split(shard) if split_structured else shard


def _local_shard(path: str, open_options: OpenOptions) -> Shard:
    status, members, is_archive = read_contents(path, open_options)
    return file_shard(
        LocalFile(path, FileVersion.of(status)),
        members,
        is_archive,
        open_options,
        status.st_ctime_ns,
    )


def _saved_file(path: str) -> Shard | None:
    return _local_shard(path, OpenOptions()) if os.path.exists(path) else None


def file_shard(
    file: LocalFile | RemoteFile,
    members: Members,
    is_archive: bool,
    open_options: OpenOptions,
    ctime_ns: int = 0,
) -> Shard:
    path = file.path
    fields: dict[str, list[Segment] | DataError] = {}
    for name, arrays in members.items():
        if isinstance(arrays, DataError):
            fields[name] = arrays
        elif open_options.row_per_file and len(arrays) > 1:
            raise DataError(
                f"{path} holds {len(arrays):,} arrays, so it is not one row. Open it without "
                "row_per_file, or save each array to a file of its own."
            )
        elif open_options.row_per_file or all(array.shape for array in arrays):
            member = name if is_archive else None
            fields[name] = [_piece(file, member, array, open_options, ctime_ns) for array in arrays]
        elif not is_archive:
            raise DataError(
                f"{path} holds a single value (a 0-d array), so it has no rows. If each file is "
                "one row, pass row_per_file=True; otherwise leave this file out with a glob."
            )
    if not fields:
        raise DataError(f"{path} holds no array with rows. Write it again, or leave it out.")
    return Shard(path, fields, not is_archive)


def _piece(
    file: LocalFile | RemoteFile,
    member: str | None,
    array: StoredArray,
    open_options: OpenOptions,
    ctime_ns: int,
) -> Segment:
    if open_options.row_per_file:  # an array that is read at once may be in any order
        rows, form = (
            1,
            RowFormat(
                array.dtype, array.shape, fortran=array.transposed and not open_options.padded
            ),
        )
    else:
        rows, form = array.shape[0], RowFormat(array.dtype, array.shape[1:])
    stride = form.nbytes
    fortran_shape = array.shape if array.transposed and not form.fortran else None
    if not array.nbytes or not (array.deflated or fortran_shape):
        return Segment(file, array.offset, stride, rows, form)
    packed = CachedArray(
        file.path,
        file.file_version,
        member=member,
        offset=array.offset,
        nbytes=array.nbytes,
        deflated=array.deflated,
        fortran_shape=fortran_shape,
        ctime_ns=ctime_ns,
        remote=file if isinstance(file, RemoteFile) else None,
    )
    return Segment(packed, HEADER_BYTES, stride, rows, form)


def saved_shard(
    path: str,
    saved: manifest.Manifest,
    open_options: OpenOptions,
    read: Callable[[str], Shard | None],
) -> Shard:
    """`read` takes the path of one of the dataset's files, and gives None if it is missing."""
    folder = os.path.dirname(path)
    if open_options.row_per_file:
        raise DataError(f"{folder} is a saved dataset of many rows. Leave out row_per_file.")
    fields: dict[str, list[Segment] | DataError] = {}
    for name, file in saved.files.items():
        file = os.path.join(folder, file)
        if (shard := read(file)) is None:
            raise DataError(f"{file} is missing from its saved dataset. Copy or save it again.")
        pieces = shard.fields.get(DEFAULT_FIELD)
        if not isinstance(pieces, list) or rows_in(pieces) != saved.rows:
            raise DataError(
                f"{file} does not hold the {count_text(saved.rows, 'row')} that {path} lists. "
                "Copy or save the dataset again."
            )
        fields[name] = pieces
    return Shard(folder, fields, False, saved.classes)


def _memory_piece(array: Array) -> Segment:
    if array.dtype.hasobject or not array.ndim or np.ma.is_masked(array):
        raise DataError(
            f"An array passed to ladle.open is {array.dtype} {array.shape}, and has no rows of "
            "plain values: it is 0-d, masked or made of objects. Convert it, with np.stack, "
            ".filled() or .astype(str) for example."
        )
    form = RowFormat(array.dtype, array.shape[1:])
    stride = form.nbytes
    if place := _mapped_file(array):
        return Segment(*place, stride, len(array), form)
    return Segment(_bytes_of(array), 0, stride, len(array), form)


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _mapped_file(array: Array) -> tuple[LocalFile, int] | None:
    """The file and offset of a read-only np.memmap, whose contents a pickle would else copy."""
    root = array.base if isinstance(array.base, np.memmap) else array
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
        return None
    if root.mode != "r" or not array.flags.c_contiguous or not array.nbytes:
        return None
    path, offset = str(root.filename), root.offset + array.ctypes.data - root.ctypes.data
    try:
        with open(path, "rb") as stream:
            status = os.fstat(stream.fileno())
        # By now the name may belong to another file. Only the system knows which one is mapped.
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                span, _, _, _, inode, *_ = line.split()
                low, high = (int(end, 16) for end in span.split(b"-"))
                if low <= array.ctypes.data < high and int(inode) == status.st_ino:
                    whole = offset + array.nbytes <= status.st_size
                    return (LocalFile(path, FileVersion.of(status)), offset) if whole else None
    except OSError:
        pass
    return None


def split(shard: Shard) -> Shard:
    """The names of a bare array's structured dtype become fields."""
    if not shard.is_bare:
        return shard
    pieces = shard.fields[DEFAULT_FIELD]
    assert isinstance(pieces, list)
    pieces = [piece for piece in pieces if piece.rows] or pieces
    names = {piece.form.dtype.names for piece in pieces}
    if len(names) > 1 or not pieces[0].form.dtype.names:
        return shard
    fields: dict[str, list[Segment] | DataError] = {
        name: [_part(piece, name) for piece in pieces] for name in pieces[0].form.dtype.names
    }
    return Shard(shard.name, fields, False)


def _part(piece: Segment, name: str) -> Segment:
    if piece.form.shape:  # a row is several records, so the part is not in one stretch
        return piece._replace(form=piece.form._replace(name=name))
    assert piece.form.dtype.fields is not None
    dtype, offset, *_ = piece.form.dtype.fields[name]
    return piece._replace(offset=piece.offset + offset, form=RowFormat(dtype.base, dtype.shape))


def rows_in(pieces: list[Segment]) -> int:
    return sum(piece.rows for piece in pieces)


def pick(shard: Shard, wanted: dict[str, str] | None) -> dict[str, list[Segment]]:
    """The wanted fields (new name -> the shard's name), or all. They must be equally long."""
    picked = {}
    for new_name, name in (wanted or {name: name for name in shard.fields}).items():
        pieces = shard.fields.get(name)
        if pieces is None:
            raise DataError(
                f"{shard.name} has no field {name!r}. Pick among those that it has: "
                f"{list_text(map(repr, shard.fields), 30)}."
            )
        if isinstance(pieces, DataError):
            others = [other for other, found in shard.fields.items() if isinstance(found, list)]
            advice = f" To do without it, pass fields={others[:30]}." if others else ""
            raise DataError(f"{pieces}{advice}")
        picked[new_name] = pieces
    if len(picked) > 1:
        _refuse_unequal_lengths(shard.name, picked, wanted)
    return picked


def _refuse_unequal_lengths(
    name: str, picked: dict[str, list[Segment]], wanted: dict[str, str] | None
) -> None:
    groups: dict[int, list[str]] = {}
    for field, pieces in picked.items():
        groups.setdefault(rows_in(pieces), []).append(wanted[field] if wanted else field)
    if len(groups) > 1:
        options = [
            f"\n  fields=[{list_text(map(repr, names), 30)}] for {count_text(rows, 'row')}"
            for rows, names in groups.items()
        ]
        raise DataError(
            f"{name} has members of different lengths, which cannot be fields of the same rows. "
            f"Open one group at a time:{list_text(options, 12)}"
        )
