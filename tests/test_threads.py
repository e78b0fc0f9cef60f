import threading
from concurrent.futures import CancelledError

import pytest
from making import run_python

from ladle._threads import ThreadPool


@pytest.mark.parametrize("keep_alive", [False, True])
def test_tasks_run_in_order_but_for_urgent_and_cancelled_ones(keep_alive):
    pool, done = ThreadPool(1, keep_alive=keep_alive), []
    started, go = threading.Event(), threading.Event()
    running = pool.submit(lambda: started.set() or go.wait())
    started.wait()
    futures = {name: pool.submit(done.append, name, first=name == "c") for name in "abcd"}
    assert (running.cancel(), futures["b"].cancel(KeyError("why"))) == (False, True)
    go.set()
    futures["d"].wait()
    assert done == ["c", "a", "d"]
    with pytest.raises(KeyError, match="why"):
        futures["b"].result()
    assert pool.shutdown()


def test_no_task_is_lost_as_idle_threads_end():
    pool = ThreadPool(2)
    assert [pool.submit(int, n).result() for n in range(2000)] == list(range(2000))
    assert pool.shutdown()


def test_shutdown_wakes_those_who_wait_and_leaves_a_stuck_task_behind(monkeypatch):
    monkeypatch.setattr("ladle._threads.GRACE_SECONDS", 0.01)
    pool, started, go = ThreadPool(1, keep_alive=True), threading.Event(), threading.Event()
    stuck, queued = pool.submit(lambda: started.set() or go.wait()), pool.submit(int)
    started.wait()
    assert not pool.shutdown()
    with pytest.raises(CancelledError):
        queued.result()
    go.set()
    assert stuck.result()


def test_exit_waits_for_slow_reads_before_libraries_are_torn_down_but_not_for_stuck_ones():
    code = """
        import atexit, sys, threading, time, types
        from ladle._threads import ThreadPool

        inside, started = set(), threading.Barrier(4)

        def read(name, work):
            inside.add(name)
            started.wait()
            try:
                work()
            finally:
                inside.remove(name)

        def compute():
            end = time.monotonic() + 1.5
            while time.monotonic() < end:
                pass

        downloads, closed, live = ThreadPool(1), ThreadPool(1), ThreadPool(1, keep_alive=True)
        stuck = downloads.submit(read, "stuck", threading.Event().wait)
        closed.submit(read, "slow", compute)
        sys.modules["library"] = types.ModuleType("library")  # as h5py does when it is imported
        atexit.register(lambda: print(*inside))
        waiting = live.submit(read, "waiting", stuck.result)

        def consume():
            waiting.wait()
            live.submit(inside.add, "started during the exit")

        threading.Thread(target=consume, daemon=True).start()
        started.wait()
        assert not closed.shutdown(time.monotonic())
    """
    done = run_python(code)
    assert (done.stdout, done.stderr) == ("stuck\n", "")
