"""The ImageNet training recipe from JPEG files and tar shards, and patches from volumes."""

import ctypes
import random
import shutil
import tarfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import torchvision
import webdataset
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision import transforms
from torchvision.transforms import v2

import ladle
from benchmarks import torchvision_oracle
from benchmarks.loaders import Epoch, data_loader, ladle_epochs
from benchmarks.race import Plan, race
from benchmarks.report import Targets
from benchmarks.throughput import WORKER_COUNTS, best_of_each, print_rates
from benchmarks.vision import rows_and_labels
from benchmarks.workloads import MEAN, STD
from ladle.transforms import Normalize, RandomCrop, RandomFlip, RandomResizedCrop

SIDE, BATCH, SHARDS, GREY = 224, 32, 8, 16  # every 16th photo is grey, so that it can be checked
VOLUMES, VOLUME_SIDE, PATCH_SIDE, PATCHES = 64, 160, 32, 16_384
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
PLAN = Plan(rounds=7, turn_seconds=2.5, heat_seconds=1.5)


@cache
def _mosaic() -> Image.Image:
    """Two real photographs, tiled, so that a large image has as much detail per pixel."""
    one, other = load_sample_images().images
    return Image.fromarray(np.tile(np.hstack([one, other]), (4, 2, 1)))


def write_photos(folder: Path, count: int, width: int, height: int) -> None:
    folder.mkdir()
    for number in range(count):
        left, top = number * 37 % 900, number * 11 % 427
        photo = _mosaic().crop((left, top, left + width, top + height))
        photo = photo if number % GREY else photo.convert("L").convert("RGB")
        photo.save(folder / f"{number:05}.jpg", quality=90)


def write_shards(photos: Path, folder: Path) -> None:
    folder.mkdir()
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for path in sorted(photos.iterdir())[shard::SHARDS]:
                (label := folder / "label").write_text(str(int(path.stem)))
                archive.add(label, f"{path.stem}.cls")
                archive.add(path, path.name)
    label.unlink()


def check_photos(batch: dict | list) -> np.ndarray:
    images, numbers = rows_and_labels(batch)
    pixels = images[..., ::8, ::8] * np.reshape(STD, (3, 1, 1)) + np.reshape(MEAN, (3, 1, 1))
    is_grey = np.ptp(pixels, axis=1).max(axis=(1, 2)) < 1e-3
    if images.shape[1:] != (3, SIDE, SIDE) or (is_grey != (numbers % GREY == 0)).any():
        raise AssertionError("an image or a label is wrong")
    return numbers


def _with_recipe(dataset: ladle.Dataset) -> Epoch:
    recipe = [RandomResizedCrop(SIDE), RandomFlip(), Normalize(MEAN, STD)]
    return ladle_epochs(dataset, BATCH, transform=recipe)


def from_files(folder: Path) -> Epoch:
    images = ladle.open_images(folder)
    return _with_recipe(ladle.open({"image": images, "label": np.arange(len(images))}))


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
    title: str, ours: Callable, rivals: dict, check: Callable, rows: int, targets: Targets
) -> None:
    """`rivals` has each one's builder, which takes a number of workers, and the target."""
    builds = {"ladle": ours} | {
        f"{name}/{workers}": partial(build, workers)
        for name, (build, _) in rivals.items()
        for workers in WORKER_COUNTS
    }
    print_rates(title, results := best_of_each(race(builds, check, rows, PLAN)))
    for name, (_, least) in rivals.items():
        targets.at_least(f"{title} over {name}", results["ladle"].rate / results[name].rate, least)


def run(root: Path, targets: Targets) -> None:
    (root / "files").mkdir()
    for count, width, height, least in ((6400, 500, 375, (2, 1.5)), (1600, 1600, 1200, (2.5, 1.4))):
        write_photos(photos := root / "files" / "photos", count, width, height)
        size = np.mean([path.stat().st_size for path in photos.iterdir()])
        rivals = {
            "torchvision, Pillow": (partial(torchvision_files, photos, "Pillow"), least[0]),
            "torchvision v2": (partial(torchvision_files, photos, "v2"), least[1]),
        }
        title = f"{width} x {height} JPEGs of {size / 1e3:.0f} kB"
        _compare(title, partial(from_files, photos), rivals, check_photos, count, targets)
        if width == 500:
            torchvision_oracle.compare_resizing(photos / "00001.jpg", targets)
            write_shards(photos, shards := root / "shards")
            rivals = {
                f"webdataset, {style}": (partial(webdataset_shards, shards, style), 2)
                for style in ("Pillow", "torchvision v2")
            }
            _compare(
                "tar shards", partial(from_shards, shards), rivals, check_photos, count, targets
            )
        shutil.rmtree(photos)
    (volumes := root / "volumes").mkdir()
    for number in range(VOLUMES):
        np.save(volumes / f"{number:02}.npy", _volume(number))
    rivals = {"memmap DataLoader": (partial(memmap_patches, volumes), 3)}
    _compare("patches", partial(ladle_patches, volumes), rivals, check_patches, PATCHES, targets)
