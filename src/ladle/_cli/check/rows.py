"""Finds the dataset's rows that cannot be read, and those with each field's extreme values."""

import itertools
import os
from collections.abc import Collection, Iterator

import numpy as np

from ladle._arrays import Array, Batch, Index
from ladle._cli.check.files import Checked
from ladle._cli.check.report import Ends, Extreme, Fault, Report
from ladle._columns.chunked import chunked_columns, with_row_groups
from ladle._columns.column import Boundaries
from ladle._columns.volumes import volumes_of
from ladle._columns.walking import chunking_of, traits_of
from ladle._dataset.dataset import Dataset
from ladle._dataset.table import Table
from ladle._errors import DataError
from ladle._fields import length_name
from ladle._opening import Described

_BATCH_BYTES = 2**23


class _FieldReader:
    """Reads one field, and goes on past the rows that fail."""

    def __init__(self, table: Table, name: str, files: Boundaries) -> None:
        self.name, self.column, self.files = name, table.columns.by_name[name], files
        self.faults: dict[range, Fault] = {}
        self._table = table
        self._names = [name, length_name(name)] if self.column.field.is_ragged else [name]
        chunking = chunking_of(self.column)
        self._chunks = chunking.starts if chunking else None

    def rows_in(self, paths: Collection[str]) -> list[range]:
        """A saved dataset's rows may be known by the files in its folder."""
        starts = self.files.starts
        return [
            range(starts[number], starts[number + 1])
            for number, path in enumerate(self.files.paths if paths else ())
            if path in paths or os.path.dirname(path) in paths
        ]

    def read(self, rows: range) -> Iterator[tuple[Index, Batch]]:
        step = max(_BATCH_BYTES // (self._table.row_bytes([self.name]) + 16), 1)
        for first in range(rows.start, rows.stop, step):
            yield from self._read_or_halve(range(first, min(first + step, rows.stop)))

    def _read_or_halve(self, rows: range) -> Iterator[tuple[Index, Batch]]:
        try:
            for index in self._table.cut_for_padding(np.arange(rows.start, rows.stop), [self.name]):
                yield index, self._table.read(index, self._names)
            return
        except DataError as error:
            message = str(error)
        parts = self._by_chunk(rows)
        if len(rows) == 1 or (len(parts) == 1 and self._fails_as_one(rows, message)):
            self.faults[rows] = Fault(self.files.place_of(rows.start)[0], message, self.name, rows)
            return
        for part in parts if len(parts) > 1 else (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            yield from self._read_or_halve(part)

    def _by_chunk(self, rows: range) -> list[range]:
        if self._chunks is None:
            return [rows]
        first, end = np.searchsorted(self._chunks, [rows.start + 1, rows.stop])
        edges = [rows.start, *self._chunks[first:end].tolist(), rows.stop]
        return [range(*pair) for pair in itertools.pairwise(edges) if pair[0] < pair[1]]

    def _fails_as_one(self, rows: range, message: str) -> bool:
        """Whether their chunk is at fault. Halving would decode it twice for each row."""
        if self._chunks is None:
            return False
        return all(self._error_of(row) == message for row in (rows[0], rows[-1]))

    def _error_of(self, row: int) -> str | None:
        try:
            self._table.read(np.array([row]), self._names)
        except DataError as error:
            return str(error)
        return None


def check_rows(described: Described, names: list[str], files: Checked, report: Report) -> None:
    """Gives the files' faults and ranges their rows. It reads again only what that takes."""
    bad_paths = {fault.path for fault in files.faults}
    table = Dataset(described.columns)._table
    readers = [_FieldReader(table, name, described.fields[name].boundaries()[0]) for name in names]
    for reader in readers:
        field = reader.column.field
        # A label is cheap to read, and its extremes should be those that are served.
        is_label = field.dtype.kind in "iu" and not field.shape and len(names) > 1
        is_converted = bool(described.fields[reader.name].decodings)
        if field.is_volume and len(volumes_of(reader.column)) == len(table):
            # Each file is a row, and has been read as it is served.
            ends = _in_whole_files(reader, report.ranges.get(reader.name))
        elif is_label or is_converted or _has_faults_of_rows(reader, files.has_saved):
            ends = _scan(reader, [range(len(table))], stops_at=None)
        else:
            _scan(reader, reader.rows_in(bad_paths), stops_at=None)
            ends = _located(reader, report.ranges.get(reader.name))
        if ends:
            report.ranges[reader.name] = ends
        else:
            report.ranges.pop(reader.name, None)  # such as that of a categorical's codes
    found = [fault for reader in readers for fault in reader.faults.values()]
    located = {fault.path for fault in found}
    for fault in files.faults:
        if fault.path not in located:  # as for a checksum, which does not say which row is wrong
            spans = dict.fromkeys(rows for one in readers for rows in one.rows_in([fault.path]))
            found += [fault._replace(rows=rows) for rows in spans] or [fault]
    report.faults += found


def _has_faults_of_rows(reader: _FieldReader, is_saved: bool) -> bool:
    """Whether it may have faults that reading each file's values does not show."""
    field = reader.column.field
    if is_saved and (field.is_ragged or field.dtype.hasobject):
        return True  # their offsets are in files of their own
    try:
        for column in chunked_columns(traits_of(with_row_groups(reader.column))):
            column.check_rows()
    except DataError:
        return True
    return False


def _in_whole_files(reader: _FieldReader, stored: Ends | None) -> Ends | None:
    if stored is None or reader.column.field.dtype.kind not in "iu":
        return None
    return Ends(
        *(Extreme(one.value, one.path, reader.rows_in([one.path])[0].start, 0) for one in stored)
    )


def _located(reader: _FieldReader, stored: Ends | None) -> Ends | None:
    """Reads the files with these extremes, until it has found both."""
    if stored is None or reader.column.field.dtype.kind not in "iu":
        return None
    spans = reader.rows_in({one.path for one in stored})
    return _scan(reader, spans, stops_at=[one.value for one in stored]) or stored


def _scan(reader: _FieldReader, spans: list[range], stops_at: list[int] | None) -> Ends | None:
    """Returns the extremes, if the field has integers."""
    found = None
    for index, batch in itertools.chain.from_iterable(map(reader.read, spans)):
        if reader.column.field.dtype.kind in "iu" and (ends := _ends(reader, index, batch)):
            found = found.widened(ends) if found else ends
            if [one.value for one in found] == stops_at:
                break
    return found


def _ends(reader: _FieldReader, index: Index, batch: Batch) -> Ends | None:
    values: Array = batch[reader.name]
    if reader.column.field.is_ragged:
        lengths = batch[length_name(reader.name)]
        values = values[np.arange(values.shape[1]) < lengths[:, None]]
        index = np.repeat(index, lengths)
    if not values.size:
        return None
    values, ends = values.reshape(len(index), -1), []
    for at in (values.argmin(), values.argmax()):
        row = int(index[at // values.shape[1]])
        path, row_in_file = reader.files.place_of(row)
        ends.append(Extreme(int(values.flat[at]), path, row, row_in_file))
    return Ends(*ends)
