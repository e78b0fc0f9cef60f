"""The rows behind a Dataset: columns, and a map from its row numbers to theirs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ladle._arguments import checked_int
from ladle._arrays import Array, Batch, Index
from ladle._columns.bad_rows import numbers_or_zeros
from ladle._columns.column import Boundaries, ReadContext
from ladle._columns.column_set import ColumnSet
from ladle._columns.scanning import cut_for_padding, for_scan, stored_order
from ladle._columns.sources import PLAIN_READERS, Readers
from ladle._columns.walking import traits_of
from ladle._dataset import by_file
from ladle._fields import field_bytes, length_name
from ladle._history import NO_HISTORY, History
from ladle._platform import default_workers
from ladle._rowmaps import Listed, RowMap, aranges
from ladle._storage.remote.urls import path_of
from ladle._threads import parallel_map
from ladle._user_code.children import from_child
from ladle._wrapping.mapping import without_maps

_SCAN_BYTES = 2**23
_WRAPPED_ROWS = 256


class Table:
    """Its methods take row numbers that are in range."""

    def __init__(self, columns: ColumnSet, rows: RowMap) -> None:
        self.columns, self.rows, self.fields = columns, rows, columns.fields
        self._files: list[by_file.File] | None = None
        self._boundaries: list[Boundaries] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.columns, self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def checked_name(self, argument: str, name: Any) -> str:
        """Of one of the fields, as the user gave it."""
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be the name of a field, not {name!r}.")
        if name not in self.fields:
            raise ValueError(f"{argument}: there is no field {name!r}, only {list(self.fields)}.")
        return name

    def files(self) -> list[by_file.File]:
        if self._files is None:
            self._files = by_file.list_files(self.rows, self.columns)
        return self._files

    def locate(self, index: Any) -> list[tuple[Path | None, int]]:
        """Checks the user's `index`, which may be negative."""
        if np.ndim(index):
            raise TypeError("index must be an integer. Call locate for each value of _index.")
        if not -len(self) <= (number := checked_int("index", index)) < len(self):
            raise IndexError(f"Row {number:,} is out of range: there are {len(self):,}.")
        if self._boundaries is None:
            self._boundaries = self.columns.boundaries()
        row = int(self.rows(np.array([number % len(self)]))[0])
        # Fields that share their files count once. A pack may have two copies of a document.
        each = list(dict.fromkeys(tuple(one.places(row)) for one in self._boundaries))
        in_files = [places for places in each if any(path for path, _ in places)]
        places = itertools.chain.from_iterable(in_files or each[:1] or [[("", row)]])
        return [(path_of(path) if path else None, at) for path, at in places]

    def history(self) -> History:
        """Of all the files, whether or not the view has rows in them. Its breaks are left out."""
        if self.columns.columns_tell_files:  # which may be very many, and have none
            return NO_HISTORY
        each = [one.history for one in self.columns.all_files()]
        return History(
            has_overlaps=any(one.has_overlaps for one in each),
            has_copies=any(one.has_copies for one in each),
            repeats=tuple(dict.fromkeys(find for one in each for find in one.repeats)),
        )

    def unpacked(self, leaves_gaps: bool = False) -> "Table":
        return Table(self.columns.unpacked(leaves_gaps), self.rows)

    def without_maps(self) -> "Table":
        """What is read for the rows, which decides how they are best ordered."""
        return (
            Table(without_maps(self.columns), self.rows) if self.columns.traits.is_mapped else self
        )

    def stored_row_bytes(self) -> int:
        stored = self.without_maps()
        return max(stored.row_bytes(), stored.columns.traits.input_bytes)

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
        table = Table(for_scan(self.columns, self.rows, names), self.rows)
        if self.columns.traits.needs_child:  # one for all the batches
            return from_child(lambda: table._scan_here(names))
        return table._scan_here(names)

    def scan_in_any_order(self, names: Sequence[str]) -> Iterator[tuple[Index, Batch]]:
        """Like `scan`, but compressed rows come as they are stored, which needs no disk."""
        order = stored_order(self.columns, self.rows, names)
        return self.scan(names) if order is None else self._scan_in(order, names)

    def scan_numbers(self, names: Sequence[str]) -> Iterator[tuple[Index, Batch]]:
        """Like `scan`, for fields so small that they are put in order in memory, not on disk."""
        if (order := stored_order(self.columns, self.rows, names)) is None:
            yield from self.scan(names)
            return
        whole = self._filled(names, self._scan_in(order, names))
        for index in aranges(len(self)):
            yield index, {name: values[index] for name, values in whole.items()}

    def whole_field(self, name: str) -> Array:
        if self.fields[name].is_ragged:
            return np.asarray(self.read(np.arange(len(self)), [name])[name])
        return self._filled([name], self.scan_in_any_order([name]))[name]

    def numbers_or_zeros(self, name: str, may_fail: Callable[[int], bool]) -> Array:
        """Of a field with one number per row. A bad row has 0, if `may_fail` accepts it."""

        def read(index: Index) -> Array:
            return np.asarray(self.read(index, [name])[name]).reshape(-1)

        each = aranges(len(self), self.rows_per_scan([name]))
        return np.concatenate([numbers_or_zeros(read, index, may_fail) for index in each])

    def _filled(
        self, names: Sequence[str], scan: Iterator[tuple[Index, Batch]]
    ) -> dict[str, Array]:
        fields = self.fields
        whole = {n: np.empty((len(self), *fields[n].shape), fields[n].dtype) for n in names}
        for index, batch in scan:
            is_slice = (np.diff(index) == 1).all()  # which is much faster to fill
            for name, values in whole.items():
                values[slice(index[0], index[-1] + 1) if is_slice else index] = batch[name]
        return whole

    def _scan_in(self, order: Index, names: Sequence[str]) -> Iterator[tuple[Index, Batch]]:
        in_order = Table(self.columns, Listed(self.rows(order)))
        return ((order[index], batch) for index, batch in in_order.scan(names))

    def _scan_here(self, names: Sequence[str]) -> Iterator[tuple[Index, Batch]]:
        traits = self.columns.traits
        indices = aranges(len(self), self.rows_per_scan(names))
        indices = (part for index in indices for part in self.cut_for_padding(index, names))
        threads = default_workers() if traits.is_slow and not traits.is_wrapped else 1
        self.check_unchanged()
        while several := list(itertools.islice(indices, threads)):
            batches = parallel_map(lambda index: self.read(index, names), several, threads)
            yield from zip(several, batches, strict=True)
        self.check_unchanged()

    def rows_per_scan(self, names: Sequence[str]) -> int:
        """The lengths of compressed or wrapped rows come with their values."""
        columns = [self.columns.by_name[name] for name in names]
        decoded = sum(field_bytes(one.field) for one in traits_of(*columns).chunked)
        rows = max(_SCAN_BYTES // (max(self.row_bytes(names), decoded) + 16), 1)
        has_any_size = any(one.is_ragged or one.dtype.hasobject for one in self.fields.values())
        if self.columns.traits.is_wrapped and has_any_size:
            return min(rows, _WRAPPED_ROWS)
        return rows

    def cut_for_padding(self, index: Index, names: Sequence[str]) -> Iterator[Index]:
        """Parts that take little memory, unless finding the lengths would run the user's code."""
        ragged = {name: self.fields[name] for name in names if self.fields[name].is_ragged}
        if not ragged or traits_of(*(self.columns.by_name[name] for name in ragged)).is_wrapped:
            return iter([index])
        lengths = self.read(index, list(map(length_name, ragged)))
        return (index[part] for part in cut_for_padding(lengths, ragged))
