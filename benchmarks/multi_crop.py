"""DINO's two global and six local crops of each JPEG, against torchvision in a DataLoader."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
from torchvision.transforms import v2

from benchmarks.effort import choose, sized
from benchmarks.entrants import WORKER_COUNTS
from benchmarks.images import PLAN, decoder, keep_freed_memory
from benchmarks.loaders import Epoch, data_loader, ladle_epochs
from benchmarks.photos import BATCH, GREY, labelled_photos, write_photos
from benchmarks.race import best_of_each, hold_gil_share, print_rates, race
from benchmarks.report import Targets
from benchmarks.workloads import MEAN, STD
from ladle.transforms import Normalize, RandomFlip, RandomResizedCrop, Views

PHOTOS = sized(1600)
CROPS = {f"global{n}": (224, (0.4, 1.0)) for n in range(2)}
CROPS |= {f"local{n}": (96, (0.05, 0.4)) for n in range(6)}


def with_ladle(folder: Path) -> Epoch:
    finish = [RandomFlip(), Normalize(MEAN, STD)]
    views = Views({key: [RandomResizedCrop(*crop), *finish] for key, crop in CROPS.items()})
    return ladle_epochs(labelled_photos(folder), BATCH, transform=views)


class MultiCrop(torch.utils.data.Dataset):
    """One decode, and resizing in uint8, which is torchvision's fastest."""

    def __init__(self, folder: Path, style: str) -> None:
        self.paths = sorted(map(str, folder.iterdir()))
        is_pillow = style == "Pillow"
        self.decode = torchvision.datasets.folder.pil_loader if is_pillow else decoder(style)
        finish = [v2.RandomHorizontalFlip(), *([v2.PILToTensor()] if is_pillow else [])]
        finish += [v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD, inplace=True)]
        self.crops = {
            key: v2.Compose([v2.RandomResizedCrop(*crop), *finish]) for key, crop in CROPS.items()
        }

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> dict:
        image = self.decode(self.paths[row])
        return {key: crop(image) for key, crop in self.crops.items()} | {"label": row}


def with_torchvision(folder: Path, style: str, workers: int) -> Epoch:
    keep_freed_memory()
    return data_loader(MultiCrop(folder, style), BATCH, workers)


def check(batch: dict) -> np.ndarray:
    numbers, is_all_grey = np.asarray(batch["label"]), True
    is_grey_photo = numbers % GREY == 0
    for key, (side, _) in CROPS.items():
        images = np.asarray(batch[key])
        if images.shape[1:] != (3, side, side):
            raise AssertionError(f"{key} has the shape {images.shape}")
        pixels = images[..., ::8, ::8] * np.reshape(STD, (3, 1, 1)) + np.reshape(MEAN, (3, 1, 1))
        is_grey = np.ptp(pixels, axis=1).max(axis=(1, 2)) < 1e-3
        if (is_grey != is_grey_photo).mean() > 0.25:  # a small crop may be grey by chance
            raise AssertionError(f"{key} is not from these photos")
        is_all_grey &= is_grey
    distinct = {np.asarray(batch[key])[..., ::8, ::8].tobytes() for key in CROPS}
    if (is_all_grey != is_grey_photo).any() or len(distinct) < len(CROPS):
        raise AssertionError("a crop or a label is wrong")
    return numbers


def run(root: Path, targets: Targets) -> None:
    write_photos(folder := root / "photos", PHOTOS, 500, 375)
    builds = {"ladle": partial(with_ladle, folder)}
    builds |= {
        f"torchvision v2/{style} {workers}": partial(with_torchvision, folder, style, workers)
        for style in choose(["v2"], ["Pillow", "v2", "torchcodec"])
        for workers in WORKER_COUNTS
    }
    results = best_of_each(race(builds, check, PHOTOS, PLAN))
    print_rates(title := "two global and six local crops", results)
    ratio = results["ladle"].rate / results["torchvision v2"].rate
    targets.at_least(f"{title} over torchvision v2", ratio, 2)
    hold_gil_share(title, results["ladle"], 10, targets)
