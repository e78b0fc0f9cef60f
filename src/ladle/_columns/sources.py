"""What columns read from, and how a read finds what its pass has prefetched."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from ladle._arrays import PathFilter
from ladle._storage.files import FileSet
from ladle._storage.reader import Ranges, Reader


class Readers(NamedTuple):
    """Gives the Reader of each FileSet, along with whatever else a pass has prepared."""

    held: Mapping[object, Any] = {}  # a Reader by its FileSet, and DecodedRows by their column
    reads_ahead: bool = True  # False if the pass has prefetched the rows

    def __call__(self, files: FileSet) -> Reader:
        reader: Reader | None = self.held.get(files)
        return reader or (
            files.reader() if self.reads_ahead else files.reader().without_read_ahead()
        )


PLAIN_READERS = Readers()


class Source(Protocol):
    def check_unchanged(self, also: PathFilter | None) -> None: ...


# For a chunked column, the offsets and sizes count its rows.
ByteRanges = Iterable[tuple[Source, Ranges]]


class Traits(NamedTuple):
    is_slow: bool = False  # a row takes computation, not just a copy
    is_wrapped: bool = False  # reading runs the user's code, which may use the global generators
    is_random: bool = False  # and has been seen to use them
    needs_child: bool = False  # outside a loader, that code runs in a child process
    sources: tuple[Source, ...] = ()  # its file sets, chunked columns and wrapped datasets

    @classmethod
    def union(cls, each: Iterable["Traits"]) -> "Traits":
        *flags, sources = zip(*each, strict=True)
        slow, wrapped, random, needs_child = map(any, flags)
        distinct = dict.fromkeys(source for some in sources for source in some)
        return cls(slow, wrapped, random, needs_child, tuple(distinct))
