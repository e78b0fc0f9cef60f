"""Concatenates shards into columns, and checks that their fields agree."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ladle._arrays import Array
from ladle._columns.column import Column
from ladle._columns.strided import RowFormat
from ladle._errors import DataError, argument
from ladle._fields import Classes, common_field
from ladle._formats.format import OpenOptions
from ladle._formats.layouts import BYTE
from ladle._opening.nested import NestedBuilder, Part, boundaries_of_shards, concatenated
from ladle._opening.padding import Padding
from ladle._opening.pairing import ShardRows
from ladle._opening.segments import IN_MEMORY, Segment, SegmentList, common_offsets
from ladle._opening.shards import Shard, ShardField
from ladle._permutation import MAX_ROWS
from ladle._storage.files import FileSet, Storage


class Template(NamedTuple):
    """All that a Stack stores of a plain shard, except for its name and its file."""

    rows: int
    entries: list[bytes]  # for each field's SegmentList


class Stack:
    """`file_number` is given a field's name, and where some of its bytes are stored."""

    def __init__(
        self,
        file_number: Callable[[str, Storage], int],
        open_options: OpenOptions,
        padding: Padding,
        are_offsets: bool = False,
    ) -> None:
        self._file_number, self._open_options, self._padding = file_number, open_options, padding
        self._common = common_offsets if are_offsets else common_field
        self.ragged: set[str] = set()  # fields whose column has a segment for each row
        # Plain arrays go into a SegmentList, which is compact enough for millions of files.
        self._runs: dict[str, list[SegmentList | list[Part]]] = {}
        self._first_name, self._by_file = "", False
        self._empty_segments: list[Segment] = []
        self._length, self._pads = 0, dict[str, Array]()
        self._masks: set[str] = set()
        self.shard_rows = ShardRows()
        self.classes: list[tuple[str, Classes]] = []

    def add(self, shard: Shard, fields: dict[str, ShardField]) -> None:
        shard_name, first = shard.name, next(iter(fields.values()))
        if (classes := shard.classes) is not None:
            self.classes.append((shard_name, classes))
        for name, field in fields.items():
            self._add_meaning(shard_name, name, field)
        parts, rows = first.parts, first.rows
        self._count(shard_name, rows)
        self.shard_rows.append(shard_name, rows)
        if not rows:  # np.save of an empty list gives float64 (0,), whatever the others hold
            if (
                storage := parts[0][0] if isinstance(parts[0], Segment) else parts[0].file
            ) is not None:
                self._add_empty(Segment(storage, 0, 0, 0, RowFormat(BYTE, ())))
            return
        if not self._runs:
            self._begin(shard_name, fields)
        if fields.keys() != self._runs.keys():
            for name in self._runs.keys() - fields.keys():
                if isinstance(cause := shard.fields.get(name), DataError):
                    raise DataError(f"{cause} {self._first_name} has values in it.")
            raise DataError(
                f"{shard_name} has the fields {list(fields)[:30]}, but {self._first_name} has "
                f"{list(self._runs)[:30]}. Pass {argument('fields')} to pick those that they "
                "share, or open them separately."
            )
        for name, runs in self._runs.items():
            for part in fields[name].parts:
                if isinstance(part, Segment):
                    if not isinstance(segments := runs[-1], SegmentList):
                        runs.append(segments := self._segment_list(name))
                    (segments.add_row if name in self.ragged else segments.add)(shard_name, part)
                elif (
                    self._by_file
                    and self._padding.covers(name)
                    and getattr(part.layout, "shape", None)
                ):
                    raise DataError(
                        f"{shard_name} does not store {name!r} as a plain array, so it cannot be "
                        "padded. Write it again without chunks or compression."
                    )
                elif isinstance(runs[-1], list):
                    runs[-1].append(part)
                else:
                    runs.append([part])

    def _add_meaning(self, shard_name: str, name: str, field: ShardField) -> None:
        if field.meaning.is_mask:
            self._masks.add(name)
        pad = field.meaning.pad
        if pad is None or not isinstance(field.parts[0], Segment):  # NestedBuilder pads lists
            return
        if self._pads.setdefault(name, pad).tobytes() != pad.tobytes():
            raise DataError(
                f"{shard_name} has {name!r} filled up with {pad}, but the packs before it "
                f"with {self._pads[name]}. Pack and save them with one pad_value."
            )

    def _count(self, shard_name: str, rows: int) -> None:
        self._length += rows
        if self._length > MAX_ROWS:
            raise DataError(f"{shard_name} brings the rows over the limit of 2**62. Leave it out.")

    def last_template(self) -> Template | None:
        """After a shard with one segment per field. It is valid while this keeps returning one."""
        lists = self._only_lists()
        if len(lists) < len(self._runs):
            return None
        return Template(self.shard_rows.rows[-1], [one.last_entry() for one in lists])

    def repeat(self, shard_names: list[str], first_file: int, templates: list[Template]) -> None:
        """Adds shards like earlier ones. Their files have consecutive numbers."""
        rows = [one.rows for one in templates]
        self._count(shard_names[-1], sum(rows))
        self.shard_rows.names.extend(shard_names)
        self.shard_rows.rows.extend(rows)
        for field, segments in enumerate(self._only_lists()):
            segments.repeat(first_file, [one.entries[field] for one in templates])

    def _only_lists(self) -> list[SegmentList]:
        only = (runs[0] for runs in self._runs.values() if len(runs) == 1)
        return [one for one in only if isinstance(one, SegmentList)]

    def _begin(self, shard_name: str, fields: dict[str, ShardField]) -> None:
        self._first_name = shard_name
        self._by_file = self._open_options.row_per_file and shard_name != IN_MEMORY
        for name, field in fields.items():
            first = field.parts[0]
            has_axes = isinstance(first, Segment) and first.row_format.shape
            if self._by_file and self._padding.covers(name) and has_axes:
                self.ragged.add(name)
            self._runs[name] = [self._segment_list(name)]
        for segment in self._empty_segments:
            self._add_empty(segment)

    def _segment_list(self, name: str) -> SegmentList:
        file_number = functools.partial(self._file_number, name)
        return SegmentList(name, file_number, self._by_file, self._common)

    def _add_empty(self, segment: Segment) -> None:
        """So that the file is still listed."""
        if not self._runs:
            self._empty_segments.append(segment)
        for *_, last in self._runs.values():
            if isinstance(last, SegmentList):
                last.append(segment, 0)

    def columns(self, files: FileSet, spec: str) -> dict[str, Column]:
        if not self._runs:
            where = self.shard_rows[0][0] if len(self.shard_rows) == 1 else spec
            raise DataError(f"{where} is empty: it has no rows. Write it again with data in it.")
        columns = {name: self._column(name, files) for name in self._runs}
        for name, pad in self._pads.items():
            columns[name].field = replace(columns[name].field, _pad_value=pad)
        for name in self._masks:
            columns[name].field = replace(columns[name].field, _is_mask=True)
        return columns

    def _column(self, name: str, files: FileSet) -> Column:
        first, *others = runs = self._runs[name]
        if not others and isinstance(first, SegmentList):
            return first.finished(files)
        nested = NestedBuilder(
            name, files, functools.partial(self._file_number, name), self._padding
        )
        columns: list[tuple[str, Column]] = []
        for run in runs:
            if isinstance(run, list):
                columns.append((run[0].shard, nested.column(run)))
            elif run.has_rows:
                columns.append((run.first_name, run.finished(files)))
        column = concatenated(name, columns)
        column.file_rows = boundaries_of_shards(list(self.shard_rows))
        if column.lengths:
            column.lengths.file_rows = column.file_rows
        return column
