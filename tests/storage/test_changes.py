import os
import signal
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from making import column, numbered, run_python, write_shards

import ladle
from ladle._platform import MAPPING_LOCKS_FILE


@pytest.fixture(autouse=True)
def files_can_change(monkeypatch):
    if MAPPING_LOCKS_FILE:
        real = ladle.open
        monkeypatch.setattr(ladle, "open", lambda source, **_: real(source, mmap=False))


def replace(path):
    np.save(path.with_name("new.npy"), -np.load(path))
    os.utime(path.with_name("new.npy"), ns=(0, path.stat().st_mtime_ns))
    path.with_name("new.npy").replace(path)


def rewrite(path):
    later = path.stat().st_mtime_ns + 10**7  # some file systems' clocks are coarse
    np.save(path, -np.load(path))
    os.utime(path, ns=(later, later))


CHANGES = pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 200), "has shrunk"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "has shrunk"),
        (os.unlink, "has vanished"),
        (rewrite, "has been rewritten"),
        (replace, "has been rewritten"),
    ],
)


@CHANGES
@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("files", [3, 40])
def test_a_change_is_noticed_by_the_next_pass(
    tmp_path, either_kernel, change, message, was_read, files
):
    rows = write_shards(tmp_path, [100] * files, 50)
    loader = ladle.Loader(ladle.open(tmp_path), 64, shuffle=True)
    if was_read:
        list(loader)
    change(tmp_path / "2.npy")
    delivered = []
    with pytest.raises(ladle.DataError, match=rf"2\.npy {message}"):
        delivered.extend(loader)
    assert all(np.array_equal(batch["data"], rows[batch["_index"]]) for batch in delivered)


@CHANGES
def test_with_few_files_the_next_read_notices(tmp_path, either_kernel, change, message):
    write_shards(tmp_path, [100] * 3, 50)
    ds = ladle.open(tmp_path)
    ds[:]
    change(tmp_path / "2.npy")
    with pytest.raises(ladle.DataError, match=rf"2\.npy {message}"):
        ds[150]


def test_a_pass_during_which_a_file_it_read_changes_does_not_complete(tmp_path, either_kernel):
    write_shards(tmp_path, [100] * 40, 50)
    batches = iter(ladle.Loader(ladle.open(tmp_path), 4, workers=0))
    next(batches)
    rewrite(tmp_path / "1.npy")
    with pytest.raises(ladle.DataError, match=r"1\.npy has been rewritten"):
        list(batches)


@pytest.mark.parametrize("steps_left", [999, 20, 1])
@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("executor", ["inline", "thread", "process", "pool"])
def test_a_change_at_any_time_before_the_last_batch_fails_the_pass(
    tmp_path, executor, mmap, steps_left
):
    write_shards(tmp_path, [100] * 40, 50)
    with ProcessPoolExecutor(2) as pool:
        options = {"inline": {"workers": 0}, "pool": {"executor": pool}}
        options = options.get(executor, {"executor": executor})
        loader = ladle.Loader(ladle.open(tmp_path, mmap=mmap), 4, **options)
        batches = iter(loader)
        for _ in range(len(loader) - steps_left):
            next(batches)
        rewrite(tmp_path / "1.npy")
        with pytest.raises(ladle.DataError, match=r"\b1\.npy has (been rewritten|shrunk)"):
            list(batches)  # a worker may look in the middle of the rewrite
    assert loader.step < len(loader)


def test_a_change_to_a_file_outside_the_view_fails_no_pass_on_an_executor(tmp_path):
    write_shards(tmp_path, [10] * 3)
    view = ladle.open(tmp_path).select(slice(20))
    rewrite(tmp_path / "3.npy")
    with ProcessPoolExecutor(1) as pool:
        assert len(column(ladle.Loader(view, 4, executor=pool))) == 20


def test_a_file_read_unmapped_for_lack_of_memory_is_checked_too(tmp_path, monkeypatch):
    monkeypatch.setattr("ladle._storage.local.LocalReader._needs_plain_reads", lambda *_: True)
    monkeypatch.setattr("ladle._storage.readahead.ReadAhead.prefetch_rows", lambda *_: None)
    write_shards(tmp_path, [100] * 40, 50)
    next(batches := iter(ladle.Loader(ladle.open(tmp_path), 100, workers=0)))
    rewrite(tmp_path / "1.npy")
    with pytest.raises(ladle.DataError, match=r"\b1\.npy has been rewritten"):
        list(batches)


