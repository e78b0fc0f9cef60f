"""States that a release has stored, and the rows that follow them. These must never change."""

import hashlib
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from making import column

import ladle

GOLDEN = {
    name: golden
    for file in ("v1-states.json", "v1-chunk-and-pack-states.json")
    for name, golden in json.loads((Path(__file__).parent / "golden" / file).read_text()).items()
}


def rows(count):
    return ladle.open({"n": np.arange(count) * 7919 % 101})


def mixture():
    return ladle.mix([rows(9), rows(2000), rows(1024)], [0.2, 0.5, 0.3], 5003)


def chunked(count, chunk, width=1):
    with h5py.File(f"{count}.h5", "w") as file:
        file.create_dataset("x", (count, width), "i8", chunks=(chunk, width), compression="lzf")
        file["x"][:] = 1
    return ladle.open(f"{count}.h5")


def packs(seed=7):
    offsets = np.cumsum(np.arange(3000) * 7919 % 157)
    return ladle.open(np.arange(offsets[-1]), offsets=offsets, pad_value=-1).pack(128, seed)


def by_blocks(dataset, **options):
    return loader(dataset, shuffle="block", **options)


def loader(dataset, **options):
    return ladle.Loader(dataset, 11, seed=7, **options)


LOADERS = {
    "block": lambda: loader(rows(50_003), shuffle="block", block_size=30, window_size=2000),
    "block by default": lambda: loader(rows(70_001), shuffle="block"),
    "mix": lambda: loader(mixture(), shuffle=True),
    "mix in order": lambda: loader(mixture()),
    "mix by blocks": lambda: loader(mixture(), shuffle="block", block_size=8, window_size=64),
    "buckets": lambda: loader(rows(5003), shuffle=True, bucket_by="n"),
    "buckets in order": lambda: loader(rows(5003), bucket_by="n"),
    "chunks": lambda: by_blocks(chunked(9001, 30), block_size=50, window_size=3200),
    "chunks by default": lambda: by_blocks(chunked(9001, 30)),
    "chunks over 8 MiB": lambda: by_blocks(chunked(9001, 30, 128), window_size=3200),
    "chunks of a split": lambda: by_blocks(chunked(9001, 30).split([0.7, 0.3])[0]),
    "mix of chunks": lambda: by_blocks(ladle.mix([chunked(900, 7), chunked(4001, 30)], [1, 1])),
    "packs": lambda: loader(packs(), shuffle=True),
    "mix of packs": lambda: loader(ladle.mix([packs(), packs(8)], [3, 1], 999), shuffle=True),
}


def digest(index):
    return hashlib.sha256(index.astype("<i8").tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("name", LOADERS)
def test_a_stored_state_resumes_with_the_same_rows(either_kernel, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    golden, resumed = GOLDEN[name], LOADERS[name]()
    resumed.load_state_dict(golden["state"])
    assert resumed.state_dict() == golden["state"]
    rest = column(resumed)
    assert (rest[:6].tolist(), digest(rest)) == (golden["next"], golden["rest"])
