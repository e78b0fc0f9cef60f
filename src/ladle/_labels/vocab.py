"""Vocab: maps keys to ids and back, in batches, through one of three stores.

Every store is safe in threads and after a fork. Its `find` and `add` take distinct serialized keys,
and `find` gives -1 for an unknown one. `keys_of` takes sorted, distinct ids >= 0, and omits unused
ones. `where` names it in messages. Passing `pickle_data` to `_make_store` recreates it without I/O.
"""

import contextlib
import os
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ladle._arguments import unknown_id
from ladle._arrays import Index
from ladle._errors import DataError, count_text
from ladle._labels.compact import id_array
from ladle._labels.keys import Key, checked_key, flatten_keys, key_text

if TYPE_CHECKING:
    from ladle._labels.embedded import EmbeddedStore
    from ladle._labels.redis_hash import RedisHash
    from ladle._labels.redis_store import RedisStore

_PICKLE_VERSION = 2
_REDIS_SCHEMES = "redis:/", "rediss:/", "valkey:/", "valkeys:/"  # a Path keeps only one slash


class Vocab:
    """Maps keys, such as class names, to permanent ids that all processes can share.

    Keys are strings, bytes, UUIDs or integers. As in a dict, "7" and 7 are different keys.

    >>> vocab = ladle.Vocab("labels.db")
    >>> vocab.add(["owl", "fox"]), vocab.decode([1])
    (array([0, 1]), ['fox'])

    Args:
        location: A file (created if missing), or a `redis://`, `rediss://`, `valkey://` or
            `unix://` URL.
        name: The vocabulary's name in Redis. Defaults to "default".
    """

    __module__ = "ladle"

    def __init__(self, location: str | os.PathLike[str], name: str | None = None) -> None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"location must be a path or a URL, not {type(location).__name__}.")
        location = os.fspath(location)
        if "://" in location or location.lower().startswith(_REDIS_SCHEMES):
            name = _checked_str("name", "default" if name is None else name)
            self._store = _make_store("redis", location, name)
        elif name is not None:
            raise ValueError("name is for Redis. For files, use one file per vocabulary.")
        else:
            path = os.path.realpath(os.path.expanduser(_checked_str("location", location)))
            self._store = _make_store("file", path)

    @classmethod
    def from_redis_hash(cls, url: str, name: str) -> "Vocab":
        """Use an existing Redis hash of names to ids as a read-only Vocab, without loading it.

        >>> ladle.Vocab.from_redis_hash(url, "uuid_to_index").encode(["owl"])
        array([7])
        """
        url, name = _checked_str("url", url), _checked_str("name", name)
        vocab = cls.__new__(cls)
        vocab._store = _make_store("redis-hash", url, name)
        return vocab

    def __reduce__(self) -> tuple[Any, ...]:
        extra: Any = getattr(self, "__getstate__", vars(self).copy)()  # what a subclass adds
        if isinstance(extra, dict):
            extra = {name: value for name, value in extra.items() if name != "_store"}
        return self._unpickle, (_PICKLE_VERSION, *self._store.pickle_data()), extra

    @classmethod
    def _unpickle(cls, version: int, kind: str, data: tuple[Any, ...]) -> "Vocab":
        """Pickles call this by name, so its name and arguments must never change."""
        if version != _PICKLE_VERSION or kind not in ("file", "redis", "redis-hash"):
            raise DataError(
                f"This pickled Vocab has format {version} and kind {kind!r}, which this ladle "
                "cannot read. Upgrade ladle."
            )
        vocab = cls.__new__(cls)
        vocab._store = _make_store(kind, *data)
        return vocab

    def __len__(self) -> int:
        return self._store.count()

    def __repr__(self) -> str:
        return f"<ladle.Vocab: {self._store.where}>"

    @property
    def id_limit(self) -> int:
        """The largest id plus one: the number of outputs that a dense classifier would need.

        >>> vocab = ladle.Vocab("labels.db")
        >>> vocab.add(["owl", "fox"]), vocab.id_limit
        (array([0, 1]), 2)
        """
        return self._store.id_limit()

    def add(self, keys: Any) -> Index:
        """Return ids in the shape of `keys`. New keys get the next free ids, in order.

        >>> ladle.Vocab("labels.db").add(["owl", "fox", "owl"])
        array([0, 1, 0])
        """
        listed, shape = flatten_keys(keys)
        return self._deduplicated(self._store.add, listed).reshape(shape)

    def encode(self, keys: Any, unknown: int | None = None) -> Index:
        """Return the keys' ids. A key that was never added gets `unknown`, or raises KeyError.

        >>> vocab = ladle.Vocab("labels.db")
        >>> vocab.add(["owl"]), vocab.encode(["owl", "eel"], unknown=-1)
        (array([0]), array([ 0, -1]))
        """
        unknown = unknown_id(unknown)
        listed, shape = flatten_keys(keys)
        ids = self._deduplicated(self._store.find, listed)
        missing = np.flatnonzero(ids < 0)
        if len(missing):
            if unknown is None:
                raise self._unknown_key(checked_key(listed[missing[0]]), len(missing), len(ids))
            ids[missing] = unknown
        return ids.reshape(shape)

    def decode(self, ids: Any) -> Any:
        """Return the keys, with their original types, in a list nested like `ids`.

        >>> vocab = ladle.Vocab("labels.db")
        >>> vocab.decode(vocab.add(["owl", 7]))
        ['owl', 7]
        """
        given = id_array(ids)
        distinct, inverse = np.unique(given.ravel(), return_inverse=True)
        found = self._store.keys_of(distinct[distinct >= 0])
        if missing := set(distinct.tolist()) - found.keys():
            raise KeyError(
                f"No key has the id {min(missing)} in {self._store.where}, which has "
                f"{count_text(len(self), 'label')}. Check that the ids came from this vocabulary."
            )
        keys = np.fromiter(map(found.get, distinct.tolist()), object, len(distinct))
        return keys[inverse].reshape(given.shape).tolist()

    def _deduplicated(self, look_up: Callable[[list[bytes]], Index], keys: list[Any]) -> Index:
        serialized = self._store.serialize(keys)
        if len(set(serialized)) == len(serialized):
            return look_up(serialized)
        distinct = list(dict.fromkeys(serialized))
        ids = dict(zip(distinct, look_up(distinct).tolist(), strict=True))
        return np.fromiter(map(ids.__getitem__, serialized), np.int64, len(serialized))

    def _unknown_key(self, key: Key, missing: int, asked: int) -> KeyError:
        fix = "Add it first, or pass unknown= to give such keys an id."
        text = key.decode(errors="replace") if isinstance(key, bytes) else str(key)
        conversions: list[Callable[[str], Key]] = [str, str.encode, int, uuid.UUID]
        for convert in conversions:
            with contextlib.suppress(ValueError):  # not of that form, or too long to be a key
                other = convert(text)
                if type(other) is not type(key) and Vocab.encode(self, [other], -1)[0] >= 0:
                    fix = f"It has {key_text(other)}, which is another type: convert the keys."
        return KeyError(
            f"{key_text(key)} is not in {self._store.where} ({missing:,} of "
            f"{count_text(asked, 'key')} unknown). {fix}"
        )


def _make_store(kind: str, *arguments: Any) -> "EmbeddedStore | RedisStore | RedisHash":
    # Imported here, so that `import ladle` imports neither lmdb nor redis.
    if kind == "file":
        from ladle._labels.embedded import EmbeddedStore

        return EmbeddedStore(*arguments)
    from ladle._labels.redis_hash import RedisHash
    from ladle._labels.redis_store import RedisStore

    return RedisStore(*arguments) if kind == "redis" else RedisHash(*arguments)


def _checked_str(argument: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a string, not {type(value).__name__}.")
    if not value:
        raise ValueError(f"{argument} must not be empty.")
    return value
