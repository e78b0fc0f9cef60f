import ctypes
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from making import column, counting, numbered, python_command, run_python, write_shards

import ladle


def with_pid(batch):
    return batch | {"pid": np.full(len(batch["data"]), os.getpid())}


def make(transform=with_pid, dataset=None, **options):
    options = {"workers": 2, "executor": "process", "transform": transform} | options
    return ladle.Loader(dataset or counting(200), 4, **options)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_workers_that_run_the_users_code_end_with_their_pass():
    loader = make()
    pids = set(column(loader, "pid"))
    assert len(pids - {os.getpid()}) == 2
    assert not any(map(is_running, pids))


def test_other_workers_persist_across_passes_and_end_with_their_loader():
    children = lambda: {child.pid for child in multiprocessing.active_children()}  # noqa: E731
    before, loader = children(), make(None)
    list(loader)
    pids = children() - before
    next(iter(loader))
    assert column(loader).tolist() == list(range(200))
    assert (len(pids), children() - before) == (2, pids)
    del loader
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("executor", [None, "process"])
def test_batches_that_the_loop_or_the_transform_keeps_do_not_change(executor):
    rows, kept = numbered(400, 3000), []

    def checks_what_it_kept(batch):
        kept.append((batch["data"], batch["_index"]))
        is_intact = all(np.array_equal(values, rows[index]) for values, index in kept[-30:])
        return batch | {"is_intact": np.full(4, is_intact)}

    for transform in (checks_what_it_kept, lambda batch: batch | {"is_intact": np.ones(4)}):
        loader = make(transform, ladle.open(rows), executor=executor, shuffle=True)
        batches = [*loader, *loader]
        assert column(batches, "is_intact").all()
        np.testing.assert_array_equal(column(batches, "data"), rows[column(batches)])


def test_a_transform_may_reuse_its_output_array():
    out = np.empty(4, np.int64)
    loader = make(lambda batch: {"x": np.negative(batch["data"], out=out)}, executor=None)
    assert column(loader, "x").tolist() == [-row for row in range(200)]


def test_a_batch_that_a_forked_child_has_does_not_change_when_the_parent_drops_it():
    rows = numbered(2000, 3000)
    batches = iter(make(lambda batch: batch, ladle.open(rows), executor=None))
    batch, context = next(batches), multiprocessing.get_context("fork")
    done = context.Event()
    child = context.Process(
        target=lambda: done.wait() and os._exit(not np.array_equal(batch["data"], rows[:4]))
    )
    child.start()
    batch = None
    assert sum(1 for _ in batches) == 499
    done.set()
    child.join()
    assert child.exitcode == 0


def test_a_result_that_cannot_leave_its_worker_is_explained():
    with pytest.raises(TypeError, match=r"must be pickled.*workers=0"):
        list(ladle.Loader(counting(4), 2, collate_fn=lambda rows: (row for row in rows)))


@pytest.mark.parametrize("window", [2**28, 5000], ids=["shared memory", "overflowing"])
def test_batches_are_the_callers_to_keep_and_lambdas_work(monkeypatch, window):
    monkeypatch.setattr("ladle._loader.workers.forking._SHARED_BYTES", window)
    rows = numbered(200, 3000)
    days = lambda b: {"x": -b["data"], "day": b["_index"].astype("M8[D]")}  # noqa: E731
    batches = list(make(days, ladle.open(rows), shuffle=True))
    np.testing.assert_array_equal(column(batches, "x"), -rows[column(batches)])
    np.testing.assert_array_equal(column(batches, "day").view("i8"), column(batches))
    assert all(values.flags.behaved for batch in batches for values in batch.values())


class Particular(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} and {other}")
        self.unpicklable = lambda: None


@pytest.mark.parametrize("bad_step", [0, 37])
@pytest.mark.parametrize(
    ("raised", "arrives"),
    [(KeyError("this and that"), KeyError), (Particular("this", "that"), RuntimeError)],
)
def test_a_workers_exception_arrives_at_its_step_with_its_traceback(bad_step, raised, arrives):
    def fail_there(batch):
        if batch["_index"][0] == 4 * bad_step:
            raise raised
        return batch

    seen = []
    with pytest.raises(arrives, match="this and that") as caught:
        seen.extend(make(fail_there))
    assert len(seen) == bad_step
    assert "fail_there" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9.*memory"),
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: signal.signal(signal.SIGSEGV, signal.SIG_DFL) or ctypes.string_at(0), "signal 11"),
    ],
)
def test_a_worker_that_dies_is_an_error_and_the_next_pass_works(tmp_path, die, message):
    def die_once(batch):
        if batch["_index"][0] == 80 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        return batch

    loader = make(die_once)
    with pytest.raises(RuntimeError, match=f"worker process .* died.*{message}"):
        list(loader)
    loader.set_epoch(0)
    assert column(loader).tolist() == list(range(200))


def test_workers_do_not_repeat_one_anothers_global_draws():
    draws = column(make(lambda batch: {"r": np.random.random(4)}), "r")  # noqa: NPY002
    assert len(set(draws)) == 200


def test_workers_notice_a_changed_file(tmp_path):
    write_shards(tmp_path, [10] * 40)
    loader = make(dataset=ladle.open(tmp_path))
    list(loader)
    (tmp_path / "40.npy").unlink()
    with pytest.raises(ladle.DataError, match=r"40\.npy has vanished"):
        next(iter(loader))


def test_workers_can_use_torch_after_the_parent_has():
    code = """
        import ladle, torch
        big = torch.ones(2**20)
        total = lambda batch: {"sum": [float((big * big).sum())]}
        total(None)
        loader = ladle.Loader(ladle.wrap(range(3)), 1, transform=total)
        print([batch["sum"] for batch in loader])
    """
    assert run_python(code).stdout == f"{[[2.0**20]] * 3}\n"


@pytest.mark.parametrize("stop", ["ctrl-c", "kill", "exit"])
def test_nothing_is_left_behind_even_with_workers_stuck(stop):
    code = """
        import ladle, multiprocessing, signal, sys, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stuck = lambda batch: time.sleep(600 * (batch["_index"][0] > 0)) or batch
        for batch in ladle.Loader(ladle.wrap(range(99)), 1, transform=stuck, workers=2):
            print(*(child.pid for child in multiprocessing.active_children()), flush=True)
            if sys.argv[1] == "exit":
                sys.exit()
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(python_command(code, stop), start_new_session=True, **pipes) as parent:
        pids = parent.stdout.readline().split()
        assert len(pids) == 2
        assert "/dev/shm" not in Path(f"/proc/{pids[0]}/maps").read_text()
        if stop == "ctrl-c":
            os.killpg(parent.pid, signal.SIGINT)
        elif stop == "kill":
            parent.kill()
        assert parent.communicate(timeout=60)[1].count("Traceback") == (stop == "ctrl-c")
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_peek_at_slow_work_does_not_end_the_workers_of_the_pass_around_it(monkeypatch):
    monkeypatch.setattr("ladle._threads.GRACE_SECONDS", 0.001)
    loader, seen = make(lambda batch: time.sleep(0.02) or batch, counting(40)), []
    for batch in loader:
        seen.append(batch)
        if len(seen) == 2:
            next(iter(loader))
    assert column(seen).tolist() == list(range(40))


def test_workers_start_under_a_limit_on_address_space():
    code = """
        import ladle, numpy as np, resource
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
        loader = ladle.Loader(ladle.open(np.arange(9)), 3, transform=lambda b: b, workers=2)
        print(sum(batch["data"].sum() for batch in loader))
    """
    assert run_python(code).stdout == "36\n"
