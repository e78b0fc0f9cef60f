"""One leaf of a Parquet file's schema: a column of plain values, with a chunk in each row group."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ladle._arrays import DType
from ladle._formats.arrow.footer import Footer
from ladle._formats.arrow.kinds import is_string

_PHYSICAL = {"INT32": "<i4", "INT64": "<i8", "FLOAT": "<f4", "DOUBLE": "<f8"}
_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


class ParquetLeaf(NamedTuple):
    number: int
    kind: Any  # its Arrow type
    schema: Any  # pyarrow's ColumnSchema
    chunks: list[Any]  # pyarrow's metadata of each
    footer: Footer

    def codec(self) -> int | None:
        return self.footer.codec(self.number)

    def extents(self) -> list[tuple[int, int]]:
        """Each chunk's offset and size."""
        return [(_first_page(one), one.total_compressed_size) for one in self.chunks]

    def may_have_nulls(self) -> bool:
        if not self.schema.max_definition_level:
            return False
        each = statistics_of(self.chunks, self.schema)
        return not all(
            one is not None and one.has_null_count and not one.null_count for one in each
        )

    def stored_dtype(self, served: DType) -> DType | None:
        """None unless a cast makes pyarrow's values from the stored ones."""
        kind, schema, physical = self.kind, self.schema, self.schema.physical_type
        if is_string(kind):
            return served if physical == "BYTE_ARRAY" else None
        if served.hasobject or pa.types.is_decimal(kind) or pa.types.is_dictionary(kind):
            return None
        if physical == "FIXED_LEN_BYTE_ARRAY":
            return served if served.itemsize == schema.length else None
        if physical not in _PHYSICAL:
            return None
        if pa.types.is_timestamp(kind) and _UNITS.get(kind.unit, "?") not in str(
            schema.logical_type
        ):
            return None
        stored = np.dtype(_PHYSICAL[physical])
        is_narrow = served.kind in "iub" and served.itemsize < 4
        if physical == "INT32" and (is_narrow or pa.types.is_date32(kind)):
            return stored
        return served if served.itemsize == stored.itemsize else None


def statistics_of(chunks: list[Any], schema: Any) -> Iterator[Any]:
    """None for a chunk whose type is damaged, since asking for them would end the process."""
    physical_type = schema.physical_type
    return (one.statistics if one.physical_type == physical_type else None for one in chunks)


def _first_page(chunk: Any) -> int:
    has_dictionary = chunk.has_dictionary_page and chunk.dictionary_page_offset > 0
    offsets = [chunk.dictionary_page_offset] if has_dictionary else []
    return int(min([chunk.data_page_offset, *offsets]))
