"""Shuffled batches from each format's files, in place, without ladle."""

import itertools
import mmap
import operator
import struct
import tarfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pyarrow as pa
import safetensors
import torch
import webdataset
import zarr
from zarr.buffer.cpu import NDBuffer

from benchmarks.compressed import KINDS
from benchmarks.loaders import Epoch, Read, indexed_epochs, shuffled_batches
from benchmarks.workloads import Workload

Rows = Callable[[Path], list]  # a file's rows, each as a view of its bytes
Decode = Callable[[slice, np.ndarray], object]  # writes a chunk's rows into an array


def _files(folder: Path) -> list[Path]:
    """A Megatron .bin is found through its index."""
    return sorted(path for path in folder.iterdir() if path.suffix != ".bin")


def _batch(workload: Workload, values: object) -> dict:
    dtype, shape = workload.fields["data"]
    return {"data": torch.from_numpy(np.frombuffer(values, dtype).reshape(-1, *shape))}


def _joined(workload: Workload, rows: list) -> dict:
    return _batch(workload, bytearray().join(rows))


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _split(values: object, count: int) -> list:
    view = memoryview(values).cast("B")
    size = len(view) // count
    return [view[at : at + size] for at in range(0, len(view), size)]


def _leaves(lists: pa.Array) -> np.ndarray:
    while pa.types.is_nested(lists.type):
        lists = lists.flatten()
    return lists.to_numpy()


def _record_batches(path: Path) -> list[pa.Array]:
    return [batch["data"] for batch in pa.ipc.open_stream(pa.memory_map(str(path)))]


def safetensors_tensor(path: Path) -> torch.Tensor:
    return safetensors.safe_open(path, "pt").get_tensor("data")  # maps the file


def saved_tensor(path: Path) -> torch.Tensor:
    return torch.load(path, mmap=True)


def tensor_rows(load: Callable[[Path], torch.Tensor], path: Path) -> list:
    return _split((values := load(path)).numpy(), len(values))


def hdf5_rows(path: Path) -> list:
    with h5py.File(path) as file:
        data = file["data"]
        return _split(_mapped(path)[data.id.get_offset() :][: data.nbytes], len(data))


def arrow_rows(path: Path) -> list:
    return [row for lists in _record_batches(path) for row in _split(_leaves(lists), len(lists))]


def megatron_rows(path: Path) -> list:
    index, tokens = _mapped(path), _mapped(path.with_suffix(".bin"))
    (count,) = struct.unpack_from("<Q", index, 18)
    starts = np.frombuffer(index, "<i8", count, 34 + 4 * count).tolist()
    return [tokens[start:end] for start, end in itertools.pairwise([*starts, len(tokens)])]


@cache
def tar_ends(path: Path) -> list[int]:
    """Where each member ends."""
    with tarfile.open(path) as archive:
        return [member.offset_data + member.size for member in archive]


def tar_rows(row_bytes: int, path: Path) -> list:
    view = _mapped(path)
    return [view[end - row_bytes : end] for end in tar_ends(path)]


def joining_reader(rows_of: Rows, workload: Workload, folder: Path) -> Read:
    """Holds a view of every row, and copies a batch's rows in one call, however many files."""
    rows = [row for path in _files(folder) for row in rows_of(path)]
    return lambda index: _joined(workload, operator.itemgetter(*index.tolist())(rows))


def _by_part(workload: Workload, parts: list, take: Callable) -> Read:
    """Sorts a batch, and calls `take(part, rows, out)` for each part that holds some of it."""
    (dtype, shape), starts = workload.fields["data"], np.cumsum([0, *map(len, parts)])

    def read(index: np.ndarray) -> dict:
        index, out = np.sort(index), np.empty((len(index), *shape), dtype)
        cuts = np.searchsorted(index, starts)
        within = index - np.repeat(starts[:-1], np.diff(cuts))
        for part, (first, end) in zip(parts, itertools.pairwise(cuts.tolist()), strict=True):
            if first < end:
                take(part, within[first:end], out[first:end])
        return _batch(workload, out)

    return read


