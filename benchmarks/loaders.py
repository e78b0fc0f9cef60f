"""ladle, the hand-written loaders, and the pieces that the other rivals are driven with."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

import ladle.torch
from benchmarks.rows import READERS, Arrays, mapped_shards, normalised, normalised_rows, read_ahead
from benchmarks.workloads import MEAN, STD, Workload

Epoch = Callable[[], Iterable[dict]]
Read = Callable[[np.ndarray], dict]


def tensors(arrays: Arrays) -> dict:
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def normalise_tensor(batch: dict) -> dict:
    return {"data": torch.from_numpy(normalised_rows(batch["data"]))}


def finished(workload: Workload, arrays: Arrays) -> dict:
    return normalise_tensor(arrays) if workload.normalise else tensors(arrays)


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


def data_loader(
    dataset: torch.utils.data.Dataset, batch_size: int, workers: int, **options: object
) -> Epoch:
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        **options,
    )
    return lambda: loader


def usual_recipe(
    workload: Workload, folder: Path, scratch: Path, workers: int, **options: bool
) -> Epoch:
    """A memmap Dataset a file, ConcatDataset and DataLoader."""
    shards = [_Shard(fields, workload.normalise) for fields in mapped_shards(folder, scratch)]
    return data_loader(
        torch.utils.data.ConcatDataset(shards), workload.batch_size, workers, **options
    )


def row_reader(workload: Workload, folder: Path, scratch: Path, reader: str = "row loop") -> Read:
    read = READERS[reader](workload, folder, scratch)
    return lambda index: tensors(read(index))


def shuffled_batches(workload: Workload) -> Iterable[np.ndarray]:
    # Up to three times as fast as NumPy's permutation, which can take as long as the reading.
    order, size = np.empty(workload.rows, np.int32), workload.batch_size
    torch.randperm(workload.rows, out=torch.from_numpy(order))
    return (order[first : first + size] for first in range(0, workload.rows, size))


def indexed_epochs(workload: Workload, read: Read, threads: int = 0) -> Epoch:
    """For a store that has no loader of its own. With no threads, it is read inline."""
    if threads:
        return lambda: read_ahead(read, shuffled_batches(workload), threads)
    return lambda: map(read, shuffled_batches(workload))


def row_loop(workload: Workload, folder: Path, scratch: Path) -> Epoch:
    """Hand-written NumPy, with one copy a row."""
    return indexed_epochs(workload, row_reader(workload, folder, scratch))
