"""JPEG files whose decoded crops can be checked against their labels."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import ladle
from benchmarks.workloads import MEAN, STD
from ladle.transforms import Normalize, RandomFlip, RandomResizedCrop

SIDE, BATCH, GREY = 224, 32, 16  # every 16th photo is grey


def write_photos(folder: Path, count: int, width: int, height: int) -> None:
    """Cut from two real photographs, tiled, so that a large image has as much detail per pixel."""
    from sklearn.datasets import load_sample_images  # slow to import, and readers do without it

    mosaic = Image.fromarray(np.tile(np.hstack(load_sample_images().images), (4, 2, 1)))

    def write(number: int) -> None:
        left, top = number * 37 % 900, number * 11 % 427
        photo = mosaic.crop((left, top, left + width, top + height))
        photo = photo if number % GREY else photo.convert("L").convert("RGB")
        photo.save(folder / f"{number:05}.jpg", quality=90)

    folder.mkdir()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, range(count)))


def labelled_photos(folder: Path) -> ladle.Dataset:
    images = ladle.open_images(folder)
    return ladle.open({"image": images, "label": np.arange(len(images))})


def imagenet_recipe() -> list:
    return [RandomResizedCrop(SIDE), RandomFlip(), Normalize(MEAN, STD)]


def rows_and_labels(batch: dict | list) -> list[np.ndarray]:
    return [np.asarray(part) for part in (batch.values() if isinstance(batch, dict) else batch)][:2]


def check_photos(batch: dict | list) -> np.ndarray:
    images, numbers = rows_and_labels(batch)
    pixels = images[..., ::8, ::8] * np.reshape(STD, (3, 1, 1)) + np.reshape(MEAN, (3, 1, 1))
    is_grey = np.ptp(pixels, axis=1).max(axis=(1, 2)) < 1e-3
    if images.shape[1:] != (3, SIDE, SIDE) or (is_grey != (numbers % GREY == 0)).any():
        raise AssertionError("an image or a label is wrong")
    return numbers
