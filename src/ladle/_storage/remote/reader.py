"""The table for a dataset with remote files: ranges of objects become ranges of cached pieces."""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from ladle._arrays import Array, Index
from ladle._errors import DataError
from ladle._native import fallback, kernel
from ladle._storage import cache
from ladle._storage.local import LocalReader
from ladle._storage.ranges import Ranges, Reader, column_ranges, gather_by_ranges, merged
from ladle._storage.remote.downloads import REQUEST_BYTES, Downloads
from ladle._storage.remote.layout import Layout
from ladle._storage.remote.overflow import Overflow
from ladle._storage.remote.pieces import PieceCache
from ladle._storage.remote.store import CONNECTIONS, RemoteFile
from ladle._storage.remote.watch import Watch

_MAX_PIECES = 2**18  # in one table of them all
_MAX_ANNOUNCED = 2**16
_FIRST_ALLOWANCE = 2**30


class _OpenPieces:
    """A table of some pieces. One is only read once it is `ready`: seen to be in the cache."""

    def __init__(self, layout: Layout, numbers: Index, mmap: bool) -> None:
        self._numbers, self._has_all = numbers, len(numbers) == layout.count
        places = layout.places(numbers)
        file_versions = np.full((len(places), 4), fallback.CHECK_SIZE, np.int64)
        file_versions[:, 0] = [size + cache.TRAILER_BYTES for _, size in places]
        self.table = LocalReader([path for path, _ in places], file_versions, mmap=mmap)
        self.ready = np.zeros(len(places), bool)

    def renumbered(self, parts: Ranges) -> Ranges | None:
        """None if a piece is not here."""
        if self._has_all:
            return parts
        wanted, slots = parts[:, 0].copy(), np.empty(len(parts), np.int64)
        kernel.locate(self._numbers, wanted, slots)
        if (self._numbers.take(slots) != wanted).any():
            return None
        parts = parts.copy()
        parts[:, 0] = slots
        return parts

    def unready(self, parts: Ranges) -> Index:
        """The numbers of those pieces, of renumbered parts, that are not ready."""
        if self.ready.all():
            return self._numbers[:0]
        wanted = np.zeros_like(self.ready)
        wanted[parts[:, 0]] = True
        return self._numbers[wanted & ~self.ready]

    def mark_ready(self, numbers: Index) -> None:
        self.ready[np.searchsorted(self._numbers, numbers)] = True


