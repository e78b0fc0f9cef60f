"""Time and peak memory, for the whole process, to open many files and read a first batch."""

import io
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

import ladle
from benchmarks.effort import IS_FULL, choose, sized
from benchmarks.processes import in_fresh_process
from benchmarks.report import Targets, table

FILES = sized(choose(20_000, 10**6))


def write(folder: Path) -> None:
    """Files sample_N.npy in folders x and y, with 1 to 20 rows that each hold N."""
    (folder / "x").mkdir()
    (folder / "y").mkdir()
    for number in range(FILES // 2):
        np.save(stream := io.BytesIO(), np.full((1 + number % 20, 4), number, np.int32))
        for name in "xy":
            (folder / name / f"sample_{number}.npy").write_bytes(stream.getvalue())


def _open(source: Any, options: dict[str, Any]) -> tuple[float, float]:
    began = time.perf_counter()
    dataset = ladle.open(source, **options)
    ladle.Loader(dataset, 64, shuffle=True)[0]
    seconds, status = time.perf_counter() - began, Path("/proc/self/status").read_text()
    for values in (one for one in dataset[-1].values() if one.ndim):
        np.testing.assert_array_equal(values, FILES // 2 - 1)
    return seconds, int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6


def _read_headers(folder: Path) -> float:
    """The seconds to list the files and read each one's first bytes, without parsing them."""
    began = time.perf_counter()
    for name in "xy":
        for entry in os.scandir(folder / name):
            with open(entry, "rb", buffering=0) as file:
                file.read(128)
    return time.perf_counter() - began


def measure(folder: Path, targets: Targets) -> None:
    cases = {
        "a glob": (f"{folder}/*/*.npy", {}),
        "two folders, as fields": ({"x": folder / "x", "y": folder / "y"}, {}),
        "two folders, one padded row per file": (
            [folder / "x", folder / "y"],
            {"row_per_file": True, "pad_value": 0},
        ),
    }
    results = {name: in_fresh_process(_open, *case) for name, case in cases.items()}
    rows = [[name, f"{seconds:.1f}", f"{peak:.0f}"] for name, (seconds, peak) in results.items()]
    table(f"{FILES:,} .npy files", ["", "seconds", "peak MB"], rows)
    times, peaks = zip(*results.values(), strict=True)
    # The fastest of each, since any one of them may have had to wait for the disk.
    loop = min(_read_headers(folder) for _ in cases)
    targets.ratio(f"{FILES:,} files: opening, over a loop that reads headers", loop / min(times))
    if IS_FULL:
        targets.under("a million files: opening", max(times), 20, " s")
        targets.under("a million files: memory", max(peaks), 300, " MB")


def run(root: Path, targets: Targets) -> None:
    write(root)
    measure(root, targets)
