"""Reads the workloads' files by hand. NumPy only, so that a rival's workers need not load torch."""

import collections
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import MEAN, STD, Workload

Arrays = dict[str, np.ndarray]

SCALE = (1 / (255 * np.array(STD))).astype(np.float32).reshape(3, 1, 1)
SHIFT = (-np.array(MEAN) / STD).astype(np.float32).reshape(3, 1, 1)


def normalised(pixels: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    out = np.multiply(pixels, SCALE, out=out)
    out += SHIFT
    return out


def extract_archive(folder: Path, scratch: Path) -> None:
    if (archive := folder / "train.npz").exists() and not any(scratch.glob("*.npy")):
        zipfile.ZipFile(archive).extractall(scratch)


def mapped_shards(folder: Path, scratch: Path) -> list[Arrays]:
    """Each file's fields as plain arrays over memmaps. An archive has to be extracted for that."""
    if (folder / "train.npz").exists():
        extract_archive(folder, scratch)
        shards = [{path.stem: path for path in scratch.glob("*.npy")}]
    else:
        shards = [{"data": path} for path in sorted(folder.glob("*.npy"))]
    return [{k: np.asarray(np.load(v, mmap_mode="r")) for k, v in one.items()} for one in shards]


def array_reader(workload: Workload, folder: Path, scratch: Path) -> Callable[[np.ndarray], Arrays]:
    shards = mapped_shards(folder, scratch)
    columns = {name: [shard[name] for shard in shards] for name in shards[0]}
    starts = np.cumsum([0, *map(len, next(iter(columns.values())))])

    def read(index: np.ndarray) -> Arrays:
        files = np.searchsorted(starts, index, "right") - 1
        places = list(enumerate(zip(files.tolist(), (index - starts[files]).tolist(), strict=True)))
        batch = {}
        for name, arrays in columns.items():
            dtype = np.float32 if workload.normalise else arrays[0].dtype
            out = np.empty((len(index), *arrays[0].shape[1:]), dtype)
            if workload.normalise:
                for slot, (file, row) in places:
                    normalised(arrays[file][row], out[slot])
            else:
                for slot, (file, row) in places:
                    out[slot] = arrays[file][row]
            batch[name] = out
        return batch

    return read


def taking_reader(
    workload: Workload, folder: Path, scratch: Path
) -> Callable[[np.ndarray], Arrays]:
    """One `take` for each file, which also releases the GIL. Rows come grouped by file."""
    shards = mapped_shards(folder, scratch)
    starts = np.cumsum([0, *(len(next(iter(shard.values()))) for shard in shards)])

    def read(index: np.ndarray) -> Arrays:
        index = np.sort(index)
        cuts = np.searchsorted(index, starts)
        within, cuts = index - np.repeat(starts[:-1], np.diff(cuts)), cuts.tolist()
        parts = [
            (one, slice(a, b)) for one, a, b in zip(shards, cuts, cuts[1:], strict=False) if a < b
        ]
        batch = {}
        for name, values in shards[0].items():
            out = batch[name] = np.empty((len(index), *values.shape[1:]), values.dtype)
            for shard, part in parts:  # with the default mode, take would fill a buffer first
                shard[name].take(within[part], 0, out[part], "clip")
        return {"data": normalised_rows(batch["data"])} if workload.normalise else batch

    return read


def normalised_rows(rows: Sequence) -> np.ndarray:
    """A row at a time stays in the cache, and NumPy asks for huge pages where torch does not."""
    out = np.empty((len(rows), *rows[0].shape), np.float32)
    for row, into in zip(rows, out, strict=True):
        normalised(np.asarray(row), into)
    return out


def read_ahead(read: Callable[[Any], Any], tasks: Iterable, threads: int) -> Iterator:
    """`map`, with two tasks a thread in the making."""
    pending: collections.deque[Future] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for task in tasks:
            pending.append(pool.submit(read, task))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


READERS = {"row loop": array_reader, "take": taking_reader}
