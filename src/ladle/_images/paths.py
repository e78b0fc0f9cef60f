"""A list of paths in two buffers, so that refcounts cause no copy-on-write in forked workers."""

import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from ladle._paths import join_path


class Paths(Sequence[str]):
    def __init__(self, folder: str) -> None:
        self._folder = join_path(folder, "")
        self._names = bytearray()
        self._ends = array("q", [0])

    def extend(self, paths: Iterable[str]) -> None:
        """Each path must be inside the folder."""
        for path in paths:
            self._names += os.fsencode(path[len(self._folder) :])
            self._ends.append(len(self._names))

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, key: int) -> str: ...
    @overload
    def __getitem__(self, key: slice) -> list[str]: ...
    def __getitem__(self, key: int | slice) -> str | list[str]:
        numbers = range(len(self))[key]
        return self._path(numbers) if isinstance(numbers, int) else list(map(self._path, numbers))

    def __iter__(self) -> Iterator[str]:
        return map(self._path, range(len(self)))

    def _path(self, number: int) -> str:
        name = self._names[self._ends[number] : self._ends[number + 1]]
        return self._folder + os.fsdecode(bytes(name))
