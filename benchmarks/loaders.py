"""ladle and its rivals, each written the way that is fastest for it."""

import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

import ladle.torch
from benchmarks.workloads import MEAN, STD, Workload

Epoch = Callable[[], Iterable[dict]]

SCALE = (1 / (255 * np.array(STD))).astype(np.float32).reshape(3, 1, 1)
SHIFT = (-np.array(MEAN) / STD).astype(np.float32).reshape(3, 1, 1)


def normalised(pixels: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    out = np.multiply(pixels, SCALE, out=out)
    out += SHIFT
    return out


def normalise_tensor(batch: dict) -> dict:
    scaled = batch["data"].float().mul_(torch.from_numpy(SCALE))
    return {"data": scaled.add_(torch.from_numpy(SHIFT))}


def mapped_shards(folder: Path, scratch: Path) -> list[dict[str, np.ndarray]]:
    """Each file's fields as plain arrays over memmaps. An archive has to be extracted for that."""
    if (archive := folder / "train.npz").exists():
        zipfile.ZipFile(archive).extractall(scratch)
        shards = [{path.stem: path for path in scratch.glob("*.npy")}]
    else:
        shards = [{"data": path} for path in sorted(folder.glob("*.npy"))]
    return [{k: np.asarray(np.load(v, mmap_mode="r")) for k, v in one.items()} for one in shards]


def ladle_epochs(dataset: ladle.Dataset, batch_size: int, **options: object) -> Epoch:
    loader = ladle.torch.Loader(dataset, batch_size, shuffle=True, **options)

    def epoch() -> Iterable[dict]:
        loader.set_epoch(loader.epoch + 1)
        return loader

    return epoch


def with_ladle(workload: Workload, folder: Path, scratch: Path) -> Epoch:
    transform = ladle.transforms.Normalize(MEAN, STD) if workload.normalise else None
    return ladle_epochs(ladle.open(folder), workload.batch_size, transform=transform)


class _Shard(torch.utils.data.Dataset):
    def __init__(self, fields: dict[str, np.ndarray], normalise: bool) -> None:
        self.fields, self.normalise = fields, normalise

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def __getitem__(self, row: int) -> dict:
        if self.normalise:
            return {"data": torch.from_numpy(normalised(self.fields["data"][row]))}
        return {k: torch.from_numpy(np.array(values[row])) for k, values in self.fields.items()}


def data_loader(dataset: torch.utils.data.Dataset, batch_size: int, workers: int) -> Epoch:
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: loader


def usual_recipe(workload: Workload, folder: Path, scratch: Path, workers: int) -> Epoch:
    """A memmap Dataset a file, ConcatDataset and DataLoader."""
    shards = [_Shard(fields, workload.normalise) for fields in mapped_shards(folder, scratch)]
    return data_loader(torch.utils.data.ConcatDataset(shards), workload.batch_size, workers)


def row_reader(workload: Workload, folder: Path, scratch: Path) -> Callable[[np.ndarray], dict]:
    shards = mapped_shards(folder, scratch)
    columns = {name: [shard[name] for shard in shards] for name in shards[0]}
    starts = np.cumsum([0, *map(len, next(iter(columns.values())))])

    def read(index: np.ndarray) -> dict:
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
            batch[name] = torch.from_numpy(out)
        return batch

    return read


def shuffled_batches(workload: Workload) -> Iterable[np.ndarray]:
    order, size = np.random.default_rng().permutation(workload.rows), workload.batch_size
    return (order[first : first + size] for first in range(0, workload.rows, size))


def row_loop(workload: Workload, folder: Path, scratch: Path) -> Epoch:
    """Hand-written NumPy, with one copy a row."""
    read = row_reader(workload, folder, scratch)
    return lambda: map(read, shuffled_batches(workload))


def with_tensordict(workload: Workload, folder: Path, scratch: Path) -> Epoch:
    """Converted first. index_select on the plain tensors beats indexing the TensorDict."""
    from tensordict import MemoryMappedTensor, TensorDict

    shards = mapped_shards(folder, scratch / "extracted")
    converted = TensorDict({}, batch_size=[workload.rows])
    for name, (dtype, shape) in workload.fields.items():
        converted[name] = MemoryMappedTensor.empty(
            (workload.rows, *shape),
            dtype=getattr(torch, dtype),
            filename=scratch / f"{name}.memmap",
        )
        np.concatenate([shard[name] for shard in shards], out=converted[name].numpy())
    tensors = {name: values.as_subclass(torch.Tensor) for name, values in converted.items()}

    def read(index: np.ndarray) -> dict:
        rows = torch.from_numpy(index)
        batch = {name: values.index_select(0, rows) for name, values in tensors.items()}
        return normalise_tensor(batch) if workload.normalise else batch

    return lambda: map(read, shuffled_batches(workload))
