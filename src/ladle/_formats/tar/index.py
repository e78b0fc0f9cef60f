"""Scans a tar for its rows, and writes their index: arrays, a JSON summary, and its length."""

import io
import json
import posixpath
import re
import tarfile
from array import array
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from ladle._arrays import Array, DType, Shape, starts_of
from ladle._errors import DataError
from ladle._formats import gzipped, literal, npy
from ladle._formats.format import damaged
from ladle._formats.layouts import ArrayLayout

KEY = "__key__"
_KINDS = {"cls": "cls", "txt": "text", "json": "text", "npy": "npy"}  # by the last extension
_METADATA = re.compile(r"__[^/]*__(/|$)")
_MAX_SUFFIXES = 256
_MAX_LINKS = 16
_MAX_HEADER_BYTES = 2**20


class TarMember(NamedTuple):
    name: str
    offset: int
    size: int


class _HeadersOnly:
    """A stream for tarfile, which would allocate whatever size a damaged long name claims."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header is over the limit of 1 MiB")
        return self._stream.read(size)


def _entries(stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """tarfile stops silently at a damaged header, an early end, or the start of a second tar."""
    headers: Any = _HeadersOnly(stream)
    while True:
        archive = tarfile.TarFile(fileobj=headers, encoding="utf-8", errors="backslashreplace")
        while (info := archive.next()) is not None:
            if info.size < 0:
                raise tarfile.ReadError(f"{info.name!r} has a negative size")
            yield info
            vars(archive)["members"].clear()
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(
                f"it is cut short or has a bad header at byte {archive.offset:,}"
            )
        while (block := stream.read(tarfile.BLOCKSIZE)) and not block.strip(b"\0"):
            pass
        if not block:
            return
        stream.seek(stream.tell() - len(block))


def members(stream: IO[bytes], path: str) -> Iterator[tuple[int, str, str, TarMember]]:
    """Each file's row, key and suffix. Links come last, with their targets' bytes."""
    files: dict[str, TarMember] = {}
    links: dict[str, str] = {}
    rows, waiting = _Rows(path), []
    try:
        for info in _entries(stream):
            name, parts = posixpath.normpath(info.name), _key_and_suffix(info.name)
            if info.issparse():
                raise tarfile.ReadError(f"{info.name!r} is sparse, so archive it without --sparse")
            if info.isreg():
                files[name] = TarMember(info.name, info.offset_data, info.size)
                if parts:
                    yield rows.row_of(*parts), *parts, files[name]
            elif info.issym() or info.islnk():
                folder = posixpath.dirname(name) if info.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(folder, info.linkname))
                target: TarMember | str = links[name]
                # A hard link means the latest file of that name. A later one may share the name.
                if info.islnk() and links[name] in files:
                    target = files[name] = files[links[name]]
                if parts:
                    waiting.append((rows.row_of(*parts), *parts, name, target))
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise damaged(path, "tar", error) from None
    found = [
        (row, key, suffix, _linked_file(path, name, target, files, links))
        for row, key, suffix, name, target in waiting
    ]
    # In file order, since a gzip stream starts again for each step back.
    yield from sorted(found, key=lambda one: one[3].offset)


class _Rows:
    """Numbers the rows. `tar cf` lists a folder in any order, so a row's files may be apart."""

    def __init__(self, path: str) -> None:
        self._path, self._count, self._previous = path, 0, ""
        self._latest: dict[str, tuple[int, tuple[str, ...]]] = {}  # by key: its row and suffixes

    def row_of(self, key: str, suffix: str) -> int:
        row, suffixes = self._latest.get(key, (self._count, ()))
        if suffix in suffixes:
            if key == self._previous:
                raise DataError(f"{self._path} has {key}.{suffix} twice. Write it again.")
            row, suffixes = self._count, ()
        self._latest[key], self._previous = (row, (*suffixes, suffix)), key
        self._count = max(self._count, row + 1)
        return row


