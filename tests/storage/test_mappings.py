import os
from pathlib import Path

import numpy as np
import pytest
from making import write_shards

import ladle
from ladle._storage import mappings


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(mappings, "_BUDGET", 400)
    monkeypatch.setattr(mappings, "_counted", set())


def mapped(folder):
    return Path("/proc/self/maps").read_text().count(f"{folder}/")


def read_all(folder, files):
    rows = write_shards(folder, [2] * files)
    ds = ladle.open(folder)
    np.testing.assert_array_equal(ds[:]["data"], rows)
    return ds, rows


def test_a_dataset_with_too_many_files_leaves_later_ones_their_share(tmp_path):
    large, rows = read_all(tmp_path / "large", 450)
    assert mapped(tmp_path / "large") == 400
    _kept = read_all(tmp_path / "later", 100), read_all(tmp_path / "few", 3)
    np.testing.assert_array_equal(large[:]["data"], rows)
    assert [mapped(tmp_path / name) for name in ("large", "later", "few")] == [300, 100, 3]


def test_an_idle_dataset_gives_way_and_still_notices_a_change(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(mappings.time, "monotonic", lambda: clock[0])
    idle, _ = read_all(tmp_path / "idle", 400)
    clock[0] += 60
    busy, _ = read_all(tmp_path / "busy", 400)
    assert (mapped(tmp_path / "idle"), mapped(tmp_path / "busy")) == (0, 400)
    del busy
    clock[0] += 2
    idle[:]
    assert mapped(tmp_path / "idle") == 400
    _kept = read_all(tmp_path / "last", 400)
    os.utime(tmp_path / "idle" / "400.npy", ns=(0, 0))
    with pytest.raises(ladle.DataError, match=r"400\.npy has been rewritten"):
        next(iter(ladle.Loader(idle, 2)))
