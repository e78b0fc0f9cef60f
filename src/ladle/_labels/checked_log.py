"""Reads a vocabulary file's keys and ids, and checks each against a second record of it.

A full segment of the key log has its hash in the next one. The keys of the last segment, and the
entries from keys to ids, are checked against each other.
"""

import itertools
from collections.abc import Iterable

import numpy as np

from ladle._arrays import Index
from ladle._labels import key_log
from ladle._labels.key_log import HASH_BYTES, SEGMENT_KEYS, LogState, damaged_error
from ladle._labels.lmdb_file import Transaction

# No serialized key starts with this byte. Segments sort last, so LMDB can append them cheaply.
_SEGMENT = b"\xff"
_NO_KEY = _SEGMENT


def segment_key(number: int) -> bytes:
    return _SEGMENT + number.to_bytes(4, "big")


def read_segment(txn: Transaction, number: int, where: str) -> bytes:
    if (segment := txn.get(segment_key(number))) is None:
        raise damaged_error(where, f"the keys from id {number * SEGMENT_KEYS:,} are gone")
    return bytes(segment)


def check_tail(txn: Transaction, state: LogState, where: str) -> None:
    """The other functions trust the last segment, and a writer would hash its damage too."""
    count = state.labels % SEGMENT_KEYS
    first = state.labels - count
    try:
        keys = key_log.records_at(state.tail, range(count))
    except IndexError:
        raise _changed(first, where) from None
    is_whole = all(keys) and HASH_BYTES + sum(2 + len(key) for key in keys) == len(state.tail)
    if not is_whole or _entries(txn, keys) != np.arange(first, state.labels, dtype="<i4").tobytes():
        raise _changed(first, where)


def keys_of(txn: Transaction, state: LogState, ids: Iterable[int], where: str) -> list[bytes]:
    """`ids` are sorted, distinct and in use."""
    found: list[bytes] = []
    next_number, following = -1, b""
    for number, group in itertools.groupby(ids, lambda id_: id_ // SEGMENT_KEYS):
        if number == state.labels // SEGMENT_KEYS:
            segment = state.tail
        else:
            segment = following if number == next_number else read_segment(txn, number, where)
            next_number, following = number + 1, read_segment(txn, number + 1, where)
            if not following.startswith(key_log.segment_hash(segment)):
                raise _changed(number * SEGMENT_KEYS, where)
        found += key_log.records_at(segment, [id_ % SEGMENT_KEYS for id_ in group])
    return found


def stored_ids(txn: Transaction, state: LogState, keys: list[bytes], where: str) -> Index:
    """With -1 for a key that has no entry."""
    if len(entries := _entries(txn, keys)) != 4 * len(keys):
        raise damaged_error(where, "a key's id cannot be read")
    ids = np.frombuffer(entries, "<i4").astype(np.int64)
    known = np.flatnonzero(ids != -1)
    for at, id_ in zip(known.tolist(), ids[known].tolist(), strict=True):
        if not (0 <= id_ < state.labels and unchecked_key(txn, id_, where) == keys[at]):
            raise damaged_error(where, f"it has two different keys for the id {id_:,}")
    return ids


def unchecked_key(txn: Transaction, id_: int, where: str) -> bytes:
    """For a caller that compares it with another record."""
    number, place = divmod(id_, SEGMENT_KEYS)
    try:
        return key_log.records_at(read_segment(txn, number, where), [place])[0] or _NO_KEY
    except IndexError:
        return _NO_KEY


def _entries(txn: Transaction, keys: list[bytes]) -> bytes:
    return b"".join(map(txn.get, keys, itertools.repeat(key_log.UNKNOWN)))


def _changed(first: int, where: str) -> Exception:
    return damaged_error(where, f"some of the keys from id {first:,} on have changed")
