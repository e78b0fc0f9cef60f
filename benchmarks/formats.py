"""Each format that is read in place, against the same rows as .npy and against DataLoader."""

import math
import shutil
import struct
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch

import ladle
from benchmarks.effort import IS_FULL, choose, sized
from benchmarks.entrants import WORKER_COUNTS
from benchmarks.loaders import Epoch, data_loader, ladle_epochs
from benchmarks.race import Plan, best_of_each, race
from benchmarks.report import Targets, figure, table
from benchmarks.workloads import SMALL, TABULAR, Workload
from ladle._formats import npy

PLAN = Plan(rounds=choose(7, 15), turn_seconds=0.25, heat_seconds=0.5, whole_epochs=True)
BATCH_ROWS, SHARDS = 1000, sized(1000)
_OPEN = """
import resource, sys, time, h5py, pyarrow, ladle
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
began = time.perf_counter()
ds = ladle.open(sys.argv[1])
print(time.perf_counter() - began, len(ds.files), len(ds[::7]))
"""


def _hdf5(path: Path, rows: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        file["data"] = rows


def _arrow(path: Path, rows: np.ndarray) -> None:
    """Nested lists, as Hugging Face datasets stores arrays."""
    values = pa.array(rows.reshape(-1))
    for size in rows.shape[:0:-1]:
        values = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, size, np.int32), values)
    with pa.ipc.new_stream(str(path), pa.schema({"data": values.type})) as writer:
        writer.write_table(pa.table({"data": values}), BATCH_ROWS)


def _megatron(path: Path, rows: np.ndarray) -> None:
    count, length = len(rows), rows[0].size
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 1 if rows.dtype == "u1" else 7, count, 0)
    lengths, pointers = np.full(count, length, "<i4"), np.arange(count) * rows[0].nbytes
    path.write_bytes(header + lengths.tobytes() + pointers.tobytes())
    rows.tofile(path.with_suffix(".bin"))


