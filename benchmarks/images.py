"""The ImageNet training recipe from JPEG files and tar shards, and patches from volumes."""

import ctypes
import random
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
import webdataset
from torchvision import transforms
from torchvision.transforms import v2

import ladle
from benchmarks.effort import IS_FULL, choose, sized
from benchmarks.entrants import WORKER_COUNTS
from benchmarks.loaders import Epoch, data_loader, ladle_epochs
from benchmarks.photos import (
    BATCH,
    SIDE,
    check_photos,
    imagenet_recipe,
    labelled_photos,
    rows_and_labels,
    write_photos,
)
from benchmarks.race import Plan, best_of_each, print_rates, race
from benchmarks.report import Targets
from benchmarks.workloads import MEAN, STD
from ladle.transforms import RandomCrop

SMALL_PHOTOS, LARGE_PHOTOS, SHARDS = sized(choose(3200, 6400)), sized(1600), 8
VOLUMES, VOLUME_SIDE, PATCH_SIDE, PATCHES = max(sized(64), 4), 160, 32, 16_384
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
PLAN = Plan(rounds=choose(5, 7), turn_seconds=choose(1.0, 2.5), heat_seconds=choose(0.6, 1.5))
# torchvision's two decoders and sets of transforms. The second is the faster.
STYLES = choose(["v2"], ["Pillow", "v2"])


def write_shards(photos: Path, folder: Path) -> None:
    folder.mkdir()
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for path in sorted(photos.iterdir())[shard::SHARDS]:
                (label := folder / "label").write_text(str(int(path.stem)))
                archive.add(label, f"{path.stem}.cls")
                archive.add(path, path.name)
    label.unlink()


def _with_recipe(dataset: ladle.Dataset) -> Epoch:
    return ladle_epochs(dataset, BATCH, transform=imagenet_recipe())


def from_files(folder: Path) -> Epoch:
    return _with_recipe(labelled_photos(folder))


def from_shards(folder: Path) -> Epoch:
    return _with_recipe(ladle.open(folder, fields=["jpg", "cls"]).decode_images("jpg"))


def _their_recipe(style: str) -> Callable:
    if style == "Pillow":
        steps = transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()
        return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    steps = v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, True)
    return v2.Compose([*steps, v2.Normalize(MEAN, STD, inplace=True)])


def torchvision_files(folder: Path, style: str, workers: int) -> Epoch:
    decode = partial(torchvision.io.decode_image, mode="RGB")
    loader = torchvision.datasets.folder.pil_loader if style == "Pillow" else decode
    dataset = torchvision.datasets.ImageFolder(folder.parent, _their_recipe(style), loader=loader)
    dataset.samples = [(path, int(Path(path).stem)) for path, _ in dataset.samples]
    return data_loader(dataset, BATCH, workers)


def _decode_bytes(data: bytes) -> torch.Tensor:
    return torchvision.io.decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8), "RGB")


