"""The answer to an HTTP request for a range."""

from collections.abc import Awaitable, Callable
from typing import Any

from ladle._storage.remote.retrying import BadAnswer
from ladle._storage.remote.store import Parts, RemoteFile


def check_range(said: str | None, length: int | None, file: RemoteFile, span: range) -> None:
    """Raises unless its Content-Range and Content-Length are those of the range asked for."""
    if said is None and len(span) < file.size:
        raise BadAnswer("the server ignores requests for ranges")
    if said not in (None, f"bytes {span[0]}-{span[-1]}/{file.size}"):
        raise BadAnswer("it sent another range of bytes than was asked for")
    if length not in (None, len(span)):
        raise BadAnswer("it sent too few or too many bytes")


def body_parts(loop: Any, read: Callable[[int], Awaitable[bytes]], total: int, size: int) -> Parts:
    """`read` runs on fsspec's event loop, and gives at most as many bytes as it is asked for."""
    from fsspec.asyn import sync

    async def part(left: int) -> bytes:
        chunks = []
        while left and (chunk := await read(left)):
            chunks.append(chunk)
            left -= len(chunk)
        return b"".join(chunks)

    for at in range(0, total, size):
        yield sync(loop, part, min(size, total - at))
