"""Keeps a few chunks of batches in flight, and hands them over in order."""

import collections
import os
import sys
from collections.abc import Callable, Generator

from ladle._loader.fetching import BatchGroup
from ladle._loader.workers.backends import ThreadWorkers
from ladle._threads import Future

_MAX_GROUP_STEPS = 128
_GROUP_SECONDS = 0.01  # of computing: enough to make a chunk's own cost small


class _GroupSize:
    """How many steps to fetch at once, going by the chunks so far."""

    def __init__(self, backend: ThreadWorkers) -> None:
        self._fetcher, self._is_inline = backend.fetcher, not backend.ahead
        self._batches = self._nbytes = 0
        self.steps = 1  # the first batch should not wait for others

    def learn_from(self, chunk: BatchGroup) -> None:
        self._batches += len(chunk.batches)
        self._nbytes += chunk.nbytes
        pipeline = self._fetcher.pipeline
        batch_bytes = max(self._fetcher.batch_bytes, self._nbytes // self._batches)
        # Padded batches vary in size, and a chunk that ends early costs a second fetch.
        fitting = self._fetcher.max_bytes // (batch_bytes * (2 if pipeline.is_ragged else 1))
        most = min(max(fitting, 1), _MAX_GROUP_STEPS)
        if not chunk.computing_seconds:
            self.steps = most
        elif not self._is_inline or pipeline.is_all_fused:  # inline, transforms stay lazy
            # Cheap work shares a chunk. Slow work is spread over the workers.
            affordable = _GROUP_SECONDS * len(chunk.batches) / chunk.computing_seconds
            self.steps = min(1 << (max(int(affordable), 1).bit_length() - 1), 4 * self.steps, most)


def prefetch(start_workers: Callable[[], ThreadWorkers]) -> Generator[BatchGroup, None, None]:
    """The rest of the crew's schedule. Closing the generator ends its threads."""
    backend = start_workers()
    is_finalizing = sys.is_finalizing  # by then the threads have ended, and globals may be gone
    schedule, size, is_shut_down = backend.fetcher.schedule, _GroupSize(backend), False
    pending: collections.deque[tuple[range, Future[BatchGroup]]] = collections.deque()
    delivered = submitted = schedule.first_step

    def steps_from(first: int) -> range:
        # The last step is a chunk by itself, so that the files are checked just before it.
        return range(first, max(min(first + size.steps, schedule.steps - 1), first + 1))

    def top_up() -> None:
        nonlocal submitted
        while submitted < schedule.steps and len(pending) < backend.ahead:
            steps = steps_from(submitted)
            pending.append((steps, backend.submit(steps)))
            submitted = steps.stop

    try:
        while delivered < schedule.steps:
            if backend.process != os.getpid():  # a fork copies the promises, but not their threads
                backend, submitted = start_workers(), delivered
                pending.clear()
            if backend.ahead:
                top_up()
                steps, future = pending.popleft()
                chunk = future.result()
                if (rest := steps[len(chunk.batches) :]) and chunk.error is None:
                    pending.appendleft((rest, backend.submit(rest)))
            else:
                chunk = backend.make(steps_from(delivered))
            delivered += len(chunk.batches)
            size.learn_from(chunk)
            if delivered == schedule.steps:
                # Lightning, for one, takes the last batch and never asks for another.
                is_shut_down = True
                backend.shutdown()
                backend.check()
            elif chunk.error is None:
                top_up()
                if (
                    backend.converter.starts_early
                    and pending
                    and (following := pending[0][1].peek())
                ):
                    backend.converter.start(chunk.batches, following.batches)
            yield chunk
    finally:
        if not is_finalizing() and backend.process == os.getpid():
            if not is_shut_down:
                backend.shutdown()
            if backend.fetcher.prefetcher is not None:
                backend.fetcher.prefetcher.stop()
