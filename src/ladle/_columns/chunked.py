"""The column for compressed chunks, each of which is decoded whole."""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Allocate, Array, Index, PathFilter, join_starts, starts_of
from ladle._columns.chunk_cache import ChunkCache
from ladle._columns.chunk_files import ChunkFiles
from ladle._columns.column import Column, Concatenator, Input, Merger, ReadContext, input_column
from ladle._columns.decoded import DecodedRows, Piece, rows_of
from ladle._columns.links import Chunking
from ladle._columns.sources import ByteRanges, Traits
from ladle._columns.stored import StoredColumn
from ladle._columns.stored_bytes import bytes_of_files, joined, number_bytes
from ladle._errors import DataError
from ladle._fields import Field, field_bytes, widest_field
from ladle._fork import ForkSafeLock
from ladle._formats.chunks import decoding
from ladle._formats.layouts import Decoded, Decoder, Target
from ladle._formats.tiles import TileDecoder
from ladle._fused.ops import FusedOps
from ladle._native import locate
from ladle._platform import default_workers
from ladle._rowmaps import Runs
from ladle._storage.files import FileSet
from ladle._storage.reader import Ranges, merged
from ladle._storage.remote.store import CONNECTIONS
from ladle._threads import parallel_map

_TASK_BYTES = 2**21  # neighbouring chunks are decoded together up to this size
_TILED_TASK_BYTES = 2**23  # and a window's tiles, neighbours or not, up to this
_REMOTE_BYTES = 2**27  # of the chunks that are downloaded at once
_DECODED_SAMPLE_BYTES = 2**24  # a larger column is identified by its compressed bytes
_SAMPLED_FILES, _SAMPLED_FILE_BYTES = 2, 3 * 2**10  # of each of its arrays

# By the number of an array's first file, since all the fields of a table share theirs.
_digests: "weakref.WeakKeyDictionary[FileSet, dict[int, bytes]]" = weakref.WeakKeyDictionary()