def test_a_rewritten_archive_is_noticed_though_its_rows_are_cached(tmp_path, either_kernel):
    np.savez_compressed(tmp_path / "a.npz", x=numbered(9))
    loader = ladle.Loader(ladle.open(tmp_path), 4)
    np.savez_compressed(tmp_path / "a.npz", x=numbered(90))
    with pytest.raises(ladle.DataError, match=r"a\.npz has been rewritten"):
        next(iter(loader))
    with pytest.raises(ladle.DataError, match=r"a\.npz has been rewritten"):
        loader.dataset[0]


def test_new_permissions_and_links_are_no_change(tmp_path):
    rows = write_shards(tmp_path, [5])
    loader = ladle.Loader(ladle.open(tmp_path), 2)
    list(loader)
    (tmp_path / "1.npy").chmod(0o400)
    os.link(tmp_path / "1.npy", tmp_path / "backup")
    np.testing.assert_array_equal(column(loader, "data"), rows)


@pytest.mark.parametrize("cut", [4, 3000, 9000])
def test_zeros_past_a_cut_are_never_served(tmp_path, cut):
    """The rest of the page at a cut reads as zeros without a signal, between change checks."""
    write_shards(tmp_path, [5000] * 300)
    ds = ladle.open(tmp_path)
    ds[::5000]
    ds._table.check_unchanged()
    os.truncate(tmp_path / "1.npy", 128 + 4 * 5000 - cut)
    with pytest.raises(ladle.DataError, match=r"1\.npy has shrunk"):
        ds[5000 - cut // 4]


PRELUDE = """
import faulthandler, os, sys, ladle, numpy as np
path = sys.argv[1] + "/1.npy"
ds = ladle.open(sys.argv[1])
ds[:]
"""


@pytest.mark.parametrize(
    "reading",
    [
        "ds[:]",
        "faulthandler.enable(); ds[:]",
        "faulthandler.enable(); faulthandler.disable(); ds[:]",
        pytest.param(
            "from torch.utils.data import DataLoader; list(DataLoader(ds, 2000, num_workers=1))",
            marks=pytest.mark.full,
        ),
    ],
)
@pytest.mark.posix
def test_a_shrunken_mapping_is_an_error_and_not_a_signal(tmp_path, reading):
    write_shards(tmp_path, [2000], 50)
    code = (
        f"{PRELUDE}os.truncate(path, 0)\ntry:\n  {reading}\nexcept ladle.DataError as e: print(e)"
    )
    assert "1.npy has shrunk" in run_python(code, tmp_path).stdout


@pytest.mark.parametrize(
    ("handlers", "dumps"),
    [
        ("pass", 0),
        ("faulthandler.enable(); ds[:]", 1),
        ("faulthandler.enable(); ds[:]; faulthandler.disable(); ds[:]", 0),
    ],
)
@pytest.mark.posix
def test_somebody_elses_bus_error_goes_where_it_would_have(tmp_path, handlers, dumps):
    write_shards(tmp_path, [2000], 50)
    fault = "mapped = np.load(path, mmap_mode='r'); os.truncate(path, 0); mapped.sum()"
    done = run_python(f"{PRELUDE}{handlers}\n{fault}", tmp_path, check=False)
    assert done.returncode == -signal.SIGBUS
    assert done.stderr.count("Fatal Python error") == dumps


@pytest.mark.linux
def test_mappings_end_with_their_dataset(tmp_path):
    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(str(tmp_path))

    write_shards(tmp_path, [5, 5, 5])
    ds = ladle.open(tmp_path)
    ds[:]
    assert mappings() == 3
    del ds
    assert mappings() == 0


def test_a_change_to_any_of_many_files_is_noticed_before_the_next_pass_begins(tmp_path):
    write_shards(tmp_path, [1] * 1100, 2)
    for place in (0, 127, 128, 1099):
        loader = ladle.Loader(ds := ladle.open(tmp_path), 100)
        list(loader)
        os.utime(path := ds.files[place].path, ns=(0, 0))
        with pytest.raises(ladle.DataError, match=rf"{path.name} has been rewritten"):
            next(iter(loader))
