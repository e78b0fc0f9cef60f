"""Keeps a few chunks of batches in the making, and hands them over in order."""

import collections
import os
import sys
from collections.abc import Callable, Generator

from ladle._loader.crews import Crew
from ladle._loader.fetching import Chunk
from ladle._loader.threads import Promise

_AHEAD_BYTES = 2**25  # all chunks in the making, unless single batches are larger
_CHUNK_STEPS = 128
_CHUNK_SECONDS = 0.01  # of computing: enough to make a chunk's own cost small


def prefetch(hire: Callable[[], Crew]) -> Generator[Chunk, None, None]:
    """The rest of the crew's schedule. Closing the generator ends its threads."""
    crew = hire()
    is_finalizing = sys.is_finalizing  # by then the threads have ended, and globals may be gone
    schedule = crew.fetcher.schedule
    fitting = _AHEAD_BYTES // max(crew.ahead, 4) // crew.fetcher.batch_bytes
    most_steps = min(max(fitting, 1), _CHUNK_STEPS)
    size = 1  # the first batch should not wait for others
    pending: collections.deque[Promise[Chunk]] = collections.deque()
    delivered = submitted = schedule.first_step

    def top_up() -> None:
        nonlocal submitted
        while submitted < schedule.steps and len(pending) < crew.ahead:
            steps = range(submitted, min(submitted + size, schedule.steps))
            pending.append(crew.submit(steps))
            submitted = steps.stop

    try:
        while delivered < schedule.steps:
            if crew.process != os.getpid():  # a fork copies the promises, but not their threads
                crew, submitted = hire(), delivered
                pending.clear()
            if crew.ahead:
                top_up()
                chunk = pending.popleft().result()
            else:
                chunk = crew.make(range(delivered, min(delivered + size, schedule.steps)))
            delivered += len(chunk.batches)
            if not chunk.computing_seconds:
                size = most_steps
            elif crew.ahead or crew.fetcher.pipeline.is_all_fused:  # inline, transforms stay lazy
                # Cheap work shares a chunk. Slow work is spread over the workers.
                affordable = _CHUNK_SECONDS * len(chunk.batches) / chunk.computing_seconds
                size = min(1 << (max(int(affordable), 1).bit_length() - 1), 4 * size, most_steps)
            if delivered == schedule.steps:
                # Lightning, for one, takes the last batch and never asks for another.
                crew.dismiss()
                crew.check()
            elif chunk.error is None:
                top_up()
            yield chunk
    finally:
        if not is_finalizing() and crew.process == os.getpid():
            crew.dismiss()
            if crew.fetcher.scout is not None:
                crew.fetcher.scout.stop()
