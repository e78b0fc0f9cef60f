"""The rows behind a Dataset: columns, and a map from its row numbers to theirs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ladle._arrays import Batch, Index
from ladle._columns.column import ReadContext
from ladle._columns.column_set import ColumnSet
from ladle._columns.sources import PLAIN_READERS, Readers
from ladle._dataset import by_file
from ladle._fields import field_bytes, length_name, value_bytes
from ladle._platform import default_workers
from ladle._rowmaps import RowMap, aranges
from ladle._storage.remote.urls import path_of
from ladle._threads import parallel_map
from ladle._user_code.children import from_child

_SCAN_BYTES = 2**23
_PADDED_BYTES = 2**25


class Table:
    """Its methods take row numbers that are in range."""

    def __init__(self, columns: ColumnSet, rows: RowMap) -> None:
        self.columns, self.rows, self.fields = columns, rows, columns.fields
        self._files: list[by_file.File] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.columns, self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def files(self) -> list[by_file.File]:
        if self._files is None:
            self._files = by_file.list_files(self.rows, self.columns)
        return self._files

    def unpacked(self) -> "Table":
        return Table(self.columns.unpacked(), self.rows)

    def row_bytes(self, names: Iterable[str] | None = None) -> int:
        return sum(field_bytes(self.columns.fields[name]) for name in names or self.fields)

    def read(
        self,
        index: Index,
        names: Iterable[str] | None = None,
        seeds: Index | None = None,
        readers: Readers = PLAIN_READERS,
    ) -> Batch:
        return self.columns.read(
            ReadContext(self.rows(index), seeds, readers=readers), names or self.fields, {}
        )

    def check_unchanged(self, read_elsewhere: bool = False) -> None:
        """Checks the files that this process has read or, if workers read them, all of them."""
        self.columns.check_unchanged(self._has_rows_in if read_elsewhere else None)

    def _has_rows_in(self, path: str) -> bool:
        return any(file.path == path_of(path) for file in self.files())

    def scan(self, names: Sequence[str]) -> Iterator[tuple[Index, Batch]]:
        """All rows in order, in batches of bounded size."""
        if self.columns.traits.needs_child:  # one for all the batches
            return from_child(lambda: self._scan_here(names))
        return self._scan_here(names)

    def _scan_here(self, names: Sequence[str]) -> Iterator[tuple[Index, Batch]]:
        traits = self.columns.traits
        indices = aranges(len(self), max(_SCAN_BYTES // (self.row_bytes(names) + 16), 1))
        indices = (part for index in indices for part in self.cut_for_padding(index, names))
        threads = default_workers() if traits.is_slow and not traits.is_wrapped else 1
        self.check_unchanged()
        while several := list(itertools.islice(indices, threads)):
            batches = parallel_map(lambda index: self.read(index, names), several, threads)
            yield from zip(several, batches, strict=True)
        self.check_unchanged()

    def cut_for_padding(self, index: Index, names: Sequence[str]) -> Iterator[Index]:
        """Splits a batch in which one long row would pad many short ones past the size limit."""
        fields = self.columns.fields
        ragged = {length_name(name): fields[name] for name in names if fields[name].is_ragged}
        if not ragged:
            yield index
            return
        lengths = self.read(index, ragged)
        sizes = np.column_stack([lengths[n] * value_bytes(field) for n, field in ragged.items()])
        waiting = [(0, len(index))]
        while waiting:
            first, end = waiting.pop()
            if end - first < 2 or (end - first) * sizes[first:end].max(0).sum() <= _PADDED_BYTES:
                yield index[first:end]
            else:
                waiting += [((first + end) // 2, end), (first, (first + end) // 2)]
