import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import spawned
from making import assert_same, column, counting, run, write_shards

import ladle
from ladle import _platform
from ladle.transforms import Normalize, RandomFlip


@pytest.fixture(autouse=True)
def spawn(monkeypatch, request):
    monkeypatch.setenv("LADLE_START_METHOD", "spawn")
    if not request.node.get_closest_marker("full"):
        # If another test has imported PyTorch, each worker would spend seconds on it too.
        monkeypatch.delitem(sys.modules, "torch", raising=False)


def make(dataset, workers=2, **options):
    return ladle.Loader(dataset, 4, workers=workers, executor="process", **options)


def script(tmp_path, code):
    (tmp_path / "train.py").write_text(textwrap.dedent(code))
    return [sys.executable, tmp_path / "train.py"]


def assert_same_epochs(dataset, **options):
    spawning, inline = make(dataset, **options), make(dataset, 0, **options)
    for _ in range(2):
        for got, expected in zip(spawning, inline, strict=True):
            assert_same(got, expected)


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_files_give_the_same_batches_as_without_workers(tmp_path, shuffle):
    write_shards(tmp_path, [30, 7, 50], 40, 40)
    transform = [RandomFlip(), Normalize(1, 2)]
    assert_same_epochs(ladle.open(tmp_path), shuffle=shuffle, transform=transform)


def test_a_wrapped_dataset_draws_the_same_as_without_workers():
    assert_same_epochs(ladle.wrap(spawned.Noisy()), shuffle=True)


@pytest.mark.full
def test_a_dataset_that_imports_torch_late_draws_the_same_too():
    import torch  # noqa: F401

    assert_same_epochs(ladle.wrap(spawned.LazyTorch()))


def test_workers_persist_end_with_their_loader_and_leave_no_shared_memory():
    names = lambda: set(os.listdir("/dev/shm")) if sys.platform == "linux" else set()  # noqa: E731
    before, loader = names(), make(counting(80), transform=spawned.with_pid)
    pids = set(column(loader, "pid"))
    assert set(column(loader, "pid")) == pids
    assert len(pids - {os.getpid()}) == 2
    assert not [name for name in names() - before if name.startswith("psm_")]
    del loader
    assert not pids & {child.pid for child in multiprocessing.active_children()}


def test_batches_that_exceed_the_shared_memory_arrive_whole():
    for batch in make(counting(8), 1, transform=spawned.enlarged):
        assert batch["data"].shape == (4, 2**20)
        assert (batch["data"] == batch["_index"][:, None]).all()


def test_a_dataset_may_hold_values_that_are_shared_between_processes():
    dataset = ladle.wrap(spawned.Counted(calls := multiprocessing.get_context("spawn").Value("i")))
    calls.value = 0
    assert column(make(dataset), "data").tolist() == list(range(10))
    assert calls.value == 10


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (spawned.fail_at_eight, KeyError, "this and that"),
        (spawned.exit_at_eight, RuntimeError, "died: it exited with code 3"),
    ],
)
def test_a_workers_failure_is_raised(transform, error, message):
    with pytest.raises(error, match=message):
        list(make(counting(40), 1, transform=transform))


def test_what_cannot_be_pickled_is_named_and_no_worker_is_left():
    before = multiprocessing.active_children()
    with pytest.raises(
        TypeError, match=r"pickle of the transform or collate_fn.*lambda.*executor="
    ):
        list(make(counting(8), transform=lambda batch: batch))
    (locked := spawned.Noisy()).lock = threading.Lock()
    with pytest.raises(TypeError, match=r"pickle of the dataset.*lock"):
        list(make(ladle.wrap(locked)))
    assert set(multiprocessing.active_children()) <= set(before)


def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path):
    code = "import ladle; list(ladle.Loader(ladle.wrap(range(10**6)), 2, executor='process'))"
    last_line = run(script(tmp_path, code), check=False).stderr.splitlines()[-1]
    assert 'under `if __name__ == "__main__":`' in last_line


def test_a_function_that_a_worker_cannot_import_is_named(tmp_path):
    code = """
        import ladle
        if __name__ == "__main__":
            def hidden(batch): return batch
            list(ladle.Loader(ladle.wrap(range(8)), 2, executor="process", transform=hidden))
    """
    last_line = run(script(tmp_path, code), check=False).stderr.splitlines()[-1]
    assert "could not load" in last_line
    assert "'hidden'" in last_line


def test_stuck_workers_end_when_their_parent_is_killed(tmp_path):
    code = """
        import ladle, time
        def stuck(batch): return time.sleep(600 * (batch["_index"][0] > 0)) or batch
        if __name__ == "__main__":
            for batch in ladle.Loader(ladle.wrap(range(99)), 1, transform=stuck, workers=2):
                print("started", flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(script(tmp_path, code), **pipes) as parent:
        assert parent.stdout.readline() == "started\n"
        parent.kill()
        assert parent.communicate(timeout=60)[0] == ""  # the workers hold these pipes too


@pytest.mark.parametrize(("system", "method"), [("darwin", "spawn"), ("linux", "fork")])
@pytest.mark.posix
def test_macos_spawns_by_default(monkeypatch, system, method):
    monkeypatch.delenv("LADLE_START_METHOD")
    monkeypatch.setattr(sys, "platform", system)
    assert _platform.start_method() == method


def test_an_unknown_start_method_is_refused(monkeypatch):
    monkeypatch.setenv("LADLE_START_METHOD", "forkserver")
    with pytest.raises(ValueError, match="LADLE_START_METHOD must be one of"):
        list(make(ladle.open(np.arange(8))))


def test_by_default_code_that_cannot_be_sent_runs_in_the_calling_thread():
    def where(batch):
        return batch | {"is_here": np.full(4, (os.getpid(), threading.get_ident()) == here)}

    here = os.getpid(), threading.get_ident()
    for dataset in (counting(40), ladle.wrap(range(40))):
        batches = list(ladle.Loader(dataset, 4, transform=where, workers=1))
        assert column(batches, "data").tolist() == list(range(40))
        assert column(batches, "is_here").all()


@pytest.mark.parametrize("guard", ['if __name__ == "__main__":', "if True:"])
def test_by_default_a_script_gets_workers_only_if_they_would_not_run_it_again(tmp_path, guard):
    code = f"""
        import ladle, numpy as np, os
        scale = 1
        def where(batch): return {{"pid": [os.getpid()], "x": batch["data"] * scale}}
        {guard}
            loader = ladle.Loader(ladle.open(np.ones(1, int)), 1, transform=where, workers=1)
            for scale in (2, 3):
                print([(batch["pid"][0] == os.getpid(), int(batch["x"][0])) for batch in loader])
    """
    is_here = guard == "if True:"
    assert run(script(tmp_path, code)).stdout == f"[({is_here}, 2)]\n[({is_here}, 3)]\n"


def test_a_file_opened_on_first_use_and_a_changed_attribute_reach_the_workers(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(40)))
    loader = make(ladle.wrap(dataset := spawned.Lazy(tmp_path / "bytes")), 1)
    for dataset.scale in (1, 2):
        assert column(loader, "data").tolist() == [dataset.scale * row for row in range(40)]
