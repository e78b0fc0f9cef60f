"""Persistent worker processes."""

import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from ladle._arrays import Allocate
from ladle._loader.fetching import BatchGroup, Fetcher
from ladle._loader.output import OutputConverter
from ladle._loader.workers import forking, messages, spawning
from ladle._loader.workers.channels import CHANNELS, POLL_SECONDS, Channel, cause_of_death
from ladle._loader.workers.process_main import Task
from ladle._loader.workers.threads import ThreadWorkers
from ladle._platform import start_method


class ProcessPool:
    """Thread-safe. Each call blocks until a worker has replied."""

    def __init__(self, fetcher: Fetcher, workers: int) -> None:
        self._owner = os.getpid()
        self._processes: list[BaseProcess] = []
        self.close = weakref.finalize(self, _kill, self._owner, self._processes)
        self._free: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        self._checking, self._reaping = threading.Lock(), threading.Lock()
        self._cause = "The loader's worker processes were stopped in the middle of this pass."
        self.passes: set[str] = set()  # the names of the running passes
        start = forking.start if start_method() == "fork" else spawning.start
        try:
            channels = start(fetcher, workers, self._processes)
        except BaseException:
            self.close()
            raise
        for one_per_worker in zip(*channels, strict=True):
            for channel in one_per_worker:
                self._free.put(channel)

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
    def _channel(self) -> Iterator[Channel]:
        channel = None
        while channel is None:
            with contextlib.suppress(queue.Empty):
                channel = self._free.get(timeout=POLL_SECONDS)  # so that Ctrl-C works on Windows
        try:
            yield channel
        finally:
            self._free.put(channel)

    def _ask(self, channel: Channel, task: Task | None, allocate: Allocate) -> Any:
        try:
            if not self.close.alive:
                raise EOFError
            channel.pipe.send(task)
            message = channel.receive()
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
                self._cause = (
                    f"{cause_of_death(process)} With workers=0 the same code runs in this process, "
                    "where it can be debugged. The next pass starts new workers."
                )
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


def _kill(owner: int, processes: list[BaseProcess]) -> None:
    if owner == os.getpid():
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