def selecting_reader(load: Callable, workload: Workload, folder: Path) -> Read:
    def take(values: torch.Tensor, rows: np.ndarray, out: np.ndarray) -> None:
        torch.index_select(values, 0, torch.from_numpy(rows), out=torch.from_numpy(out))

    return _by_part(workload, list(map(load, _files(folder))), take)


def h5py_reader(workload: Workload, folder: Path) -> Read:
    def take(data: h5py.Dataset, rows: np.ndarray, out: np.ndarray) -> None:
        out[:] = data[rows]

    return _by_part(workload, [h5py.File(path)["data"] for path in _files(folder)], take)


def pyarrow_reader(workload: Workload, folder: Path) -> Read:
    """By record batch, since `take` on a table would join all of them on each call."""

    def take(lists: pa.Array, rows: np.ndarray, out: np.ndarray) -> None:
        out.reshape(-1)[:] = _leaves(lists.take(rows))

    return _by_part(workload, [one for p in _files(folder) for one in _record_batches(p)], take)


def datasets_reader(workload: Workload, folder: Path) -> Read:
    import datasets  # here, so that it finds its settings in the environment

    shards = [datasets.Dataset.from_file(str(path)) for path in _files(folder)]
    whole = datasets.concatenate_datasets(shards).with_format("arrow")

    def read(index: np.ndarray) -> dict:
        return _batch(workload, _leaves(whole[index]["data"].combine_chunks()).copy())

    return read


class _Shares(torch.utils.data.IterableDataset):
    """`batches(seed, share)` gives one worker's share of an epoch. All get the same seed."""

    def __init__(self, batches: Callable[[int, slice], Iterator[dict]]) -> None:
        self._batches, self._epochs = batches, itertools.count()

    def __iter__(self) -> Iterator[dict]:
        worker = torch.utils.data.get_worker_info()
        share = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        return self._batches(next(self._epochs), share)


def _in_workers(dataset: torch.utils.data.IterableDataset, workers: int) -> Epoch:
    if not workers:
        return lambda: dataset
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=workers, persistent_workers=True
    )
    return lambda: loader


def shuffled_rows(
    reader: Callable, workload: Workload, folder: Path, threads: int = 0, workers: int = 0
) -> Epoch:
    read = reader(workload, folder)

    def batches(seed: int, share: slice) -> Iterator[dict]:
        torch.manual_seed(seed)
        return map(read, list(shuffled_batches(workload))[share])

    if workers:
        return _in_workers(_Shares(batches), workers)
    return indexed_epochs(workload, read, threads)


def streamed_shards(workload: Workload, folder: Path, workers: int = 0) -> Epoch:
    """Skips each member's .npy header, which webdataset's own decoder would parse."""

    def collate(samples: list[dict]) -> dict:
        return _joined(workload, [one["npy"][-workload.row_bytes :] for one in samples])

    paths = list(map(str, _files(folder)))
    samples = webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(1000)
    return _in_workers(samples.batched(workload.batch_size, collate), workers)


def h5py_decoder(path: Path) -> Decode:
    data = h5py.File(path)["data"]
    return lambda rows, out: data.read_direct(out, rows)


def _decompress(codec: Callable, stored: object, out: np.ndarray, chunk_rows: int) -> None:
    into = out.reshape(-1).view(np.uint8)
    if len(out) == chunk_rows:
        codec(stored, out=into)
    else:  # the last chunk is stored at full size
        into[:] = np.frombuffer(codec(stored), np.uint8, len(into))


def libdeflate_decoder(path: Path) -> Decode:
    """Inflates outside h5py's global lock, and faster than its zlib."""
    data = h5py.File(path)["data"]
    corner, chunk_rows = (0,) * (data.ndim - 1), data.chunks[0]

    def decode(rows: slice, out: np.ndarray) -> None:
        _, stored = data.id.read_direct_chunk((rows.start, *corner))
        _decompress(imagecodecs.deflate_decode, stored, out, chunk_rows)

    return decode