class ChunkedArray(NamedTuple):
    """One file's part of a field."""

    member: str
    starts: Index  # of its chunks
    decoder: Decoder
    target: Target
    total: int  # about how many bytes it has, once decoded
    file_set: FileSet
    files: Mapping[str, tuple[int, int]]  # by name: its number in `file_set`, and its size
    with_nulls: Sequence[int]  # chunks to try at open
    identity: str  # see ChunkedLayout
    is_table: bool  # Parquet or Arrow

    def decode(self, chunks: Sequence[int], allocate: Allocate = np.empty) -> Decoded:
        """The chunks ascend. Only a TileDecoder's may have gaps."""
        files, starts = ChunkFiles(self.file_set, self.files), self.starts
        target = self.target._replace(allocate=allocate)
        try:
            with decoding(target.place, int(starts[chunks[0]])):
                if isinstance(self.decoder, TileDecoder):
                    found = self.decoder.decode(chunks, files, target)
                else:
                    found = self.decoder.decode(range(chunks[0], chunks[-1] + 1), files, target)
                rows = len(found.values if found.lengths is None else found.lengths)
                if rows != sum(starts[one + 1] - starts[one] for one in chunks):
                    raise ValueError(f"it decodes to {rows:,} rows, and its metadata disagrees")
        except DataError as error:
            for one in chunks if len(chunks) > 1 and not files.failure else ():
                self.decode([one])  # raises with the damaged chunk's own row
            raise files.failure or error from None
        return found

    def digest(self) -> bytes:
        """Of its files' sizes and some of their bytes, so that no chunk is decoded."""
        # A Zarr array has a file per chunk, and the one without a name has only its metadata.
        names = sorted(self.files.keys() - {""}) or [""]
        numbers, sizes = np.array([self.files[name] for name in names], np.int64).T
        known, key = _digests.setdefault(self.file_set, {}), int(numbers[0])
        if key not in known:
            some = np.unique(np.arange(_SAMPLED_FILES) * len(names) // _SAMPLED_FILES)
            found = bytes_of_files(self.file_set, numbers[some], sizes[some], _SAMPLED_FILE_BYTES)
            known[key] = hashlib.sha256(joined([sizes.astype("<i8").tobytes(), *found])).digest()
        return known[key]


class _Task(NamedTuple):
    chunks: list[int]
    firsts: Index  # of the runs of rows that are wanted from them
    counts: Index
    is_whole: bool


class ChunkedColumn(StoredColumn):
    """`unpack` decodes all of it into the cache, and returns a column that reads from there."""

    inputs = ()

    def __init__(
        self, field: Field, arrays: Sequence[ChunkedArray], unpack: Callable[[Any], Column]
    ) -> None:
        self.field, self.arrays, self._unpack = field, arrays, unpack
        self._starts = join_starts([one.starts for one in arrays])
        self._first_chunks = starts_of([len(one.starts) - 1 for one in arrays])
        self._file_sets = tuple(dict.fromkeys(one.file_set for one in arrays))
        self.length, self.traits = int(self._starts[-1]), Traits(sources=(*self._file_sets, self))
        self.merger = Merger("chunked", ChunkedColumn._merge)
        self.lengths = _Lengths(self) if field._is_ragged else None
        self._cache, self._lock = ChunkCache[Decoded](), ForkSafeLock()
        self._unpacked: Column | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unpacked": None}

    def read(self, context: ReadContext) -> Array:
        if not len(context.index):
            return np.empty([0, *(size or 0 for size in self.field.shape)], self.field.dtype)
        rows, slots = self.rows_for(context)
        return rows.read(slots, context)

    def read_fused(self, context: ReadContext, ops: FusedOps) -> Array | None:
        if self.field._is_ragged or self.field.dtype.hasobject or not ops.is_native:
            return None
        rows, slots = self.rows_for(context)
        return rows.read(slots, context, ops)

    def byte_ranges(self, rows: Runs) -> ByteRanges:
        zeros = np.zeros_like(rows.firsts)
        return [(self, np.column_stack([zeros, rows.firsts, np.diff(rows.starts), zeros]))]

    def stored_bytes(self, index: Index, limit: int) -> list[bytes]:
        if sum(one.total for one in self.arrays) <= _DECODED_SAMPLE_BYTES:
            return super().stored_bytes(index, limit)
        starts = self._starts[self._first_chunks]
        numbers = locate(starts, index)
        distinct = np.unique(numbers).tolist()
        digests = parallel_map(lambda n: self.arrays[n].digest(), distinct, self._threads())
        digest_of = dict(zip(distinct, digests, strict=True))
        each = zip(numbers.tolist(), (index - starts[numbers]).tolist(), strict=True)
        return [digest_of[number] + number_bytes(row) for number, row in each]

    def chunking(self) -> Chunking:
        return Chunking(self._starts, field_bytes(self.field))

    @staticmethod
    def _merge(columns: Sequence["ChunkedColumn"], concatenator: Concatenator) -> Column:
        arrays = [one for column in columns for one in column.arrays]
        field = widest_field([column.field for column in columns])
        # Strings of a fixed width are widened to the longest.
        arrays = [one._replace(target=one.target._replace(dtype=field.dtype)) for one in arrays]
        return ChunkedColumn(field, arrays, columns[0]._unpack)

    def check_unchanged(self, also: PathFilter | None) -> None:
        """Its file sets are sources themselves."""

    def refuse_nulls(self) -> None:
        """Where the metadata counts nulls that have no replacement, fails now and not mid-epoch."""
        for one in self.arrays:
            for chunk in one.with_nulls:
                one.decode(range(chunk, chunk + 1))

    def check_rows(self) -> None:
        """Decodes a table's chunks, whose nulls and lengths its metadata only hints at."""
        for one in (array for array in self.arrays if array.is_table):
            for chunk in range(len(one.starts) - 1):
                one.decode([chunk])

    def unpacked(self) -> Column:
        with self._lock:
            self._unpacked = self._unpacked or self._unpack(self)
        return self._unpacked

    def rows_for(self, context: ReadContext) -> tuple[DecodedRows, Index]:
        """The context's rows, and their slots. Those that the pass does not hold are decoded."""

        def find() -> tuple[DecodedRows, Index]:
            pieces, missing = list[Piece](), context.index
            if (held := context.readers.held.get(self)) is not None:
                slots, missing = held.slots(context.index)
                if not len(missing):
                    return held, slots
                pieces += held.pieces
            self._cache.last_read = context.number
            zeros = np.zeros_like(missing)
            tasks = list(self._tasks(np.column_stack([zeros, missing, zeros + 1, zeros])))
            pieces += parallel_map(self._piece, tasks, self._threads())
            for files in self._file_sets[:8]:  # an empty read, to notice a changed file
                files.reader().copy(np.empty((0, 4), np.int64), np.empty(0, np.uint8))
            rows = DecodedRows(self.field, pieces)
            return rows, rows.slots(context.index)[0]

        return context.shared(self, find)

    def decode_ahead(
        self, ranges: Ranges, allocate: Allocate, is_cancelled: Callable[[], bool]
    ) -> list[Piece]:
        """Leaves out a task with a damaged chunk, so that only the batch that needs it fails."""

        def piece(task: _Task) -> Piece | None:
            try:
                return None if is_cancelled() else self._piece(task, allocate)
            except DataError:
                return None

        # A download is as slow as its task is long.
        is_tiled = all(isinstance(one.decoder, TileDecoder) for one in self.arrays)
        tasks = [*self._tasks(ranges, skips_gaps=is_tiled and not self._has_remote)]
        return list(filter(None, parallel_map(piece, tasks, self._threads())))

    @property
    def _has_remote(self) -> bool:
        return any(one.has_remote for one in self._file_sets)

    def _threads(self) -> int:
        if not self._has_remote:
            return default_workers()
        chunk_bytes = self.length * field_bytes(self.field) // (len(self._starts) - 1)
        return max(min(_REMOTE_BYTES // (chunk_bytes + 1), CONNECTIONS), default_workers())

    def _tasks(self, ranges: Ranges, skips_gaps: bool = False) -> Iterator[_Task]:
        if not len(ranges := merged(ranges, 0)):
            return
        firsts, counts = Runs(ranges[:, 1], ranges[:, 2]).cut(self._starts)
        chunks, first_runs = np.unique(locate(self._starts, firsts), return_index=True)
        is_whole = counts[first_runs] == self._starts[chunks + 1] - self._starts[chunks]
        row_bytes = max(field_bytes(self.field), 1)
        if skips_gaps:  # several tasks per thread, so that all end at about the same time
            rows = min(_TILED_TASK_BYTES // row_bytes, counts.sum() // (4 * default_workers()))
            follows = np.diff(starts_of(counts)[first_runs] // max(rows, 1)) == 0
        else:
            regions = self._starts[chunks] // max(_TASK_BYTES // row_bytes, 1)
            follows = (np.diff(chunks) == 1) & (np.diff(regions) == 0)
        follows &= is_whole[1:] & is_whole[:-1] & (np.diff(locate(self._first_chunks, chunks)) == 0)
        edges = [0, *(np.flatnonzero(~follows) + 1).tolist(), len(chunks)]
        first_runs = np.append(first_runs, len(firsts))
        for at, end in itertools.pairwise(edges):
            runs = slice(first_runs[at], first_runs[end])
            yield _Task(chunks[at:end].tolist(), firsts[runs], counts[runs], bool(is_whole[at]))

    def _piece(self, task: _Task, allocate: Allocate = np.empty) -> Piece:
        number = int(self._first_chunks.searchsorted(task.chunks[0], "right")) - 1
        first = int(self._first_chunks[number])
        decode = functools.partial(self.arrays[number].decode, [n - first for n in task.chunks])
        if task.is_whole:
            return Piece(task.firsts, task.counts, decode(allocate))
        chunk = self._cache.get(task.chunks[0], decode, self._size_of)
        within = task.firsts - self._starts[task.chunks[0]]
        return Piece(task.firsts, task.counts, rows_of(chunk, within, task.counts, allocate))

    def _size_of(self, chunk: Decoded) -> int:
        return chunk.values.nbytes + chunk.values.size * self.field._object_bytes + 2**10


class _Lengths(StoredColumn):
    field = Field(np.dtype(np.int64), ())
    _values: ChunkedColumn = input_column(0)

    def __init__(self, values: ChunkedColumn) -> None:
        self.inputs, self.length = [Input(values)], values.length
        self.merger = Merger("chunked lengths", _Lengths._merge)

    def read(self, context: ReadContext) -> Array:
        if not len(context.index):
            return context.empty(self.field)
        rows, slots = self._values.rows_for(context)
        return rows.lengths(slots)

    @staticmethod
    def _merge(columns: Sequence["_Lengths"], concatenator: Concatenator) -> Column:
        lengths: Column = concatenator.columns([one._values for one in columns]).lengths
        return lengths


def chunked_columns(traits: Traits) -> list[ChunkedColumn]:
    return [one for one in traits.sources if isinstance(one, ChunkedColumn)]
