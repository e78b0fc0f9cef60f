"""Shards one after another, as columns whose rows agree."""

from array import array

import numpy as np

from ladle._dataset.columns import Column, Form, common_field
from ladle._dataset.fields import Classes, Field
from ladle._dataset.rowmaps import starts_of
from ladle._errors import DataError
from ladle._opening.shards import Piece, Shard, rows_in
from ladle._permutation import MOST_ROWS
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
    def __init__(self, holders: Holders) -> None:
        self._holders = holders
        self._columns: dict[str, _GrowingColumn] = {}
        self._first_name = ""
        self._without_rows: list[Piece] = []
        self._length = 0
        self.shard_rows: list[tuple[str, int]] = []
        self.classes: list[tuple[str, Classes]] = []

    def add(self, shard: Shard, fields: dict[str, list[Piece]]) -> None:
        shard_name, pieces = shard.name, next(iter(fields.values()))
        if shard.classes is not None:
            self.classes.append((shard_name, shard.classes))
        rows = rows_in(pieces)
        self.shard_rows.append((shard_name, rows))
        self._length += rows
        if self._length > MOST_ROWS:
            raise DataError(f"{shard_name} brings the rows over the limit of 2**62. Leave it out.")
        if not self._columns and not rows:
            self._without_rows.append(pieces[0])
            return
        if not self._columns:
            self._first_name = shard_name
            self._columns = {name: _GrowingColumn(name, self._holders) for name in fields}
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
                column.add(shard_name, piece)

    def _note_without_rows(self, piece: Piece) -> None:
        for column in self._columns.values():
            column.append(piece, 0)

    def columns(self, spec: str) -> dict[str, Column]:
        if not self._columns:
            where = self.shard_rows[0][0] if len(self.shard_rows) == 1 else spec
            raise DataError(f"{where} is empty: it has no rows. Write it again with data in it.")
        return {name: column.finished() for name, column in self._columns.items()}


class _GrowingColumn:
    def __init__(self, name: str, holders: Holders) -> None:
        self._name, self._holders = name, holders
        self._field: Field | None = None
        self._first_name = ""
        self._forms: dict[Form, int] = {}
        self._table = array("q")  # file, offset, stride, rows, form

    def add(self, shard_name: str, piece: Piece) -> None:
        if not piece.rows:
            return
        form = self._forms.get(piece.form)
        if form is None:
            self._admit(shard_name, piece.form.field())
            form = self._forms[piece.form] = len(self._forms)
        self.append(piece, form)

    def append(self, piece: Piece, form: int) -> None:
        file = self._holders.number(piece.holder)
        self._table.extend((file, piece.offset, piece.stride, piece.rows, form))

    def _admit(self, shard_name: str, field: Field) -> None:
        if self._field is None:
            self._field, self._first_name = field, shard_name
        elif common := common_field(self._field, field):
            self._field = common
        else:
            other = "an earlier array in it" if shard_name == self._first_name else self._first_name
            raise DataError(
                f"{shard_name} has rows of {field} in field {self._name!r}, but {other} has "
                f"{self._field}. Rows must agree in dtype and shape: convert it, or leave it out."
            )

    def finished(self) -> Column:
        assert self._field is not None
        table = np.array(self._table, np.int64).reshape(-1, 5)
        segments, form_of = table[:, :3].copy(), table[:, 4].copy()
        return Column(self._field, starts_of(table[:, 3]), segments, tuple(self._forms), form_of)
