"""The column that decodes another's bytes, whatever their medium."""

from collections.abc import Iterator

import numpy as np

from ladle._arrays import Array
from ladle._columns.column import Column, Input, ReadContext, input_column, read_now
from ladle._columns.sources import PLAIN_READERS, Readers, Traits
from ladle._errors import DataError
from ladle._fused.ops import FirstStage, FusedOps, run_kernel_ops
from ladle._media.codec import Codec, EncodedRow, RowError
from ladle._media.encoded import BytesColumn


class DecodedColumn(Column):
    """A row that fails is reported to the read, and is zeros."""

    encoded: BytesColumn = input_column(0)
    traits = Traits(is_slow=True)

    def __init__(self, encoded: BytesColumn, codec: Codec, first_row: int = 0) -> None:
        """Whatever the codec's options leave open, the field has as in the row `first_row`."""
        self.inputs, self.length = [Input(encoded)], encoded.length
        self.codec, self._first_row = codec, first_row
        try:
            self.field = codec.field(self._first)
        except RowError as error:
            raise DataError(str(error)) from None

    def encoded_row(self, number: int, readers: Readers = PLAIN_READERS) -> EncodedRow:
        """A separate read. It raises RowError if the row has no bytes."""
        (data,) = read_now(self.encoded, np.array([number]), readers)
        return EncodedRow(_or_raise(data), number, 0, self.encoded.name_of, readers)

    def _first(self) -> Array:
        return self.codec.arranged(self.codec.decode(self.encoded_row(self._first_row), None))

    def read(self, context: ReadContext) -> Array:
        if not (context.is_single_row and self.field.is_unsized):
            return self._read(context, FusedOps.empty(self.field), None)
        for _, decoded in self._decoded(context, None):
            return self.codec.arranged(decoded)[None].copy()
        return np.zeros((1, *self.field.shape), self.field.dtype)

    def read_fused(self, context: ReadContext, ops: FusedOps) -> Array | None:
        if ops.first is None or self.codec.takes(ops.first):
            return self._read(context, ops._replace(first=None), ops.first)
        return None

    def _read(self, context: ReadContext, ops: FusedOps, stage: FirstStage | None) -> Array:
        # With these, the kernel finishes each row while it is still in the CPU cache.
        kernel_ops = self.codec.kernel_ops(ops)
        out = context.empty(ops.result if kernel_ops else ops.stored)
        is_filled = np.zeros(len(out), bool)
        for row, decoded in self._decoded(context, stage):
            values = self.codec.arranged(decoded)
            try:
                self.codec.check_fits(row, values, ops.stored, self._first_row)
            except RowError as error:
                _report(context, row.slot, error)
                continue
            is_filled[row.slot] = True
            if kernel_ops:
                own = kernel_ops._replace(geometry=kernel_ops.geometry[row.slot : row.slot + 1])
                stored = np.ascontiguousarray(decoded).reshape(-1)
                run_kernel_ops(stored, stored.size, own, out[row.slot])
            else:
                out[row.slot] = values
        out[~is_filled] = 0
        return out if kernel_ops else ops.apply(out, context.allocate)

    def _decoded(
        self, context: ReadContext, stage: FirstStage | None
    ) -> Iterator[tuple[EncodedRow, Array]]:
        """The rows that can be decoded. It reports the others."""
        encoded, readers = self.encoded, context.readers
        rows = zip(context.index.tolist(), encoded.each(context), strict=True)
        for slot, (number, data) in enumerate(rows):
            try:
                row = EncodedRow(_or_raise(data), number, slot, encoded.name_of, readers)
                decoded = self.codec.decode(row, stage)
            except RowError as error:
                _report(context, slot, error)
            else:
                yield row, decoded


def _or_raise(data: bytes | RowError) -> bytes:
    if isinstance(data, bytes):
        return data
    raise data


def _report(context: ReadContext, slot: int, error: RowError) -> None:
    """As a new error, since this one's traceback would keep the row's bytes in memory."""
    context.report(slot, DataError(str(error)))
