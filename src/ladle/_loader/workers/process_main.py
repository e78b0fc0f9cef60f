"""The main loop of a worker process."""

import gc
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection, wait

import numpy as np

from ladle._loader.buffers import BufferPool
from ladle._loader.fetching import Fetcher, PassConfig, group_bytes
from ladle._loader.workers import messages
from ladle._platform import wait_for_parent_exit

Task = tuple[range, PassConfig]


def follow_parent(parent: int) -> None:
    """Leaves Ctrl-C to the parent, which gets it too, and exits when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def serve(fetcher: Fetcher, shared_memory: dict[Connection, memoryview]) -> None:
    """Fetches a batch group per task, or checks the files if the task is None. Never returns."""
    gc.freeze()  # so that finalizers of the parent's objects do not run here
    # Otherwise a transform that uses a global generator would draw the same in every worker.
    np.random.seed()  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(1)  # its threads did not survive the fork, and it would wait for them
    buffers = BufferPool(2 * group_bytes(fetcher.pipeline, fetcher.config.schedule.usual_rows))
    try:
        while True:
            ready = wait(shared_memory)
            tasks = [(pipe, pipe.recv()) for pipe in shared_memory if pipe in ready]
            for pipe, task in sorted(tasks, key=lambda one: one[1][0].start if one[1] else 0):
                if task and (task[1].name, buffers) != (fetcher.config.name, fetcher.allocate):
                    fetcher = Fetcher(fetcher.data, fetcher.pipeline, buffers, task[1])
                pipe.send(_answer(fetcher, task, shared_memory[pipe]))
    except (EOFError, OSError):  # the parent has gone
        os._exit(0)


def _answer(fetcher: Fetcher, task: Task | None, shared_memory: memoryview) -> messages.Message:
    try:
        if task is None:
            fetcher.columns.check_unchanged()
            return messages.pack(None, shared_memory)
        group = fetcher.fetch(task[0])
        if group.error is not None:
            group = group._replace(error=messages.picklable_error(group.error))
        return messages.pack(group, shared_memory)
    except Exception as error:
        return messages.pack(messages.picklable_error(error), shared_memory)._replace(is_error=True)
    finally:
        for stream in (sys.stdout, sys.stderr):  # workers are killed, so nothing flushes at exit
            if stream is not None:
                stream.flush()


def _end_with(parent: int) -> None:
    wait_for_parent_exit(parent)
    os._exit(0)
