"""A vocabulary in one LMDB file. A stored format: see docs/labels.md."""

import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from ladle._arrays import Array, Index
from ladle._labels import keys, ledger, shortcut
from ladle._labels.ledger import CHUNK_KEYS, Mark
from ladle._labels.lmdb_file import LmdbFile
from ladle._labels.shortcut import Shortcut

if TYPE_CHECKING:
    from lmdb import Transaction

# Packed keys begin with neither byte, so the chunks come last and can be appended.
_HEAD, _CHUNK = b"\x00head", b"\xff"

_READ_KEYS = 2**14  # a transaction, so that a writer's wait is short
_WRITE_KEYS = 2**19  # each may cost a page of the file, but more keys share more pages
_MANY_KEYS = 2**12

# The shortcut is written again once it lacks this many labels, and this share of them.
_STALE_LABELS, _STALE_SHARE = 2**16, 1 / 16


class EmbeddedStore:
    pack = staticmethod(keys.pack)

    _loaded: tuple[object, Shortcut | None] = (None, None)  # the file's signature, and its table

    def __init__(self, path: str, seen: tuple[bytes, int, bytes] | None = None) -> None:
        self.where, self._file = path, LmdbFile(path)
        if seen is None:
            if not os.path.exists(path):
                new = Mark.fresh()
                self._file.create({_HEAD: new.head, _chunk_key(0): new.tail})
            with self._file.transaction() as transaction:
                seen = self._mark(transaction)
        self._seen = Mark(*seen)

    def state(self) -> tuple[str, tuple[Any, ...]]:
        return "file", (self.where, tuple(self._seen))

    def find(self, packed: list[bytes]) -> Index:
        ids = np.empty(len(packed), np.int64)
        for start in range(0, len(packed), _READ_KEYS):
            part = slice(start, start + _READ_KEYS)
            with self._reading() as transaction:
                ids[part] = self._ids(transaction, packed[part])
        return ids

    def add(self, packed: list[bytes]) -> Index:
        ids = self.find(packed)
        unknown = np.flatnonzero(ids < 0)
        for start in range(0, len(unknown), _WRITE_KEYS):
            slots = unknown[start : start + _WRITE_KEYS]
            ids[slots] = self._assign([packed[slot] for slot in slots.tolist()])
        if len(unknown) > _MANY_KEYS:
            self._file.release_memory()
        if self._seen.labels >= _STALE_LABELS:
            self._renew_shortcut()
        return ids

    def keys_of(self, ids: Index) -> dict[int, keys.Key]:
        found = {}
        for start in range(0, len(ids), _READ_KEYS):
            part = ids[start : start + _READ_KEYS]
            with self._reading() as transaction:
                known = part[part < self._seen.labels].tolist()
                for number, group in itertools.groupby(known, lambda id_: id_ // CHUNK_KEYS):
                    packed = ledger.records(self._chunk(transaction, number), ledger.LINK_BYTES)
                    found.update({id_: keys.unpack(packed[id_ % CHUNK_KEYS]) for id_ in group})
        return found

    def count(self) -> int:
        with self._reading():
            return self._seen.labels

    id_limit = count

    def _assign(self, packed: list[bytes]) -> Index:
        with self._file.transaction(write=True) as transaction:
            before = self._continued(transaction)
            ids = self._ids(transaction, packed)  # another writer may have come in between
            slots = np.flatnonzero(ids < 0)
            if before.labels + len(slots) > ledger.MAX_LABELS:
                raise ledger.full(self.where)
            ids[slots] = before.labels + np.arange(len(slots))
            new = [packed[slot] for slot in slots.tolist()]
            values = ids[slots].astype("<i4").view("V4").tolist()
            transaction.cursor().putmulti(sorted(zip(new, values, strict=True)))
            chunks, after = ledger.extended(before, new)
            for step, chunk in enumerate(chunks):
                key = _chunk_key(before.labels // CHUNK_KEYS + step)
                if not transaction.put(key, chunk, append=step > 0):
                    raise ledger.damaged(self.where, "it has entries that ladle did not write")
            transaction.put(_HEAD, after.head)
        if after.labels > self._seen.labels:
            self._seen = after
        return ids

    def _ids(self, transaction: "Transaction[bytes]", packed: list[bytes]) -> Index:
        if (table := self._shortcut(transaction)) is None:
            return _stored_ids(transaction, packed)
        ids = table.find(packed)
        rest = np.flatnonzero(ids < 0)
        ids[rest] = _stored_ids(transaction, [packed[slot] for slot in rest.tolist()])
        return ids

    def _shortcut(self, transaction: "Transaction[bytes]") -> Shortcut | None:
        """The table beside the file, if it was made from a part of this very history."""
        try:
            status = os.stat(path := f"{self.where}-index")
        except OSError:
            return None
        if (signature := (status.st_ino, status.st_size, status.st_mtime_ns)) != self._loaded[0]:
            self._loaded = signature, Shortcut.load(path)
        if (table := self._loaded[1]) is None:
            return None
        chunk = transaction.get(_chunk_key(table.mark.labels // CHUNK_KEYS), b"")
        return table if chunk.startswith(table.mark.tail) else None

    def _renew_shortcut(self) -> None:
        with self._reading() as transaction:
            old, mark = self._shortcut(transaction), self._seen
        covered = old.mark.labels if old else 0
        if mark.labels - covered < max(_STALE_LABELS, mark.labels * _STALE_SHARE):
            return
        pieces = itertools.chain(old.pieces() if old else (), self._entries(covered, mark.labels))
        try:
            with shortcut.replacing(f"{self.where}-index") as draft:
                shortcut.write(draft, mark, pieces)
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
            count, skip = min(_READ_KEYS, end - start), start % CHUNK_KEYS
            with self._reading() as transaction:
                numbers = range(start // CHUNK_KEYS, (start + count) // CHUNK_KEYS + 1)
                chunks = [self._chunk(transaction, n)[ledger.LINK_BYTES :] for n in numbers]
            packed = ledger.records(b"".join(chunks))[skip : skip + count]
            yield shortcut.entries(packed, np.arange(start, start + count))

    @contextmanager
    def _reading(self) -> Iterator["Transaction[bytes]"]:
        with self._file.transaction() as transaction:
            self._seen = self._continued(transaction)
            yield transaction

    def _continued(self, transaction: "Transaction[bytes]") -> Mark:
        """The store's mark, once it is known to have all that was seen in it before."""
        seen, now = self._seen, self._mark(transaction)
        chunk = transaction.get(_chunk_key(seen.labels // CHUNK_KEYS), b"")
        ledger.check_continues(seen, now.identity, now.labels, chunk, self.where)
        return now

    def _mark(self, transaction: "Transaction[bytes]") -> Mark:
        identity, labels = ledger.parse_head(transaction.get(_HEAD), self.where)
        if transaction.stat()["entries"] != labels + labels // CHUNK_KEYS + 2:
            raise ledger.damaged(self.where, "entries have been removed from it or added to it")
        return Mark(identity, labels, self._chunk(transaction, labels // CHUNK_KEYS))

    def _chunk(self, transaction: "Transaction[bytes]", number: int) -> bytes:
        if (chunk := transaction.get(_chunk_key(number))) is None:
            raise ledger.damaged(self.where, f"the keys from id {number * CHUNK_KEYS:,} are gone")
        return chunk


def _chunk_key(number: int) -> bytes:
    return _CHUNK + number.to_bytes(4, "big")


def _stored_ids(transaction: "Transaction[bytes]", packed: list[bytes]) -> Index:
    values = b"".join(map(transaction.get, packed, itertools.repeat(ledger.UNKNOWN)))
    return np.frombuffer(values, "<i4").astype(np.int64)
