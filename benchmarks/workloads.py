"""The workloads' files. Each row carries its own number, so any batch can be checked."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.effort import sized

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Workload:
    name: str
    fields: dict[str, tuple[str, tuple[int, ...]]]  # the first one carries the row's number
    rows: int
    files: int  # 0: one stored .npz
    batch_size: int
    normalise: bool = False
    patterns: int = 101  # distinct rows, apart from their numbers
    levels: int | None = None  # if set, the values are whole numbers below it, and so compress

    @property
    def row_bytes(self) -> int:
        """As stored."""
        return sum(np.dtype(field).itemsize for field in self.fields.values())

    def folder(self, root: Path) -> Path:
        shape = "x".join(map(str, next(iter(self.fields.values()))[1]))
        return root / f"{shape}-{self.rows}-rows-{self.files}-files"

    @cached_property
    def _patterns(self) -> dict[str, np.ndarray]:
        generator = np.random.default_rng(0)
        draw, limit = (generator.integers, self.levels) if self.levels else (generator.uniform, 256)
        return {
            name: draw(0, limit, (self.patterns, *shape)).astype(dtype)
            for name, (dtype, shape) in self.fields.items()
        }

    def contents(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        rows = {
            name: patterns[numbers % self.patterns] for name, patterns in self._patterns.items()
        }
        digits = numbers.astype("<u4").view(np.uint8).reshape(-1, 4)
        next(iter(rows.values())).reshape(len(numbers), -1)[:, :4] = digits
        return rows

    def write(self, root: Path) -> Path:
        folder = self.folder(root)
        if not folder.exists():
            folder.mkdir(parents=True)
            if not self.files:
                np.savez(folder / "train.npz", **self.contents(np.arange(self.rows)))
                return folder
            sizes = np.random.default_rng(1).uniform(0.5, 1.5, self.files)
            cuts = (np.cumsum(sizes) / sizes.sum() * self.rows).astype(int)[:-1]
            for file, numbers in enumerate(np.split(np.arange(self.rows), cuts)):
                np.save(folder / f"{file:05}.npy", self.contents(numbers)["data"])
        return folder

    def check(self, batch: dict) -> np.ndarray:
        """Raises unless every value is right. Returns the rows' numbers."""
        got = {name: np.asarray(batch[name]) for name in self.fields}
        if self.normalise:
            mean, std = (np.reshape(one, (3, 1, 1)) for one in (MEAN, STD))
            pixels = (got["data"] * std + mean) * 255
            if got["data"].dtype != np.float32 or np.abs(pixels - pixels.round()).max() > 0.01:
                raise AssertionError(f"{self.name}: the values are not normalised pixels")
            got["data"] = pixels.round().astype(np.uint8)
        first = next(iter(got.values()))
        digits = first.reshape(len(first), -1)[:, :4].astype(np.uint8)
        numbers = digits.view("<u4")[:, 0].astype(np.int64)
        for name, expected in self.contents(numbers).items():
            if got[name].dtype != expected.dtype or not np.array_equal(got[name], expected):
                raise AssertionError(f"{self.name}: field {name} has wrong rows")
        return numbers


_IMAGE = {"data": ("uint8", (3, 224, 224))}
_SQUAD = {
    "context_idxs": ("int32", (400,)),
    "context_char_idxs": ("int32", (400, 16)),
    "ques_idxs": ("int32", (50,)),
    "y1s": ("int32", ()),
    "y2s": ("int32", ()),
    "ids": ("int32", ()),
}
TABULAR = Workload("tabular", {"data": ("float32", (64,))}, sized(5_000_000), 500, 1024)
SMALL = Workload("small", {"data": ("uint8", (3, 32, 32))}, sized(200_000), 200, 256)
IMAGES = Workload("images", _IMAGE, sized(13_000), 16, 64)
IMAGES_F32 = Workload("images-f32", _IMAGE, sized(13_000), 16, 64, normalise=True)
SQUAD = Workload("squad", _SQUAD, sized(30_000), 0, 64)
WORKLOADS = (TABULAR, SMALL, IMAGES, IMAGES_F32, SQUAD)
TABULAR_32 = replace(TABULAR, name="tabular-32", batch_size=32)
WORKLOAD_NAMES = {workload.name: workload for workload in (TABULAR_32, *WORKLOADS)}
