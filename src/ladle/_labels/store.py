"""What a vocabulary asks of the thing that holds its keys."""

from typing import Any, Protocol

from ladle._arrays import Index
from ladle._labels.keys import Key


class Store(Protocol):
    """Safe in threads and after a fork."""

    @property
    def where(self) -> str:
        """Its name in messages, with no password."""

    def pickle_data(self) -> tuple[str, tuple[Any, ...]]:
        """Its kind, and constructor arguments that recreate it without any I/O."""

    def serialize(self, keys: list[Any]) -> list[bytes]:
        """The user's keys as `find` and `add` take them."""

    def find(self, serialized: list[bytes]) -> Index:
        """The ids of keys that all differ, with -1 for an unknown one."""

    def add(self, serialized: list[bytes]) -> Index:
        """The same, but unknown keys get the next ids, in order."""

    def keys_of(self, ids: Index) -> dict[int, Key]:
        """The keys of those that exist among ids that are sorted, different and not negative."""

    def count(self) -> int: ...

    def id_limit(self) -> int: ...
