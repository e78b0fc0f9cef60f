"""The columns of image files: their paths or bytes, and the labels of their folders."""

from collections.abc import Sequence

import numpy as np

from ladle._arrays import Array, Index, starts_of
from ladle._columns.column import Boundaries, ReadContext
from ladle._columns.sources import Traits
from ladle._columns.stored import ComputedColumn, Pairing, StoredColumn
from ladle._columns.stored_bytes import bytes_of_files, bytes_of_paths
from ladle._fields import Field
from ladle._native import locate
from ladle._storage.files import FileSet
from ladle._storage.remote.store import RemoteFile


class LocalPaths(StoredColumn):
    field, inputs = Field(np.dtype(object), ()), ()  # each read reopens its files

    def __init__(self, paths: Sequence[str], pairing: Pairing) -> None:
        self._paths, self.length, self.pairing = paths, len(paths), pairing

    def read(self, context: ReadContext) -> Array:
        return np.array([self._paths[row] for row in context.index.tolist()], object)

    def stored_bytes(self, index: Index, limit: int) -> list[bytes]:
        return bytes_of_paths([self._paths[row] for row in index.tolist()], limit)

    def boundaries(self) -> list[Boundaries]:
        return [Boundaries(self._paths, np.arange(self.length + 1), is_distinct=True)]


class RemoteBytes(LocalPaths):
    """Whole objects, through the cache."""

    def __init__(
        self, paths: Sequence[str], pairing: Pairing, objects: Sequence[RemoteFile]
    ) -> None:
        super().__init__(paths, pairing)
        self._files, self.sizes = FileSet(mmap=False), np.array([one.size for one in objects])
        for one in objects:
            self._files.add(one)
        self.traits = Traits(sources=(self._files,))

    def read(self, context: ReadContext) -> Array:
        index, places = context.index, starts_of(self.sizes[context.index])
        ranges = np.column_stack([index, np.zeros_like(index), np.diff(places), places[:-1]])
        context.readers(self._files).copy(ranges, data := np.empty(places[-1], np.uint8))
        return np.fromiter(np.split(data, places[1:-1]), object, len(index))

    def stored_bytes(self, index: Index, limit: int) -> list[bytes]:
        return bytes_of_files(self._files, index, self.sizes[index], limit)


class LabelColumn(ComputedColumn):
    """The rows from starts[c] up to starts[c + 1] have the label labels[c]."""

    field = Field(np.dtype(np.int64), ())

    def __init__(self, starts: Index, labels: Index) -> None:
        self._starts, self._labels, self.length = starts, labels, int(starts[-1])

    def read(self, context: ReadContext) -> Array:
        return self._labels[locate(self._starts, context.index)]