def webdataset_shards(folder: Path, style: str, workers: int) -> Epoch:
    """It shuffles the shards and a buffer of 500 samples, which is less than a global shuffle."""
    shards = webdataset.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=SHARDS)
    decoder = "pil" if style == "Pillow" else webdataset.handle_extension("jpg", _decode_bytes)
    samples = shards.shuffle(500).decode(decoder).to_tuple("jpg", "cls")
    samples = samples.map_tuple(_their_recipe(style), int)
    # Faster than its own batching, since a DataLoader collates straight into shared memory.
    loader = torch.utils.data.DataLoader(
        samples, BATCH, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: loader


def _volume(number: int) -> np.ndarray:
    """Each value tells its own place, and its volume."""
    return np.arange(VOLUME_SIDE**3, dtype=np.float32).reshape([VOLUME_SIDE] * 3) + number / 4 % 1


class Patches(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        paths = sorted(folder.iterdir())
        self._volumes = [np.asarray(np.load(path, mmap_mode="r")) for path in paths]

    def __len__(self) -> int:
        return PATCHES

    def __getitem__(self, row: int) -> tuple:
        z, y, x = (random.randrange(VOLUME_SIDE - PATCH_SIDE + 1) for _ in range(3))
        patch = self._volumes[row % VOLUMES][z:, y:, x:][:PATCH_SIDE, :PATCH_SIDE, :PATCH_SIDE]
        return torch.from_numpy(patch.copy()), row


def memmap_patches(folder: Path, workers: int) -> Epoch:
    torch.set_num_threads(1)  # more would only slow the stacking
    # Otherwise glibc returns each batch's memory to the system, and has to fault it in again.
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(option, 2**25)
    return data_loader(Patches(folder), BATCH, workers)


def ladle_patches(folder: Path) -> Epoch:
    volumes = ladle.open(folder, row_per_file=True).select(np.arange(PATCHES) % VOLUMES)
    dataset = ladle.open({"patch": volumes, "label": np.arange(PATCHES)})
    return ladle_epochs(dataset, BATCH, transform=RandomCrop((PATCH_SIDE,) * 3))


def check_patches(batch: dict | list) -> np.ndarray:
    patches, numbers = rows_and_labels(batch)
    steps = np.tensordot(VOLUME_SIDE ** np.arange(3)[::-1], np.indices(patches.shape[1:]), 1)
    firsts = patches[:, :1, :1, :1]
    if (patches - firsts != steps).any() or (firsts.ravel() % 1 != numbers / 4 % 1).any():
        raise AssertionError("a patch is no part of its volume")
    return numbers


def _compare(
    title: str,
    ours: Callable,
    rivals: dict,
    check: Callable,
    rows: int,
    targets: Targets,
    plan: Plan = PLAN,
) -> None:
    """`rivals` has each one's builder, which takes a number of workers, and the target."""
    builds = {"ladle": ours} | {
        f"{name}/{workers}": partial(build, workers)
        for name, (build, _) in rivals.items()
        for workers in WORKER_COUNTS
    }
    print_rates(title, results := best_of_each(race(builds, check, rows, plan)))
    for name, (_, least) in rivals.items():
        targets.at_least(f"{title} over {name}", results["ladle"].rate / results[name].rate, least)


def _files(
    root: Path, count: int, size: tuple[int, int], least: dict[str, float], targets: Targets
) -> Path:
    (parent := root / f"{size[0]}-wide").mkdir()  # ImageFolder wants a folder for each class
    write_photos(photos := parent / "photos", count, *size)
    rivals = {
        f"torchvision, {style}": (partial(torchvision_files, photos, style), least[style])
        for style in STYLES
    }
    title = f"{size[0]} x {size[1]} JPEGs"
    _compare(title, partial(from_files, photos), rivals, check_photos, count, targets)
    return photos


def _shards(photos: Path, folder: Path, targets: Targets) -> None:
    write_shards(photos, folder)
    rivals = {
        f"webdataset, {style}": (partial(webdataset_shards, folder, style), 2) for style in STYLES
    }
    ours = partial(from_shards, folder)
    _compare("tar shards", ours, rivals, check_photos, SMALL_PHOTOS, targets)


def _patches(folder: Path, targets: Targets) -> None:
    folder.mkdir()
    for number in range(VOLUMES):
        np.save(folder / f"{number:02}.npy", _volume(number))
    ours = partial(ladle_patches, folder)
    rivals = {"memmap DataLoader": (partial(memmap_patches, folder), 3)}
    _compare("patches", ours, rivals, check_patches, PATCHES, targets, choose(Plan(), PLAN))


def run(root: Path, targets: Targets) -> None:
    photos = _files(root, SMALL_PHOTOS, (500, 375), {"Pillow": 2, "v2": 1.5}, targets)
    _shards(photos, root / "shards", targets)
    if IS_FULL:
        _files(root, LARGE_PHOTOS, (1600, 1200), {"Pillow": 2.5, "v2": 1.4}, targets)
    _patches(root / "volumes", targets)
