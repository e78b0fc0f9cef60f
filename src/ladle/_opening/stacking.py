"""Concatenates shards, field by field."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ladle._columns.padding import Padding
from ladle._columns.strided import RowFormat
from ladle._errors import DataError, argument, other_fields_text
from ladle._fields import Classes, Field
from ladle._formats.layouts import BYTE
from ladle._grids import Times
from ladle._history import History
from ladle._opening.context import FileNumbers
from ladle._opening.field_builder import FieldBuilder, OpenedField
from ladle._opening.history import with_history
from ladle._opening.pairing import ShardRows
from ladle._opening.parts import IN_MEMORY, Part, boundaries_of_shards
from ladle._opening.repeated_times import repeat_finder
from ladle._opening.segments import Segment, SegmentTable
from ladle._opening.shards import Shard, ShardField
from ladle._permutation import MAX_ROWS
from ladle._storage.local import LocalFile

# For each field, those of other data whose class numbers and column order it takes, by their names.
Leading = Mapping[str, Sequence[tuple[str, Field]]]


class Template(NamedTuple):
    """All that a Stack stores of a plain shard, except for its name and its file."""

    rows: int
    entries: list[bytes]  # for each field's SegmentTable


class Stack:
    def __init__(
        self,
        numbers: FileNumbers,
        padding: Padding,
        leading: Leading,
        *,
        row_per_file: bool,
        are_offsets: bool = False,
    ) -> None:
        self._numbers, self._padding, self._leading = numbers, padding, leading
        self._row_per_file, self._are_offsets = row_per_file, are_offsets
        self._builders: dict[str, FieldBuilder] = {}
        self._first_name = ""  # of the first shard with rows, which has decided the fields
        self._empty: list[tuple[str, Segment]] = []  # the shards before it
        self._length = 0
        self._are_optional = True  # whether all shards so far may lack fields
        self._unseen: dict[str, DataError] = {}  # for the wanted fields that no shard has had
        self.shard_rows = ShardRows()
        self._histories: dict[int, History] = {}  # by the shard's number
        self._times: dict[int, Times] = {}  # likewise, of those whose times ascend
        self._unassigned: list[tuple[str, Classes]] = []
        self._of_labels: dict[tuple[str, ...], tuple[str, Classes]] = {}  # each once

    @property
    def classes(self) -> list[tuple[str, Classes]]:
        """Those that no field carries and, if there are any, those that they must agree with."""
        return [*self._unassigned, *self._of_labels.values()] if self._unassigned else []

    def add(self, shard: Shard, fields: dict[str, ShardField]) -> None:
        first = next(iter(fields.values()))
        if (classes := shard.classes) is not None:
            self._unassigned.append((shard.name, classes))
        for field in [fields["label"]] if "label" in fields else fields.values():
            if names := field.meaning.classes:
                self._of_labels.setdefault(tuple(names), (shard.name, names))
        if history := first.meaning.history:
            self._histories[len(self.shard_rows)] = history
        if (grid := first.meaning.grid) and grid.times and grid.times.is_ascending:
            self._times[len(self.shard_rows)] = grid.times
        rows = first.rows
        self._count(shard.name, rows)
        self.shard_rows.append(shard.name, rows)
        if not rows:  # np.save of an empty list gives float64 (0,), whatever the others hold
            self._add_empty(shard.name, first.parts[0])
            return
        if not self._builders:
            self._begin(shard.name, fields)
        self._are_optional = self._are_optional and shard.has_optional_fields
        if fields.keys() != self._builders.keys():
            fields = self._with_absent(shard, fields, rows)
        for name, builder in self._builders.items():
            if not fields[name].if_in_no_shard:
                self._unseen.pop(name, None)
            for part in fields[name].parts:
                builder.add(part)

    def _count(self, shard_name: str, rows: int) -> None:
        self._length += rows
        if self._length > MAX_ROWS:
            raise DataError(f"{shard_name} brings the rows over the limit of 2**62. Leave it out.")

    def _begin(self, shard_name: str, fields: dict[str, ShardField]) -> None:
        self._first_name = shard_name
        by_file = self._row_per_file and shard_name != IN_MEMORY
        for name, field in fields.items():
            if field.if_in_no_shard:
                self._unseen[name] = field.if_in_no_shard
            self._builders[name] = builder = FieldBuilder(
                name, self._numbers, self._padding, by_file=by_file, are_offsets=self._are_offsets
            )
            for other in self._leading.get(name, ()):
                builder.follow(*other)
            for empty in self._empty:
                builder.add_empty(*empty)

    def _add_empty(self, shard_name: str, part: Part[Any]) -> None:
        if part.file is None:
            return
        segment = Segment(part.file, offset=0, stride=0, rows=0, row_format=RowFormat(BYTE, ()))
        if not self._builders:
            self._empty.append((shard_name, segment))
        for builder in self._builders.values():
            builder.add_empty(shard_name, segment)

    def _with_absent(
        self, shard: Shard, fields: dict[str, ShardField], rows: int
    ) -> dict[str, ShardField]:
        """Where fields are optional, one that this shard or the earlier ones lack is null there."""
        lacking = [name for name in self._builders if name not in fields]
        for name in lacking:
            if isinstance(cause := shard.fields.get(name), DataError):
                raise DataError(f"{cause} {self._first_name} has values in it.")
        if not self._are_optional:
            raise DataError(
                f"{shard.name} {other_fields_text(fields, self._first_name, self._builders)} Pass "
                f"{argument('fields')} to pick those that they share, or open them separately."
            )
        for name in [name for name in fields if name not in self._builders]:
            self._builders[name] = builder = FieldBuilder(name, self._numbers, self._padding)
            for earlier, count in itertools.islice(self.shard_rows, len(self.shard_rows) - 1):
                builder.add(*ShardField.absent(earlier, count).parts)
        return fields | dict.fromkeys(lacking, ShardField.absent(shard.name, rows))

    @property
    def is_promoted(self) -> bool:
        """Whether the shards so far differ in a field's dtype."""
        return any(builder.is_promoted for builder in self._builders.values())

    @property
    def has_volumes(self) -> bool:
        return any(builder.has_volumes for builder in self._builders.values())

    @property
    def can_repeat(self) -> bool:
        """Whether all shards so far are plain arrays."""
        return len(self._tables()) == len(self._builders)

    def last_template(self, file: LocalFile) -> Template | None:
        """After a shard with one part per field. None unless all are read in place from `file`."""
        tables, rows = self._tables(), self.shard_rows.rows[-1]
        if rows and all(table.last_storage == file for table in tables):
            return Template(rows, [table.last_entry() for table in tables])
        return None

    def repeat(self, shard_names: list[str], first_file: int, templates: list[Template]) -> None:
        """Adds shards like earlier ones. Their files have consecutive numbers."""
        rows = [one.rows for one in templates]
        self._count(shard_names[-1], sum(rows))
        self.shard_rows.names.extend(shard_names)
        self.shard_rows.rows.extend(rows)
        for field, table in enumerate(self._tables()):
            table.repeat(first_file, [one.entries[field] for one in templates])

    def _tables(self) -> list[SegmentTable]:
        return [table for one in self._builders.values() if (table := one.only_table)]

    def build(self, spec: str) -> dict[str, OpenedField]:
        if not self._builders:
            where = self.shard_rows[0][0] if len(self.shard_rows) == 1 else spec
            raise DataError(f"{where} is empty: it has no rows. Write it again with data in it.")
        if self._unseen:
            raise next(iter(self._unseen.values()))
        boundaries = functools.cache(lambda: boundaries_of_shards(self.shard_rows))
        fields = {name: builder.build(boundaries) for name, builder in self._builders.items()}
        columns = {name: one.column for name, one in fields.items()}
        repeats = repeat_finder(columns, self._times, self.shard_rows) if self._times else None
        return with_history(fields, self._histories, self.shard_rows.rows, repeats)
