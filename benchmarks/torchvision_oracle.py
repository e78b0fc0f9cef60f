"""Holds the built-in transforms to torchvision's: their values, and their draws."""

import numpy as np
import torch
from torchvision import transforms as theirs

import ladle
from benchmarks.report import Targets
from benchmarks.workloads import MEAN, STD
from ladle import transforms as ours

_DRAWS = 30_000


def _through_ladle(values: np.ndarray, transform: list) -> np.ndarray:
    return ladle.Loader(ladle.open(values), len(values), transform=transform)[0]["data"]


def compare(targets: Targets) -> None:
    torch.manual_seed(0)
    pictures = np.random.default_rng(0).integers(0, 256, (200, 32, 32, 3), np.uint8)
    reference = theirs.Compose([theirs.ToTensor(), theirs.Normalize(MEAN, STD)])
    expected = np.stack([reference(picture) for picture in pictures])
    first = _through_ladle(pictures.transpose(0, 3, 1, 2), [ours.Normalize(MEAN, STD)])
    last = _through_ladle(pictures, [ours.Normalize(MEAN, STD, channels_last=True)])
    error = max(np.abs(got - expected).max() for got in (first, last.transpose(0, 3, 1, 2)))
    targets.under("Normalize: largest difference from torchvision", error, 1e-6, "")

    # One image, whose 162 flips and crops all differ. Both must give just those, equally often.
    image = np.arange(1, 101, dtype=np.uint8).reshape(1, 10, 10)
    reference = theirs.Compose([theirs.RandomHorizontalFlip(), theirs.RandomCrop(10, padding=4)])
    expected = np.stack([reference(torch.from_numpy(image)) for _ in range(_DRAWS)])
    got = _through_ladle(np.stack([image] * _DRAWS), [ours.RandomFlip(), ours.RandomCrop(10, 4)])
    (kinds, counts), (their_kinds, their_counts) = (
        np.unique(one, axis=0, return_counts=True) for one in (got, expected)
    )
    np.testing.assert_array_equal(kinds, their_kinds)
    statistic = ((counts - their_counts) ** 2 / (counts + their_counts)).sum()
    # 222 is the 99.9th percentile of chi-squared with 161 degrees of freedom.
    targets.under("flips and crops: chi-squared against torchvision's", statistic, 222, "")
