"""The thread pool class that all of ladle uses.

concurrent.futures is avoided: it joins its threads at exit, so a stuck read would block Ctrl-C,
and its futures take far more Python time, which they take from the training loop.
"""

import atexit
import collections
import contextlib
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar

from ladle._platform import WAIT_SECONDS

GRACE_SECONDS = 0.5  # for running tasks, when their pool is shut down or Python exits
_COMPUTING_SECONDS = 10  # how long an exit waits for tasks that are not stuck, but slow
_IDLE_SHARE = 0.02  # of a core, below which the process is taken to compute nothing
_POLL_SECONDS = 0.1

T = TypeVar("T")


class Future(Generic[T]):
    """The result of a task. Any number of threads may wait for it."""

    def __init__(self, function: Callable[..., T], arguments: Sequence[Any]) -> None:
        self._call = [(function, arguments)]  # popped atomically, by either run or cancel
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._is_finished = False
        self._error: BaseException | None = None
        self.value: Any = None  # the result, once there is one

    def run(self) -> None:
        with contextlib.suppress(IndexError):
            function, arguments = self._call.pop()
            try:
                self.value = function(*arguments)
            except BaseException as error:
                self._error = error
            self._is_finished = True
            self._unfinished.release()

    def cancel(self, error: Exception | None = None) -> bool:
        """Returns False if the task has already started."""
        with contextlib.suppress(IndexError):
            self._call.pop()
            self._error = error or CancelledError()
            self._is_finished = True
            self._unfinished.release()
            return True
        return False

    def wait(self) -> None:
        while not self._is_finished:
            # A task may wait for a stuck download from inside h5py, which it must leave at exit.
            seconds = _POLL_SECONDS if threading.current_thread().daemon else WAIT_SECONDS
            if self._unfinished.acquire(timeout=seconds):
                self._unfinished.release()
            _exit.check()
        _exit.check()  # also since the task may have imported a library

    def result(self) -> T:
        self.wait()
        if self._error is not None:
            raise self._error
        value: T = self.value
        return value


class ThreadPool:
    """Daemon threads that start on demand. Without `keep_alive`, they exit when they are idle."""

    def __init__(self, size: int, name: str = "ladle", keep_alive: bool = False) -> None:
        self._size, self._name, self._keep_alive = size, name, keep_alive
        self._queue: collections.deque[Future[Any]] = collections.deque()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock, self._active = threading.Lock(), 0
        self._threads: list[threading.Thread] = []
        _pools.add(weakref.ref(self, _pools.discard))

    def submit(self, function: Callable[..., T], *arguments: Any, first: bool = False) -> Future[T]:
        """With `first`, the task goes to the front of the queue."""
        _exit.check()
        future = Future(function, arguments)
        (self._queue.appendleft if first else self._queue.append)(future)
        if self._keep_alive:
            self._wake_ups.put(None)
        with self._lock:
            if self._active < self._size:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._active += 1
                self._threads = [*self.live_threads(), thread]
        return future

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Return the results in order. The first error is raised, and cancels the queued tasks."""
        futures = [self.submit(function, item) for item in items]
        try:
            return [future.result() for future in futures]
        except BaseException:
            for future in futures:
                future.cancel()
            raise

    def _serve(self) -> None:
        while True:
            try:
                self._queue.popleft().run()
            except IndexError:
                if self._keep_alive:
                    self._wake_ups.get()
                    continue
                with self._lock:
                    if not self._queue:
                        self._active -= 1
                        return

    def cancel(self) -> None:
        """Cancel the queued tasks. It takes no lock, since the garbage collector may call it."""
        self._keep_alive = False
        with contextlib.suppress(IndexError):
            while True:
                self._queue.pop().cancel()
        for _ in self._threads:
            self._wake_ups.put(None)

    def shutdown(self, deadline: float | None = None) -> bool:
        """Cancel, and wait briefly for running tasks. Returns whether all threads have ended."""
        self.cancel()
        # The garbage collector may close a pass on one of these threads, which cannot join itself.
        if threading.current_thread() in self._threads:
            return True
        deadline = deadline or time.monotonic() + GRACE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not self.live_threads()

    def live_threads(self) -> list[threading.Thread]:
        return [thread for thread in self._threads if thread.is_alive()]


def parallel_map(function: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """ThreadPool.map, on threads of its own."""
    if min(len(items), threads) < 2:
        return list(map(function, items))
    pool = ThreadPool(threads, keep_alive=True)
    try:
        results = pool.map(function, items)
    except BaseException:
        pool.cancel()
        raise
    pool.shutdown()
    return results


class _Exit:
    """Stops all threads before Python exits. One that is still inside a library when that library
    or Python is torn down can crash the process."""

    def __init__(self) -> None:
        self._stopped: set[threading.Thread] = set()
        self._left_behind: set[threading.Thread] = set()
        self._modules = 0

    def check(self) -> None:
        """Ends this thread's work, without a traceback, if Python is exiting."""
        if self._stopped and threading.current_thread() in self._stopped:
            raise SystemExit
        # Exit handlers run last in, first out. h5py and numcodecs register theirs on import, and
        # free what their reads use, so ours is registered again after any import.
        if self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            atexit.register(self._stop_threads)

    def _stop_threads(self) -> None:
        """Waits for as long as the process computes. A stuck read does not, and is left behind."""
        is_interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt
        deadline = time.monotonic() + (GRACE_SECONDS if is_interrupted else _COMPUTING_SECONDS)
        while True:
            # The user's daemon threads too, since one that iterates would start more tasks.
            self._stopped |= {thread for thread in threading.enumerate() if thread.daemon}
            if not (threads := self._cancel_tasks() - self._left_behind):
                return
            used, end = time.process_time(), time.monotonic() + GRACE_SECONDS
            for thread in threads:
                thread.join(max(end - time.monotonic(), 0))
            is_idle = time.process_time() - used < _IDLE_SHARE * GRACE_SECONDS
            if is_idle or time.monotonic() > deadline:
                self._left_behind |= threads

    @staticmethod
    def _cancel_tasks() -> set[threading.Thread]:
        """Returns the threads that have yet to end."""
        pools = [pool for ref in _pools.copy() if (pool := ref())]
        for pool in pools:
            pool.cancel()
        return {thread for pool in pools for thread in pool.live_threads()}


_pools: set[weakref.ref[ThreadPool]] = set()  # a pool's threads keep it alive
_exit = _Exit()
