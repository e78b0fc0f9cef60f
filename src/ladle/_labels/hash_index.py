"""A flat hash table next to the LMDB file, which looks up a whole batch of keys at once.

An LMDB look-up waits for several CPU cache misses in a row, whereas NumPy gathers all of a batch's
slots together. The index is only a cache: keys that it lacks are looked up in LMDB, and an index
that is missing or belongs to another vocabulary is ignored. It is replaced, never modified.

A damaged slot matches no key, since a slot's first word is a hash of both its key and its id.
"""

import functools
import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from ladle._arrays import Array, Index
from ladle._errors import DataError
from ladle._labels.key_log import LogState
from ladle._platform import (
    MAPPING_LOCKS_FILE,
    lock_file,
    map_file,
    open_file,
    replace_file,
    unlock_file,
)
from ladle._storage.files import FileSet
from ladle._storage.local import LocalFile
from ladle._storage.reader import row_ranges

_MAGIC = b"ladle-vocab-index "
_HEADER = struct.Struct("<18sH16sQQQQ")  # magic, version, identity, labels, tail, slots, overflow
_VERSION = 2
_HEADER_BYTES = 2**14  # includes the key log's last segment

# A slot holds a zero-padded key, its length (0 in an empty slot) and its id, as 3 uint64 words.
# From version 2, the key's first word is replaced by a hash, which is one-to-one in that word.
_KEY_BYTES = 19
_SLOT = np.dtype([("key", f"S{_KEY_BYTES}"), ("length", "u1"), ("id", "<i4")])
_WORDS = _SLOT.itemsize // 8
_NEAR_PROBES = 4  # all but a few percent of keys are within this many slots of their first
# By version. Keys with no free slot in this many overflow, and are kept only for the next rebuild.
_PROBES = {1: _NEAR_PROBES, 2: 64}
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SLOTS_PER_KEY = 2
_BATCH_ENTRIES, _SORTED_ENTRIES = 2**16, 2**23


class HashIndex:
    """Finds the keys up to `state`, except for any that overflowed or are damaged."""

    def __init__(self, state: LogState, slots: int, file: LocalFile, version: int) -> None:
        self.state, self._slots, self._probes = state, slots, _PROBES[version]
        self.is_checked = version > 1
        self._length = (file.size - _HEADER_BYTES) // _SLOT.itemsize
        # Unlike a plain mapping, a reader survives the file being cut short.
        self._files = FileSet(mmap=not MAPPING_LOCKS_FILE)  # a writer must be able to replace it
        self._files.add(file)

    @classmethod
    def load(cls, path: str) -> "HashIndex | None":
        try:
            with open(path, "rb", opener=open_file) as stream:
                file = LocalFile.of(os.fspath(path), os.fstat(stream.fileno()))
                data = stream.read(_HEADER_BYTES)
            magic, version, identity, labels, tail, slots, overflow = _HEADER.unpack_from(data)
        except (OSError, struct.error):
            return None
        if magic != _MAGIC or version not in _PROBES or slots != labels * _SLOTS_PER_KEY:
            return None
        if file.size != _HEADER_BYTES + (slots + _PROBES[version] + overflow) * _SLOT.itemsize:
            return None
        state = LogState(identity, labels, data[_HEADER.size : _HEADER.size + tail])
        return cls(state, slots, file, version)

    def _read(self, firsts: Index, count: int) -> Array:
        """`count` slots from each of `firsts` on."""
        size, reader = count * _SLOT.itemsize, self._files.reader()
        words = np.empty((len(firsts) * count, _WORDS), "<u8")
        starts = np.array([0, self._length])
        segments = np.array([[0, _HEADER_BYTES, _SLOT.itemsize]])
        if not reader.gather(firsts, [(starts, segments, size, words)]):
            reader.copy(row_ranges(firsts, starts, segments, size), words)
        return words

    def find(self, keys: list[bytes]) -> Index:
        """Return the ids, with -1 for a key that is not in the index."""
        wanted, ids = _words(keys, 0), np.full(len(keys), -1, np.int64)
        hashes = _hashes(wanted)
        firsts = _first_slots(hashes, self._slots)
        if self.is_checked:
            wanted[:, 0] = hashes
        try:
            near = self._read(firsts, _NEAR_PROBES)
            found, found_ids = self._matches(near, wanted, _NEAR_PROBES)
            ids[found] = found_ids
            # A key is never beyond an empty slot.
            far = np.flatnonzero(ids < 0)
            far = far[near.reshape(-1, _NEAR_PROBES, _WORDS)[far, :, 2].all(1)]
            if len(far) and (count := self._probes - _NEAR_PROBES):
                probed = self._read(firsts[far] + _NEAR_PROBES, count)
                found, found_ids = self._matches(probed, wanted[far], count)
                ids[far[found]] = found_ids
            self._files.reader().check_unchanged()
        except DataError:  # it has been replaced or overwritten
            ids[:] = -1
        return ids

    def _matches(self, probed: Array, wanted: Array, count: int) -> tuple[Index, Array]:
        """Which of the wanted keys are among their `count` probed slots, and their ids."""
        first_words = _stored_hashes(probed) if self.is_checked else probed[:, 0]
        hits = np.flatnonzero(first_words == wanted[:, 0].repeat(count))
        # The wanted entries have id 0, so where the keys match, the XOR leaves just the stored id.
        xor = probed.take(hits, 0) ^ wanted.take(hits // count, 0)
        is_same = (xor[:, 1] | (xor[:, 2] << np.uint64(32))) == 0
        return hits[is_same] // count, xor[:, 2][is_same] >> np.uint64(32)

    def entries(self) -> Iterator[Array]:
        """Yield all entries in batches, including those that overflowed."""
        for start in range(0, self._length, _BATCH_ENTRIES):
            batch = self._read(np.array([start]), min(_BATCH_ENTRIES, self._length - start))
            yield batch[batch[:, 2] != 0]


def _insert(table: Array, slots: int, words: Array) -> Array:
    """Insert entries by linear probing, and return those that overflow."""
    probes = _first_slots(_stored_hashes(words), slots)
    for _ in range(_PROBES[_VERSION]):
        if not len(words):
            break
        free = np.flatnonzero(table[probes, 2] == 0)
        taken, firsts = np.unique(probes[free], return_index=True)
        placed = free[firsts]
        table[taken] = words[placed]
        words, probes = np.delete(words, placed, 0), np.delete(probes, placed) + 1
    return words


def _in_slot_order(batches: Iterable[Array], slots: int) -> Iterator[Array]:
    """Sorts many entries at a time. In random order, each page would be written to disk, and
    dirtied again, hundreds of times."""
    remaining = iter(batches)
    while True:
        some, count = [], 0
        while count < _SORTED_ENTRIES and (batch := next(remaining, None)) is not None:
            some.append(batch)
            count += len(batch)
        if not some:
            return
        firsts = (_first_slots(_stored_hashes(one), slots) for one in some)
        order = np.argsort(np.concatenate(list(firsts)))
        words, some = np.concatenate(some), []
        for at in range(0, count, _BATCH_ENTRIES):
            yield words[order[at : at + _BATCH_ENTRIES]]


def to_entries(keys: list[bytes], ids: Index) -> Array:
    """Return one slot per key, as a row of words."""
    words = _words(keys, ids)
    words[:, 0] = _hashes(words) ^ _id_hashes(words)
    return words


def _words(keys: list[bytes], ids: Index | int) -> Array:
    lengths = np.fromiter(map(len, keys), np.int64, len(keys))
    if (lengths > _KEY_BYTES).any():
        digest = functools.partial(hashlib.blake2b, digest_size=_KEY_BYTES)
        keys = [key if len(key) <= _KEY_BYTES else digest(key).digest() for key in keys]
    slots = np.empty(len(keys), _SLOT)
    slots["key"], slots["length"] = keys, np.minimum(lengths, _KEY_BYTES + 1)
    slots["id"] = ids
    return slots.view("<u8").reshape(-1, _WORDS)


def write(file: BinaryIO, state: LogState, batches: Iterable[Array]) -> None:
    slots = state.labels * _SLOTS_PER_KEY
    size = _HEADER_BYTES + (slots + _PROBES[_VERSION]) * _SLOT.itemsize
    # Not a sparse file, since writing to its mapping on a full disk would kill the process.
    for start in range(0, size, 2**20):
        file.write(bytes(min(2**20, size - start)))
    file.flush()
    data = map_file(file.fileno(), size)
    table = np.frombuffer(data, "<u8", offset=_HEADER_BYTES).reshape(-1, _WORDS)
    overflow = 0
    for batch in _in_slot_order(batches, slots):
        overflowed = _insert(table, slots, batch)
        file.write(overflowed.tobytes())  # after the table
        overflow += len(overflowed)
    data.flush()
    numbers = state.labels, len(state.tail), slots, overflow
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, _VERSION, state.identity, *numbers) + state.tail)


