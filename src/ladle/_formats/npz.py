"""NumPy's .npz format: a zip archive of .npy members."""

import dataclasses
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ladle._errors import DataError, size_text
from ladle._formats import npy
from ladle._formats.format import ArrayLayout, DataFile, Deflated, Members, Values, read_values

SUFFIXES: tuple[str, ...] = (".npz",)
_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # a first member, or the end of an empty archive
MAX_MEMBERS = 50_000
_MAX_DIRECTORY_BYTES = 2**24
_MAX_INFLATION = 1032  # deflate cannot do better
_LOCAL_HEADER = struct.Struct("<26xHH")
_ENCRYPTED = 1


def sniff(file: DataFile) -> bool:
    # Raw values can begin with zip's four bytes by chance.
    return file.path.lower().endswith(SUFFIXES) or (
        file.head.startswith(_MAGICS) and (not file.may_be_raw or zipfile.is_zipfile(file.stream))
    )


def describe(file: DataFile) -> Members:
    """The archive's arrays by name. Members that are not arrays are left out."""
    name, size, stream, *_ = file
    members: Members = {}
    with _open_archive(stream, name) as archive:
        for info in archive.infolist():
            base_name = info.filename.rpartition("/")[2]
            if not base_name or base_name.startswith("._"):  # a folder, or macOS's metadata file
                continue
            key = _key(info)
            label = f"{name}, member {key!r},"
            try:
                array = _read_member(archive, info, stream, size, label)
                if array is not None and key in members:
                    raise DataError(f"{label} is in the archive twice. Write the archive again.")
                if array is not None:
                    members[key] = [array]
            except DataError as error:
                members[key] = error
    return members


def verify(file: DataFile, members: Members) -> Values:
    with _open_archive(file.stream, file.path) as archive:
        for info in filter(_is_readable, archive.infolist()):
            key = _key(info)
            with _as_data_error(f"{file.path}, member {key!r},"), archive.open(info) as member:
                if isinstance(arrays := members.get(key), list):
                    member.read(info.file_size - arrays[0].nbytes)
                    yield from ((key, one) for one in read_values(member, arrays[0], file.path))
                while member.read(2**20):  # zipfile checks the CRC at the end
                    pass


def _key(info: zipfile.ZipInfo) -> str:
    return info.filename[:-4] if _is_npy(info) else info.filename


def _is_npy(info: zipfile.ZipInfo) -> bool:
    return info.filename.lower().endswith(".npy")


def _is_readable(info: zipfile.ZipInfo) -> bool:
    plain = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    return plain and not info.flag_bits & _ENCRYPTED


def _read_member(
    archive: zipfile.ZipFile, info: zipfile.ZipInfo, stream: IO[bytes], size: int, label: str
) -> ArrayLayout | None:
    if not _is_readable(info):
        if not _is_npy(info):
            return None
        raise DataError(
            f"{label} is encrypted, or compressed by a method other than deflate. Unzip the "
            "archive, or write it again with np.savez or np.savez_compressed."
        )
    with _as_data_error(label), archive.open(info) as member:
        if member.read(len(npy.MAGIC)) != npy.MAGIC:
            if _is_npy(info):
                raise zipfile.BadZipFile("it has no .npy header")
            return None
        array = npy.read_header(member, 0, info.file_size, label)
        if array.dtype.hasobject and not array.shape:
            return None  # a pickled dict of metadata, which is never a field
        npy.refuse_objects(array, label)
        if array.offset + array.nbytes != info.file_size:
            raise zipfile.BadZipFile("it is longer than its header says")
        # The local header's extra field often differs in length from the directory's.
        stream.seek(info.header_offset)
        name_and_extra = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        start = info.header_offset + _LOCAL_HEADER.size + sum(name_and_extra)
        if start + info.compress_size > size:
            raise zipfile.BadZipFile("it runs past the end of the archive")
        deflated = info.compress_type == zipfile.ZIP_DEFLATED
        if info.file_size > info.compress_size * (_MAX_INFLATION if deflated else 1):
            raise zipfile.BadZipFile(
                f"{size_text(info.compress_size)} cannot unpack to {size_text(info.file_size)}"
            )
    if deflated:
        return dataclasses.replace(array, deflated=Deflated(start, info.compress_size, info.CRC))
    return dataclasses.replace(array, offset=start + array.offset)


@contextmanager
def _as_data_error(label: str) -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        EOFError,
        NotImplementedError,
        OSError,
        OverflowError,
        ValueError,
    ) as error:
        cause = str(error)[:200] or "it ends too early"
        raise DataError(
            f"{label} is damaged or cut short ({cause}). Copy or write the archive again."
        ) from None


def _open_archive(stream: IO[bytes], name: str) -> zipfile.ZipFile:
    limited = _DirectoryLimit(stream, name)
    with _as_data_error(name):
        archive = zipfile.ZipFile(limited)
    limited.active = False
    return archive


class _DirectoryLimit(io.RawIOBase):
    """Refuses an oversized directory, which zipfile reads in one call, before zipfile parses it."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name = stream, name
        self.active = True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def read(self, size: int = -1) -> bytes:
        if not self.active:
            return self._stream.read(size)
        if size <= _MAX_DIRECTORY_BYTES:
            data = self._stream.read(size)
            if data.count(b"PK\x01\x02") <= MAX_MEMBERS:
                return data
        raise DataError(
            f"{self._name} is over the limit of {MAX_MEMBERS:,} members, or 16 MiB of member "
            "names. Each member is a field: if yours are samples, unzip the archive and open the "
            "folder with row_per_file=True."
        )
