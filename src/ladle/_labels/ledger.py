"""The keys in order of id, as both stores keep them. A stored format: see docs/labels.md.

Keys lie in chunks, and each chunk begins with a digest of the one before. So the last chunk that a
client saw vouches for every id up to there, even if the store was rolled back and grew again.
"""

import hashlib
import re
import secrets
from typing import NamedTuple

from ladle._errors import DataError

VERSION = 1
CHUNK_KEYS = 32
LINK_BYTES = 16
MAX_LABELS = 2**31 - 1
UNKNOWN = b"\xff" * 4  # -1 as an int32

_HEAD = re.compile(rb"ladle-vocab (\d+) (.*)", re.DOTALL)
_FIELDS = re.compile(rb"([0-9a-f]{16}) (\d+)")
_FIX = (
    "Ids that were handed out could go to other keys, so restore it from a copy that has them. "
    "To accept it as it is now, open a new Vocab."
)


class Mark(NamedTuple):
    """How far a vocabulary had got."""

    identity: bytes
    labels: int
    tail: bytes  # chunk number labels // CHUNK_KEYS, which may hold no key yet

    @classmethod
    def fresh(cls) -> "Mark":
        identity = secrets.token_hex(LINK_BYTES // 2).encode()
        return cls(identity, 0, identity)

    @property
    def head(self) -> bytes:
        return b"ladle-vocab %d %b %d" % (VERSION, self.identity, self.labels)


def parse_head(head: bytes | None, where: str) -> tuple[bytes, int]:
    """A vocabulary's identity, and how many labels it has."""
    if not (match := _HEAD.fullmatch(head or b"")):
        raise foreign(where)
    if int(match[1]) != VERSION:
        raise DataError(
            f"{where} is a vocabulary of format {int(match[1])}, and this ladle reads format "
            f"{VERSION}. Upgrade ladle."
        )
    if not (fields := _FIELDS.fullmatch(match[2])):
        raise damaged(where, "its head cannot be read")
    return fields[1], int(fields[2])


def check_continues(seen: Mark, identity: bytes, labels: int, chunk: bytes, where: str) -> None:
    """`chunk` is what the store now has in the place of `seen.tail`."""
    if identity != seen.identity:
        raise DataError(
            f"{where} is not the vocabulary that was opened: it has been swapped for another, or "
            f"wiped and begun again. {_FIX}"
        )
    if labels < seen.labels or not chunk.startswith(seen.tail):
        raise DataError(
            f"{where} has been rolled back: it had {seen.labels:,} labels, and the {labels:,} "
            f"that it has now do not begin with those. {_FIX}"
        )


def extended(mark: Mark, packed: list[bytes]) -> tuple[list[bytes], Mark]:
    """The chunks from the mark's tail on, once these keys are added, and the mark after that."""
    chunks, labels = [mark.tail], mark.labels
    for key in packed:
        chunks[-1] += len(key).to_bytes(2, "little") + key
        labels += 1
        if labels % CHUNK_KEYS == 0:
            digest = hashlib.sha1(chunks[-1], usedforsecurity=False).hexdigest()
            chunks.append(digest[:LINK_BYTES].encode())
    return chunks, Mark(mark.identity, labels, chunks[-1])


def records(data: bytes, at: int = 0) -> list[bytes]:
    """The keys that lie one after another from `at` on, each behind its length."""
    found = []
    while at < len(data):
        end = at + 2 + data[at] + 256 * data[at + 1]
        found.append(data[at + 2 : end])
        at = end
    return found


def gone(where: str) -> DataError:
    return DataError(f"{where} is gone: it has been deleted, wiped or evicted. {_FIX}")


def foreign(where: str) -> DataError:
    return DataError(
        f"{where} is not a ladle vocabulary, and was left as it is. For a new vocabulary, choose "
        "a name that is not in use."
    )


def damaged(where: str, how: str) -> DataError:
    return DataError(f"{where} is damaged: {how}. Restore it from a copy.")


def full(where: str) -> ValueError:
    return ValueError(f"{where} cannot hold more than {MAX_LABELS:,} labels. Begin another.")
