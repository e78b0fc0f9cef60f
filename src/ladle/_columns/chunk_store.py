"""Decodes a field's compressed chunks: a window's ahead of time, and the rest as they are read."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ladle._arrays import Allocate, Index, join_starts, starts_of
from ladle._columns.chunked_array import ChunkedArray
from ladle._columns.column import ReadContext
from ladle._columns.decoded import DecodedRows, DecodedRuns, rows_of
from ladle._errors import DataError
from ladle._fields import Field, field_bytes
from ladle._formats.layouts import Decoded
from ladle._native import locate
from ladle._platform import default_workers
from ladle._rowmaps import Runs
from ladle._storage.memory import Account
from ladle._storage.prefetching import Prefetchable, Prefetched, PrefetchOptions
from ladle._storage.remote.store import CONNECTIONS
from ladle._threads import parallel_map

_TASK_BYTES = 2**21  # neighbouring chunks are decoded together up to this size
_TILED_TASK_BYTES = 2**23  # and a window's tiles, neighbours or not, up to this
_REMOTE_BYTES = 2**27  # of the chunks that are downloaded at once
_CHUNK_OVERHEAD_BYTES = 2**10
_CHECKED_FILE_SETS = 8  # for changes, at each read


class _Task(NamedTuple):
    chunks: list[int]
    firsts: Index  # of the runs of rows that are wanted from them
    counts: Index
    is_whole: bool


class ChunkStore(Prefetchable):
    """Its ranges are runs of rows: a first row, and a count."""

    slices = 1  # a chunk may have rows in several
    reads_single_rows = False

    def __init__(self, field: Field, arrays: Sequence[ChunkedArray]) -> None:
        self._field, self._arrays = field, arrays
        self.starts = join_starts([one.starts for one in arrays])  # of the chunks
        self.first_chunks = starts_of([len(one.starts) - 1 for one in arrays])
        self.file_sets = tuple(dict.fromkeys(one.file_set for one in arrays))
        # Chunks of which a read needed only a part, since the next may need the rest.
        self._recent = Account[Decoded]()

    @property
    def has_remote(self) -> bool:
        return any(one.has_remote for one in self.file_sets)

    def threads(self) -> int:
        if not self.has_remote:
            return default_workers()
        chunk_bytes = int(self.starts[-1]) * field_bytes(self._field) // (len(self.starts) - 1)
        return max(min(_REMOTE_BYTES // (chunk_bytes + 1), CONNECTIONS), default_workers())

    def ranges_of(self, rows: Runs) -> Index:
        return np.column_stack([rows.firsts, np.diff(rows.starts)])

    def prefetch(self, ranges: Index, options: PrefetchOptions) -> Prefetched:
        """Leaves out a task with a damaged chunk, so that only the batch that needs it fails."""
        firsts, counts = ranges.T
        allocate = options.allocate_many(int(counts.sum()) * field_bytes(self._field))

        def decode(task: _Task) -> DecodedRuns | None:
            try:
                return None if options.is_cancelled() else self._decode(task, allocate)
            except DataError:
                return None

        # A download is as slow as its task is long.
        skips_gaps = all(one.takes_gaps for one in self._arrays) and not self.has_remote
        tasks = list(self._tasks(_union(firsts, firsts + counts), skips_gaps))
        parts = [one for one in parallel_map(decode, tasks, self.threads()) if one is not None]
        return Prefetched(True, parts, sum(self._size_of(one.decoded) for one in parts))

    def reader_of(self, parts: Sequence[DecodedRuns], is_complete: bool) -> DecodedRows | None:
        return DecodedRows(self._field, parts) if parts else None

    def release(self, ranges: Index) -> None:
        """It keeps nothing of a window but the parts."""

    def rows_for(self, context: ReadContext) -> tuple[DecodedRows, Index]:
        """The context's rows, and their slots. Those that the pass does not hold are decoded."""
        return context.shared(self, lambda: self._find(context))

    def _find(self, context: ReadContext) -> tuple[DecodedRows, Index]:
        parts, missing = list[DecodedRuns](), context.index
        held: DecodedRows | None = context.readers.held.get(self)
        if held is not None:
            slots, missing = held.slots(context.index)
            if not len(missing):
                return held, slots
            parts += held.parts
        self._recent.last_read = context.number
        tasks = list(self._tasks(_union(missing, missing + 1), skips_gaps=False))
        parts += parallel_map(self._decode, tasks, self.threads())
        for files in self.file_sets[:_CHECKED_FILE_SETS]:  # an empty read notices a changed file
            files.reader().copy(np.empty((0, 4), np.int64), np.empty(0, np.uint8))
        rows = DecodedRows(self._field, parts)
        return rows, rows.slots(context.index)[0]

    def _tasks(self, rows: Runs, skips_gaps: bool) -> Iterator[_Task]:
        """Whole chunks of one array are grouped. A chunk that is wanted in part is a task alone."""
        if not len(rows):
            return
        firsts, counts = rows.cut(self.starts)
        chunks, first_runs = np.unique(locate(self.starts, firsts), return_index=True)
        is_whole = counts[first_runs] == self.starts[chunks + 1] - self.starts[chunks]
        row_bytes = max(field_bytes(self._field), 1)
        if skips_gaps:  # several tasks per thread, so that all end at about the same time
            task_rows = min(_TILED_TASK_BYTES // row_bytes, len(rows) // (4 * default_workers()))
            joins_previous = np.diff(starts_of(counts)[first_runs] // max(task_rows, 1)) == 0
        else:
            regions = self.starts[chunks] // max(_TASK_BYTES // row_bytes, 1)
            joins_previous = (np.diff(chunks) == 1) & (np.diff(regions) == 0)
        joins_previous &= is_whole[1:] & is_whole[:-1]
        joins_previous &= np.diff(locate(self.first_chunks, chunks)) == 0
        edges = [0, *(np.flatnonzero(~joins_previous) + 1).tolist(), len(chunks)]
        first_runs = np.append(first_runs, len(firsts))
        for at, end in itertools.pairwise(edges):
            runs = slice(first_runs[at], first_runs[end])
            yield _Task(chunks[at:end].tolist(), firsts[runs], counts[runs], bool(is_whole[at]))

    def _decode(self, task: _Task, allocate: Allocate = np.empty) -> DecodedRuns:
        number = int(self.first_chunks.searchsorted(task.chunks[0], "right")) - 1
        first = int(self.first_chunks[number])
        decode = functools.partial(self._arrays[number].decode, [n - first for n in task.chunks])
        if task.is_whole:
            return DecodedRuns(task.firsts, task.counts, decode(allocate))
        chunk = self._recent.load(task.chunks[0], decode, self._size_of)
        within = task.firsts - self.starts[task.chunks[0]]
        return DecodedRuns(task.firsts, task.counts, rows_of(chunk, within, task.counts, allocate))

    def _size_of(self, decoded: Decoded) -> int:
        object_bytes = decoded.values.size * self._field.object_bytes
        return decoded.values.nbytes + object_bytes + _CHUNK_OVERHEAD_BYTES


def _union(firsts: Index, ends: Index) -> Runs:
    """The rows of these runs in order, each once."""
    if not len(firsts):
        return Runs([], [])
    firsts, ends = np.sort(firsts), np.sort(ends)
    has_gap = firsts[1:] > ends[:-1]
    firsts, ends = firsts[np.append(True, has_gap)], ends[np.append(has_gap, True)]
    return Runs(firsts, ends - firsts)
