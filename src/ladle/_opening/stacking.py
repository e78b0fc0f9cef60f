"""Shards one after another, as columns whose rows agree."""

from array import array
from collections.abc import Callable

import numpy as np

from ladle._columns.fields import Classes, Field, RaggedField
from ladle._dataset.columns import Column, RowFormat, common_field
from ladle._errors import DataError
from ladle._formats.raw import OpenOptions
from ladle._opening.shards import IN_MEMORY, Segment, Shard, rows_in
from ladle._permutation import MAX_ROWS
from ladle._rowmaps import starts_of
from ladle._storage.files import Holder


class Holders(list[Holder]):
    """Everything that pieces lie in, numbered."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def number(self, holder: Holder) -> int:
        number = self._numbers.setdefault(id(holder), len(self))
        if number == len(self):
            self.append(holder)
        return number


class Stack:
    def __init__(
        self,
        holders: Holders,
        open_options: OpenOptions,
        pads: Callable[[str], bool],
        are_offsets: bool,
    ) -> None:
        self._holders, self._open_options, self._pads = holders, open_options, pads
        self._common = _common_offsets if are_offsets else common_field
        self.unequal: set[str] = set()  # fields whose column has a segment for each row
        self._columns: dict[str, _GrowingColumn] = {}
        self._first_name = ""
        self._without_rows: list[Segment] = []
        self._length = 0
        self.shard_rows: list[tuple[str, int]] = []
        self.classes: list[tuple[str, Classes]] = []

    def add(self, shard: Shard, fields: dict[str, list[Segment]]) -> None:
        shard_name, pieces = shard.name, next(iter(fields.values()))
        if shard.classes is not None:
            self.classes.append((shard_name, shard.classes))
        rows = rows_in(pieces)
        self.shard_rows.append((shard_name, rows))
        self._length += rows
        if self._length > MAX_ROWS:
            raise DataError(f"{shard_name} brings the rows over the limit of 2**62. Leave it out.")
        if not self._columns and not rows:
            self._without_rows.append(pieces[0])
            return
        if not self._columns:
            self._first_name = shard_name
            by_file = self._open_options.row_per_file and shard_name != IN_MEMORY
            self.unequal = {
                name
                for name in fields
                if by_file and self._pads(name) and fields[name][0].form.shape
            }
            self._columns = {
                name: _GrowingColumn(name, self._holders, by_file, self._common) for name in fields
            }
            for piece in self._without_rows:
                self._note_without_rows(piece)
        if not rows:  # np.save of an empty list gives float64 (0,), whatever the others hold
            self._note_without_rows(pieces[0])
            return
        if fields.keys() != self._columns.keys():
            raise DataError(
                f"{shard_name} has the fields {list(fields)[:30]}, but {self._first_name} has "
                f"{list(self._columns)[:30]}. Pass fields= to pick those that they share, or open "
                "them apart."
            )
        for name, column in self._columns.items():
            for piece in fields[name]:
                (column.add_row if name in self.unequal else column.add)(shard_name, piece)

    def _note_without_rows(self, piece: Segment) -> None:
        for column in self._columns.values():
            column.append(piece, 0)

    def columns(self, spec: str) -> dict[str, Column]:
        if not self._columns:
            where = self.shard_rows[0][0] if len(self.shard_rows) == 1 else spec
            raise DataError(f"{where} is empty: it has no rows. Write it again with data in it.")
        return {name: column.finished() for name, column in self._columns.items()}


class _GrowingColumn:
    def __init__(
        self,
        name: str,
        holders: Holders,
        by_file: bool,
        common: Callable[[Field, Field], Field | None],
    ) -> None:
        self._name, self._holders, self._by_file, self._common = name, holders, by_file, common
        self._empty: RowFormat | None = None
        self._is_unequal = False
        self._field: Field | None = None
        self._first_name = ""
        self._forms: dict[RowFormat, int] = {}
        self._table = array("q")  # file, offset, stride, rows, form

    def add(self, shard_name: str, piece: Segment) -> None:
        if not piece.rows:
            return
        form = self._forms.get(piece.form)
        if form is None:
            self._admit(shard_name, piece.form.field())
            form = self._forms[piece.form] = len(self._forms)
        self.append(piece, form)

    def add_row(self, shard_name: str, piece: Segment) -> None:
        """The one row's first axis becomes the row axis."""
        if piece.rows != 1 or not piece.form.shape or shard_name == IN_MEMORY:
            raise DataError(
                f"{shard_name} has no sequence in field {self._name!r}, as the files before it "
                "have. Save it as an array with one axis or more, or leave it out."
            )
        length, form = piece.form.shape[0], piece.form._replace(shape=piece.form.shape[1:])
        self._is_unequal, self._empty = True, self._empty or form
        if length:
            self.add(shard_name, piece._replace(stride=form.nbytes, rows=length, form=form))
        else:
            self.append(piece._replace(rows=0), 0)

    def append(self, piece: Segment, form: int) -> None:
        file = self._holders.number(piece.holder)
        self._table.extend((file, piece.offset, piece.stride, piece.rows, form))

    def _admit(self, shard_name: str, field: Field) -> None:
        if self._field is None:
            self._field, self._first_name = field, shard_name
        elif common := self._common(self._field, field):
            self._field = common
        else:
            other = "an earlier array in it" if shard_name == self._first_name else self._first_name
            ours, fix = (
                self._field,
                "Rows must agree in dtype and shape: convert it, or leave it out.",
            )
            if self._is_unequal:
                field, ours = (RaggedField.shape_of(one) for one in (field, ours))
                fix = "Only a row's first axis is padded: convert or transpose it, or leave it out."
            elif self._by_file and _differ_in_length(field, ours):
                fix = "To pad each batch to its longest row, pass pad_value=0, or another value."
            raise DataError(
                f"{shard_name} has rows of {field} in field {self._name!r}, but {other} has "
                f"{ours}. {fix}"
            )

    def finished(self) -> Column:
        if self._field is None and self._empty:  # every row has the length 0
            self._field, self._forms = self._empty.field(), {self._empty: 0}
        assert self._field is not None
        table = np.array(self._table, np.int64).reshape(-1, 5)
        segments, form_of = table[:, :3].copy(), table[:, 4].copy()
        return Column(self._field, starts_of(table[:, 3]), segments, tuple(self._forms), form_of)


def _common_offsets(one: Field, other: Field) -> Field | None:
    """Writers pick the width of offsets shard by shard, and users never see it."""
    are_integers = {one.dtype.kind, other.dtype.kind} <= {"i", "u"} and one.shape == other.shape
    return common_field(one, other) or (
        Field(np.dtype(np.int64), one.shape) if are_integers else None
    )


def _differ_in_length(one: Field, other: Field) -> bool:
    if not (one.shape and other.shape) or one.shape[0] == other.shape[0]:
        return False
    return one.shape[1:] == other.shape[1:] or 0 in (one.shape[0], other.shape[0])
