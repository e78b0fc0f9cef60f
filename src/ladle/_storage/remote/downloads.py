"""Brings pieces into the cache on threads, each piece once for all the processes of a machine."""

import collections
import itertools
import threading
from collections.abc import Callable

import numpy as np

from ladle._arrays import Index
from ladle._errors import DataError
from ladle._storage.remote.layout import Layout, Run
from ladle._storage.remote.pieces import PieceCache
from ladle._storage.remote.store import CONNECTIONS

REQUEST_BYTES = 2**25
_MIN_REQUEST_BYTES = 2**21


class _Job:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.is_awaited = False
        self.done = threading.Event()
        self.error: Exception | None = None


class Downloads:
    """Its threads end when idle, and are daemons: nobody waits at exit for a read ahead."""

    def __init__(self, layout: Layout, kept: PieceCache) -> None:
        self._layout, self._kept = layout, kept
        self._lock = threading.Lock()
        self._queue: collections.deque[_Job] = collections.deque()
        self._pending: dict[int, _Job] = {}  # by piece
        self._threads = 0
        self._is_abandoned = False

    @property
    def pending_bytes(self) -> int:
        return len(self._pending) * self._layout.piece_bytes

    def unrequested(self, numbers: Index) -> Index:
        return np.array([n for n in numbers.tolist() if n not in self._pending], np.int64)

    def missing(self, numbers: Index) -> Index:
        """Those of the pieces that are not in the cache."""
        places = zip(numbers.tolist(), self._layout.places(numbers), strict=True)
        absent = [n for n, place in places if n in self._pending or not self._kept.has(*place)]
        return np.array(absent, np.int64)

    def start(self, numbers: Index, request_bytes: int = 0) -> None:
        with self._lock:
            self._queue.extend(self._new_jobs(numbers, request_bytes or self._share(numbers)))
            self._hire()

    def obtain(self, numbers: Index) -> None:
        """Returns once the pieces have been offered to the cache, ahead of all others."""
        with self._lock:
            self._queue.extendleft(reversed(self._new_jobs(numbers, self._share(numbers))))
            jobs = dict.fromkeys(self._pending[number] for number in numbers.tolist())
            for job in jobs:
                job.is_awaited = True
            self._hire()
        for job in jobs:
            job.done.wait()
            if job.error:
                raise job.error

    def drop_unawaited(self) -> None:
        self._drop(lambda job: not job.is_awaited, None)

    def abandon(self) -> None:
        self._is_abandoned = True  # the garbage collector calls this, so it takes no lock

    def _share(self, numbers: Index) -> int:
        """Bytes a request, so that a read is spread over the connections."""
        share = len(numbers) * self._layout.piece_bytes // CONNECTIONS
        return min(max(share, _MIN_REQUEST_BYTES), REQUEST_BYTES)

    def _new_jobs(self, numbers: Index, max_bytes: int) -> list[_Job]:
        jobs = list(map(_Job, self._layout.runs(self.unrequested(numbers), max_bytes)))
        self._pending.update((number, job) for job in jobs for number in job.run.numbers)
        return jobs

    def _hire(self) -> None:
        for _ in range(min(len(self._queue), CONNECTIONS - self._threads)):
            threading.Thread(target=self._work, name="ladle-download", daemon=True).start()
            self._threads += 1

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue or self._is_abandoned:
                    self._threads -= 1
                    return
                job = self._queue.popleft()
            failure = None
            try:
                self._download(job.run)
            except Exception as error:
                failure = error
                self._fail_like(job, error)
            with self._lock:
                self._finish(job, failure)

    def _fail_like(self, failed: _Job, error: Exception) -> None:
        """In an outage each job would take as long to fail. One object's fault is no outage."""
        is_outage = not isinstance(error, DataError | PermissionError)
        self._drop(lambda job: is_outage or job.run.file is failed.run.file, error)

    def _drop(self, which: Callable[[_Job], bool], error: Exception | None) -> None:
        with self._lock:
            queued, self._queue = self._queue, collections.deque()
            for job in queued:
                if which(job):
                    self._finish(job, error)
                else:
                    self._queue.append(job)

    def _finish(self, job: _Job, error: Exception | None) -> None:
        for number in job.run.numbers:
            del self._pending[number]
        job.error = error
        job.done.set()

    def _download(self, run: Run) -> None:
        kept = self._kept
        with kept.claimed(run.stem, run.first, len(run.numbers)):
            by_presence = itertools.groupby(run.pieces(), lambda p: kept.has(p[1], p[3] - p[2]))
            for pieces in [list(some) for is_there, some in by_presence if not is_there]:
                parts = run.file.store.read(run.file, pieces[0][2], pieces[-1][3], run.piece_bytes)
                paths = [path for _, path, _, _ in pieces]
                kept.keep(zip(paths, parts, strict=True), run.file.path)