def _llmc(path: Path, rows: np.ndarray) -> None:
    header = struct.pack("<3i", 20240520, 1, rows.nbytes // 2).ljust(1024, b"\0")
    path.write_bytes(header + rows.tobytes())


def _idx(path: Path, rows: np.ndarray) -> None:
    header = struct.pack(
        f">2xBB{rows.ndim}I", 8 if rows.dtype == "u1" else 13, rows.ndim, *rows.shape
    )
    path.write_bytes(header + rows.astype(rows.dtype.newbyteorder(">")).tobytes())


def _tar(path: Path, rows: np.ndarray) -> None:
    header = npy.header(rows.dtype, rows.shape[1:])
    with path.open("wb") as out:
        for number, row in enumerate(rows):
            (info := tarfile.TarInfo(f"{number}.npy")).size = len(header) + row.nbytes
            out.write(info.tobuf() + header + row.tobytes() + bytes(-info.size % 512))
        out.write(bytes(1024))


FORMATS: dict[str, tuple[str, Callable[[Path, np.ndarray], object]]] = {
    ".npy": (".npy", np.save),
    "safetensors": (
        ".safetensors",
        lambda path, rows: safetensors.numpy.save_file({"data": rows}, path),
    ),
    "torch.save": (".pt", lambda path, rows: torch.save(torch.from_numpy(rows), path)),
    "HDF5": (".h5", _hdf5),
    "Arrow": (".arrow", _arrow),
    "Megatron": (".idx", _megatron),
    "llm.c": (".bin", _llmc),
    "MNIST idx": ("-idx2-ubyte", _idx),
    "tar": (".tar", _tar),
}


def write(name: str, shards: Iterable[np.ndarray], root: Path) -> Path:
    (folder := root / name.strip(".")).mkdir()
    suffix, save = FORMATS[name]
    for number, rows in enumerate(shards):
        save(folder / f"{number:05}{suffix}", rows)
    return folder


def with_ladle(name: str, workload: Workload, folder: Path) -> Epoch:
    ds = ladle.open(folder, fields={"data": "npy" if name == "tar" else "data"})
    if name == "llm.c":  # a row is a token, so a window of them stands for the workload's row
        ds = ds.windows(workload.row_bytes // 2)
    return ladle_epochs(ds, workload.batch_size)


class _H5Shard(torch.utils.data.Dataset):
    """It opens its file once in each worker."""

    def __init__(self, path: Path) -> None:
        with h5py.File(path) as file:
            self.path, self.rows, self.dataset = path, len(file["data"]), None

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> dict:
        if self.dataset is None:
            self.dataset = h5py.File(self.path)["data"]
        return {"data": self.dataset[row]}


def _over_h5py(workload: Workload, folder: Path, workers: int) -> Epoch:
    shards = [_H5Shard(path) for path in sorted(folder.iterdir())]
    return data_loader(torch.utils.data.ConcatDataset(shards), workload.batch_size, workers)


def _over_datasets(workload: Workload, folder: Path, workers: int) -> Epoch:
    import datasets

    dtype, shape = workload.fields["data"]
    streams = [pa.ipc.open_stream(pa.memory_map(str(path))) for path in sorted(folder.iterdir())]
    values = pa.chunked_array(batch["data"] for stream in streams for batch in stream)
    if len(shape) > 1:  # its fastest type for such rows
        values = datasets.Array3D(shape, dtype)().wrap_array(values)
    whole = datasets.Dataset(pa.table({"data": values}), fingerprint="rows")
    return data_loader(
        whole.with_format("torch", dtype=getattr(torch, dtype)), workload.batch_size, workers
    )


def check(workload: Workload, batch: dict) -> np.ndarray:
    dtype, shape = workload.fields["data"]
    return workload.check({"data": np.asarray(batch["data"]).view(dtype).reshape(-1, *shape)})


def _rates(workload: Workload, names: list[str], root: Path) -> dict[str, float]:
    """Of these formats, of .npy, and in a full run of a DataLoader over two of them."""
    paths = sorted(workload.write(root).iterdir())
    folders = {name: write(name, map(np.load, paths), root) for name in names}
    builds = {
        name: partial(with_ladle, name, workload, folder)
        for name, folder in {".npy": workload.folder(root), **folders}.items()
    }
    for name, build in {"HDF5": _over_h5py, "Arrow": _over_datasets}.items():
        if IS_FULL and name in names:
            for workers in WORKER_COUNTS:
                setting = f"DataLoader over {name}/{workers}"
                builds[setting] = partial(build, workload, folders[name], workers)
    results = best_of_each(race(builds, partial(check, workload), workload.rows, PLAN))
    for folder in folders.values():
        shutil.rmtree(folder)
    return {name: result.rate for name, result in results.items()}


def _compare(workload: Workload, names: list[str], root: Path, targets: Targets) -> None:
    rates = _rates(workload, names, root)
    for name in names:
        targets.at_least(f"{workload.name}: {name} over .npy", rates[name] / rates[".npy"], 0.85)
        if (rival := f"DataLoader over {name}") in rates:
            targets.at_least(f"{workload.name}: ladle over {rival}", rates[name] / rates[rival], 20)
    rows = [[name, figure(rate / 1e3)] for name, rate in rates.items()]
    table(f"Formats, {workload.name}", ["", "k rows/s"], rows)


def _open_seconds(folder: Path) -> float:
    printed = subprocess.check_output([sys.executable, "-c", _OPEN, folder], text=True).split()
    if int(printed[1]) != SHARDS:
        raise AssertionError(f"{folder} gave {printed[1]} files")
    return float(printed[0])


def _opening(root: Path, targets: Targets) -> None:
    shard = TABULAR.contents(np.arange(math.ceil(2.5 * BATCH_ROWS)))["data"]
    for name in FORMATS:
        folder = write(name, [shard[:25] if name == "tar" else shard] * SHARDS, root)
        what = f"opening {SHARDS:,} {name} shards"
        if name == "tar":
            print(f"\nIndexing {SHARDS:,} tar shards took {_open_seconds(folder):.2f} s.")
        targets.under(what, _open_seconds(folder), 2, " s")
        shutil.rmtree(folder)


def run(root: Path, targets: Targets) -> None:
    # In two groups, since each format is another copy of the data in memory.
    for names in (
        ["safetensors", "torch.save", "HDF5", "Arrow"],
        ["Megatron", "llm.c", "MNIST idx"],
    ):
        for workload in choose([SMALL], [TABULAR, SMALL]):
            _compare(workload, names, root, targets)
    _compare(SMALL, ["tar"], root, targets)
    if IS_FULL:
        # A tar takes 1 KiB for each tabular row, so it has a tenth of them.
        _compare(replace(TABULAR, rows=TABULAR.rows // 10), ["tar"], root, targets)
        _opening(root, targets)
