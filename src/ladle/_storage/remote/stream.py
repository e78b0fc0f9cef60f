"""A seekable file object over a remote file, for header parsers."""

import collections
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from ladle._storage.remote.store import RemoteFile

_HEADER_BYTES = 2**13


@contextmanager
def open_remote(file: RemoteFile, minimum: int = _HEADER_BYTES) -> Iterator[IO[bytes]]:
    """Each request fetches at least `minimum` bytes."""
    stream = _Stream(file, minimum)
    try:
        yield cast(IO[bytes], stream)
    finally:
        if stream.failure:  # zipfile would report it as a damaged archive
            raise stream.failure from None


class _Stream(io.RawIOBase):
    def __init__(self, file: RemoteFile, minimum: int) -> None:
        self._file, self._min_bytes, self._at = file, minimum, 0
        self._recent: collections.deque[tuple[int, bytes]] = collections.deque(maxlen=3)
        self.failure: Exception | None = None

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        at = offset + (0, self._at, self._file.size)[whence]
        if at < 0:
            raise OSError("cannot seek before the start of the file")
        self._at = at
        return at

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        start, end = self._at, self._file.size
        stop = end if size < 0 else min(start + size, end)
        if stop <= start:
            return b""
        self._at = stop
        for first, data in self._recent:
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        first = max(min(start, end - self._min_bytes), 0)  # archives are read from their end
        data = self._fetch(first, min(max(stop, first + self._min_bytes), end))
        self._recent.append((first, data))
        return data[start - first : stop - first]

    def _fetch(self, start: int, stop: int) -> bytes:
        if self.failure:
            raise self.failure
        try:
            return self._file.read(start, stop)
        except Exception as error:
            self.failure = error
            raise
