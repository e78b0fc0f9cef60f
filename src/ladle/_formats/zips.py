"""Zip archives: the container of .npz and torch.save files."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ladle._errors import DataError, argument
from ladle._formats.format import MAX_MEMBERS

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # a first member, or the end of an empty archive
ENCRYPTED = 1
_MAX_DIRECTORY_BYTES = 2**24
_MAX_END_BYTES = 22 + 2**16  # the record that ends an archive, and its comment
_LOCAL_HEADER = struct.Struct("<26xHH")


def has_directory(stream: IO[bytes]) -> bool:
    """Even a damaged one, which zipfile.is_zipfile would deny and open_archive will report."""
    stream.seek(max(stream.seek(0, io.SEEK_END) - _MAX_END_BYTES, 0))
    return MAGICS[1] in stream.read()


def data_offset(info: zipfile.ZipInfo, stream: IO[bytes], size: int) -> int:
    # The local header's extra field often differs in length from the directory's.
    stream.seek(info.header_offset)
    name_and_extra: tuple[int, ...] = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    start = info.header_offset + _LOCAL_HEADER.size + sum(name_and_extra)
    if start + info.compress_size > size:
        raise zipfile.BadZipFile("it runs past the end of the archive")
    return start


@contextmanager
def as_data_error(label: str) -> Iterator[None]:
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


def open_archive(stream: IO[bytes], name: str) -> zipfile.ZipFile:
    limited = _DirectoryLimit(stream, name)
    with as_data_error(name):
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
            f"folder with {argument('row_per_file', True)}."
        )
