"""Describes a Parquet file's columns, and decodes their row groups."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ladle._arrays import Index, starts_of
from ladle._formats.arrow import tables, values
from ladle._formats.arrow.flat_lists import flattened
from ladle._formats.arrow.footer import Footer
from ladle._formats.arrow.ipc import PythonStream
from ladle._formats.arrow.kinds import is_string, leaves_of, storage_of
from ladle._formats.arrow.page_headers import DICTIONARY, read_page_header
from ladle._formats.arrow.page_tables import PageFinder
from ladle._formats.arrow.parquet_leaves import ParquetLeaf, statistics_of
from ladle._formats.arrow.parquet_readers import ParquetReaders, open_parquet
from ladle._formats.format import DataFile, Members
from ladle._formats.layouts import ChunkedLayout, Decoded, Decoder, StoredFiles, Target

_FIRST_ROWS, _BUFFER_BYTES = 256, 2**16
_BATCH_VALUES = 2**20  # pyarrow needs ten bytes or more for each value that it is decoding
_REPEATS = 1.5  # strings that are this much longer than their dictionary and codes


def members_of(file: DataFile) -> Members:
    reader = open_parquet(PythonStream(file.stream), None, buffer_size=_BUFFER_BYTES)
    metadata, schema = reader.metadata, reader.schema_arrow
    groups = {n: metadata.row_group(n) for n in range(metadata.num_row_groups)}
    groups = {number: group for number, group in groups.items() if group.num_rows}
    starts = starts_of([group.num_rows for group in groups.values()])
    if starts[-1] != metadata.num_rows or (np.diff(starts) < 0).any():
        raise ValueError("its row groups do not add up to its number of rows")
    kinds = [[kind for _, kind in leaves_of("", field.type)] for field in schema]
    every_kind = list(itertools.chain.from_iterable(kinds))
    if len(every_kind) != metadata.num_columns:
        raise ValueError("its columns do not match its schema")
    strings = [leaf for leaf, kind in enumerate(every_kind) if is_string(kind)]
    shared = _File(
        file=file,
        reader=reader,
        groups=groups,
        numbers=list(groups),
        starts=starts,
        kinds=every_kind,
        footer=Footer(file, list(groups)),
        finder=PageFinder(file),
        readers=ParquetReaders(metadata, as_dictionaries=()),
        dictionary_readers=ParquetReaders(metadata, as_dictionaries=strings),
    )
    bounds = itertools.pairwise(starts_of([*map(len, kinds)]).tolist())
    # One at a time, since each has an object for every row group.
    columns = (_Column(shared, one, range(*own)) for one, own in zip(schema, bounds, strict=True))
    return tables.table_members(file.path, schema, starts, columns, file.options.named)


def batch_rows(rows: int, values: int) -> int:
    return max(min(_BATCH_VALUES * rows // max(values, 1), rows), 1)


class _File(NamedTuple):
    """What the columns of a file share while it is described."""

    file: DataFile
    reader: Any
    groups: dict[int, Any]  # the metadata of those that have rows, by number
    numbers: list[int]  # of those
    starts: Index
    kinds: list[Any]  # the Arrow type of each leaf
    footer: Footer
    finder: PageFinder
    readers: ParquetReaders
    dictionary_readers: ParquetReaders


class _Column(tables.TableColumn):
    def __init__(self, shared: _File, field: Any, numbers: range) -> None:
        """`numbers` are those of its leaves in the file."""
        self._shared, self.field, self._numbers = shared, field, numbers
        self._chunks = [[one.column(leaf) for one in shared.groups.values()] for leaf in numbers]
        schemas = [shared.reader.metadata.schema.column(leaf) for leaf in numbers]
        self.leaves = list(map(_statistics, self._chunks, schemas))
        self._paths = [one.path for one in schemas]
        count = sum(int(one.values.sum()) for one in self.leaves)
        self._batch_rows = batch_rows(int(shared.starts[-1]), count)

    def read(self, chunk: int | None) -> Any:
        rows = min(self._batch_rows, _FIRST_ROWS) if chunk is None else self._batch_rows
        number = self._shared.numbers[chunk or 0]
        batches = self._shared.reader.iter_batches(rows, [number], self._paths, use_threads=False)
        table = pa.Table.from_batches([next(batches)] if chunk is None else batches)
        return table.select([self.field.name])

    def text(self, leaf: int) -> tables.Text:
        """The metadata has only the encoded size. The row group that gains most stands for all."""
        shared, counts = self._shared, self.leaves[leaf]
        kind = shared.kinds[self._numbers[leaf]]
        is_dictionary = pa.types.is_dictionary(kind)
        if not (shared.numbers and is_string(kind.value_type if is_dictionary else kind)):
            return tables.Text()
        real = np.maximum(counts.values - counts.nulls, 0)
        number = int((real / np.maximum(counts.nbytes, 1)).argmax())
        chunk = self._chunks[leaf][number]
        try:
            mean = self._mean_length(chunk, leaf, shared.numbers[number])
        except (ValueError, OSError, StopIteration) as error:
            if getattr(error, "errno", None):
                raise
            mean = 0  # damage is reported when its rows are read
        gains = mean * int(real[number]) > _REPEATS * int(counts.nbytes[number])
        can_share = chunk.has_dictionary_page and "extension<" not in str(self.field.type)
        return tables.Text(mean * int(real.sum()), is_dictionary or (gains and can_share))

    def _mean_length(self, chunk: Any, leaf: int, group: int) -> int:
        """0 if the encoding saves nothing."""
        if chunk.has_dictionary_page and chunk.dictionary_page_offset > 0:
            header = read_page_header(self._shared.file.read, chunk.dictionary_page_offset)
            if header.kind == DICTIONARY:
                return header.decompressed_bytes // max(header.values, 1)
        if "DELTA_BYTE_ARRAY" not in chunk.encodings:  # which leaves out common prefixes
            return 0
        batches = self._shared.reader.iter_batches(
            _FIRST_ROWS, [group], [self._paths[leaf]], use_threads=False
        )
        batch = next(batches)
        rows = self._shared.groups[group].num_rows
        return int(batch.nbytes * rows // max(len(batch) * chunk.num_values, 1))

    def with_shortcuts(self, leaf: int, layout: ChunkedLayout) -> ChunkedLayout:
        shared, number, chunks = self._shared, self._numbers[leaf], self._chunks[leaf]
        if not chunks:
            return layout
        schema = shared.reader.metadata.schema.column(number)
        own = ParquetLeaf(number, shared.kinds[number], schema, chunks, shared.footer)
        return layout._replace(
            pages=shared.finder.pages(own, layout), decoder=flattened(own, layout)
        )

    def decoder(self, path: str, leaves: Sequence[int], has_repeats: bool) -> Decoder:
        shared, text = self._shared, str(self.field.type)
        # Part of a struct can be read by itself, but not part of an extension type.
        paths = self._paths if "extension<" in text else [self._paths[leaf] for leaf in leaves]
        is_nested = storage_of(self.field.type).num_fields > 0
        return _RowGroups(
            readers=shared.dictionary_readers if has_repeats else shared.readers,
            numbers=shared.numbers,
            starts=shared.starts,
            batch_rows=self._batch_rows,
            name=self.field.name,
            leaves=paths,
            path=path,
            is_one_by_one=is_nested and (has_repeats or "dictionary<" in text),
        )


def _statistics(chunks: list[Any], schema: Any) -> tables.Leaf:
    found = [
        (one.num_values, getattr(statistics, "null_count", 0) or 0, one.total_uncompressed_size)
        for one, statistics in zip(chunks, statistics_of(chunks, schema), strict=True)
    ]
    return tables.Leaf(*np.array(found, np.int64).reshape(-1, 3).T)


class _RowGroups(NamedTuple):
    """The Decoder of one field."""

    readers: ParquetReaders
    numbers: list[int]
    starts: Index
    batch_rows: int
    name: str
    leaves: list[str]
    path: str
    is_one_by_one: bool  # pyarrow reads a nested dictionary from only one row group at a time

    def decode(self, chunks: range, files: StoredFiles, target: Target) -> Decoded:
        numbers = self.numbers[chunks.start : chunks.stop]
        rows = range(self.starts[chunks.start], self.starts[chunks.stop])
        size = min(self.batch_rows, len(rows))
        with self.readers.reading(files.stream()) as reader:
            parts = (
                batch[self.name]
                for some in ([[one] for one in numbers] if self.is_one_by_one else [numbers])
                for batch in reader.iter_batches(size, some, self.leaves, use_threads=False)
            )
            return values.decoded(parts, self.path, rows, target)
