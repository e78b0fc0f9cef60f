"""Persistent worker processes. They are forked, so neither dataset nor transforms are pickled."""

import contextlib
import mmap
import multiprocessing
import os
import queue
import signal
import threading
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from ladle._arrays import Allocate
from ladle._fork import reset_in_child, tasks_paused
from ladle._loader.fetching import BatchGroup, Fetcher
from ladle._loader.output import OutputConverter
from ladle._loader.workers import messages
from ladle._loader.workers.process_main import Task, serve
from ladle._loader.workers.threads import ThreadWorkers
from ladle._platform import PROCESS_CONTEXT

CHANNELS = 2  # tasks in flight per worker, so that it stays busy while a result is collected
_SHARED_BYTES = 2**28  # only touched pages use memory; arrays that do not fit go by pipe
_POLL_SECONDS = 0.2


class _Channel(NamedTuple):
    process: BaseProcess
    pipe: Connection
    shared_memory: mmap.mmap  # anonymous, so that a crash cannot leak it


class ProcessPool:
    """Thread-safe. Each call blocks until a worker has replied."""

    def __init__(self, fetcher: Fetcher, workers: int) -> None:
        self._owner = os.getpid()
        self._processes: list[BaseProcess] = []
        self.close = weakref.finalize(self, _kill, self._owner, self._processes)
        self._free: queue.SimpleQueue[_Channel] = queue.SimpleQueue()
        self._checking, self._reaping = threading.Lock(), threading.Lock()
        self._cause = "The loader's worker processes were stopped in the middle of this pass."
        self.passes: set[str] = set()  # the names of the running passes
        with tasks_paused():
            channels = [self._start(fetcher) for _ in range(workers)]
        for one_per_worker in zip(*channels, strict=True):
            for channel in one_per_worker:
                self._free.put(channel)

    def _start(self, fetcher: Fetcher) -> list[_Channel]:
        ours, theirs = zip(*(PROCESS_CONTEXT.Pipe() for _ in range(CHANNELS)), strict=True)
        shared_memory = [mmap.mmap(-1, _SHARED_BYTES) for _ in range(CHANNELS)]
        arguments = (fetcher, dict(zip(theirs, shared_memory, strict=True)), self._owner)
        process = PROCESS_CONTEXT.Process(target=serve, args=arguments, name="ladle", daemon=True)
        process.start()
        self._processes.append(process)
        reset_in_child(process, _disown)
        for pipe in theirs:
            pipe.close()
        return [_Channel(process, *pair) for pair in zip(ours, shared_memory, strict=True)]

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self.close.alive

    def fetch(self, fetcher: Fetcher, steps: range) -> BatchGroup:
        with self._channel() as channel:
            group: BatchGroup = self._ask(channel, (steps, fetcher.config), fetcher.allocate)
        return group

    def check_unchanged(self, allocate: Allocate) -> None:
        """Have each worker check the files that it has mapped."""
        with self._checking, contextlib.ExitStack() as held:
            count = CHANNELS * len(self._processes)
            channels = [held.enter_context(self._channel()) for _ in range(count)]
            for channel in {channel.process: channel for channel in channels}.values():
                self._ask(channel, None, allocate)

    @contextlib.contextmanager
    def _channel(self) -> Iterator[_Channel]:
        channel = self._free.get()
        try:
            yield channel
        finally:
            self._free.put(channel)

    def _ask(self, channel: _Channel, task: Task | None, allocate: Allocate) -> Any:
        try:
            if not self.close.alive:
                raise EOFError
            channel.pipe.send(task)
            # A worker's own children may keep its end of the pipe open after it has died.
            while not channel.pipe.poll(_POLL_SECONDS):
                if not channel.process.is_alive():
                    raise EOFError
            message = channel.pipe.recv()
        except (EOFError, OSError):
            raise self._death(channel.process) from None
        except BaseException:  # such as Ctrl-C: the next task would get this task's reply
            self.close()
            raise
        return messages.unpack(message, channel.shared_memory, allocate)

    def _death(self, process: BaseProcess) -> RuntimeError:
        with self._reaping:
            # Only the first thread to notice records the cause, since it kills the other workers.
            if self.close.alive:
                process.join(1)
                self._cause = _cause_of_death(process)
                self.close()
        return RuntimeError(self._cause)


class ProcessWorkers(ThreadWorkers):
    def __init__(
        self, fetcher: Fetcher, converter: OutputConverter, workers: int, pool: ProcessPool
    ) -> None:
        super().__init__(fetcher, converter, CHANNELS * workers)
        self._pool = pool
        self.check_unchanged()
        pool.passes.add(fetcher.config.name)

    def fetch(self, steps: range) -> BatchGroup:
        return self._prepared(self._pool.fetch(self.fetcher, steps))

    def check_unchanged(self) -> None:
        self._pool.check_unchanged(self.fetcher.allocate)

    def shutdown(self) -> None:
        self._pool.passes.discard(self.fetcher.config.name)
        # Workers that are still busy would hold up the next pass, perhaps for ever.
        if not self._threads.shutdown() and not self._pool.passes:
            self._pool.close()
            self._threads.shutdown()


def _cause_of_death(process: BaseProcess) -> str:
    code = process.exitcode or 0
    how = f"exited with code {code}"
    if code < 0:
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
    if code == -signal.SIGKILL:
        how += ", which often means that memory ran out"
    return (
        f"The loader's worker process {process.pid} died: it {how}. With workers=0 the same code "
        "runs in this process, where it can be debugged. The next pass starts new workers."
    )


def _disown(process: BaseProcess) -> None:
    """Otherwise multiprocessing would terminate these workers when a child of os.fork exits."""
    vars(multiprocessing.process)["_children"].discard(process)


def _kill(owner: int, processes: list[BaseProcess]) -> None:
    if owner == os.getpid():
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
