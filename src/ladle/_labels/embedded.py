"""A vocabulary in one LMDB file. A stored format: see docs/formats.md."""

import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ladle._arrays import Index
from ladle._errors import DataError
from ladle._labels import checked_log, hash_index, key_log
from ladle._labels.checked_log import segment_key
from ladle._labels.hash_index import HashIndex
from ladle._labels.key_log import SEGMENT_KEYS, LogState, damaged_error
from ladle._labels.keys import Key, ids_in_batches, keys_in_batches, serialize
from ladle._labels.lmdb_file import LmdbFile, Transaction

_HEADER = b"\x00head"  # no serialized key starts with that byte

_READ_KEYS = 2**14  # per transaction, so that writers never wait long
_WRITE_KEYS = 2**19  # per transaction: each key may dirty a page, but large batches share pages
_SAMPLED_KEYS = 16
_MANY_KEYS = 2**12  # after adding more than this, LMDB's memory is worth releasing

# The index is rebuilt once it lacks both this number and this fraction of the labels.
_STALE_LABELS, _STALE_SHARE = 2**16, 1 / 16
_HELD_LABELS = 2**16  # in memory, of those that the index lacks


@dataclass
class _Held:
    """Checked ids: all from `first` up to `end`, and perhaps others.

    An id never changes, and each transaction checks that the store still has it.
    """

    first: int
    end: int
    ids: dict[bytes, int] = field(default_factory=dict)

    def extend(self, first: int, keys: list[bytes]) -> None:
        if first == self.end and first + len(keys) - self.first <= _HELD_LABELS:
            self.ids.update(zip(keys, itertools.count(first)))
            self.end = first + len(keys)


