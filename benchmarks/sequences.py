"""Padded archives, token windows, bucketing and mixtures, from a warm cache."""

import itertools
import os
import runpy
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import ladle
import ladle.torch
from benchmarks.effort import IS_TRIAL, sized
from benchmarks.entrants import WORKER_COUNTS
from benchmarks.loaders import Epoch, ladle_epochs, mapped_shards
from benchmarks.race import best_of_each, print_rates, race
from benchmarks.report import Targets, table
from benchmarks.workloads import SMALL, TABULAR, Workload

SQUAD_ROWS, BATCH_SIZE = sized(30_000), 64
TOKENS, WINDOW, VOCABULARY = 2**24 if IS_TRIAL else 2**28, 1024, 50_257
SOURCES = 100


@cache
def _example() -> dict:
    return runpy.run_path(str(Path(__file__).parent.parent / "examples/squad.py"))


class SquadRows(torch.utils.data.Dataset):
    """The example's work, a row at a time, over the archive's members as memmaps."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        (self.members,) = mapped_shards(folder, scratch)
        self.rows = np.flatnonzero(self.members["y1s"] >= 0)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> dict:
        row, item = self.rows[number], {}
        for name, values in self.members.items():
            if values.ndim > 1:
                sequence = np.empty((values.shape[1] + 1, *values.shape[2:]), values.dtype)
                sequence[0], sequence[1:] = 1, values[row]
                item[name] = torch.from_numpy(sequence)
            else:
                item[name] = values[row] + np.int32(name != "ids")
        return item


def trimmed(items: list[dict]) -> dict:
    batch = torch.utils.data.default_collate(items)
    for part in ("context", "ques"):
        width = int(batch[f"{part}_idxs"].any(0).nonzero().max()) + 1
        for name in (f"{part}_idxs", f"{part}_char_idxs"):
            batch[name] = batch[name][:, :width].contiguous()
    return batch


def _squad_by_row(folder: Path, scratch: Path, workers: int) -> Epoch:
    options = {"num_workers": workers, "persistent_workers": workers > 0, "collate_fn": trimmed}
    rows = SquadRows(folder, scratch / str(workers))
    loader = torch.utils.data.DataLoader(rows, BATCH_SIZE, shuffle=True, **options)
    return lambda: loader


def _squad_with_ladle(folder: Path) -> Epoch:
    dataset = _example()["answerable"](folder / "train.npz")
    return ladle_epochs(dataset, BATCH_SIZE, transform=_example()["PIPELINE"], executor="thread")


_squad_oracle = cache(SquadRows)


def _check_squad(folder: Path, scratch: Path, batch: dict) -> np.ndarray:
    """Identical to what the per-row dataset and its collate function make of the same rows."""
    oracle = _squad_oracle(folder, scratch / f"oracle-{os.getpid()}")
    numbers = np.searchsorted(oracle.rows, batch["ids"].numpy() - 1)
    for name, expected in trimmed([oracle[number] for number in numbers]).items():
        torch.testing.assert_close(batch[name], expected, rtol=0, atol=0)
    return numbers


def _squad(root: Path, targets: Targets) -> None:
    (folder := root / "squad").mkdir()
    _example()["make_up"](folder / "train.npz", SQUAD_ROWS)
    builds = {"ladle": partial(_squad_with_ladle, folder)}
    builds |= {f"DataLoader/{n}": partial(_squad_by_row, folder, root, n) for n in WORKER_COUNTS}
    rows = len(_example()["answerable"](folder / "train.npz"))
    results = best_of_each(race(builds, partial(_check_squad, folder, root), rows))
    print_rates("The SQuAD pipeline", results)
    ratio = results["ladle"].rate / results["DataLoader"].rate
    targets.at_least("SQuAD pipeline over a per-row Dataset", ratio, 10)


def _windows_of(numbers: np.ndarray) -> np.ndarray:
    windows = (numbers[:, None] * 7 + np.arange(WINDOW)) % VOCABULARY
    windows[:, 0], windows[:, 1] = np.divmod(numbers, VOCABULARY)
    return windows


def _check_windows(batch: dict) -> np.ndarray:
    tokens = batch["data"].numpy()
    numbers = tokens[:, 0] * VOCABULARY + tokens[:, 1]
    np.testing.assert_array_equal(tokens, _windows_of(numbers), strict=True)
    return numbers


def _windows_by_row(path: Path, style: str) -> Epoch:
    tokens = np.asarray(np.memmap(path, np.uint16, "r"))  # slicing the subclass is slower

    def epoch() -> Iterator[dict]:
        order = np.random.default_rng().permutation(len(tokens) // WINDOW) * WINDOW
        for starts in order.reshape(-1, BATCH_SIZE).tolist():
            rows = [tokens[start : start + WINDOW] for start in starts]
            if style == "torch":
                yield {"data": torch.stack([torch.from_numpy(r.astype(np.int64)) for r in rows])}
            else:
                yield {"data": torch.from_numpy(np.stack(rows).astype(np.int64))}

    return epoch


def _windows_with_ladle(path: Path) -> Epoch:
    windows = ladle.open(path, dtype="uint16", shape=()).windows(WINDOW)
    return ladle_epochs(windows, BATCH_SIZE, transform=ladle.transforms.Cast("int64"))


def _token_windows(root: Path, targets: Targets) -> None:
    path, rows = root / "tokens.bin", TOKENS // WINDOW
    with open(path, "wb") as stream:
        for numbers in np.arange(rows).reshape(64, -1):
            stream.write(_windows_of(numbers).astype(np.uint16).data)
    builds = {
        "ladle": partial(_windows_with_ladle, path),
        "usual loop": partial(_windows_by_row, path, "torch"),
        "NumPy stack, one cast": partial(_windows_by_row, path, "numpy"),
    }
    results = race(builds, _check_windows, rows)
    print_rates(f"Token windows of {WINDOW:,} to int64", results)
    ratio = results["ladle"].rate / results["usual loop"].rate
    targets.at_least("token windows over the usual loop", ratio, 5)


def _bucketing(targets: Targets) -> None:
    lengths = np.random.default_rng(0).integers(1, 401, sized(100_000))
    dataset = ladle.open(
        np.ones(lengths.sum(), "i4"), offsets=np.cumsum([0, *lengths]), pad_value=0
    )
    padding = {}
    for size, bucket_by in itertools.product((16, 64, 1024), (None, "data")):
        loader = ladle.Loader(dataset, size, shuffle=True, bucket_by=bucket_by)
        real, cells = np.sum([(b["data"].sum(), b["data"].size) for b in loader], axis=0)
        if real != lengths.sum():
            raise AssertionError("tokens are missing or repeated")
        padding[size, bucket_by] = 100 * (1 - real / cells)
    rows = [[str(n), *(f"{padding[n, by]:.2f}%" for by in (None, "data"))] for n in (16, 64, 1024)]
    table("Padding, on lengths uniform from 1 to 400", ["batch", "plain", "bucketed"], rows)
    worst = max(share for (_, bucket_by), share in padding.items() if bucket_by)
    targets.under("padding under bucket_by", worst, 5, "%")


def _joined(workload: Workload, folder: Path, how: str) -> Epoch:
    sources = [ladle.open(path) for path in sorted(folder.iterdir())]
    # Weights that follow the lengths give both the same rows, so only the order's cost differs.
    joined = ladle.mix(sources, list(map(len, sources))) if how == "mix" else ladle.concat(sources)
    return ladle_epochs(joined, workload.batch_size)


def _mixtures(root: Path, targets: Targets) -> None:
    for workload in (replace(one, files=SOURCES) for one in (TABULAR, SMALL)):
        folder = workload.write(root)
        builds = {
            "ladle": partial(_joined, workload, folder, "mix"),
            "concatenation": partial(_joined, workload, folder, "concat"),
        }
        results = race(builds, workload.check, workload.rows)
        print_rates(f"A mix of {SOURCES} sources, {workload.name}", results)
        share = results["ladle"].rate / results["concatenation"].rate
        targets.at_least(f"a mix over its concatenation, {workload.name}", share, 0.7)


def run(root: Path, targets: Targets) -> None:
    _squad(root, targets)
    _token_windows(root, targets)
    _bucketing(targets)
    _mixtures(root, targets)