def _linked_file(
    path: str,
    link: str,
    target: TarMember | str,
    files: dict[str, TarMember],
    links: dict[str, str],
) -> TarMember:
    if isinstance(target, TarMember):
        return target
    name = target
    for _ in range(_MAX_LINKS):
        if name in files:
            return files[name]
        name = links.get(name, name)
    raise DataError(
        f"{path} has {link!r} as a link to {name!r}, which is not in it. Write it again with "
        "tar's --dereference."
    )


def _key_and_suffix(name: str) -> tuple[str, str] | None:
    folder, slash, base = name.rpartition("/")
    stem, _, suffix = base.partition(".")
    is_data = stem and suffix and not _METADATA.match(name)  # so not macOS's "._" files either
    return (folder + slash + stem, suffix.lower()) if is_data else None


def _kind(suffix: str) -> str:
    return _KINDS.get(suffix.rpartition(".")[2], "bytes")


def decode(stream: IO[bytes], suffix: str, member: TarMember) -> Array | str | bytes:
    """Raises ValueError, with the cause and the fix."""
    stream.seek(member.offset)
    data, kind = stream.read(member.size), _kind(suffix)
    if kind == "npy":
        layout = _npy_layout(io.BytesIO(data), member._replace(offset=0))
        order: Any = "F" if layout.fortran else "C"
        values = np.ndarray(layout.shape, layout.dtype, data, layout.offset, order=order)
        return values.astype(values.dtype.newbyteorder("="), order="C")
    try:
        if kind == "cls":
            return np.array(int(data[:100]), np.int64)
        return data.decode() if kind == "text" else data
    except (ValueError, OverflowError):
        what = "an integer" if kind == "cls" else "UTF-8 text"
        raise ValueError(f"{data[:20]!r} is not {what}. Write it as that.") from None


def _npy_layout(stream: IO[bytes], member: TarMember) -> ArrayLayout:
    stream.seek(member.offset)
    try:
        if stream.read(len(npy.MAGIC)) != npy.MAGIC:
            raise DataError("It has no .npy header. Write it with np.save.")
        layout = npy.read_header(stream, member.offset, member.offset + member.size, "It")
        npy.refuse_objects(layout, "It")
    except DataError as error:
        raise ValueError(error) from None
    return layout


def dtype_from_text(text: str) -> DType:
    dtype: DType = np.lib.format.descr_to_dtype(literal.parse(text))
    return dtype


