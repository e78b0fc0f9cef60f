"""Keeps a few chunks of batches in the making, and hands them over in order."""

import collections
import os
import threading
from collections.abc import Generator
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from ladle._loader.fetching import Chunk, Fetcher
from ladle._loader.handover import Handover

_AHEAD_BYTES = 2**25  # all chunks in the making, unless single batches are larger
_CHUNK_STEPS = 128
_CHUNK_TRANSFORM_SECONDS = 0.002
_ROW_KEY_BYTES = 20
_THREAD_NAME = "ladle"


def chunks_ahead(workers: int) -> int:
    return workers + 2


def prefetch(
    fetcher: Fetcher, handover: Handover, workers: int, executor: Executor | None
) -> Generator[Chunk, None, None]:
    """The rest of the schedule. Closing the generator ends its threads."""
    schedule = fetcher.schedule
    batch_bytes = schedule.usual_rows * (fetcher.dataset._row_bytes() + _ROW_KEY_BYTES)
    most_steps = min(max(_AHEAD_BYTES // chunks_ahead(workers) // batch_bytes, 1), _CHUNK_STEPS)
    size = 1  # the first batch should not wait for others
    crew = _Crew(fetcher, handover, workers, executor)
    pending: collections.deque[Future[Chunk]] = collections.deque()
    delivered = submitted = schedule.first_step

    def top_up() -> None:
        nonlocal submitted
        while submitted < schedule.steps and len(pending) < chunks_ahead(workers):
            steps = range(submitted, min(submitted + size, schedule.steps))
            pending.append(crew.submit(steps))
            submitted = steps.stop

    try:
        while delivered < schedule.steps:
            if crew.process != os.getpid():  # a fork copies the futures, but not their threads
                crew, submitted = _Crew(fetcher, handover, workers, executor), delivered
                pending.clear()
            if workers:
                top_up()
                chunk = pending.popleft().result()
            else:
                chunk = crew.make(range(delivered, min(delivered + size, schedule.steps)))
            delivered += len(chunk.batches)
            if not fetcher.transforms:
                size = most_steps
            elif workers and chunk.transform_seconds:
                # Cheap transforms share a chunk. Slow ones are spread over the workers.
                affordable = _CHUNK_TRANSFORM_SECONDS * len(chunk.batches) / chunk.transform_seconds
                size = min(1 << (max(int(affordable), 1).bit_length() - 1), 2 * size, most_steps)
            if delivered == schedule.steps:
                # Lightning, for one, takes the last batch and never asks for another.
                crew.dismiss()
                fetcher.dataset._check()
            elif workers:
                top_up()
            yield chunk
    finally:
        crew.dismiss()


class _Crew:
    """One pass's threads. With an executor they only wait for it, and then prepare the batches."""

    def __init__(
        self, fetcher: Fetcher, handover: Handover, workers: int, executor: Executor | None
    ) -> None:
        self._fetcher, self._handover, self._executor = fetcher, handover, executor
        self.process = os.getpid()
        self._threads = ThreadPoolExecutor(max(workers, 1), _THREAD_NAME)
        self._elsewhere: set[Future[Chunk]] = set()

    def submit(self, steps: range) -> "Future[Chunk]":
        if self._executor is None:
            return self._threads.submit(self.make, steps)
        future = self._executor.submit(self._fetcher.fetch, steps)
        self._elsewhere.add(future)
        return self._threads.submit(self._collect, future)

    def make(self, steps: range) -> Chunk:
        return self._prepared(self._fetcher.fetch(steps))

    def _collect(self, future: "Future[Chunk]") -> Chunk:
        chunk = future.result()
        self._elsewhere.discard(future)
        return self._prepared(chunk)

    def _prepared(self, chunk: Chunk) -> Chunk:
        return chunk._replace(batches=self._handover.prepare(chunk.batches))

    def dismiss(self) -> None:
        if self.process != os.getpid():
            return
        for future in self._elsewhere.copy():
            future.cancel()
        # The garbage collector may close a pass on one of these threads, which cannot join itself.
        inside = threading.current_thread().name.startswith(f"{_THREAD_NAME}_")
        self._threads.shutdown(wait=not inside, cancel_futures=True)
