"""Holds the built-in transforms to torchvision's: their values, and their draws."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
from scipy.stats import ks_2samp
from torchvision import transforms as theirs
from torchvision.transforms import v2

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


def compare_resizing(photo: Path, targets: Targets) -> None:
    pixels = torchvision.io.decode_image(photo, "RGB")
    pairs = [
        ([ours.Resize(256), ours.CenterCrop(224)], [v2.Resize(256), v2.CenterCrop(224)]),
        ([ours.Resize((500, 301))], [v2.Resize((500, 301))]),
        *(([ours.CenterCrop(side)], [v2.CenterCrop(side)]) for side in (100, 101, 402, 501)),
    ]
    errors = []
    for steps, reference in pairs:
        expected = v2.Compose(reference)(pixels).numpy().astype(int)
        decoded = ladle.Loader(ladle.open_images([photo]), 1, transform=steps)[0]["image"]
        errors += [
            abs(got - expected).max()
            for got in (decoded, _through_ladle(pixels.numpy()[None], steps))
        ]
    targets.under(
        "Resize, CenterCrop: largest difference from torchvision", max(errors), 1.5, "/255"
    )

    # Each crop is read off an image of its pixels' coordinates.
    torch.manual_seed(0)
    least = 1.0
    for height, width in ((75, 100), (100, 30), (8, 120)):
        grid = np.indices((height, width), np.uint8)
        ds = ladle.open(grid[None]).select(np.zeros(_DRAWS // 3, int))
        crop = ours.RandomResizedCrop((height, width), nearest=True)
        got = np.concatenate(
            [b["data"][:, :, [0, -1], [0, -1]] for b in ladle.Loader(ds, 500, transform=crop)]
        )
        boxes = np.column_stack([got[..., 0], got[..., 1] - got[..., 0] + 1]).astype(int)
        draw = partial(
            theirs.RandomResizedCrop.get_params, torch.from_numpy(grid), (0.08, 1), (3 / 4, 4 / 3)
        )
        their_boxes = np.array([draw() for _ in boxes])
        columns = (
            np.column_stack([b, b[:, 2] * b[:, 3], b[:, 3] / b[:, 2]]).T
            for b in (boxes, their_boxes)
        )
        least = min(
            least, *(ks_2samp(*pair, method="asymp").pvalue for pair in zip(*columns, strict=True))
        )
    targets.at_least("RandomResizedCrop: least p of 18 Kolmogorov-Smirnov tests", least, 0.001, "")