def zstd_decoder(path: Path) -> Decode:
    """A Zarr shard ends with each chunk's offset and size, and then a checksum of 4 bytes."""
    array, chunks = zarr.open_array(path, mode="r"), []
    chunk_rows, count = array.chunks[0], array.shards[0] // array.chunks[0]
    for number in range(-(-array.shape[0] // array.shards[0])):
        shard = _mapped(path.joinpath("c", str(number), *"0" * (array.ndim - 1)))
        places = struct.iter_unpack("<QQ", shard[-4 - 16 * count : -4])
        chunks += [shard[start : start + size] for start, size in places]
    return lambda rows, out: _decompress(
        imagecodecs.zstd_decode, chunks[rows.start // chunk_rows], out, chunk_rows
    )


def zarr_decoder(path: Path) -> Decode:
    array = zarr.open_array(path, mode="r")
    return lambda rows, out: array.get_basic_selection(rows, out=NDBuffer.from_numpy_array(out))


def zarrs_decoder(path: Path) -> Decode:
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    return zarr_decoder(path)


def tensorstore_decoder(path: Path) -> Decode:
    import tensorstore  # here, since it does not survive a fork

    spec = {"driver": "zarr3", "kvstore": f"file://{path}", "recheck_cached_data": False}
    array = tensorstore.open(spec).result()
    return lambda rows, out: (
        tensorstore.array(out, copy=False, write=True).write(array[rows]).result()
    )


def parquet_decoder(path: Path) -> Decode:
    groups = KINDS["Parquet, zstd"].open(path)
    return lambda rows, out: np.copyto(out, groups[rows].reshape(out.shape))


def shuffled_chunks(
    decoder: Callable[[Path], Decode],
    workload: Workload,
    path: Path,
    chunk_rows: int,
    window_rows: int,
    threads: int = 0,
    workers: int = 0,
) -> Epoch:
    """Decodes chunks in random order into a buffer, and takes batches from it in random order.

    Threads fill a second buffer meanwhile, as ladle's do. Each worker has a buffer of its own.
    """
    (dtype, shape), size = workload.fields["data"], workload.batch_size
    buffers = [np.empty((window_rows + chunk_rows, *shape), dtype) for _ in range(2)]
    pool, local = ThreadPoolExecutor(threads or 1), threading.local()

    def decode(rows: slice, out: np.ndarray) -> None:
        if not hasattr(local, "decode"):  # a ParquetFile cannot be shared among threads
            local.decode = decoder(path)
        local.decode(rows, out)

    def fill(firsts: np.ndarray, buffer: np.ndarray) -> tuple[Iterator, np.ndarray]:
        chunks = [slice(at, min(at + chunk_rows, workload.rows)) for at in firsts.tolist()]
        *outs, rest = np.split(buffer, np.cumsum([one.stop - one.start for one in chunks]))
        return (pool.map if threads else map)(decode, chunks, outs), buffer[
            : len(buffer) - len(rest)
        ]

    def batches(seed: int, share: slice) -> Iterator[dict]:
        generator = np.random.default_rng(seed)
        firsts = generator.permutation(np.arange(0, workload.rows, chunk_rows))[share]
        windows = np.array_split(firsts, -(-len(firsts) * chunk_rows // window_rows))
        # With threads, pairwise starts the next window. Inline, nothing is decoded before `list`.
        filling = map(fill, windows, itertools.cycle(buffers if threads else buffers[:1]))
        for (decoding, rows), _ in itertools.pairwise(itertools.chain(filling, [None])):
            list(decoding)
            order = generator.permutation(len(rows))
            for first in range(0, len(rows), size):
                yield _batch(workload, rows.take(order[first : first + size], 0))

    return _in_workers(_Shares(batches), workers)
