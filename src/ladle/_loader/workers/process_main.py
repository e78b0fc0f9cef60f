"""What runs in a worker process."""

import gc
import mmap
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np

from ladle._loader.buffers import BufferPool
from ladle._loader.fetching import Fetcher, group_bytes
from ladle._loader.workers import messages


class Task(NamedTuple):
    steps: range
    of_pass: dict[str, Any]  # the parts of the Fetcher that differ from pass to pass


def serve(fetcher: Fetcher, windows: dict[Connection, mmap.mmap], parent: int) -> None:
    """Answers each task with its chunk, and None with a check of the files. It never returns."""
    gc.freeze()  # the parent's garbage is the parent's to finalise
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent acts
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    # A transform that uses a global generator would else draw the same numbers in every worker.
    np.random.seed()  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(1)  # its threads did not survive the fork, and it would wait for them
    spare_bytes = 2 * group_bytes(fetcher.pipeline, fetcher.schedule.usual_rows)
    fetcher = fetcher._replace(allocate=BufferPool(spare_bytes), name="")
    try:
        while True:
            tasks = [(pipe, pipe.recv()) for pipe in wait(windows) if isinstance(pipe, Connection)]
            for pipe, task in sorted(tasks, key=lambda one: one[1].steps.start if one[1] else 0):
                if (
                    task and task.of_pass["name"] != fetcher.name
                ):  # else it keeps what it has learnt
                    fetcher = fetcher._replace(**task.of_pass)
                pipe.send(_answer(fetcher, task, windows[pipe]))
    except (EOFError, OSError):  # the parent has gone
        os._exit(0)


def _answer(fetcher: Fetcher, task: Task | None, window: mmap.mmap) -> messages.Message:
    try:
        if task is None:
            fetcher.dataset._check()
            return messages.wrap(None, window)
        chunk = fetcher.fetch(task.steps)
        if chunk.error is not None:
            chunk = chunk._replace(error=messages.portable(chunk.error))
        return messages.wrap(chunk, window)
    except Exception as error:
        return messages.wrap_error(error, window)
    finally:
        for stream in (sys.stdout, sys.stderr):  # workers end by being killed
            if stream is not None:
                stream.flush()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)
