"""A vocabulary in one LMDB file. A stored format: see docs/labels.md."""

import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from ladle._arrays import Array, Index
from ladle._labels import hash_index, key_log, keys
from ladle._labels.hash_index import HashIndex
from ladle._labels.key_log import SEGMENT_KEYS, LogState
from ladle._labels.lmdb_file import LmdbFile

if TYPE_CHECKING:
    from lmdb import Transaction

# Serialized keys begin with neither byte, so the segments come last and can be appended.
_HEADER, _SEGMENT = b"\x00head", b"\xff"

_READ_KEYS = 2**14  # a transaction, so that a writer's wait is short
_WRITE_KEYS = 2**19  # each may cost a page of the file, but more keys share more pages
_MANY_KEYS = 2**12

# The hash_index is written again once it lacks this many labels, and this share of them.
_STALE_LABELS, _STALE_SHARE = 2**16, 1 / 16


class EmbeddedStore:
    serialize = staticmethod(keys.serialize)

    _loaded: tuple[object, HashIndex | None] = (None, None)  # the file's signature, and its index

    def __init__(self, path: str, seen: tuple[bytes, int, bytes] | None = None) -> None:
        self.where, self._file = path, LmdbFile(path)
        if seen is None:
            if not os.path.exists(path):
                new = LogState.new()
                self._file.create({_HEADER: new.header, _segment_key(0): new.tail})
            with self._file.transaction() as transaction:
                seen = self._log_state(transaction)
        self._seen = LogState(*seen)

    def pickle_data(self) -> tuple[str, tuple[Any, ...]]:
        return "file", (self.where, tuple(self._seen))

    def find(self, serialized: list[bytes]) -> Index:
        ids = np.empty(len(serialized), np.int64)
        for start in range(0, len(serialized), _READ_KEYS):
            part = slice(start, start + _READ_KEYS)
            with self._reading() as transaction:
                ids[part] = self._ids(transaction, serialized[part])
        return ids

    def add(self, serialized: list[bytes]) -> Index:
        ids = self.find(serialized)
        unknown = np.flatnonzero(ids < 0)
        for start in range(0, len(unknown), _WRITE_KEYS):
            positions = unknown[start : start + _WRITE_KEYS]
            ids[positions] = self._assign([serialized[at] for at in positions.tolist()])
        if len(unknown) > _MANY_KEYS:
            self._file.release_memory()
        if self._seen.labels >= _STALE_LABELS:
            self._rebuild_index()
        return ids

    def keys_of(self, ids: Index) -> dict[int, keys.Key]:
        found = {}
        for start in range(0, len(ids), _READ_KEYS):
            part = ids[start : start + _READ_KEYS]
            with self._reading() as transaction:
                known = part[part < self._seen.labels].tolist()
                for number, group in itertools.groupby(known, lambda id_: id_ // SEGMENT_KEYS):
                    serialized = key_log.parse_records(
                        self._segment(transaction, number), key_log.HASH_BYTES
                    )
                    found.update(
                        {id_: keys.deserialize(serialized[id_ % SEGMENT_KEYS]) for id_ in group}
                    )
        return found

    def count(self) -> int:
        with self._reading():
            return self._seen.labels

    id_limit = count

    def _assign(self, serialized: list[bytes]) -> Index:
        with self._file.transaction(write=True) as transaction:
            before = self._checked_state(transaction)
            ids = self._ids(transaction, serialized)  # another writer may have come in between
            positions = np.flatnonzero(ids < 0)
            if before.labels + len(positions) > key_log.MAX_LABELS:
                raise key_log.full_error(self.where)
            ids[positions] = before.labels + np.arange(len(positions))
            new = [serialized[at] for at in positions.tolist()]
            values = ids[positions].astype("<i4").view("V4").tolist()
            transaction.cursor().putmulti(sorted(zip(new, values, strict=True)))
            segments, after = key_log.append(before, new)
            for step, segment in enumerate(segments):
                key = _segment_key(before.labels // SEGMENT_KEYS + step)
                if not transaction.put(key, segment, append=step > 0):
                    raise key_log.damaged_error(
                        self.where, "it has entries that ladle did not write"
                    )
            transaction.put(_HEADER, after.header)
        if after.labels > self._seen.labels:
            self._seen = after
        return ids

    def _ids(self, transaction: "Transaction[bytes]", serialized: list[bytes]) -> Index:
        if (index := self._index(transaction)) is None:
            return _stored_ids(transaction, serialized)
        ids = index.find(serialized)
        rest = np.flatnonzero(ids < 0)
        ids[rest] = _stored_ids(transaction, [serialized[at] for at in rest.tolist()])
        return ids

    def _index(self, transaction: "Transaction[bytes]") -> HashIndex | None:
        """The index beside the file, if it was made from a part of this very history."""
        try:
            status = os.stat(path := f"{self.where}-index")
        except OSError:
            return None
        if (signature := (status.st_ino, status.st_size, status.st_mtime_ns)) != self._loaded[0]:
            self._loaded = signature, HashIndex.load(path)
        if (index := self._loaded[1]) is None:
            return None
        segment = transaction.get(_segment_key(index.state.labels // SEGMENT_KEYS), b"")
        return index if segment.startswith(index.state.tail) else None

    def _rebuild_index(self) -> None:
        with self._reading() as transaction:
            old, state = self._index(transaction), self._seen
        covered = old.state.labels if old else 0
        if state.labels - covered < max(_STALE_LABELS, state.labels * _STALE_SHARE):
            return
        batches = itertools.chain(
            old.entry_batches() if old else (), self._entries(covered, state.labels)
        )
        try:
            with hash_index.atomic_write(f"{self.where}-index") as temporary:
                hash_index.write(temporary, state, batches)
        except BlockingIOError:
            pass  # another writer is at it
        except OSError as error:
            warnings.warn(
                f"Look-ups in {self.where} are slower than they could be, since its index cannot "
                f"be written: {error}. No label is lost.",
                stacklevel=5,
            )

    def _entries(self, first: int, end: int) -> Iterator[Array]:
        for start in range(first, end, _READ_KEYS):
            count, skip = min(_READ_KEYS, end - start), start % SEGMENT_KEYS
            with self._reading() as transaction:
                numbers = range(start // SEGMENT_KEYS, (start + count) // SEGMENT_KEYS + 1)
                segments = [self._segment(transaction, n)[key_log.HASH_BYTES :] for n in numbers]
            serialized = key_log.parse_records(b"".join(segments))[skip : skip + count]
            yield hash_index.entries(serialized, np.arange(start, start + count))

    @contextmanager
    def _reading(self) -> Iterator["Transaction[bytes]"]:
        with self._file.transaction() as transaction:
            self._seen = self._checked_state(transaction)
            yield transaction

    def _checked_state(self, transaction: "Transaction[bytes]") -> LogState:
        """The store's state, once it is known to have all that was seen in it before."""
        seen, now = self._seen, self._log_state(transaction)
        segment = transaction.get(_segment_key(seen.labels // SEGMENT_KEYS), b"")
        key_log.check_extends(seen, now.identity, now.labels, segment, self.where)
        return now

    def _log_state(self, transaction: "Transaction[bytes]") -> LogState:
        identity, labels = key_log.parse_header(transaction.get(_HEADER), self.where)
        if transaction.stat()["entries"] != labels + labels // SEGMENT_KEYS + 2:
            raise key_log.damaged_error(
                self.where, "entries have been removed from it or added to it"
            )
        return LogState(identity, labels, self._segment(transaction, labels // SEGMENT_KEYS))

    def _segment(self, transaction: "Transaction[bytes]", number: int) -> bytes:
        if (segment := transaction.get(_segment_key(number))) is None:
            raise key_log.damaged_error(
                self.where, f"the keys from id {number * SEGMENT_KEYS:,} are gone"
            )
        return segment


def _segment_key(number: int) -> bytes:
    return _SEGMENT + number.to_bytes(4, "big")


def _stored_ids(transaction: "Transaction[bytes]", serialized: list[bytes]) -> Index:
    values = b"".join(map(transaction.get, serialized, itertools.repeat(key_log.UNKNOWN)))
    return np.frombuffer(values, "<i4").astype(np.int64)