class RemoteReader:
    """`local` has all `count` files but those in `remote`. `unpacked` are only watched."""

    def __init__(
        self,
        local: Reader,
        count: int,
        remote: Mapping[int, RemoteFile],
        unpacked: Sequence[RemoteFile],
        mmap: bool,
    ) -> None:
        self._local, self._mmap = local, mmap
        self._is_remote = np.zeros(count, bool)
        self._is_remote[list(remote)] = True
        self._watch = Watch([*remote.values(), *unpacked])
        kept = PieceCache()
        self._room = kept.room
        self._layout = layout = Layout(remote, count, kept)
        self._downloads, self._overflow = Downloads(layout, kept), Overflow(layout, kept)
        self._fits = layout.total * 1.01 <= kept.room and layout.count <= _MAX_PIECES
        self._open_pieces: _OpenPieces | None = None
        self._announced = np.empty(0, np.int64)  # the latest last
        self._allowance = _FIRST_ALLOWANCE  # bytes that may be downloaded before they are announced
        weakref.finalize(self, self._downloads.abandon)

    def gather(
        self, index: Index, columns: list[fallback.GatherRequest], planned: bool = False
    ) -> None:
        if not self._layout.count:
            return self._local.gather(index, columns, planned)
        if len(columns) > 1 and not planned and not self._is_all_ready():
            self._announce(self._parts(column_ranges(index, columns))[1])  # the fields at once
        gather_by_ranges(self, index, columns, planned)

    def copy(self, ranges: Ranges, out: Array, planned: bool = False) -> None:
        local, parts = self._parts(ranges)
        if len(local):
            self._local.copy(local, out, planned)
        if not len(parts):
            return
        # A piece may be evicted at any moment. That fails the copy, and never changes its bytes.
        if self._overflow.is_in_use or not any(self._copy(parts, out, planned) for _ in range(2)):
            self._overflow.copy(parts, out)
            if self._fits:  # so the trouble will pass
                self._overflow.release()

    def expect(self, ranges: Ranges, wanted: bool = True) -> bool:
        local, parts = self._parts(merged(ranges, 0))
        is_cold = bool(len(local)) and self._local.expect(local, wanted)
        if not len(parts):
            return is_cold
        if self._fits:
            open_pieces = self._shelf_of_all()
            if wanted:
                self._announce(parts, widens=True)
            ready = open_pieces.ready[parts[:, 0]]
            is_cold |= bool(ready.any()) and open_pieces.table.expect(parts[ready], wanted)
            return is_cold or not open_pieces.ready.all()
        if not wanted:
            return is_cold
        self._remember(np.unique(parts[:, 0]))
        if len(present := self._announce(parts)):  # they may be on the disk, but not in memory
            open_pieces = _OpenPieces(self._layout, present, mmap=False)
            if (there := open_pieces.renumbered(parts[np.isin(parts[:, 0], present)])) is not None:
                open_pieces.table.expect(there)
        return True

    def check_unchanged(self) -> None:
        self._downloads.drop_unawaited()  # an abandoned pass announced them
        self._overflow.release()
        self._local.check_unchanged()
        self._watch.check_unchanged()

    def _parts(self, ranges: Ranges) -> tuple[Ranges, Ranges]:
        """The ranges of local files, and those of pieces."""
        is_remote = self._is_remote.take(ranges[:, 0]) & (ranges[:, 2] > 0)
        local = ranges[:0]
        if not is_remote.all():
            local, ranges = ranges[~is_remote & (ranges[:, 2] > 0)], ranges[is_remote]
        return local, self._layout.split(ranges) if len(ranges) else ranges

    def _is_all_ready(self) -> bool:
        return self._fits and bool(self._shelf_of_all().ready.all())

    def _announce(self, parts: Ranges, widens: bool = False) -> Index:
        """Starts on the pieces that are missing. Returns those that it found in the cache."""
        numbers = self._shelf_of_all().unready(parts) if self._fits else np.unique(parts[:, 0])
        ahead = self._downloads.pending_bytes + len(numbers) * self._layout.piece_bytes
        # Any further ahead, pieces would evict one another before they were read.
        if self._overflow.is_in_use or not (self._fits or ahead <= self._room // 2):
            return numbers[:0]
        missing = self._downloads.missing(numbers)
        if widens:
            self._start_around(missing)
        self._downloads.start(missing)
        present = np.setdiff1d(numbers, missing, assume_unique=True)
        if self._fits:
            self._shelf_of_all().mark_ready(present)
        return present

    def _start_around(self, numbers: Index) -> None:
        """Long requests cost less a byte. An allowance bounds how long they keep a batch."""
        layout, downloads = self._layout, self._downloads
        size = min(max(layout.total // CONNECTIONS, layout.piece_bytes), REQUEST_BYTES)
        numbers = downloads.unrequested(numbers)
        wide = downloads.missing(downloads.unrequested(layout.widened(numbers, size)))
        self._allowance += len(numbers) * layout.piece_bytes
        if (extra := (len(wide) - len(numbers)) * layout.piece_bytes) <= self._allowance:
            self._allowance -= extra
            downloads.start(wide, size)

    def _remember(self, numbers: Index) -> None:
        most = min(self._room // self._layout.piece_bytes, _MAX_ANNOUNCED)
        self._announced = np.append(self._announced, numbers)[-max(most, 1) :]

    def _shelf_of_all(self) -> _OpenPieces:
        open_pieces = self._open_pieces
        if open_pieces is None:
            open_pieces = self._open_pieces = _OpenPieces(
                self._layout, np.arange(self._layout.count), self._mmap
            )
        return open_pieces

    def _shelved(self, parts: Ranges, planned: bool) -> tuple[_OpenPieces, Ranges] | None:
        """None if the pieces cannot all be in the cache at once."""
        open_pieces = self._shelf_of_all() if self._fits else self._open_pieces
        if open_pieces is None or (renumbered := open_pieces.renumbered(parts)) is None:
            numbers = np.unique(parts[:, 0])
            if len(numbers) * self._layout.piece_bytes > self._room * 0.9:
                return None
            if planned:  # one shelf then serves a whole window of the shuffle
                self._remember(np.setdiff1d(numbers, self._announced))
                numbers = np.union1d(numbers, self._announced)
            open_pieces = self._open_pieces = _OpenPieces(self._layout, numbers, self._mmap)
            renumbered = open_pieces.renumbered(parts)
        assert renumbered is not None
        return open_pieces, renumbered

    def _copy(self, parts: Ranges, out: Array, planned: bool) -> bool:
        if (shelved := self._shelved(parts, planned)) is None:
            return False
        open_pieces, parts = shelved
        if len(unready := open_pieces.unready(parts)):
            self._downloads.obtain(self._downloads.missing(unready))
            open_pieces.mark_ready(unready)
        try:
            open_pieces.table.copy(parts, out, planned)
        except DataError:
            self._open_pieces = None  # which also lets go of the disk space of evicted pieces
            return False
        return True
