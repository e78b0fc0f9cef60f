"""The user's own code: a transform in worker processes, and wrapped datasets."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import ladle
from benchmarks.effort import choose
from benchmarks.loaders import Epoch, data_loader, ladle_epochs
from benchmarks.race import Plan, print_rates, race
from benchmarks.report import Targets
from benchmarks.rows import normalised
from benchmarks.workloads import SMALL

PLAN = Plan(whole_epochs=True)  # so that starting each pass's workers is counted
DETECTION_ROWS, DETECTION_BATCH = 4000, 8


def normalise(batch: dict) -> dict:
    return {"data": normalised(batch["data"])}


def transformed(folder: Path, executor: str | None) -> Epoch:
    options = {"transform": normalise, "executor": executor}
    return ladle_epochs(ladle.open(folder), SMALL.batch_size, **options)


def check_normalised(batch: dict) -> np.ndarray:
    return replace(SMALL, normalise=True).check(batch)


class Detection(torch.utils.data.Dataset):
    """Float images of about 480 x 640, each of its own size, with their boxes."""

    def __init__(self) -> None:
        self.pixels = torch.randint(0, 256, (3, 512, 672), dtype=torch.uint8)

    def __len__(self) -> int:
        return DETECTION_ROWS

    def __getitem__(self, row: int) -> tuple:
        image = self.pixels[:, : 448 + row % 64, : 608 + row % 63].float()
        image[0, 0, 0] = row
        return image, {"boxes": torch.full((1 + row % 9, 4), float(row)), "image_id": row}


def as_lists(items: list) -> list:
    return [list(part) for part in zip(*items, strict=True)]


def detection(with_ladle: bool) -> Epoch:
    if with_ladle:
        return ladle_epochs(
            ladle.wrap(Detection()), DETECTION_BATCH, workers=2, collate_fn=as_lists
        )
    return data_loader(Detection(), DETECTION_BATCH, 2, collate_fn=as_lists)


def check_detection(batch: list) -> np.ndarray:
    for image, target in zip(*batch, strict=True):
        row = target["image_id"]
        is_whole = image.shape == (3, 448 + row % 64, 608 + row % 63) and image[0, 0, 0] == row
        if not is_whole or (target["boxes"] != row).any():
            raise AssertionError("an image or its boxes are wrong")
    return np.array([target["image_id"] for target in batch[1]])


def run(root: Path, targets: Targets) -> None:
    small = SMALL.write(root)
    builds = {
        "ladle": partial(transformed, small, None),
        "threads": partial(transformed, small, "thread"),
    }
    results = race(builds, check_normalised, SMALL.rows, PLAN)
    print_rates(title := "a NumPy transform", results)
    ratio = results["ladle"].rate / results["threads"].rate
    targets.at_least(f'{title}, over executor="thread"', ratio, 0.7)

    builds = {"ladle": partial(detection, True), "DataLoader": partial(detection, False)}
    results = race(builds, check_detection, DETECTION_ROWS, Plan(turn_seconds=choose(0.8, 2)))
    print_rates(title := "wrap, detection, 2 workers", results)
    ours, theirs = results.values()
    targets.at_least(f"{title}, over DataLoader", ours.rate / theirs.rate, 1)
