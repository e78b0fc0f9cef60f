"""A vocabulary in one Redis hash, which redis_store.lua reads and writes.

It is a single Redis key so that it is evicted, dumped or restored either whole or not at all.
"""

import warnings
from hashlib import blake2b
from importlib import resources
from typing import Any

import numpy as np

from ladle._arrays import Array, Index
from ladle._labels import key_log, passwords
from ladle._labels.key_log import SEGMENT_KEYS, LogState, damaged_error
from ladle._labels.keys import Key, ids_in_batches, keys_in_batches, serialize
from ladle._labels.redis_server import Server

_SCRIPT = resources.files("ladle._labels").joinpath("redis_store.lua").read_bytes()

# Other clients wait while a script runs, and Lua passes at most 8,000 values to the final HSET.
_CALL_KEYS = 2048

_KEY_PREFIX = b"ladle:vocab:"
_DIGEST_BYTES = 16
_FIELD = np.dtype([("letter", "S1"), ("number", ">u4")])


class RedisStore:
    serialize = staticmethod(serialize)

    def __init__(self, url: str, name: str, seen: tuple[bytes, int, bytes] | None = None) -> None:
        self._server = Server(url)
        self._key = _KEY_PREFIX + name.encode("utf-8", "surrogatepass")
        self.where = f"{name!r} at {self._server.where}"
        self._seen = LogState(*seen) if seen else LogState.new()
        if seen is None:
            if risks := self._server.durability_risks():
                warnings.warn(
                    f"Redis at {self._server.where} can lose the vocabulary {name!r}, and its ids "
                    f"could then be given to other keys: {'; '.join(risks)}.",
                    stacklevel=4,
                )
            self._run("open", self._seen.header)

    def pickle_data(self) -> tuple[str, tuple[Any, ...]]:
        name = self._key.removeprefix(_KEY_PREFIX).decode("utf-8", "surrogatepass")
        return "redis", (passwords.for_pickle(self._server.url), name, tuple(self._seen))

    def find(self, keys: list[bytes]) -> Index:
        return ids_in_batches(lambda batch: self._ids("find", batch), keys, _CALL_KEYS)

    def add(self, keys: list[bytes]) -> Index:
        return ids_in_batches(lambda batch: self._ids("add", batch), keys, _CALL_KEYS)

    def keys_of(self, ids: Index) -> dict[int, Key]:
        def read(batch: Index) -> list[bytes]:
            return key_log.parse_records(self._run("keys", batch.astype("<u4").tobytes()))

        return keys_in_batches(read, np.minimum(ids, key_log.MAX_LABELS), _CALL_KEYS)

    def count(self) -> int:
        self._run("count")
        return self._seen.labels

    id_limit = count

    def _ids(self, operation: str, keys: list[bytes]) -> Array:
        digests = [blake2b(key, digest_size=_DIGEST_BYTES).digest() for key in keys]
        output = self._find_without_script(digests) if operation == "find" else None
        if output is None:
            # Two long arguments cost the client far less than thousands of short ones.
            records = b"".join([len(key).to_bytes(2, "little") + key for key in keys])
            output = self._run(operation, b"".join(digests), records)
        return np.frombuffer(output, "<i4")

    def _find_without_script(self, digests: list[bytes]) -> bytes | None:
        """Faster than the script. Returns None if the store has changed since it was last seen."""
        seen = self._seen
        last = seen.labels // SEGMENT_KEYS  # the number of the last bucket, and of the last segment
        span = 1 << last.bit_length()
        numbers = np.frombuffer(b"".join(digests), "<u4")[:: _DIGEST_BYTES // 4] % span
        fields = np.empty(len(digests), _FIELD)
        fields["letter"] = b"b"
        fields["number"] = np.where(numbers > last, numbers - span // 2, numbers)
        asked = [b"head", b"c" + last.to_bytes(4, "big"), *fields.view("V5").tolist()]
        (header, tail, *buckets), length = self._server.read_hash(self._key, asked, self.where)
        if (header, tail, length) != (seen.header, seen.tail, 3 + 2 * last):
            return None
        ids = [
            key_log.UNKNOWN if at < 0 else slots[at + _DIGEST_BYTES : at + _DIGEST_BYTES + 4]
            for slots, at in zip(buckets, map(bytes.find, buckets, digests), strict=True)
        ]
        return b"".join(ids)

    def _run(self, operation: str, *inputs: bytes) -> bytes:
        seen = self._seen
        arguments = [operation, *seen, *inputs]
        status, *reply = self._server.call(
            lambda client: client.register_script(_SCRIPT)([self._key], arguments), self.where
        )
        if status == b"gone":
            raise key_log.gone_error(self.where)
        if status == b"full":
            raise key_log.full_error(self.where)
        if status == b"damaged":
            raise damaged_error(self.where, "fields have been removed from it or added to it")
        identity, labels = key_log.parse_header(reply[0], self.where)
        if status == b"changed":
            key_log.check_extends(seen, identity, labels, reply[1], self.where)
        if operation == "open" or labels > self._seen.labels:
            self._seen = LogState(identity, labels, reply[1])
        output: bytes = reply[2]
        return output
