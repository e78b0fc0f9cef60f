"""The Column protocol, and the state that the columns of one read share."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from ladle._arrays import Allocate, Array, Index, PathFilter, join_starts
from ladle._columns.spans import Spans
from ladle._columns.stored_bytes import bytes_of_files, bytes_of_paths, number_bytes, value_bytes_of
from ladle._fields import Field, RaggedField, field_bytes, pad_of
from ladle._fused.ops import FusedOps
from ladle._rowmaps import Runs, aranges
from ladle._storage.files import FileSet
from ladle._storage.reader import Ranges, Reader

if TYPE_CHECKING:
    from ladle._columns.chunked import ChunkedColumn
    from ladle._columns.concat import Concatenator
    from ladle._columns.strided import StridedColumn

T = TypeVar("T")
# For a chunked column, the offsets and sizes count its rows.
ByteRanges = Iterable[tuple["FileSet | ChunkedColumn", Ranges]]

_read_numbers = itertools.count()
_SAMPLE_READ_BYTES, _SAMPLE_READ_ROWS = 2**22, 256


class Boundaries(NamedTuple):
    """paths[i] holds the rows from starts[i] up to starts[i + 1]."""

    paths: Sequence[str]  # "" for rows that are in no file
    starts: Index
    is_distinct: bool = False  # the paths are known to differ, so they can be counted unread

    @classmethod
    def concat(cls, each: Sequence["Boundaries"]) -> "Boundaries":
        paths = [path for one in each for path in one.paths]
        return cls(paths, join_starts([one.starts for one in each]))

    def place_of(self, row: int) -> tuple[str, int]:
        """For messages: a row's file, and its number in that file."""
        number = int(np.searchsorted(self.starts, row, "right")) - 1
        return self.paths[number] or "An array in memory", row - int(self.starts[number])


def file_count(*boundaries: Boundaries) -> int:
    if len(boundaries) == 1 and boundaries[0].is_distinct:
        return len(boundaries[0].paths)
    return len(set().union(*(one.paths for one in boundaries)) - {""})


class Chunking(NamedTuple):
    """Which rows are decoded together."""

    starts: Index | None  # None if a view has scattered them
    row_bytes: int  # once decoded


class Readers(NamedTuple):
    """Gives the Reader of each FileSet, along with whatever else a pass has prepared."""

    held: Mapping[object, Any] = {}  # a Reader by its FileSet, and DecodedRows by their column
    reads_ahead: bool = True  # False if the pass has prefetched the rows
    unpacks: bool = False  # whether compressed chunks are read from the cache

    def __call__(self, files: FileSet) -> Reader:
        reader: Reader | None = self.held.get(files)
        return reader or (
            files.reader() if self.reads_ahead else files.reader().without_read_ahead()
        )


PLAIN_READERS = Readers()


class Source(Protocol):
    def check_unchanged(self, also: PathFilter | None) -> None: ...


class Traits(NamedTuple):
    is_slow: bool = False  # a row takes computation, not just a copy
    is_wrapped: bool = False  # reading runs the user's code, which may use the global generators
    is_random: bool = False  # and has been seen to use them
    needs_child: bool = False  # outside a loader, that code runs in a child process
    sources: tuple[Source, ...] = ()  # its file sets, chunked columns and wrapped datasets

    @classmethod
    def union(cls, columns: Iterable["Column"]) -> "Traits":
        *flags, sources = zip(*(column.traits for column in columns), strict=True)
        slow, wrapped, random, needs_child = map(any, flags)
        distinct = dict.fromkeys(source for some in sources for source in some)
        return cls(slow, wrapped, random, needs_child, tuple(distinct))


class Column(Protocol):
    """One field of all rows. It is immutable, and pickles without its files' contents."""

    field: Field
    length: int
    traits: Traits
    merge_key: Hashable = None  # in a concatenation, neighbours with equal keys are merged
    lengths: "Column | None" = None  # of the rows, if the field is variable-length
    file_rows: Boundaries | None = None  # set when it is opened, if `boundaries` cannot tell
    # How its image files pair with another field's: by their names, or in the order given.
    pairing: Literal["by name", "in order"] | None = None

    def read(self, context: "ReadContext") -> Array:
        """An array for the context's rows. It need not be filled until `context.finish()`."""

    def read_fused(self, context: "ReadContext", ops: FusedOps) -> Array | None:
        """Like `read`, with `ops` applied during the copy. None if this column cannot do that."""
        return None

    def stored_rows(self, context: "ReadContext") -> "tuple[StridedColumn, Index, Index] | None":
        """If each variable-length row is one range of bytes: a column of all their values, and
        the first value and the length of each of the context's rows."""
        return None

    def byte_ranges(self, rows: Runs) -> ByteRanges:
        """The bytes that reading these rows needs, for prefetching."""
        return ()

    def chunking(self) -> Chunking | None:
        """None if it has no compressed chunks."""
        return None

    def boundaries(self) -> list[Boundaries]:
        """Which file holds each row. For columns derived from others, their ColumnSet says."""
        return []

    def paths_of(self, index: Index) -> list[str]:
        """Each row's image file, if it has a `pairing`."""
        paths = self.boundaries()[0].paths
        return [paths[row] for row in index.tolist()]

    def spans(self, index: Index) -> Spans:
        """What each row is made of. By default, rows have nothing in common."""
        return Spans.within(self, index, 1)

    def stored_bytes(self, index: Index, limit: int) -> list[bytes]:
        """What identifies each row in a loader's state. Reads about `limit` bytes per row.

        It never runs the user's code, and is empty for values that are only computed.
        """
        encoded: Column | None = getattr(self, "encoded", None)  # what images are decoded from
        if encoded and self.pairing:
            return _bytes_of_image_files(encoded, index, limit)
        if encoded:
            return encoded.stored_bytes(index, limit)
        if self.traits.is_wrapped:
            return [number_bytes(row) for row in index.tolist()]
        if not self.traits.sources:
            return [b""] * len(index)
        return bytes_of_values(self, index, limit)

    def merge(self, columns: Sequence[Any], concatenator: "Concatenator") -> "Column":
        """One column with the rows of all of `columns`, which have this one's merge_key."""
        raise TypeError("A column with a merge_key must define merge.")


