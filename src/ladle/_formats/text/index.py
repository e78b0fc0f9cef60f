"""The index of a JSON or CSV file: each row's place, a JSON summary, and the summary's size.

Raise _VERSION whenever a scan would write anything else, or refuse what it did not.
"""

import collections
import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ladle._formats.format import Contents, DataFile, FormatOptions
from ladle._formats.layouts import ArrayLayout, SizedBounds, StringLayout
from ladle._formats.text.blocks import BLOCK_BYTES, Block, Text
from ladle._formats.text.contents import contents, utf8_stream
from ladle._platform import default_workers
from ladle._progress import Advance, no_progress, progress
from ladle._threads import Future, ThreadPool

_VERSION = 4
_WORD = np.dtype("<u4")
_ROW_WORDS = 3  # the low and high halves of its offset, and its size
_PROGRESS_BYTES = 2**26

T = TypeVar("T")


class Scan:
    """One pass over a file, which writes its rows' places."""

    def __init__(self, out: IO[bytes], threads: int, advance: Advance) -> None:
        self._out, self._threads, self._advance = out, threads, advance
        self._done = 0

    def restart(self) -> None:
        self._out.truncate(0)

    def map(self, examine: Callable[[Block], T], blocks: Iterator[Block]) -> Iterator[T]:
        """In order, and so are errors. The first block is examined before any other starts."""
        pending: collections.deque[Future[T]] = collections.deque()
        pool, is_first = ThreadPool(self._threads, keep_alive=True), True
        try:
            while True:
                try:
                    block = next(blocks, None)
                except Exception:
                    for future in pending:
                        future.result()
                    raise
                if block is None:
                    break
                self._write(block)
                if is_first or self._threads == 1:
                    is_first = False
                    yield examine(block)
                    continue
                pending.append(pool.submit(examine, block))
                if len(pending) > self._threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown()

    def _write(self, block: Block) -> None:
        words = np.empty((len(block.begins), _ROW_WORDS), _WORD)
        begins = block.begins + block.offset
        words[:, 0], words[:, 1], words[:, 2] = begins, begins >> 32, block.ends - block.begins
        self._out.write(words.tobytes())
        end = max(block.offset + int(block.ends[-1]), self._done)
        self._advance(end - self._done)
        self._done = end


OpenText = Callable[[], contextlib.AbstractContextManager[Text]]


class Summarize(Protocol):
    __name__: str

    def __call__(self, open_text: OpenText, scan: Scan, options: FormatOptions, /) -> Any:
        """Scans the text, and returns what JSON can hold."""


@dataclass(unsafe_hash=True)
class _Indexer:
    """A Derive function. The cache calls it again, in any process, if it has lost the index."""

    summarize: Summarize
    options: FormatOptions
    # These two are set only while the file is being opened.
    threads: int | None = field(compare=False)
    unpacked: Contents | None = field(compare=False)

    @property
    def __name__(self) -> str:
        one = self.options
        decides = one.delimiter, one.names, one.encoding, one.skip_rows, one.types
        return f"row_index_v{_VERSION} {self.summarize.__name__} {decides}"

    def __call__(self, stream: IO[bytes], path: str, out: IO[bytes]) -> None:
        @contextlib.contextmanager
        def open_text() -> Iterator[Text]:
            if self.unpacked:
                self.unpacked.stream.seek(self.unpacked.start)
                yield Text(self.unpacked.stream, path)
                return
            with utf8_stream(stream, path, self.options.encoding) as plain:
                yield Text(plain, path)

        size = self.unpacked.size if self.unpacked else stream.seek(0, 2)
        with _progress(size) as advance:
            scan = Scan(out, self.threads or default_workers(), advance)
            summary = json.dumps(self.summarize(open_text, scan, self.options)).encode()
        out.write(summary + len(summary).to_bytes(8, "little"))


def _progress(size: int) -> contextlib.AbstractContextManager[Advance]:
    """Files that are scanned side by side have one bar together."""
    if size < _PROGRESS_BYTES or threading.current_thread() is not threading.main_thread():
        return no_progress()
    return progress("ladle: indexing", size)


class Indexed(NamedTuple):
    text: StringLayout  # of the rows
    summary: Any


@contextlib.contextmanager
def _opened(
    file: DataFile, summarize: Summarize, threads: int | None
) -> Iterator[tuple[Contents, Contents]]:
    """The text and its index."""
    with contents(file) as data:
        unpacked = None if data.source is file.source else data
        indexer = _Indexer(summarize, file.options.format, threads, unpacked)
        with file.opener.derived(indexer) as index:
            indexer.threads = indexer.unpacked = None
            yield data, index


def has_index(file: DataFile, summarize: Summarize) -> bool:
    return file.opener.has_derived(_Indexer(summarize, file.options.format, None, None))


def indexed(file: DataFile, summarize: Summarize, threads: int | None) -> Indexed:
    with _opened(file, summarize, threads) as (data, index):
        end = index.stream.seek(index.start + index.size - 8)
        size = int.from_bytes(index.stream.read(8), "little")
        end = index.stream.seek(end - size)
        summary = json.loads(index.stream.read(size))
    rows = (end - index.start) // (_ROW_WORDS * _WORD.itemsize)
    words = ArrayLayout(_WORD, (rows, _ROW_WORDS), index.start, source=index.source)
    text = StringLayout(
        rows, SizedBounds(rows, words), data.as_bytes(), is_text=True, total=data.size
    )
    return Indexed(text, summary)


def indexed_blocks(file: DataFile, summarize: Summarize, rows: int) -> Iterator[Block]:
    """All the rows again, from where the index has them. The blocks do not know their lines."""
    with _opened(file, summarize, None) as (data, index):
        index.stream.seek(index.start)
        step = max(BLOCK_BYTES * rows // max(data.size, 1), 1)
        for first in range(0, rows, step):
            stored = index.stream.read(min(step, rows - first) * _ROW_WORDS * _WORD.itemsize)
            begins, ends = SizedBounds.bounds(
                np.frombuffer(stored, _WORD).reshape(-1, _ROW_WORDS)
            ).T
            offset = int(begins[0])
            data.stream.seek(data.start + offset)
            text = data.stream.read(int(ends[-1]) - offset)
            yield Block(file.path, offset, 0, text, begins - offset, ends - offset)