@contextmanager
def atomic_write(path: str) -> Iterator[BinaryIO]:
    """Yield a file that then replaces `path`. Raises BlockingIOError if another writer has it."""
    if os.path.lexists(path):
        with open(path, "rb", opener=open_file) as old:
            if not _MAGIC.startswith(old.read(len(_MAGIC))):
                raise FileExistsError(f"{path} is in the way, and is not a ladle index")
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}.draft")  # fixed, so that a leftover is reused
    with open(open_file(temporary, os.O_RDWR | os.O_CREAT, 0o666, False), "r+b") as file:
        lock_file(file.fileno(), wait=False)
        try:
            if not _is_at(file, temporary):  # another writer renamed it before we locked it
                raise BlockingIOError
            file.truncate()
            yield file
            file.flush()
            os.fsync(file)
            replace_file(temporary, path)
        finally:
            if _is_at(file, temporary):
                os.unlink(temporary)
            unlock_file(file.fileno())


def _is_at(file: BinaryIO, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


def _hashes(words: Array) -> Array:
    mixed: Array = words[:, 2] & np.uint64(2**32 - 1)
    for word in (words[:, 0], words[:, 1], np.uint64(0)):
        mixed = (mixed ^ word) * _MULTIPLIER
        mixed ^= mixed >> np.uint64(32)
    return mixed


def _id_hashes(words: Array) -> Array:
    hashes: Array = (words[:, 2] >> np.uint64(32)) * _MULTIPLIER
    return hashes


def _stored_hashes(entries: Array) -> Array:
    """Those of the entries' keys."""
    hashes: Array = entries[:, 0] ^ _id_hashes(entries)
    return hashes


def _first_slots(hashes: Array, slots: int) -> Index:
    """The hash is scaled, not taken modulo `slots`, so that a rebuild writes slots in order."""
    high = hashes >> np.uint64(32)
    first: Index = (high * np.uint64(slots) >> np.uint64(32)).astype(np.int64)
    return first
