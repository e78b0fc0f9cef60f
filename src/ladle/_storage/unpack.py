"""Turns deflated or Fortran-order values into plain rows, in bounded memory."""

import contextlib
import hashlib
import math
import os
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from ladle._arrays import Shape
from ladle._errors import DataError
from ladle._progress import Advance
from ladle._storage.local import FileVersion, LocalReader, changed, single_file
from ladle._storage.remote.store import RemoteFile
from ladle._storage.remote.stream import opened

_PIECE = 2**20
_TILE = 2**24
_REQUEST = 2**24


class CachedArray(NamedTuple):
    """An array that cannot be read by row where it lies."""

    path: str
    file_version: FileVersion
    member: str | None
    offset: int  # of the values: in the file or, if deflated, in the inflated bytes
    nbytes: int
    deflated: tuple[int, int, int] | None  # the stream's offset, size and CRC
    fortran_shape: Shape | None
    ctime_ns: int
    remote: RemoteFile | None = None

    @property
    def label(self) -> str:
        return self.path if self.member is None else f"{self.path}, member {self.member!r},"

    @property
    def scratch_bytes(self) -> int:
        return self.nbytes if (self.deflated or self.remote) and self.fortran_shape else 0

    def key(self) -> str:
        # A rewrite can put the mtime back. A CRC shows that; failing one, the ctime does.
        content = tuple(self.deflated or [self.ctime_ns])
        file = self.remote.identity() if self.remote else os.path.realpath(self.path)
        place = (file, *self.file_version, self.offset, self.nbytes)
        identity = ascii((place, self.fortran_shape, content))
        return hashlib.sha256(identity.encode()).hexdigest()[:32]


def unpack(packed: CachedArray, out: IO[bytes], scratch_path: str, advance: Advance) -> None:
    """Write the values to `out` in C order. Progress adds up to nbytes + scratch_bytes."""
    if packed.fortran_shape is None:
        _inflate(packed, out, advance)
    elif not packed.scratch_bytes:
        _transpose(
            packed, single_file(packed.path, packed.file_version), packed.offset, out, advance
        )
    else:
        with open(scratch_path, "wb") as scratch:
            (_inflate if packed.deflated else _download)(packed, scratch, advance)
        inflated = single_file(scratch_path, FileVersion.of(os.stat(scratch_path)))
        _transpose(packed, inflated, 0, out, advance)


def _download(packed: CachedArray, out: IO[bytes], advance: Advance) -> None:
    assert packed.remote is not None
    end = packed.offset + packed.nbytes
    for at in range(packed.offset, end, _REQUEST):
        advance(out.write(packed.remote.read(at, min(at + _REQUEST, end))))


@contextlib.contextmanager
def _unchanged(packed: CachedArray, size: int) -> Iterator[IO[bytes]]:
    """The array's file, for reading `size` bytes in sequence."""
    if packed.remote:
        with opened(packed.remote, min(size, _REQUEST)) as stream:
            yield stream
        return
    try:
        stream = open(packed.path, "rb")  # noqa: SIM115
    except OSError as error:
        raise changed(packed.path, packed.file_version, error.errno or 0) from None
    with stream:
        yield stream
        if FileVersion.of(os.fstat(stream.fileno())) != packed.file_version:
            raise changed(packed.path, packed.file_version)


def _inflate(packed: CachedArray, out: IO[bytes], advance: Advance) -> None:
    assert packed.deflated is not None
    offset, size, promised_crc = packed.deflated
    total = packed.offset + packed.nbytes
    crc = seen = 0
    cause = None
    with _unchanged(packed, size) as archive:
        archive.seek(offset)
        try:
            for piece in _inflated_pieces(archive, size):
                values = memoryview(piece)[max(packed.offset - seen, 0) :]
                seen += len(piece)
                if seen > total:
                    break
                crc = zlib.crc32(piece, crc)
                advance(out.write(values))
        except zlib.error as error:
            cause = f"it cannot be inflated, so its CRC cannot match: {error}"
    if cause or seen != total or crc != promised_crc:
        raise DataError(
            f"{packed.label} is damaged ({cause or 'its contents fail their CRC check'}). Copy or "
            "write the archive again."
        )


def _inflated_pieces(archive: IO[bytes], size: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof:
        data = inflater.unconsumed_tail
        if not data:
            data = archive.read(min(size, _PIECE // 4))
            size -= len(data)
        piece = inflater.decompress(data, _PIECE)
        if not piece and not data:
            return
        yield piece


def _transpose(
    packed: CachedArray, table: LocalReader, offset: int, out: IO[bytes], advance: Advance
) -> None:
    # In Fortran order each place in a row has a run of its own, with that value for all rows.
    assert packed.fortran_shape is not None
    rows, *row_shape = packed.fortran_shape
    runs = math.prod(row_shape)
    itemsize = packed.nbytes // (rows * runs)
    item = np.dtype(f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")
    step = max(_TILE // (runs * itemsize), 1)
    starts = np.array([0, runs], np.int64)
    for first in range(0, rows, step):
        count = min(step, rows - first)
        tile = np.empty((runs, count), item)
        segment = np.array([[0, offset + first * itemsize, rows * itemsize]], np.int64)
        for run in range(0, runs, _PIECE):
            index = np.arange(run, min(run + _PIECE, runs), dtype=np.int64)
            table.gather(index, [(starts, segment, count * itemsize, tile[run : run + _PIECE])])
        in_c_order = np.ascontiguousarray(tile.reshape(*row_shape[::-1], count).T)
        advance(out.write(in_c_order.reshape(-1).view(np.uint8).data))
