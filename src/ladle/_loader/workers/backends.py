"""Who makes a pass's chunks. Threads of this process fetch, or wait for somebody who does."""

import os
import pickle
import sys
from concurrent import futures
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import numpy as np

from ladle._loader.fetching import BatchGroup, Fetcher
from ladle._loader.output import OutputConverter
from ladle._loader.workers.executor import FetchTask, SerializedFetcher
from ladle._loader.workers.processes import CHANNELS, ProcessPool
from ladle._threads import Future, ThreadPool

_AHEAD_BYTES = 2**25  # of all chunks in flight, unless single batches are larger


def groups_in_flight(workers: int) -> int:
    return workers + 2


class ThreadWorkers:
    """Fetches on threads or, with no workers, inline."""

    def __init__(self, fetcher: Fetcher, converter: OutputConverter, workers: int) -> None:
        self.ahead = groups_in_flight(workers) if workers else 0
        self.fetcher = fetcher._replace(max_bytes=_AHEAD_BYTES // max(self.ahead, 4))
        self.converter = converter
        self.process = os.getpid()
        self._threads = ThreadPool(workers)

    def submit(self, steps: range) -> Future[BatchGroup]:
        return self._threads.submit(self.make, steps)

    def make(self, steps: range) -> BatchGroup:
        return self._prepared(self.fetcher.fetch(steps))

    def _prepared(self, chunk: BatchGroup) -> BatchGroup:
        return chunk._replace(batches=self.converter.prepare(chunk.batches))

    def check(self) -> None:
        self.fetcher.dataset._check()

    def shutdown(self) -> None:
        self._threads.stop()


class ExecutorWorkers(ThreadWorkers):
    def __init__(
        self, fetcher: Fetcher, converter: OutputConverter, workers: int, executor: Executor
    ) -> None:
        # A cluster's size has nothing to do with this machine's, and a second task for each of its
        # threads hides the round trip.
        super().__init__(fetcher, converter, max(workers, 2 * _dask_threads(executor)))
        self._executor = executor
        # Dask has imported cloudpickle, and its users expect lambdas to travel.
        pickler = pickle if isinstance(executor, ProcessPoolExecutor) else None
        self._serialized = SerializedFetcher(
            self.fetcher, (pickler or sys.modules.get("cloudpickle", pickle)).dumps
        )
        self._theirs: set[futures.Future[BatchGroup | None]] = set()
        self._is_first, self._is_shut_down = True, False

    def submit(self, steps: range) -> Future[BatchGroup]:
        future, self._is_first = self._send(steps, in_full=self._is_first), False
        return self._threads.submit(self._collect, future, steps)

    def _send(self, steps: range, in_full: bool) -> "futures.Future[BatchGroup | None]":
        future = self._executor.submit(FetchTask(self._serialized, steps, in_full))
        self._theirs.add(future)
        if self._is_shut_down:
            future.cancel()
        return future

    def _collect(self, future: "futures.Future[BatchGroup | None]", steps: range) -> BatchGroup:
        while (chunk := future.result()) is None:
            self._theirs.discard(future)
            future = self._send(steps, in_full=True)
        self._theirs.discard(future)
        batches = [{name: _owned(one) for name, one in batch.items()} for batch in chunk.batches]
        return self._prepared(chunk._replace(batches=batches))

    def check(self) -> None:
        self.fetcher.dataset._check(read_elsewhere=True)  # no task can be sent to every worker

    def shutdown(self) -> None:
        self._is_shut_down = True
        for future in self._theirs.copy():
            future.cancel()
        super().shutdown()


def _dask_threads(executor: Executor) -> int:
    nthreads = getattr(getattr(executor, "_client", None), "nthreads", dict)
    return sum(nthreads().values())


def _owned(values: Any) -> Any:
    """Dask's arrays are views of a network message: maybe read-only, and at any address."""
    if isinstance(values, np.ndarray) and not (values.flags.writeable and values.flags.aligned):
        return values.copy()
    return values


class ProcessWorkers(ThreadWorkers):
    def __init__(
        self, fetcher: Fetcher, converter: OutputConverter, workers: int, pool: ProcessPool
    ) -> None:
        super().__init__(fetcher, converter, CHANNELS * workers)
        self._pool = pool
        pool.check(fetcher.allocate)
        pool.passes.add(fetcher.name)

    def make(self, steps: range) -> BatchGroup:
        return self._prepared(self._pool.fetch(self.fetcher, steps))

    def check(self) -> None:
        self._pool.check(self.fetcher.allocate)

    def shutdown(self) -> None:
        self._pool.passes.discard(self.fetcher.name)
        # Workers that are still busy would hold up the next pass, perhaps for ever.
        if not self._threads.stop() and not self._pool.passes:
            self._pool.close()
            self._threads.stop()
