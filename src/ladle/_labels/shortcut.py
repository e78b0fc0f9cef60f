"""A flat hash table beside an embedded vocabulary, which answers for a whole batch at once.

A look-up in LMDB waits for several cache misses, one after another. Here NumPy gathers all of a
batch's slots together. The table is only a cache: what it lacks is asked of LMDB, and one that is
missing or does not belong to the vocabulary is ignored. It is replaced whole, never changed.
"""

import fcntl
import hashlib
import mmap
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from ladle._arrays import Array, Index
from ladle._labels.ledger import Mark

_MAGIC = b"ladle-vocab-index "
_HEADER = struct.Struct("<18sH16sQQQQ")  # magic, version, identity, labels, tail, slots, spilt
_VERSION = 1
_HEADER_BYTES = 2**14  # the tail follows the header

# A slot is a key, padded with zeros; its length, which is 0 if the slot is empty; and its id.
_KEY_BYTES = 19
_SLOT = np.dtype([("key", f"S{_KEY_BYTES}"), ("length", "u1"), ("id", "<i4")])
_WORDS = _SLOT.itemsize // 8
_WINDOW = 4  # a key lies this close to its home slot, or is spilt: kept for the next table only
_SLOTS_A_KEY = 2
_PIECE = 2**16


class Shortcut:
    """The keys up to `mark`, but for a few in a hundred."""

    def __init__(self, mark: Mark, slots: int, words: Array) -> None:
        self.mark, self._slots, self._words = mark, slots, words

    @classmethod
    def load(cls, path: str) -> "Shortcut | None":
        try:
            with open(path, "rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            magic, version, identity, labels, tail, slots, spilt = _HEADER.unpack_from(data)
        except (OSError, ValueError, struct.error):
            return None
        size = _HEADER_BYTES + (slots + _WINDOW + spilt) * _SLOT.itemsize
        if (magic, version, size) != (_MAGIC, _VERSION, len(data)):
            return None
        mark = Mark(identity, labels, data[_HEADER.size : _HEADER.size + tail])
        return cls(
            mark, slots, np.frombuffer(data, "<u8", offset=_HEADER_BYTES).reshape(-1, _WORDS)
        )

    def find(self, packed: list[bytes]) -> Index:
        """With -1 for a key that is not in this table."""
        wanted = entries(packed, 0)
        places = _homes(wanted, self._slots).repeat(_WINDOW) + np.tile(range(_WINDOW), len(packed))
        # An id of 0 was asked for, so where the key is the same the stored id is all that is left.
        left = self._words.take(places, 0) ^ wanted.repeat(_WINDOW, 0)
        hits = np.flatnonzero(left[:, 0] | left[:, 1] | left[:, 2] << np.uint64(32) == 0)
        ids = np.full(len(packed), -1, np.int64)
        ids[hits // _WINDOW] = left[hits, 2] >> np.uint64(32)
        return ids

    def pieces(self) -> Iterator[Array]:
        """All its entries, the spilt ones too."""
        for start in range(0, len(self._words), _PIECE):
            piece = self._words[start : start + _PIECE]
            yield piece[piece[:, 2] != 0]


def entries(packed: list[bytes], ids: Index | int) -> Array:
    """A row of words for each key, with its id."""
    lengths = np.fromiter(map(len, packed), np.int64, len(packed))
    if (lengths > _KEY_BYTES).any():
        packed = [key if len(key) <= _KEY_BYTES else _digest(key) for key in packed]
    slots = np.empty(len(packed), _SLOT)
    slots["key"], slots["length"] = packed, np.minimum(lengths, _KEY_BYTES + 1)
    slots["id"] = ids
    return slots.view("<u8").reshape(-1, _WORDS)


def write(file: BinaryIO, mark: Mark, pieces: Iterable[Array]) -> None:
    slots = mark.labels * _SLOTS_A_KEY
    size = _HEADER_BYTES + (slots + _WINDOW) * _SLOT.itemsize
    # Real zeros, since a full disk under a sparse mapping kills the process.
    for start in range(0, size, 2**20):
        file.write(bytes(min(2**20, size - start)))
    file.flush()
    data = mmap.mmap(file.fileno(), size)
    table = np.frombuffer(data, "<u8", offset=_HEADER_BYTES).reshape(-1, _WORDS)
    spilt = sum(file.write(_place(table, slots, piece).tobytes()) for piece in pieces)
    data.flush()
    numbers = mark.labels, len(mark.tail), slots, spilt // _SLOT.itemsize
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, _VERSION, mark.identity, *numbers) + mark.tail)


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A draft that becomes `path`. BlockingIOError if someone else is writing one."""
    if os.path.lexists(path):
        with open(path, "rb") as old:
            if not _MAGIC.startswith(old.read(len(_MAGIC))):
                raise FileExistsError(f"{path} is in the way, and is not ladle's")
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.draft")  # one name, so a killed writer's is used again
    with open(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            if not _is_at(file, draft):  # it was finished between our opening and our locking
                raise BlockingIOError
            file.truncate()
            yield file
            file.flush()
            os.fsync(file)
            os.replace(draft, path)
        finally:
            if _is_at(file, draft):
                os.unlink(draft)
            fcntl.flock(file, fcntl.LOCK_UN)  # a child forked meanwhile would go on holding it


def _is_at(file: BinaryIO, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


def _digest(key: bytes) -> bytes:
    return hashlib.blake2b(key, digest_size=_KEY_BYTES).digest()


def _homes(words: Array, slots: int) -> Index:
    """Scaled, not reduced by a modulus, so that an old table is copied to a new one in order."""
    mixed = words[:, 2] & np.uint64(2**32 - 1)
    for word in (words[:, 0], words[:, 1], np.uint64(0)):
        mixed = (mixed ^ word) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    homes: Index = ((mixed >> np.uint64(32)) * np.uint64(slots) >> np.uint64(32)).astype(np.int64)
    return homes


def _place(table: Array, slots: int, words: Array) -> Array:
    """Returns the entries for which there was no room."""
    places = _homes(words, slots)
    for _ in range(_WINDOW):
        free = np.flatnonzero(table[places, 2] == 0)
        taken, firsts = np.unique(places[free], return_index=True)
        table[taken] = words[free[firsts]]
        words, places = np.delete(words, free[firsts], 0), np.delete(places, free[firsts]) + 1
    return words
