"""A read-only store over a user's existing Redis hash of names to ids."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from ladle._arrays import Index
from ladle._errors import DataError
from ladle._labels import passwords
from ladle._labels.keys import Key, checked_key, ids_in_batches, key_text
from ladle._labels.redis_server import Server

_CALL_KEYS = 4096
_SAMPLES = 8
_REMEMBERED = 2**17  # entries, which take about 20 MB if the keys are UUIDs


class RedisHash:
    _samples: dict[bytes, int]  # entries that every call rereads, to detect a replaced hash
    _given: dict[bytes, int]  # the first entries that it answered with; a pickle leaves them out
    _count = 0
    _limit = (0, 0)  # the hash's length at the last full scan, and the id limit that it found

    def __init__(self, url: str, name: str, seen: tuple[Any, ...] | None = None) -> None:
        self._server, self._name, self._given = Server(url), name, {}
        self.where = f"the hash {name!r} at {self._server.where}"
        self._subject = f"The key {name!r} at {self._server.where}"
        if seen:
            self._count, self._samples, self._limit = seen
        else:
            self._samples = dict(itertools.islice(self._entries(_SAMPLES), _SAMPLES))
            if not self._samples:
                raise DataError(f"{self._subject} does not exist. Check the name and the database.")
            self.count()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only version 1 pickles of a Vocab call this."""
        vars(self).update(state, _samples=state["_witnesses"], _given={})

    def pickle_data(self) -> tuple[str, tuple[Any, ...]]:
        seen = self._count, self._samples, self._limit
        return "redis-hash", (passwords.for_pickle(self._server.url), self._name, seen)

    def serialize(self, keys: list[Any]) -> list[bytes]:
        texts = [k if isinstance(k, str | bytes) else str(k) for k in map(checked_key, keys)]
        return [t.encode("utf-8", "surrogatepass") if isinstance(t, str) else t for t in texts]

    def find(self, keys: list[bytes]) -> Index:
        return ids_in_batches(self._ids, keys, _CALL_KEYS)

    def add(self, keys: list[bytes]) -> Index:
        raise TypeError(
            f"Keys cannot be added to {self.where}: from_redis_hash is read-only. Look them up "
            "with encode, or use ladle.Vocab(url, name=...) for a vocabulary that grows."
        )

    def keys_of(self, ids: Index) -> dict[int, Key]:
        wanted, found = set(ids.tolist()), {}
        entries = self._entries(_CALL_KEYS) if wanted else ()
        for field, id_ in entries:
            if id_ in wanted:
                self._check_same([field], [id_])
                found[id_] = _key(field)
                if len(found) == len(wanted):
                    break
        self.count()
        return found

    def count(self) -> int:
        self._ids([])
        return self._count

    def id_limit(self) -> int:
        if (count := self.count()) != self._limit[0]:
            largest = max((id_ for _, id_ in self._entries(_CALL_KEYS)), default=-1)
            self.count()  # raises if the hash was wiped, which would only end the scan early
            self._limit = count, largest + 1
        return self._limit[1]

    def _ids(self, keys: list[bytes]) -> list[int]:
        fields, before = [*self._samples, *keys], self._count
        values, count = self._server.read_hash(self._name, fields, self._subject)
        sampled = list(map(self._id, self._samples, values))
        if count < before or sampled != list(self._samples.values()):
            raise DataError(
                f"{self._subject} has lost or changed entries since it was opened: it had "
                f"{before:,} and has {count:,}. If it was wiped, evicted, rolled back or swapped, "
                "restore it. If you changed it on purpose, open a new Vocab."
            )
        self._count = max(self._count, count)
        ids = list(map(self._id, keys, values[len(sampled) :]))
        self._check_same(keys, ids)
        return ids

    def _check_same(self, keys: list[bytes], ids: list[int]) -> None:
        """Raise if a key had another id earlier. One that was unknown may have been added."""
        given = self._given
        earlier = list(map(given.get, keys, ids))
        if earlier == ids and len(given) < _REMEMBERED:
            # Another thread may have recorded one just now.
            pairs = zip(keys, ids, strict=True)
            earlier = [given.setdefault(key, id_) if id_ >= 0 else id_ for key, id_ in pairs]
        if earlier != ids:
            at = next(at for at, id_ in enumerate(ids) if id_ != earlier[at])
            raise DataError(
                f"{self._subject} has lost or changed entries since it was opened: "
                f"{key_text(_key(keys[at]))} had the id {earlier[at]}, and now has "
                f"{ids[at] if ids[at] >= 0 else 'none'}. Restore it or, if you changed it on "
                "purpose, open a new Vocab."
            )

    def _entries(self, page_size: int) -> Iterator[tuple[bytes, int]]:
        cursor = 0
        while True:
            scan = operator.methodcaller("hscan", self._name, cursor, count=page_size)
            cursor, page = self._server.call(scan, self._subject)
            yield from zip(page, map(self._id, page, page.values()), strict=True)
            if not cursor:
                return

    def _id(self, field: bytes, value: bytes | None) -> int:
        if value is None:
            return -1
        if value.isdigit() and len(value) < 40 and (id_ := int(value)) < 2**63:
            return id_
        raise DataError(
            f"{self._subject} gives {key_text(_key(field))} the value {key_text(_key(value))}, but "
            "ids must be non-negative integers that fit in int64. Check that the hash maps names "
            "to ids, and correct that entry."
        )


def _key(field: bytes) -> Key:
    try:
        return field.decode()
    except UnicodeDecodeError:
        return field
