"""LitData, with each row as one item of bytes, which it reads faster than arrays or tokens.

It shuffles chunks, blocks of 256 rows inside a chunk, and rows inside a block: not all rows
against one another.
"""

import io
import os
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import litdata
import numpy as np

from benchmarks.conversion import converted_once
from benchmarks.loaders import Epoch, finished
from benchmarks.rows import Arrays
from benchmarks.workloads import Workload

_ROWS_AN_INPUT = 500
_LARGE_ROW_BYTES = 2**16


def _record(workload: Workload) -> np.dtype:
    return np.dtype([(name, *field) for name, field in workload.fields.items()])


@converted_once
def convert(workload: Workload, shards: list[Arrays], scratch: Path) -> None:
    def items(place: tuple[int, int]) -> Iterator[bytes]:
        shard, first = place
        fields = [shards[shard][name][first : first + _ROWS_AN_INPUT] for name in workload.fields]
        yield from map(b"".join, zip(*fields, strict=True))

    lengths = [len(next(iter(shard.values()))) for shard in shards]
    places = [
        (n, first) for n, rows in enumerate(lengths) for first in range(0, rows, _ROWS_AN_INPUT)
    ]
    # It empties both of these, which are otherwise in the system's folder for temporary files.
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(scratch / "cache")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(scratch / "downloads")
    with redirect_stdout(io.StringIO()):
        litdata.optimize(
            items,
            places,
            output_dir=str(scratch / "chunks"),
            chunk_bytes="64MB",
            num_workers=len(os.sched_getaffinity(0)),
            start_method="fork",
            verbose=False,
        )


def _collate(workload: Workload, rows: list[bytes]) -> dict:
    record = _record(workload)
    if workload.normalise:
        return finished(workload, {"data": [np.frombuffer(row, record)["data"][0] for row in rows]})
    records = np.frombuffer(bytearray().join(rows), record)
    return finished(workload, {name: np.ascontiguousarray(records[name]) for name in record.names})


def epochs(workload: Workload, folder: Path, scratch: Path, workers: int) -> Epoch:
    convert(workload, folder, scratch)
    if workers:  # else they share chunks, and read a shared one whole for each block of rows
        os.environ["LITDATA_POSIX_FAST"] = "1"
    # Decoding many rows at once is twice as fast for small ones, and a third as fast for large.
    together = 0 if workload.row_bytes > _LARGE_ROW_BYTES else "auto"
    loader = litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(scratch / "chunks"), shuffle=True, batch_decode=together),
        batch_size=workload.batch_size,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=partial(_collate, workload),
    )
    return lambda: loader
