"""Who makes a pass's chunks. Threads of this process fetch, or wait for somebody who does."""

import os
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait

from ladle._loader.fetching import Chunk, Fetcher
from ladle._loader.handover import Handover
from ladle._loader.processes import LANES, ProcessPool

_THREAD_NAME = "ladle"
_GRACE_SECONDS = 2  # for worker processes to finish what an abandoned pass had given them


def chunks_ahead(workers: int) -> int:
    return workers + 2


class Crew:
    """Fetches on threads or, with no workers, inline."""

    def __init__(self, fetcher: Fetcher, handover: Handover, workers: int) -> None:
        self.fetcher, self._handover = fetcher, handover
        self.ahead = chunks_ahead(workers) if workers else 0
        self.process = os.getpid()
        self._threads = ThreadPoolExecutor(max(workers, 1), _THREAD_NAME)

    def submit(self, steps: range) -> "Future[Chunk]":
        return self._threads.submit(self.make, steps)

    def make(self, steps: range) -> Chunk:
        return self._prepared(self.fetcher.fetch(steps))

    def _prepared(self, chunk: Chunk) -> Chunk:
        return chunk._replace(batches=self._handover.prepare(chunk.batches))

    def check(self) -> None:
        self.fetcher.dataset._check()

    def dismiss(self) -> None:
        # The garbage collector may close a pass on one of these threads, which cannot join itself.
        inside = threading.current_thread().name.startswith(f"{_THREAD_NAME}_")
        self._threads.shutdown(wait=not inside, cancel_futures=True)


class ExecutorCrew(Crew):
    def __init__(
        self, fetcher: Fetcher, handover: Handover, workers: int, executor: Executor
    ) -> None:
        super().__init__(fetcher, handover, workers)
        self._executor = executor
        self._theirs: set[Future[Chunk]] = set()

    def submit(self, steps: range) -> "Future[Chunk]":
        future = self._executor.submit(self.fetcher.fetch, steps)
        self._theirs.add(future)
        return self._threads.submit(self._collect, future)

    def _collect(self, future: "Future[Chunk]") -> Chunk:
        chunk = future.result()
        self._theirs.discard(future)
        return self._prepared(chunk)

    def dismiss(self) -> None:
        for future in self._theirs.copy():
            future.cancel()
        super().dismiss()


class ProcessCrew(Crew):
    def __init__(
        self, fetcher: Fetcher, handover: Handover, workers: int, pool: ProcessPool
    ) -> None:
        super().__init__(fetcher, handover, LANES * workers)
        self._pool = pool
        self._unfinished: set[Future[Chunk]] = set()
        pool.check(fetcher.allocate)

    def submit(self, steps: range) -> "Future[Chunk]":
        self._unfinished = {future for future in self._unfinished if not future.done()}
        self._unfinished.add(future := super().submit(steps))
        return future

    def make(self, steps: range) -> Chunk:
        return self._prepared(self._pool.fetch(self.fetcher, steps))

    def check(self) -> None:
        self._pool.check(self.fetcher.allocate)

    def dismiss(self) -> None:
        running = [future for future in self._unfinished if not future.cancel()]
        if wait(running, _GRACE_SECONDS).not_done:
            self._pool.close()
        super().dismiss()
