"""A fork copies every lock as it stands, but only one thread. Each test runs in a new process."""

import numpy as np
import pytest
from making import run_python, write_shards


@pytest.mark.parametrize(
    "other", ["ladle.Loader(ds, 1, executor='process')", "DataLoader(ds, num_workers=2)"]
)
def test_a_fork_waits_for_a_transform_that_holds_a_lock(other):
    code = f"""
        import ladle, numpy as np, threading, time
        {"from torch.utils.data import DataLoader" * ("DataLoader" in other)}
        lock = threading.Lock()

        class Locking:
            def __len__(self):
                return 6

            def __getitem__(self, row):
                with lock:
                    return row

        def slow(batch):
            with lock:
                time.sleep(0.1)
            return batch

        ds = ladle.wrap(Locking())
        threads = ladle.Loader(ladle.open(np.arange(6)), 1, transform=slow, executor="thread")
        next(first := iter(threads))
        time.sleep(0.02)
        print([int(batch["data"][0]) for batch in {other}], len(list(first)))
    """
    assert run_python(code).stdout == "[0, 1, 2, 3, 4, 5] 5\n"


@pytest.mark.parametrize(
    ("stuck_in", "work"),
    [
        ("ladle._platform.available_memory", "ladle.open(path, mmap=True)[::1000]"),
        ("ladle._formats.literal.parse", "ladle.open(path)"),
        ("ladle._generators.seeds_of", "ladle.wrap(range(3))"),
    ],
)
def test_a_child_is_free_of_the_locks_that_another_thread_holds(tmp_path, stuck_in, work):
    np.save(tmp_path / "a.npy", np.ones(2**22))
    code = f"""
        import ladle, os, pkgutil, signal, sys, threading
        path, (module, _, name) = sys.argv[1], "{stuck_in}".rpartition(".")
        module, inside = pkgutil.resolve_name(module), threading.Event()
        real = getattr(module, name)
        setattr(module, name, lambda *_: inside.set() or threading.Event().wait())
        threading.Thread(target=lambda: {work}, daemon=True).start()
        assert inside.wait(60)
        if not (child := os.fork()):
            signal.alarm(30)
            setattr(module, name, real)
            {work}
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, tmp_path).stdout == "0\n"


def test_a_fork_gives_up_on_a_stuck_transform_and_a_transform_may_fork():
    code = """
        import ladle, numpy as np, os, time
        ladle._fork._WAIT_SECONDS = 0.1

        def forking(batch):
            if not (child := os.fork()):
                os._exit(0)
            return {"status": [os.waitpid(child, 0)[1]]}

        ds = ladle.open(np.arange(6))
        stuck = lambda batch: time.sleep(600 * (batch["_index"][0] > 0)) or batch
        next(held := iter(ladle.Loader(ds, 1, transform=stuck, executor="thread")))
        loader = ladle.Loader(ds, 1, transform=forking, executor="thread")
        print([batch["status"][0] for batch in loader])
    """
    assert run_python(code).stdout == "[0, 0, 0, 0, 0, 0]\n"


def test_a_forked_childs_exit_leaves_its_parents_workers_alone(tmp_path):
    write_shards(tmp_path, [500])
    code = """
        import ladle, os, sys
        loader = ladle.Loader(ladle.open(sys.argv[1]), 1, executor="process", workers=2)
        next(batches := iter(loader))
        if not (child := os.fork()):
            sys.exit()
        print(os.waitpid(child, 0)[1], len(list(batches)), len(list(loader)))
    """
    done = run_python(code, tmp_path)
    assert (done.stdout, done.stderr) == ("0 499 500\n", "")
