"""Starts worker processes as new interpreters, where forking is missing or unsafe.

A worker says when it has imported the main module, gets the pickled dataset and transforms, and
answers whether it could load them. Sending them as the process's arguments would start the workers
one after another, and would hide the reason for a failure.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from multiprocessing.shared_memory import SharedMemory
from typing import Any, cast

import numpy as np

from ladle._fork import reset_in_child
from ladle._loader.fetching import Fetcher, group_bytes
from ladle._loader.workers.channels import CHANNELS, Channel, cause_of_death
from ladle._loader.workers.forking import disown
from ladle._loader.workers.process_main import follow_parent, serve

_MAX_SHARED_BYTES = 2**28
_REASON = "Worker processes are spawned here, not forked"
_OTHERWISE = 'Otherwise pass workers=0, or for a dataset that is not wrapped, executor="thread".'


class _Payload:
    """Pickles the work while its process is being started, as a shared lock or value requires."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self.pickled: bytes | memoryview = b""
        self.error: Exception | None = None  # raised later, or the process would be left running

    def __reduce__(self) -> tuple[Any, ...]:
        fetcher = self._fetcher
        try:
            self.pickled = ForkingPickler.dumps((fetcher.data, fetcher.pipeline, fetcher.config))
        except Exception as error:
            what = "transform or collate_fn" if _can_pickle(fetcher.data) else "dataset"
            self.error = TypeError(
                f"{_REASON}, so they need a pickle of the {what}, which failed: {error}. Define "
                "functions and classes at the top level of a module, use functools.partial instead "
                f"of a lambda, and open files on first use. {_OTHERWISE}"
            )
            self.error.__cause__ = error
        return int, ()


def _can_pickle(value: object) -> bool:
    with contextlib.suppress(Exception):
        return bool(ForkingPickler.dumps(value))
    return False


def start(fetcher: Fetcher, workers: int, started: list[BaseProcess]) -> list[list[Channel]]:
    """Returns each worker's channels, and adds its process to `started`."""
    with contextlib.ExitStack() as names:  # once they are unlinked, a crash cannot leak the memory
        each = [_start_one(fetcher, started, names) for _ in range(workers)]
        for (first, *_), payload in each:
            with _explaining_death(first.process):
                first.receive()
                first.pipe.send_bytes(payload.pickled)
        for (first, *_), _ in each:
            with _explaining_death(first.process):
                cause = first.receive()
            if cause:
                raise TypeError(
                    f"{_REASON}, and one could not load the dataset or the transforms: {cause}. "
                    "Move functions and classes into a module that it can import, out of any "
                    f'notebook or `if __name__ == "__main__":` block. {_OTHERWISE}'
                )
    return [channels for channels, _ in each]


def _start_one(
    fetcher: Fetcher, started: list[BaseProcess], names: contextlib.ExitStack
) -> tuple[list[Channel], _Payload]:
    context: Any = multiprocessing.get_context("spawn")
    ours, theirs = zip(*(context.Pipe() for _ in range(CHANNELS)), strict=True)
    # Windows reserves room in its page file for all of it, touched or not.
    size = min(
        2 * group_bytes(fetcher.pipeline, fetcher.config.schedule.usual_rows), _MAX_SHARED_BYTES
    )
    blocks = []
    for _ in range(CHANNELS):
        blocks.append(SharedMemory(create=True, size=size))
        names.callback(blocks[-1].unlink)
    payload, has_torch = _Payload(fetcher), "torch" in sys.modules
    arguments = (payload, theirs, blocks, os.getpid(), has_torch)
    process = context.Process(target=_main, args=arguments, name="ladle", daemon=True)
    process.start()
    started.append(process)
    reset_in_child(process, disown)
    for pipe in theirs:
        pipe.close()
    if payload.error:
        raise payload.error
    each = zip(ours, blocks, strict=True)
    return [Channel(process, pipe, cast(memoryview, one.buf), one) for pipe, one in each], payload


@contextlib.contextmanager
def _explaining_death(process: BaseProcess) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise RuntimeError(
            f"{cause_of_death(process)} {_REASON}, so each begins by importing your script. Put "
            f'the code that uses the loader under `if __name__ == "__main__":`. {_OTHERWISE}'
        ) from None


def _main(
    _: object, pipes: list[Connection], blocks: list[SharedMemory], parent: int, has_torch: bool
) -> None:
    follow_parent(parent)
    pipes[0].send(None)
    pickled = pipes[0].recv_bytes()
    try:
        if has_torch:  # its generator is seeded for each row only if it has been imported
            importlib.import_module("torch")
        data, pipeline, config = pickle.loads(pickled)
        fetcher = Fetcher(data, pipeline, np.empty, config._replace(prefetch=None, name=""))
    except Exception as error:
        return pipes[0].send(f"{type(error).__name__}: {error}")
    del pickled
    pipes[0].send(None)
    each = zip(pipes, blocks, strict=True)
    return serve(fetcher, {pipe: cast(memoryview, block.buf) for pipe, block in each})