class EmbeddedStore:
    serialize = staticmethod(serialize)

    _loaded: tuple[object, HashIndex | None] = (None, None)  # (file signature, index)
    _held: _Held | None = None
    _checked: LogState | None = None  # the latest state whose last segment was found to be sound

    def __init__(self, path: str, seen: tuple[bytes, int, bytes] | None = None) -> None:
        self.where, self._file = path, LmdbFile(path)
        if seen is None:
            if not os.path.exists(path):
                new = LogState.new()
                self._file.create({_HEADER: new.header, segment_key(0): new.tail})
            with self._file.transaction() as txn:
                seen = self._log_state(txn)
        self._seen = LogState(*seen)

    def pickle_data(self) -> tuple[str, tuple[Any, ...]]:
        return "file", (self.where, tuple(self._seen))

    def find(self, keys: list[bytes]) -> Index:
        def read(batch: list[bytes]) -> Index:
            with self._transaction() as (txn, state):
                return self._ids(txn, state, batch)

        try:
            return ids_in_batches(read, keys, _READ_KEYS)
        except DataError:
            self._held = None  # some may be from a file that was being overwritten
            raise

    def add(self, keys: list[bytes]) -> Index:
        # If it must write anyway, LMDB's own look-ups are faster than those of `find`.
        must_write = len(keys) > _SAMPLED_KEYS and (self.find(keys[-_SAMPLED_KEYS:]) < 0).any()
        ids = np.full(len(keys), -1) if must_write else self.find(keys)
        new = np.flatnonzero(ids < 0)
        ids[new] = ids_in_batches(self._assign, [keys[at] for at in new.tolist()], _WRITE_KEYS)
        if len(new) > _MANY_KEYS:
            self._file.release_memory()
        if self._seen.labels >= _STALE_LABELS:
            self._rebuild_index(has_written=len(new) > 0)
        return ids

    def keys_of(self, ids: Index) -> dict[int, Key]:
        return keys_in_batches(self._read_keys, ids, _READ_KEYS)

    def count(self) -> int:
        with self._transaction() as (_, state):
            return state.labels

    id_limit = count

    def _assign(self, keys: list[bytes]) -> Index:
        with self._transaction(len(keys)) as (txn, before):
            ids = self._ids(txn, before, keys)  # another writer may have added some since `find`
            unknown = np.flatnonzero(ids < 0)
            if before.labels + len(unknown) > key_log.MAX_LABELS:
                raise key_log.full_error(self.where)
            ids[unknown] = before.labels + np.arange(len(unknown))
            new = [keys[at] for at in unknown.tolist()]
            values = ids[unknown].astype("<i4").view("V4").tolist()
            txn.cursor().putmulti(sorted(zip(new, values, strict=True)))
            segments, after = key_log.append(before, new)
            for step, segment in enumerate(segments):
                key = segment_key(before.labels // SEGMENT_KEYS + step)
                if not txn.put(key, segment, append=step > 0):
                    raise damaged_error(self.where, "it has entries that ladle did not write")
            txn.put(_HEADER, after.header)
        if after.labels > self._seen.labels:
            self._seen = self._checked = after
        if held := self._held:
            held.extend(before.labels, new)
        return ids

    def _ids(self, txn: Transaction, state: LogState, keys: list[bytes]) -> Index:
        if (index := self._index(txn)) is None:
            return self._unindexed_ids(txn, state, keys, 0)
        ids = index.find(keys)
        if len(rest := np.flatnonzero(ids < 0)):
            others = [keys[at] for at in rest.tolist()]
            ids[rest] = self._unindexed_ids(txn, state, others, index.state.labels)
        return ids

    def _unindexed_ids(
        self, txn: Transaction, state: LogState, keys: list[bytes], indexed: int
    ) -> Index:
        """A key whose entry is damaged would pass for a new one, so the log is asked first."""
        if (held := self._held) is None or held.first != indexed:
            held = self._held = _Held(indexed, indexed)
        if state.labels - indexed <= _HELD_LABELS:
            unread = range(held.end, state.labels)
            held.extend(unread.start, checked_log.keys_of(txn, state, unread, self.where))
        ids = np.fromiter(map(held.ids.get, keys, itertools.repeat(-1)), np.int64, len(keys))
        if not indexed and held.end == state.labels:
            return ids
        rest = np.flatnonzero(ids < 0)
        others = [keys[at] for at in rest.tolist()]
        ids[rest] = checked_log.stored_ids(txn, state, others, self.where)
        if len(held.ids) < _HELD_LABELS and (ids[rest] >= 0).any():
            pairs = zip(others, ids[rest].tolist(), strict=True)
            held.ids.update((key, id_) for key, id_ in pairs if id_ >= 0)
        return ids

    def _read_keys(self, ids: Index) -> list[bytes]:
        with self._transaction() as (txn, state):
            ids, index = ids[ids < state.labels], self._index(txn)
            are_scattered = len(ids) > _SAMPLED_KEYS and np.median(np.diff(ids)) > SEGMENT_KEYS
            if not (are_scattered and index and index.is_checked):
                return checked_log.keys_of(txn, state, ids.tolist(), self.where)
            # The index confirms a key faster than the hash in another segment does.
            keys = [checked_log.unchecked_key(txn, id_, self.where) for id_ in ids.tolist()]
            rest = np.flatnonzero(index.find(keys) != ids)
            others = checked_log.keys_of(txn, state, ids[rest].tolist(), self.where)
        for at, key in zip(rest.tolist(), others, strict=True):
            keys[at] = key
        return keys

    def _index(self, txn: Transaction) -> HashIndex | None:
        """The hash index, if it was built from a prefix of this key log."""
        path = f"{self.where}-index"
        try:
            status = os.stat(path)
        except OSError:
            return None
        signature = status.st_ino, status.st_size, status.st_mtime_ns
        if signature != self._loaded[0]:
            self._loaded = signature, HashIndex.load(path)
        if (index := self._loaded[1]) is None:
            return None
        segment = txn.get(segment_key(index.state.labels // SEGMENT_KEYS), b"")
        return index if segment.startswith(index.state.tail) else None

    def _rebuild_index(self, has_written: bool) -> None:
        with self._transaction() as (txn, state):
            old = self._index(txn)
        covered = old.state.labels if old else 0
        is_stale = state.labels - covered >= max(_STALE_LABELS, state.labels * _STALE_SHARE)
        if old and not old.is_checked and (is_stale or has_written):
            old, covered = None, 0
        elif not is_stale:
            return
        starts = range(covered, state.labels, _READ_KEYS)
        id_batches = (np.arange(start, min(start + _READ_KEYS, state.labels)) for start in starts)
        new = (hash_index.to_entries(self._read_keys(ids), ids) for ids in id_batches)
        try:
            with hash_index.atomic_write(f"{self.where}-index") as file:
                hash_index.write(file, state, itertools.chain(old.entries() if old else (), new))
        except BlockingIOError:
            pass  # another writer is rebuilding it
        except DataError:
            with self._transaction() as (txn, _):
                if old is None or self._index(txn) is old:  # or else another has replaced it
                    raise
        except OSError as error:
            warnings.warn(
                f"Look-ups in {self.where} are slower than they could be, since its index cannot "
                f"be written: {error}. No label is lost.",
                stacklevel=5,
            )

    @contextmanager
    def _transaction(self, new_keys: int = 0) -> Iterator[tuple[Transaction, LogState]]:
        """Also yields the log's state, after checking that no label seen earlier is lost."""
        with self._file.transaction(new_keys) as txn:
            seen, now = self._seen, self._log_state(txn)
            segment = txn.get(segment_key(seen.labels // SEGMENT_KEYS), b"")
            key_log.check_extends(seen, now.identity, now.labels, segment, self.where)
            if now != self._checked:
                checked_log.check_tail(txn, now, self.where)
            self._seen = self._checked = now
            yield txn, now

    def _log_state(self, txn: Transaction) -> LogState:
        identity, labels = key_log.parse_header(txn.get(_HEADER), self.where)
        counts = txn.stat()
        if counts["entries"] != labels + labels // SEGMENT_KEYS + 2:
            raise damaged_error(self.where, "entries have been removed from it or added to it")
        # If a commit's number is damaged, the one before it can pass for the latest.
        if counts["entries"] < counts.get("previous_entries", 0):
            raise damaged_error(self.where, "its latest labels cannot be read")
        tail = checked_log.read_segment(txn, labels // SEGMENT_KEYS, self.where)
        return LogState(identity, labels, tail)