class _Field:
    """The files with one suffix."""

    def __init__(self, suffix: str) -> None:
        self.suffix, self.kind = suffix, _kind(suffix)
        self.error = ""
        self._table = array("q")  # row, offset, size, then the value or the array's offset, length
        self._dtype: DType = np.dtype(np.uint8)
        self._shape: Shape = (0,)
        self._first_name, self._needs_copy = "", False

    def add(self, stream: IO[bytes], row: int, member: TarMember) -> None:
        detail = (0, 0)
        try:
            if self.kind == "cls" and not self.error:
                detail = int(decode(stream, self.suffix, member)), 0
            elif self.kind == "npy" and not self.error:
                detail = self._add_array(_npy_layout(stream, member), member.name)
        except ValueError as error:
            self.error = f"{member.name!r}: {error}"
        self._table.extend((row, member.offset, member.size, *detail))

    def _add_array(self, layout: ArrayLayout, name: str) -> tuple[int, int]:
        dtype, shape = layout.dtype.newbyteorder("="), layout.shape
        is_empty = shape == (0,)  # np.save of an empty list gives float64, whatever the others hold
        if not self._first_name and not is_empty:
            self._dtype, self._shape, self._first_name = dtype, shape, name
        ours = self._dtype, len(self._shape), self._shape[1:]
        if (dtype, len(shape), shape[1:]) != ours and not (is_empty and self._shape):
            raise ValueError(
                f"It holds {dtype} {shape}, but {self._first_name!r} holds {self._dtype} "
                f"{self._shape}. Arrays must agree in dtype, and in all axes but the first."
            )
        self._needs_copy |= layout.transposed or not layout.dtype.isnative or not shape
        return layout.offset, shape[0] if shape else 1

    def write(self, stream: IO[bytes], count: int, out: "_Writer") -> dict[str, Any]:
        if self.error:
            return {"error": self.error}
        table = np.array(self._table, np.int64).reshape(-1, 5)
        rows, begins, sizes, details, lengths = table.T
        summary: dict[str, Any] = {"kind": self.kind, "is_copied": self._needs_copy}
        if len(rows) < count:
            valid = np.zeros(count, bool)
            valid[rows] = True
            summary["valid"] = out.write(np.packbits(valid, bitorder="little"))
            summary["first_null"] = int(valid.argmin())
        values = np.zeros((count,) if self.kind == "cls" else (count, 2), "<i8")
        if self.kind == "npy":
            value_bytes = np.empty((1, *self._shape[1:]), self._dtype).nbytes
            begins, sizes = details, lengths * value_bytes
            if self._needs_copy:
                begins = self._copy(stream, table, count, out)
            summary |= self._array_summary(rows, begins, lengths)
        values[rows] = details if self.kind == "cls" else np.column_stack([begins, begins + sizes])
        return summary | {"at": out.write(values), "bytes": int(sizes.sum())}

    def _copy(self, stream: IO[bytes], table: Array, count: int, out: "_Writer") -> Array:
        """Arrays that are not in C order and native byte order go into the index."""
        arrays = (
            decode(stream, self.suffix, TarMember("", *one)) for one in table[:, 1:3].tolist()
        )
        if self._shape:
            return np.array([out.write(one) for one in arrays], np.int64)
        values = np.zeros(count, self._dtype)
        values[table[:, 0]] = list(arrays)
        return np.asarray(out.write(values) + table[:, 0] * self._dtype.itemsize)

    def _array_summary(self, rows: Array, begins: Array, lengths: Array) -> dict[str, Any]:
        is_uniform = bool((lengths == lengths[0]).all())
        stride = int((begins[-1] - begins[0]) // (rows[-1] - rows[0] or 1))
        first = int(begins[0] - rows[0] * stride)
        is_even = is_uniform and min(stride, first) >= 0 and (begins == first + rows * stride).all()
        return {
            "dtype": repr(np.lib.format.dtype_to_descr(self._dtype)),
            "shape": self._shape,
            "is_uniform": is_uniform,
            "values": int(lengths.sum()),
            "first": first,
            "stride": stride if is_even else None,
        }


class _Writer:
    def __init__(self, out: IO[bytes]) -> None:
        self._out, self._size = out, 0

    def write(self, data: Any) -> int:
        """Returns where the data begins."""
        start = self._size
        self._size += self._out.write(data.tobytes() if isinstance(data, np.ndarray) else data)
        return start


def index_v2(source: IO[bytes], path: str, out: IO[bytes]) -> None:
    keys: dict[int, bytes] = {}
    fields: dict[str, _Field] = {}
    writer = _Writer(out)
    with gzipped.plain_stream(source, path) as stream:
        for row, key, suffix, member in members(stream, path):
            keys[row] = key.encode()
            if suffix not in fields:
                fields[suffix] = _Field(suffix)
            fields[suffix].add(stream, row, member)
            if len(fields) > _MAX_SUFFIXES:
                raise DataError(
                    f"{path} is over the limit of {_MAX_SUFFIXES} suffixes, at {member.name!r}. A "
                    "suffix starts at a name's first dot, so rename the files to have no other."
                )
        summary = {suffix: one.write(stream, len(keys), writer) for suffix, one in fields.items()}
    if in_order := [keys[row] for row in range(len(keys))]:
        ends = writer.write(b"".join(in_order)) + starts_of([len(key) for key in in_order])
        at, size = writer.write(np.column_stack([ends[:-1], ends[1:]])), int(ends[-1] - ends[0])
        summary[KEY] = {"kind": "text", "is_copied": True, "at": at, "bytes": size}
    text = json.dumps({"rows": len(keys), "fields": summary}).encode()
    writer.write(text + len(text).to_bytes(8, "little"))
