"""ladle against the fastest other way to get shuffled batches from each format's files in place."""

import json
import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import ladle.torch
from benchmarks import compressed, formats
from benchmarks import format_readers as readers
from benchmarks.entrants import WORKER_COUNTS
from benchmarks.loaders import Epoch
from benchmarks.race import Build, Plan, Result, best_of_each, race
from benchmarks.report import Targets, figure, machine, table
from benchmarks.workloads import SMALL, Workload

PLAN = Plan(rounds=9, turn_seconds=0.25, heat_seconds=0.25, whole_epochs=True, start_method="fork")
CHUNK_PLAN = replace(PLAN, rounds=compressed.ROUNDS)
COMPRESSIBLE = replace(compressed.WORKLOADS[1], rows=SMALL.rows)


def _settings(build: Callable, *arguments: object, options: str = "threads workers") -> dict:
    inline = partial(build, *arguments)
    return {"inline": inline} | {
        f"{count} {option}": partial(inline, **{option: count})
        for option in options.split()
        for count in WORKER_COUNTS[1:]
    }


def _by_row(reader: Callable, *arguments: object) -> dict:
    return _settings(readers.shuffled_rows, partial(reader, *arguments))


def _mapped(rows_of: Callable, *arguments: object) -> dict:
    return _by_row(readers.joining_reader, partial(rows_of, *arguments))


def _by_chunk(decoder: Callable, options: str = "threads") -> dict:
    return _settings(readers.shuffled_chunks, decoder, options=options)


# For each format, its rivals, and for each of those its settings.
UNCOMPRESSED = {
    "safetensors": {
        "safe_open + index_select": _by_row(readers.selecting_reader, readers.safetensors_tensor),
        "safe_open + row views": _mapped(readers.tensor_rows, readers.safetensors_tensor),
    },
    "torch.save": {
        "torch.load + index_select": _by_row(readers.selecting_reader, readers.saved_tensor),
        "torch.load + row views": _mapped(readers.tensor_rows, readers.saved_tensor),
    },
    "HDF5": {
        "h5py": _by_row(readers.h5py_reader),
        "h5py + row views": _mapped(readers.hdf5_rows),
    },
    "Arrow": {
        "HF datasets": _by_row(readers.datasets_reader),
        "pyarrow take": _by_row(readers.pyarrow_reader),
        "pyarrow + row views": _mapped(readers.arrow_rows),
    },
    "Megatron": {"mmap + row views": _mapped(readers.megatron_rows)},
    "tar": {
        "webdataset": _settings(readers.streamed_shards, options="workers"),
        "tarfile + row views": _mapped(readers.tar_rows, SMALL.row_bytes),
    },
}
COMPRESSED = {
    "HDF5, gzip": {
        "h5py": _by_chunk(readers.h5py_decoder, "workers"),
        "h5py + libdeflate": _by_chunk(readers.libdeflate_decoder),
    },
    "Zarr 3, zstd, sharded": {
        "zarr-python": _by_chunk(readers.zarr_decoder),
        "zarrs": _by_chunk(readers.zarrs_decoder),
        "TensorStore": _by_chunk(readers.tensorstore_decoder),
        "mmap + zstd": _by_chunk(readers.zstd_decoder),
    },
    "Parquet, zstd": {"pyarrow": _by_chunk(readers.parquet_decoder)},
}


def _race(
    ours: Build, theirs: dict[str, dict], workload: Workload, plan: Plan, *arguments: object
) -> dict[str, Result]:
    """Every setting of every rival runs in the heats, and the fastest of all goes on."""
    builds = {"ladle": ours} | {
        f"rival/{name}: {setting}": partial(build, workload, *arguments)
        for name, settings in theirs.items()
        for setting, build in settings.items()
    }
    return best_of_each(race(builds, partial(formats.check, workload), workload.rows, plan))


def _uncompressed(name: str, workload: Workload, root: Path) -> dict[str, Result]:
    folder = formats.write(name, map(np.load, sorted(workload.write(root).iterdir())), root)
    for path in folder.glob("*.tar"):  # scanned once, for all the forked settings
        readers.tar_ends(path)
    ours = partial(formats.with_ladle, name, workload, folder)
    results = _race(ours, UNCOMPRESSED[name], workload, PLAN, folder)
    shutil.rmtree(folder)
    return results


def _block_loader(workload: Workload, path: Path) -> ladle.torch.Loader:
    return ladle.torch.Loader(ladle.open(path), workload.batch_size, shuffle="block")


def _block_epochs(workload: Workload, path: Path) -> Epoch:
    loader = _block_loader(workload, path)

    def epoch() -> ladle.torch.Loader:
        loader.set_epoch(loader.epoch + 1)
        return loader

    return epoch


def _compressed(name: str, workload: Workload, root: Path) -> dict[str, Result]:
    (folder := root / "chunks").mkdir()
    kind = compressed.KINDS[name]
    kind.write(path := folder / "rows", workload)
    sizes = kind.open(path).chunks[0], _block_loader(workload, path).state_dict()["window_size"]
    ours = partial(_block_epochs, workload, path)
    # Batches come in a burst from each window, so only whole epochs give a true rate.
    with mock.patch("benchmarks.race._SHORT_EPOCH_SECONDS", math.inf):
        results = _race(ours, COMPRESSED[name], workload, CHUNK_PLAN, path, *sizes)
    shutil.rmtree(folder)
    return results


def _print(raced: dict[str, dict[str, Result]]) -> None:
    heats, best = [], []
    for name, results in raced.items():
        ours, theirs = results["ladle"], results["rival"]
        heats += [[f"{name}: {one}", figure(rate / 1e3)] for one, rate in theirs.heats.items()]
        rates = figure(ours.rate / 1e3), figure(theirs.rate / 1e3)
        best.append([name, *rates, theirs.setting, f"{ours.rate / theirs.rate:.2f}x"])
    table("Every rival's heats", ["", "k rows/s"], heats)
    table(f"{SMALL.name}, k rows/s", ["", "ladle", "best rival", "which is", "ladle is"], best)


def _save(raced: dict[str, dict[str, Result]], out: Path) -> None:
    figures = {
        name: {"shuffles_globally": name in UNCOMPRESSED}
        | {who: asdict(one) | {"rows_a_second": one.rate} for who, one in results.items()}
        for name, results in raced.items()
    }
    record = {"machine": machine(), "workload": SMALL.name, "formats": figures}
    out.mkdir(parents=True, exist_ok=True)
    (out / "format_rivals.json").write_text(json.dumps(record, indent=1) + "\n")


def run(root: Path, targets: Targets, out: Path) -> None:
    raced = {}
    for name in UNCOMPRESSED | COMPRESSED:
        if name in COMPRESSED:
            raced[name] = _compressed(name, COMPRESSIBLE, root)
        else:
            raced[name] = _uncompressed(name, SMALL, root)
        ratio = raced[name]["ladle"].rate / raced[name]["rival"].rate
        targets.ratio(f"{name}: over the fastest rival", ratio)
        _save(raced, out)
    _print(raced)
