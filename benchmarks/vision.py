"""Augmentation of arrays, and wrapped datasets, against torchvision in a DataLoader."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

import ladle
from benchmarks import torchvision_oracle
from benchmarks.loaders import Epoch, data_loader, indexed_epochs, ladle_epochs
from benchmarks.race import race
from benchmarks.report import Targets
from benchmarks.rows import mapped_shards, normalised
from benchmarks.throughput import WORKER_COUNTS, best_of_each, print_rates
from benchmarks.workloads import MEAN, SMALL, STD
from ladle.transforms import Normalize, RandomCrop, RandomFlip


def rows_and_labels(batch: dict | list) -> list[np.ndarray]:
    return [np.asarray(part) for part in (batch.values() if isinstance(batch, dict) else batch)][:2]


class Samples(torch.utils.data.Dataset):
    """The small workload, a row at a time, with the row's number as its label."""

    def __init__(self, folder: Path, style: str) -> None:
        self.rows = np.concatenate([shard["data"] for shard in mapped_shards(folder, folder)])
        self.style = style
        moves = transforms.RandomHorizontalFlip(), transforms.RandomCrop(32, padding=4)
        self.transform = {
            "PIL": transforms.Compose(
                [*moves, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
            ),
            "tensors": v2.Compose(
                [
                    v2.RandomHorizontalFlip(),
                    v2.RandomCrop(32, padding=4),
                    v2.ToDtype(torch.float32, scale=True),
                    v2.Normalize(MEAN, STD, inplace=True),
                ]
            ),
            "plain": torch.nn.Identity().forward,
        }[style]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> tuple:
        if self.style == "PIL":  # as torchvision's CIFAR10 does it
            return self.transform(Image.fromarray(self.rows[row].transpose(1, 2, 0))), row
        return self.transform(torch.from_numpy(self.rows[row])), row


def check_augmented(batch: dict | list) -> np.ndarray:
    """A few rows of each batch must be a flip and a crop of the row that their label names."""
    images, numbers = rows_and_labels(batch)
    for image, stored in zip(images, SMALL.contents(numbers[:4])["data"], strict=False):
        padded = normalised(np.pad(stored, [(0, 0), (4, 4), (4, 4)]))
        both = np.stack([padded, padded[..., ::-1]])
        windows = np.lib.stride_tricks.sliding_window_view(both, (1, 3, 32, 32))
        if np.abs(windows - image).max(axis=(-3, -2, -1)).min() > 1e-5:
            raise AssertionError("an image is no flip and crop of its row")
    return numbers


def check_plain(batch: dict | list) -> np.ndarray:
    return SMALL.check({"data": rows_and_labels(batch)[0]})


def fused(folder: Path) -> Epoch:
    dataset = ladle.open({"image": folder, "label": np.arange(SMALL.rows)})
    transform = [RandomFlip(), RandomCrop(32, padding=4), Normalize(MEAN, STD)]
    return ladle_epochs(dataset, SMALL.batch_size, transform=transform)


def per_sample(folder: Path, style: str, workers: int) -> Epoch:
    return data_loader(Samples(folder, style), SMALL.batch_size, workers)


def batched(folder: Path, threads: int) -> Epoch:
    """NumPy on whole batches. Each image is padded once beforehand, in RAM, in both directions.

    One indexing of all their windows then flips and crops a batch.
    """
    rows = np.concatenate([shard["data"] for shard in mapped_shards(folder, folder)])
    padded = np.pad(np.stack([rows, rows[..., ::-1]]), [(0, 0)] * 3 + [(4, 4)] * 2)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (32, 32), axis=(3, 4))

    def read(index: np.ndarray) -> dict:
        flips, tops, lefts = np.random.default_rng().integers(0, [2, 9, 9], (len(index), 3)).T
        images = normalised(windows[flips, index, :, tops, lefts])
        return {"image": torch.from_numpy(images), "label": torch.from_numpy(index)}

    return indexed_epochs(SMALL, read, threads)


def wrapped(folder: Path, style: str, workers: int) -> Epoch:
    dataset = ladle.wrap(Samples(folder, style), ["image", "label"])
    return ladle_epochs(dataset, SMALL.batch_size, workers=workers)


def _ratio(title: str, builds: dict[str, Callable], check: Callable, rows: int) -> float:
    """ladle's rate over that of the loader named after it."""
    results = best_of_each(race(builds, check, rows))
    print_rates(title, results)
    ours, rival, *_ = results.values()
    return ours.rate / rival.rate


def run(root: Path, targets: Targets) -> None:
    torchvision_oracle.compare(targets)

    small = SMALL.write(root)
    builds = {"ladle": partial(fused, small)} | {
        f"DataLoader/{style} {workers}": partial(per_sample, small, style, workers)
        for style in ("PIL", "tensors")
        for workers in WORKER_COUNTS
    }
    builds |= {f"batched NumPy/{n}": partial(batched, small, n) for n in WORKER_COUNTS}
    title, results = (
        "flip, crop and normalise",
        best_of_each(race(builds, check_augmented, SMALL.rows)),
    )
    print_rates(title, results)
    for rival, least in {"DataLoader": 30, "batched NumPy": 1}.items():
        targets.at_least(
            f"{title} over {rival}", results["ladle"].rate / results[rival].rate, least
        )

    for style, check in {"PIL": check_augmented, "plain": check_plain}.items():
        for workers in (0, 2):
            builds = {
                "ladle": partial(wrapped, small, style, workers),
                "DataLoader": partial(per_sample, small, style, workers),
            }
            title = f"wrap, {'augmenting' if style == 'PIL' else style}, {workers} workers"
            targets.at_least(
                f"{title} over DataLoader", _ratio(title, builds, check, SMALL.rows), 1
            )
