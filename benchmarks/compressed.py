"""A block-shuffled epoch over compressed chunks, against each library's own sequential read."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import zarr

import ladle
from benchmarks.limits import anonymous_bytes
from benchmarks.report import Targets, figure, table
from benchmarks.scale import in_fresh_process
from benchmarks.workloads import SMALL, TABULAR, Workload

# 1 GB each. No row repeats within a chunk, and the values are whole numbers below 32.
WORKLOADS = [
    replace(TABULAR, rows=4_000_000, patterns=65_537, levels=32),
    replace(SMALL, rows=333_000, patterns=8191, levels=32),
]
CHUNK_BYTES, ROUNDS, SECONDS = 2**20, 3, 3.0


def _chunk_rows(workload: Workload) -> int:
    return CHUNK_BYTES // workload.row_bytes


def _fill(array: Any, workload: Workload, step: int) -> None:
    for first in range(0, workload.rows, step):
        numbers = np.arange(first, min(first + step, workload.rows))
        array[first : first + step] = workload.contents(numbers)["data"]


def _write_hdf5(path: Path, workload: Workload, is_automatic: bool = False) -> None:
    dtype, shape = workload.fields["data"]
    chunks = is_automatic or (_chunk_rows(workload), *shape)
    with h5py.File(path, "w") as file:
        array = file.create_dataset(
            "data", (workload.rows, *shape), dtype, chunks=chunks, compression="gzip"
        )
        _fill(array, workload, array.chunks[0])


def _write_zarr(path: Path, workload: Workload) -> None:
    (dtype, shape), rows = workload.fields["data"], _chunk_rows(workload)
    sizes = {"chunks": (rows, *shape), "shards": (64 * rows, *shape)}
    _fill(
        zarr.create_array(path, shape=(workload.rows, *shape), dtype=dtype, **sizes),
        workload,
        64 * rows,
    )


def _write_parquet(path: Path, workload: Workload) -> None:
    (dtype, shape), step = workload.fields["data"], _chunk_rows(workload)
    schema = pa.schema({"data": pa.list_(pa.from_numpy_dtype(dtype), int(np.prod(shape)))})
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for first in range(0, workload.rows, step):
            rows = workload.contents(np.arange(first, min(first + step, workload.rows)))["data"]
            lists = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows[0].size)
            writer.write_table(pa.table([lists], schema=schema))


class _Parquet:
    """Takes a row or a slice of whole row groups, as h5py and zarr do."""

    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path, memory_map=True)
        self.chunks = (self._file.metadata.row_group(0).num_rows,)

    def __getitem__(self, key: int | slice) -> np.ndarray:
        if not isinstance(key, slice):
            return self[key : key + 1][key % self.chunks[0]].copy()
        groups = range(self._file.num_row_groups)[
            key.start // self.chunks[0] : -(-key.stop // self.chunks[0])
        ]
        lists = self._file.read_row_groups(groups)["data"].combine_chunks()
        return lists.flatten().to_numpy().reshape(len(lists), -1)


def _open_hdf5(path: Path) -> Any:
    return h5py.File(path)["data"]


class Kind(NamedTuple):
    write: Callable[[Path, Workload], None]
    open: Callable[[Path], Any]
    target: float


KINDS = {
    "HDF5, gzip": Kind(_write_hdf5, _open_hdf5, 2),
    "HDF5, gzip, automatic chunks": Kind(partial(_write_hdf5, is_automatic=True), _open_hdf5, 1),
    "Zarr 3, zstd, sharded": Kind(_write_zarr, partial(zarr.open_array, mode="r"), 1.2),
    "Parquet, zstd": Kind(_write_parquet, _Parquet, 0.6),
}


def _in_sequence(name: str, path: Path, workload: Workload, chunks: int) -> Iterator[np.ndarray]:
    array = KINDS[name].open(path)
    step = chunks * array.chunks[0]
    return (array[first : first + step] for first in range(0, workload.rows, step))


class _Rows(torch.utils.data.Dataset):
    def __init__(self, name: str, path: Path, rows: int) -> None:
        self._name, self._path, self._rows, self._array = name, path, rows, None

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> np.ndarray:
        if self._array is None:
            self._array = KINDS[self._name].open(self._path)
        return self._array[row]


def _by_row(name: str, path: Path, workload: Workload, workers: int) -> Iterator[np.ndarray]:
    """In batches of 8, so that there are several in the time allowed."""
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    return iter(torch.utils.data.DataLoader(_Rows(name, path, workload.rows), 8, True, **options))


def _with_ladle(name: str, path: Path, workload: Workload, copies: int = 1) -> Iterator[np.ndarray]:
    loader = ladle.Loader(ladle.open([path] * copies), workload.batch_size, shuffle="block")
    return (batch["data"] for batch in loader)


def _run(read: Callable, name: str, path: Path, workload: Workload) -> tuple[float, int]:
    """Rows per second, from before the file is opened, and the growth of private memory."""
    before, began, rows, peak, kept = anonymous_bytes(), time.perf_counter(), 0, 0, []
    is_sampled = getattr(read, "func", None) is _by_row
    batches = read(name, path, workload)
    if is_sampled:
        next(batches)
        began = time.perf_counter()
    for step, batch in enumerate(batches):
        rows += len(batch)
        if step % 64 == 0:
            peak = max(peak, anonymous_bytes() - before)
            kept.append(np.array(np.asarray(batch[:4])))
        if is_sampled and time.perf_counter() - began > SECONDS:
            break
    seconds = time.perf_counter() - began
    if rows % workload.rows and not is_sampled:
        raise AssertionError(f"{name} gave {rows:,} rows")
    workload.check({"data": np.concatenate(kept).reshape(-1, *workload.fields["data"][1])})
    return rows / seconds, peak


def _twice(*arguments: Any) -> tuple[float, float]:
    """The rates of two epochs. Memory that the process has never touched slows the first."""
    return _run(*arguments)[0], _run(*arguments)[0]


def _memory(name: str, path: Path, workload: Workload, targets: Targets) -> list[str]:
    state = ladle.Loader(ladle.open([path] * 10), 1, shuffle="block").state_dict()
    window = state["window_size"] * workload.row_bytes
    peaks = [
        in_fresh_process(_run, partial(_with_ladle, copies=copies), name, path, workload)[1]
        for copies in (1, 10)
    ]
    targets.under(f"{name}: memory beyond two windows", (max(peaks) - 2 * window) / 1e6, 100, " MB")
    return [name, *(f"{size / 1e6:,.0f}" for size in (2 * window, *peaks))]


def run(root: Path, targets: Targets) -> None:
    rates, memory = [], []
    for (name, kind), workload in itertools.product(KINDS.items(), WORKLOADS):
        (folder := root / "data").mkdir()
        kind.write(path := folder / "rows", workload)
        readers = [_with_ladle, *(partial(_in_sequence, chunks=n) for n in (1, 16))]
        turns = [
            [in_fresh_process(_twice, one, name, path, workload) for one in readers]
            for _ in range(ROUNDS)
        ]
        (ours_first, *theirs_first), (ours, *theirs) = np.median(turns, axis=0).T
        by_row = max(
            in_fresh_process(_run, partial(_by_row, workers=n), name, path, workload)[0]
            for n in (0, 2)
        )
        ratio = ours / max(theirs)
        targets.at_least(f"{name}, {workload.name}: over a sequential read", ratio, kind.target)
        figures = ours / 1e3, max(theirs) / 1e3, ratio, ours_first / max(theirs_first), by_row / 1e3
        rates.append([f"{name}, {workload.name}", *map(figure, figures)])
        if workload is WORKLOADS[0] and "automatic" not in name:
            memory.append(_memory(name, path, workload, targets))
        shutil.rmtree(folder)
    header = ["", "ladle", "in sequence", "ratio", "in a first epoch", "DataLoader by row"]
    table("Compressed chunks, k rows/s", header, rates)
    table("Private memory, MB", ["", "two windows", "1 GB", "10 GB"], memory)