class ReadContext:
    """One read of the rows `index`, which are in range. Under a loader, each has a seed."""

    is_single_row = False  # as for ds[i], so an image need not have its field's size

    def __init__(
        self,
        index: Index,
        seeds: Index | None = None,
        allocate: Allocate = np.empty,
        readers: Readers = PLAIN_READERS,
    ) -> None:
        self.index, self.seeds, self.allocate, self.readers = index, seeds, allocate, readers
        self.number = next(_read_numbers)
        self._shared: dict[Hashable, Any] = {}
        self._requests: dict[tuple[Any, Any, ReadContext], list[Any]] = {}
        self._callbacks: list[Callable[[], object]] = []

    def empty(self, field: Field) -> Array:
        return self.allocate((len(self.index), *field.shape), field.dtype)

    def padded(self, field: RaggedField, longest: int) -> Array:
        """An array of nothing but padding, for a variable-length field's rows."""
        out = self.empty(Field(field.dtype, (longest, *field.shape[1:])))
        if field.dtype.hasobject or any(field._pad):
            out[...] = pad_of(field)
        else:
            out.reshape(-1).view(np.uint8).fill(0)
        return out

    def for_rows(self, index: Index, seeds: Index | None = None) -> "ReadContext":
        """The context for an inner column. It is finished together with this one."""
        inner = copy.copy(self)
        inner.index, inner.seeds, inner._shared = index, seeds, {}
        return inner

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """A value that is computed once for all the columns that ask for it."""
        if key not in self._shared:
            self._shared[key] = compute()
        value: T = self._shared[key]
        return value

    def request(
        self, fill: Callable[[T, "ReadContext", list[Any]], None], source: T, request: Any
    ) -> None:
        """`finish` calls fill(source, context, requests) once, with the requests of all columns."""
        self._requests.setdefault((fill, source, self), []).append(request)

    def after_fill(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)

    def finish(self) -> None:
        try:
            for (fill, source, context), requests in self._requests.items():
                fill(source, context, requests)
            for callback in self._callbacks:
                callback()
        finally:  # reference cycles would keep the batch's memory from being reused
            self._requests.clear()
            self._callbacks.clear()


def read_now(
    column: Column, index: Index, readers: Readers = PLAIN_READERS, seeds: Index | None = None
) -> Array:
    """A separate read, for values that are needed at once."""
    values = column.read(context := ReadContext(index, seeds, readers=readers))
    context.finish()
    return values


def bytes_of_values(column: Column, index: Index, limit: int) -> list[bytes]:
    """Reads whole rows, until they have `limit` bytes for each of `index`. The rest are empty."""
    found, left = list[bytes](), limit * len(index)
    step = min(_SAMPLE_READ_BYTES // (field_bytes(column.field) + 1) + 1, _SAMPLE_READ_ROWS)
    for slots in aranges(len(index), step):
        rows: Iterable[Any] = read_now(column, index[slots])
        if column.lengths:
            lengths = read_now(column.lengths, index[slots]).tolist()
            rows = (row[:length] for row, length in zip(rows, lengths, strict=True))
        for row in rows:
            found.append(value_bytes_of(row))
            left -= len(found[-1])
            if left < 0:
                return found + [b""] * (len(index) - len(found))
    return found


def _bytes_of_image_files(paths: Column, index: Index, limit: int) -> list[bytes]:
    """Each row is a whole file. Only remote ones are in a FileSet."""
    for files in paths.traits.sources:
        if isinstance(files, FileSet):
            sizes = np.array([files.file(row).size for row in index.tolist()], np.int64)
            return bytes_of_files(files, index, sizes, limit)
    return bytes_of_paths(paths.paths_of(index), limit)
