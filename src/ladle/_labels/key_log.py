"""The keys in order of id, as both stores keep them. A stored format: see docs/labels.md.

Keys lie in segments, and each segment begins with a digest of the one before. So the last segment
that a client saw vouches for every id up to there, even if the store was rolled back and regrew.
"""

import hashlib
import re
import secrets
from typing import NamedTuple

from ladle._errors import DataError

VERSION = 1
SEGMENT_KEYS = 32
HASH_BYTES = 16
MAX_LABELS = 2**31 - 1
UNKNOWN = b"\xff" * 4  # -1 as an int32

_HEADER = re.compile(rb"ladle-vocab (\d+) (?:([0-9a-f]{16}) (\d+)|.*)", re.DOTALL)
_FIX = (
    "Ids that were handed out could go to other keys, so restore it from a copy that has them. "
    "To accept it as it is now, open a new Vocab."
)


class LogState(NamedTuple):
    """How far a vocabulary had got."""

    identity: bytes
    labels: int
    tail: bytes  # segment number labels // SEGMENT_KEYS, which may hold no key yet

    @classmethod
    def new(cls) -> "LogState":
        identity = secrets.token_hex(HASH_BYTES // 2).encode()
        return cls(identity, 0, identity)

    @property
    def header(self) -> bytes:
        return b"ladle-vocab %d %b %d" % (VERSION, self.identity, self.labels)


def parse_header(header: bytes | None, where: str) -> tuple[bytes, int]:
    """A vocabulary's identity, and how many labels it has."""
    if not (match := _HEADER.fullmatch(header or b"")):
        raise foreign_error(where)
    if int(match[1]) != VERSION:
        raise DataError(
            f"{where} is a vocabulary of format {int(match[1])}, and this ladle reads format "
            f"{VERSION}. Upgrade ladle."
        )
    if not match[2]:
        raise damaged_error(where, "its header cannot be read")
    return match[2], int(match[3])


def check_extends(seen: LogState, identity: bytes, labels: int, segment: bytes, where: str) -> None:
    """`segment` is what the store now has in the place of `seen.tail`."""
    if identity != seen.identity:
        raise DataError(
            f"{where} is not the vocabulary that was opened: it has been swapped for another, or "
            f"wiped and begun again. {_FIX}"
        )
    if labels < seen.labels or not segment.startswith(seen.tail):
        raise DataError(
            f"{where} has been rolled back: it had {seen.labels:,} labels, and the {labels:,} "
            f"that it has now do not begin with those. {_FIX}"
        )


def append(state: LogState, serialized: list[bytes]) -> tuple[list[bytes], LogState]:
    """The segments from the state's tail on, once these keys are added, and the new state."""
    segments, labels = [state.tail], state.labels
    for key in serialized:
        segments[-1] += len(key).to_bytes(2, "little") + key
        labels += 1
        if labels % SEGMENT_KEYS == 0:
            digest = hashlib.sha1(segments[-1], usedforsecurity=False).hexdigest()
            segments.append(digest[:HASH_BYTES].encode())
    return segments, LogState(state.identity, labels, segments[-1])


def parse_records(data: bytes, at: int = 0) -> list[bytes]:
    """The keys that lie one after another from `at` on, each behind its length."""
    found = []
    while at < len(data):
        end = at + 2 + data[at] + 256 * data[at + 1]
        found.append(data[at + 2 : end])
        at = end
    return found


def gone_error(where: str) -> DataError:
    return DataError(f"{where} is gone: it has been deleted, wiped or evicted. {_FIX}")


def foreign_error(where: str) -> DataError:
    return DataError(
        f"{where} is not a ladle vocabulary, and was left as it is. For a new vocabulary, choose "
        "a name that is not in use."
    )


def damaged_error(where: str, how: str) -> DataError:
    return DataError(f"{where} is damaged: {how}. Restore it from a copy.")


def full_error(where: str) -> ValueError:
    return ValueError(f"{where} cannot hold more than {MAX_LABELS:,} labels. Begin another.")
