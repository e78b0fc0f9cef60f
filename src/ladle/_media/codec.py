"""The Codec protocol: all that a medium must supply."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ladle._arrays import Array
from ladle._columns.sources import Readers
from ladle._errors import DataError
from ladle._fields import Field
from ladle._fused.ops import FirstStage, FusedOps
from ladle._native.interface import KernelOps


class RowError(DataError):
    """One row is missing, damaged or unlike the others. The storage itself is sound."""


class EncodedRow(NamedTuple):
    data: bytes
    number: int  # in its column
    slot: int  # in its read, which picks its random draws
    name_of: Callable[[int], str]  # of any row of its column. It may be slow.
    readers: Readers  # of its read

    @property
    def name(self) -> str:
        """For messages."""
        return self.name_of(self.number)


class Codec(Protocol):
    """Decodes one field, with the user's options. It raises RowError for a bad row."""

    def field(self, first: Callable[[], Array]) -> Field:
        """`first` decodes the first row, in case the options do not settle the field."""

    def probe(self, row: EncodedRow) -> object:
        """What the row's header says. It decodes nothing."""

    def takes(self, stage: FirstStage) -> bool:
        """Whether `decode` can apply this crop or resize."""

    def decode(self, row: EncodedRow, stage: FirstStage | None) -> Array:
        """The region of the row that `stage` picks, in the decoder's own layout."""

    def arranged(self, decoded: Array) -> Array:
        """A view with the field's axes."""
        return decoded

    def kernel_ops(self, ops: FusedOps) -> KernelOps | None:
        """These ops for the decoder's own layout, if the kernel can start from that."""
        return None

    def check_fits(self, row: EncodedRow, values: Array, field: Field, first_row: int) -> None:
        """Raises unless the arranged values can be a row of `field`, which is like `first_row`."""
