"""Starts worker processes by forking, so that neither dataset nor transforms are pickled."""

import mmap
import multiprocessing
import os
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from ladle._fork import reset_in_child, tasks_paused
from ladle._loader.fetching import Fetcher
from ladle._loader.workers.channels import CHANNELS, Channel
from ladle._loader.workers.process_main import follow_parent, serve

_SHARED_BYTES = 2**28  # only touched pages use memory


def start(fetcher: Fetcher, workers: int, started: list[BaseProcess]) -> list[list[Channel]]:
    """Returns each worker's channels, and adds its process to `started`."""
    with tasks_paused():
        return [_start_one(fetcher, started) for _ in range(workers)]


def _start_one(fetcher: Fetcher, started: list[BaseProcess]) -> list[Channel]:
    context: Any = multiprocessing.get_context("fork")
    ours, theirs = zip(*(context.Pipe() for _ in range(CHANNELS)), strict=True)
    # Anonymous, so that a crash cannot leak it.
    shared_memory = [memoryview(mmap.mmap(-1, _SHARED_BYTES)) for _ in range(CHANNELS)]
    arguments = (fetcher, dict(zip(theirs, shared_memory, strict=True)), os.getpid())
    process = context.Process(target=_main, args=arguments, name="ladle", daemon=True)
    process.start()
    started.append(process)
    reset_in_child(process, disown)
    for pipe in theirs:
        pipe.close()
    return [Channel(process, *pair) for pair in zip(ours, shared_memory, strict=True)]


def _main(fetcher: Fetcher, shared_memory: dict[Connection, memoryview], parent: int) -> None:
    follow_parent(parent)
    serve(fetcher, shared_memory)


def disown(process: BaseProcess) -> None:
    """Otherwise multiprocessing would terminate these workers when a child of os.fork exits."""
    vars(multiprocessing.process)["_children"].discard(process)
