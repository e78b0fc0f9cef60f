"""Chunked HDF5 datasets. h5py lists the chunks, and they are decoded outside its global lock."""

import math
from array import array
from typing import Any

import numpy as np

from ladle._arrays import Index
from ladle._errors import DataError, needs_extra
from ladle._fork import ForkSafeLock
from ladle._formats import codecs
from ladle._formats.layouts import (
    ChunkedLayout,
    Decoded,
    Decoder,
    LibraryLayout,
    StoredFiles,
    Target,
)
from ladle._formats.tiles import Grid, StoredTile, TileDecoder

_FILTERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 307: "bz2", 32000: "lzf", 32001: "blosc"}
_FILTERS |= {32004: "lz4 for HDF5", 32015: "zstd"}


def chunked_layout(
    place: str, dataset: Any, library: LibraryLayout, is_plain_type: bool
) -> ChunkedLayout:
    import h5py

    properties = dataset.id.get_create_plist()
    filters = list(map(properties.get_filter, range(properties.get_nfilters())))
    steps = [(_FILTERS.get(code, ""), values[0] if values else 1) for code, _, values, _ in filters]
    grid = Grid(library.dtype, library.shape, (*dataset.chunks, *dataset.dtype.shape))
    decoder: Decoder = _ByLibrary(grid, library)
    can_list = hasattr(dataset.id, "chunk_iter") and not dataset.dtype.shape  # since HDF5 1.12.3
    if is_plain_type and can_list and codecs.are_known(steps):
        with needs_extra("hdf5", f"Reading {place.rstrip(',')}"):
            import imagecodecs  # noqa: F401
        decoder = _ByLadle(grid, np.asarray(dataset.fillvalue, grid.dtype), steps, library)
    else:
        for code, *_, label in filters:
            _require_filter(h5py, place, code, label.decode("latin-1"))
    return grid.layout(place, decoder, source=library.source)


def _require_filter(h5py: Any, place: str, code: int, label: str) -> None:
    if not h5py.h5z.filter_avail(code):
        _load_plugins()
    if not h5py.h5z.filter_avail(code):
        raise DataError(
            f"{place} needs the HDF5 filter {code} ({label:.40}), which neither h5py nor "
            "hdf5plugin has. Add its plug-in to HDF5_PLUGIN_PATH, or write the file again."
        )


def _load_plugins() -> None:
    with needs_extra("hdf5", "Reading an HDF5 filter that is a plug-in"):
        import hdf5plugin  # noqa: F401  (which registers its filters)


class _ByLibrary(Decoder):
    def __init__(self, grid: Grid, library: LibraryLayout) -> None:
        self._grid, self._open = grid, library.open

    def decode(self, chunks: range, files: StoredFiles, target: Target) -> Decoded:
        _load_plugins()  # this may be another process
        with self._open(files.stream()) as dataset:
            return Decoded(np.asarray(dataset[self._grid.rows_of(chunks)], target.dtype))


class _ByLadle(TileDecoder):
    def __init__(
        self, grid: Grid, fill: Any, steps: list[codecs.Codec], library: LibraryLayout
    ) -> None:
        super().__init__(grid, fill)
        self._steps, self._open = steps, library.open
        self._lock = ForkSafeLock()
        self._table: tuple[Index, Index] | None = None

    def locate(self, chunks: range, files: StoredFiles) -> list[StoredTile]:
        with self._lock:
            numbers, table = self._table = self._table or self._list_tiles(files)
        per_chunk = math.prod(self.grid.counts[1:])
        first, found = chunks.start * per_chunk, list[StoredTile]([None]) * len(chunks) * per_chunk
        inside = slice(*np.searchsorted(numbers, [first, first + len(found)]))
        for number, (offset, size, skipped) in zip(
            numbers[inside].tolist(), table[inside].tolist(), strict=True
        ):
            # A filter that failed on a tile, as lzf does on noise, was left out for it.
            steps = [one for bit, one in enumerate(self._steps) if not skipped >> bit & 1]
            found[number - first] = ("", offset, size), steps
        return found

    def _list_tiles(self, files: StoredFiles) -> tuple[Index, Index]:
        """On first use, since a file may have large datasets that nobody asks for."""
        found, grid = array("q"), self.grid
        with self._open(files.stream()) as dataset:
            dataset.id.chunk_iter(
                lambda one: found.extend(
                    (one.byte_offset, one.size, one.filter_mask, *one.chunk_offset)
                )
            )
        table = np.array(found, np.int64).reshape(-1, 3 + len(grid.shape))
        table = table[(table[:, 3:] < grid.shape).all(axis=1)]  # it may have been made smaller
        numbers = np.ravel_multi_index(tuple((table[:, 3:] // grid.tile).T), grid.counts)
        order = np.argsort(numbers)
        return numbers[order], table[order, :3]
