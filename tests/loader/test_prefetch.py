import signal
import subprocess
import threading
import traceback

import numpy as np
import pytest
from making import counting, numbered, python_command, run_python

import ladle
from ladle._loader.buffers import BufferPool


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ladle")]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("bad_step", [0, 1, 333])
def test_a_workers_exception_reaches_the_consumer_at_its_step(workers, bad_step):
    def fail_there(batch):
        if batch["_index"][0] == bad_step:
            raise ZeroDivisionError("mine")
        return batch

    loader, seen = ladle.Loader(counting(500), 1, transform=fail_there, workers=workers), []
    with pytest.raises(ZeroDivisionError, match="mine") as caught:
        seen.extend(loader)
    assert len(seen) == loader.step == bad_step
    assert "fail_there" in "".join(traceback.format_tb(caught.tb))
    assert not our_threads()


def test_break_and_the_last_batch_leave_no_thread():
    loader = ladle.Loader(counting(10_000), 2, workers=3)
    for _ in loader:
        assert our_threads()
        break
    assert not our_threads()
    batches = iter(loader)
    for _ in range(len(loader)):
        next(batches)
    assert not our_threads()


def test_slow_transforms_run_side_by_side_and_only_a_little_ahead():
    meeting, started = threading.Barrier(3, timeout=60), []

    def meet(batch):
        started.append(batch)
        if batch["_index"][0] < 3:
            meeting.wait()
        return batch

    next(iter(ladle.Loader(counting(10_000), 1, transform=meet, workers=3)))
    assert 3 <= len(started) < 10


def test_ctrl_c_leaves_no_thread():
    code = """
        import ladle, numpy as np, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        slow = lambda batch: time.sleep(0.05) or batch
        try:
            for batch in ladle.Loader(ladle.open(np.arange(10**6)), 1, transform=slow):
                if batch["_index"][0] == 0:
                    print(threading.active_count() > 1, flush=True)
        except KeyboardInterrupt:
            print(threading.active_count())
    """
    with subprocess.Popen(python_command(code), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "True\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "1\n"


def test_exit_in_the_middle_of_a_pass_is_quiet():
    code = """
        import ladle, numpy as np
        batches = iter(ladle.Loader(ladle.open(np.ones((10**5, 200))), 64, shuffle=True))
        next(batches)
    """
    assert run_python(code).stderr == ""


def test_a_forked_child_can_start_a_pass_or_finish_its_parents(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(50_000))
    code = """
        import ladle, os, sys
        loader = ladle.Loader(ladle.open(sys.argv[1]), 10, shuffle=True)
        batches = iter(loader)
        first = next(batches)["x"].sum()
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        print(first + sum(b["x"].sum() for b in batches), sum(b["x"].sum() for b in loader))
    """
    assert run_python(code, tmp_path).stdout.split() == [str(np.arange(50_000).sum())] * 4


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[1:].T, memoryview, np.from_dlpack])
def test_recycling_never_changes_what_the_caller_still_holds(monkeypatch, hold):
    monkeypatch.setattr("ladle._loader.prefetch._CHUNK_STEPS", 2)
    loader = ladle.Loader(ladle.open(numbered(4000, 256)), 40, shuffle=True)
    held, addresses = [], set()
    for _ in range(3):
        for step, batch in enumerate(loader):
            addresses.add(batch["data"].ctypes.data)
            if step % 17 == 0:
                held.append((hold(batch["data"]), np.array(hold(batch["data"].copy()))))
    assert len(addresses) < 100  # so memory was in fact recycled
    for kept, copy in held:
        np.testing.assert_array_equal(np.array(kept), copy)


def test_a_buffer_comes_back_only_when_its_last_view_is_gone():
    made = []
    pool = BufferPool(1, lambda size: made.append(size) or np.empty(size, np.uint8))
    shape, dtype = (1000, 100), np.dtype("f4")
    view = pool(shape, dtype)[5:].view("u1")
    other = pool(shape, dtype)
    assert len(made) == 2
    assert other.ctypes.data % 64 == 0
    del view, other
    kept = [pool(shape, dtype), pool(shape, dtype)]
    assert len(made) == 3  # one came back, and one was over the number of spares
    assert not np.shares_memory(*kept)
