"""The answer to an HTTP request for a range."""

from ladle._storage.remote.retrying import BadResponse
from ladle._storage.remote.store import RemoteFile


def check_range(said: str | None, length: int | None, file: RemoteFile, span: range) -> None:
    """Raises unless its Content-Range and Content-Length are those of the range asked for."""
    if said is None and len(span) < file.size:
        raise BadResponse("the server ignores requests for ranges")
    if said not in (None, f"bytes {span[0]}-{span[-1]}/{file.size}"):
        raise BadResponse("it sent another range of bytes than was asked for")
    if length not in (None, len(span)):
        raise BadResponse("it sent too few or too many bytes")
