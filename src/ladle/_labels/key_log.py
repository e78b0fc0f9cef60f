"""The append-only log of keys, in id order. A stored format: see docs/formats.md.

Each segment of the log starts with a hash of the previous one. Comparing the last segment that a
client saw therefore verifies all earlier ids, even if the store was rolled back and grew again.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from ladle._errors import DataError

VERSION = 1
SEGMENT_KEYS = 32
HASH_BYTES = 16
MAX_LABELS = 2**31 - 1
UNKNOWN = b"\xff" * 4  # -1 as an int32

_HEADER = re.compile(rb"ladle-vocab (\d+) (?:([0-9a-f]{16}) (\d+)|.*)", re.DOTALL)
_FIX = (
    "Ids already in use could be given to other keys, so restore it from a backup that has them. "
    "To accept its current contents, open a new Vocab."
)


class LogState(NamedTuple):
    """Identifies a key log and its contents at one moment."""

    identity: bytes
    labels: int
    tail: bytes  # the last segment, number labels // SEGMENT_KEYS, which may have no keys yet

    @classmethod
    def new(cls) -> "LogState":
        identity = secrets.token_hex(HASH_BYTES // 2).encode()
        return cls(identity, 0, identity)

    @property
    def header(self) -> bytes:
        return b"ladle-vocab %d %b %d" % (VERSION, self.identity, self.labels)


def parse_header(header: bytes | None, where: str) -> tuple[bytes, int]:
    """Return the vocabulary's identity and its number of labels."""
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
    """Raise if the store lost any of `seen`. `segment` is its current version of `seen.tail`."""
    if identity != seen.identity:
        raise DataError(
            f"{where} is not the vocabulary that was opened: it has been swapped for another, or "
            f"wiped and created again. {_FIX}"
        )
    if labels < seen.labels or not segment.startswith(seen.tail):
        raise DataError(
            f"{where} has been rolled back: it had {seen.labels:,} labels, and the {labels:,} "
            f"that it has now do not start with them. {_FIX}"
        )


def append(state: LogState, serialized: list[bytes]) -> tuple[list[bytes], LogState]:
    """Return the segments to write, starting with the updated tail, and the new state."""
    segments, labels = [state.tail], state.labels
    for key in serialized:
        segments[-1] += len(key).to_bytes(2, "little") + key
        labels += 1
        if labels % SEGMENT_KEYS == 0:
            segments.append(segment_hash(segments[-1]))
    return segments, LogState(state.identity, labels, segments[-1])


def segment_hash(segment: bytes) -> bytes:
    return hashlib.sha1(segment, usedforsecurity=False).hexdigest()[:HASH_BYTES].encode()


def records_at(segment: bytes, places: Iterable[int]) -> list[bytes]:
    """The keys at these ascending, distinct places in a segment."""
    if size := _common_record_size(segment):
        first, end = HASH_BYTES + 2, HASH_BYTES + size
        return [segment[first + place * size : end + place * size] for place in places]
    found, at, reached = [], HASH_BYTES, 0
    for place in places:
        while reached < place:
            at += 2 + segment[at] + 256 * segment[at + 1]
            reached += 1
        end = at + 2 + segment[at] + 256 * segment[at + 1]
        found.append(segment[at + 2 : end])
        at, reached = end, place + 1
    return found


def _common_record_size(segment: bytes) -> int:
    """0 unless the segment is full and its keys have one length, as UUIDs do."""
    size, rest = divmod(len(segment) - HASH_BYTES, SEGMENT_KEYS)
    if rest or not 2 < size < 256:
        return 0
    low, high = segment[HASH_BYTES::size], segment[HASH_BYTES + 1 :: size]
    return size if low.count(size - 2) == high.count(0) == SEGMENT_KEYS else 0


def parse_records(data: bytes) -> list[bytes]:
    """Split `data` into keys, each of which is prefixed by its uint16 length."""
    found, at = [], 0
    while at < len(data):
        end = at + 2 + data[at] + 256 * data[at + 1]
        found.append(data[at + 2 : end])
        at = end
    return found


def gone_error(where: str) -> DataError:
    return DataError(f"{where} is gone: it has been deleted, wiped or evicted. {_FIX}")


def foreign_error(where: str) -> DataError:
    return DataError(
        f"{where} is not a ladle vocabulary, and was not modified. For a new vocabulary, choose "
        "a name that is not in use."
    )


def damaged_error(where: str, how: str) -> DataError:
    return DataError(f"{where} is damaged: {how}. Restore it from a backup.")


def full_error(where: str) -> ValueError:
    return ValueError(f"{where} cannot hold more than {MAX_LABELS:,} labels. Start a new one.")
