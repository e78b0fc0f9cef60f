"""The ImageNet recipe over a folder of JPEGs from a cold disk, against the same from memory."""

import statistics
import time
from pathlib import Path

import numpy as np

import ladle
from benchmarks.effort import choose, repeats, sized
from benchmarks.limits import bytes_from_disk, drop_cache
from benchmarks.photos import BATCH, check_photos, imagenet_recipe, labelled_photos, write_photos
from benchmarks.processes import in_fresh_process
from benchmarks.report import Targets, figure, table

PHOTOS, ROUNDS = sized(choose(1280, 6400)), repeats(3, 5)


def _epoch_rate(folder: Path, shuffle: bool | str, is_cold: bool) -> float:
    """Images per second. Opening is left out, and so is whatever it brought into memory."""
    dataset = labelled_photos(folder)
    loader = ladle.Loader(dataset, BATCH, shuffle=shuffle, transform=imagenet_recipe())
    if is_cold:
        drop_cache(folder)
    before, began = bytes_from_disk(), time.perf_counter()
    numbers = [check_photos(batch) for batch in loader]
    seconds = time.perf_counter() - began
    np.testing.assert_array_equal(np.sort(np.concatenate(numbers)), np.arange(len(dataset)))
    stored = sum(path.stat().st_size for path in folder.iterdir())
    if is_cold and bytes_from_disk() - before < stored / 2:
        raise AssertionError(f"{folder} was not read from a disk")
    return len(dataset) / seconds


def run(root: Path, targets: Targets) -> None:
    write_photos(folder := root / "photos", PHOTOS, 500, 375)
    cases = {
        "warm": (True, False),
        "cold, shuffle=True": (True, True),
        'cold, shuffle="block"': ("block", True),
    }
    rounds = [
        {name: in_fresh_process(_epoch_rate, folder, *case) for name, case in cases.items()}
        for _ in range(ROUNDS)
    ]
    rates = {name: statistics.median(one[name] for one in rounds) for name in cases}
    rows = [[name, figure(rate)] for name, rate in rates.items()]
    table(f"{PHOTOS:,} JPEG files of 500 x 375", ["", "images/s"], rows)
    warm = rates.pop("warm")
    for name, rate in rates.items():
        targets.ratio(f"JPEG files, {name}, over warm", rate / warm)
