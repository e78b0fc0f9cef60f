"""Decides whether a pass reads compressed chunks from the cache, where they are decoded once."""

from ladle._columns.chunked import chunked_columns
from ladle._columns.walking import chunking_of
from ladle._dataset.table import Table
from ladle._errors import DataError, size_text
from ladle._order.chunks import ChunkSizes
from ladle._order.epoch import Shuffle
from ladle._rowmaps import is_scattered
from ladle._storage import cache

_SMALL_BYTES = 2**23  # so little stays decoded in memory


def needs_unpacking(table: Table, shuffle: Shuffle, is_weighted: bool) -> bool:
    """True if a batch would otherwise decode many chunks for a row or two of each."""
    arrays = [one for column in chunked_columns(table.columns.traits) for one in column.arrays]
    if not arrays or isinstance(shuffle, ChunkSizes):
        return False
    size = sum(one.total for one in arrays)
    chunkings = [chunking_of(column) for column in table.columns.by_name.values()]
    has_whole_chunks = all(one.starts is not None for one in chunkings if one)
    is_in_order = has_whole_chunks and not is_weighted and not is_scattered(table.rows)
    if shuffle is False and (is_in_order or size <= _SMALL_BYTES):
        return False
    if size > cache.size_limit():
        cause = "shuffle=True" if shuffle is True else "This view's rows are scattered, so it"
        advice = "Raise"
        if has_whole_chunks and not is_weighted:
            advice = 'Use shuffle="block", which needs no cache, or raise'
        raise DataError(
            f"{cause} needs the compressed chunks of {arrays[0].target.place.rstrip(',')} and the "
            f"rest decoded into the cache. That takes about {size_text(size)}, but the cache's "
            f"size limit is {size_text(cache.size_limit())}. {advice} LADLE_CACHE_MAX_GB."
        )
    return True
