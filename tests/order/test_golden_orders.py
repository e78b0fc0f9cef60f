"""States that a release has stored, and the rows that follow them. These must never change."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from making import column

import ladle

GOLDEN = Path(__file__).parent / "golden/v1-states.json"


def rows(count):
    return ladle.open({"n": np.arange(count) * 7919 % 101})


def mixture():
    return ladle.mix([rows(9), rows(2000), rows(1024)], [0.2, 0.5, 0.3], 5003)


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
}


def digest(index):
    return hashlib.sha256(index.astype("<i8").tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("name", LOADERS)
def test_a_stored_state_resumes_with_the_same_rows(either_kernel, name):
    golden, resumed = json.loads(GOLDEN.read_text())[name], LOADERS[name]()
    resumed.load_state_dict(golden["state"])
    assert resumed.state_dict() == golden["state"]
    rest = column(resumed)
    assert (rest[:6].tolist(), digest(rest)) == (golden["next"], golden["rest"])
