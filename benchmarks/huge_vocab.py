"""Builds and measures one large file vocabulary: python -m benchmarks.huge_vocab FOLDER [LABELS]

A hundred million labels need 25 GB of disk. They are added in ascending order, as from a sorted
export, since keys in random order would rewrite most of the file at every commit.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

import ladle
from benchmarks.labels_vocab import look_up_rates, uuids
from benchmarks.processes import in_fresh_process
from benchmarks.report import machine
from benchmarks.usage import private_bytes

_PER_ADD = 20_000_000  # each add rebuilds the index


def ascending_uuids(ids: np.ndarray) -> list[str]:
    return [
        f"{number * 40:08x}{key[8:]}" for number, key in zip(ids.tolist(), uuids(ids), strict=True)
    ]


def _use(path: Path, labels: int) -> str:
    began = time.perf_counter()
    (vocab := ladle.Vocab(path)).encode(ascending_uuids(np.arange(1)))
    opening = time.perf_counter() - began
    first, later = (
        look_up_rates({"": vocab.encode}, labels, 500, ascending_uuids)[""] for _ in range(2)
    )
    ids = np.random.default_rng(1).integers(labels, size=1000)
    if vocab.decode(ids) != ascending_uuids(ids):
        raise AssertionError("decode gave other keys")
    return (
        f"opened in {opening:.2f} s; {first:,.0f} look-ups/s, and {later:,.0f} for the same keys "
        f"again; {private_bytes(os.getpid()) / 1e6:,.0f} MB of private memory"
    )


def main(folder: Path, labels: int) -> None:
    vocab, seconds = ladle.Vocab(path := folder / "huge.db"), 0.0
    for first in range(len(vocab), labels, _PER_ADD):
        keys = ascending_uuids(ids := np.arange(first, min(first + _PER_ADD, labels)))
        began = time.perf_counter()
        np.testing.assert_array_equal(vocab.add(keys), ids)
        seconds += time.perf_counter() - began
        print(f"{ids[-1] + 1:,} labels after {seconds:,.0f} s", flush=True)
    size = sum(file.stat().st_size for file in folder.glob("huge.db*"))
    print(f"{machine()}: {size / 1e9:.1f} GB;", in_fresh_process(_use, path, labels))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 10**8)
