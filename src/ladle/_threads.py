"""A pool of threads that nobody waits long for, so that Ctrl-C works while one of them is stuck.

Results come by plain queues, which take far less Python than futures.
"""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

GRACE_SECONDS = 0.5  # for tasks under way when their pool is stopped, or Python exits

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Future(Generic[_Result]):
    __slots__ = ("_outcome",)

    def __init__(self) -> None:
        self._outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def result(self) -> _Result:
        """Waits for it. It can be asked for once."""
        result: _Result
        result, error = self._outcome.get()
        if error is not None:
            raise error
        return result

    def peek(self) -> _Result | None:
        """The result if it is ready, which can then still be asked for."""
        if self._outcome.empty():
            return None
        outcome: tuple[_Result | None, Any] = self._outcome.get()
        self._outcome.put(outcome)
        return outcome[0]


class ThreadPool:
    def __init__(self, count: int) -> None:
        self._count = count
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_stopped = False

    def submit(self, work: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        future: Future[_Result] = Future()
        self._tasks.put((future._outcome.put, work, arguments))
        if len(self._threads) < self._count:
            thread = threading.Thread(target=self._serve, name="ladle", daemon=True)
            thread.start()
            self._threads.append(thread)
            _running.add(self)
        return future

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None and not self._is_stopped:
            report, work, arguments = task
            try:
                report((work(*arguments), None))
            except BaseException as error:
                report((None, error))
            del task, report, work, arguments  # or a delivered chunk's memory would be held

    def cancel(self) -> None:
        """Drops the tasks that have not begun."""
        self._is_stopped = True
        for _ in range(self._count):
            self._tasks.put(None)

    def stop(self, deadline: float | None = None) -> bool:
        """Cancels, and waits a moment. Returns whether all have ended; the rest do so later."""
        self.cancel()
        _running.discard(self)
        # The garbage collector may close a pass on one of these threads, which cannot join itself.
        if threading.current_thread() in self._threads:
            return True
        deadline = deadline or time.monotonic() + GRACE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)


def parallel_map(
    work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int
) -> list[_Result]:
    """The results in order. The first failure is raised, and drops what has not begun."""
    if min(len(items), threads) < 2:
        return list(map(work, items))
    pool = ThreadPool(min(len(items), threads))
    try:
        results = [future.result() for future in [pool.submit(work, item) for item in items]]
    except BaseException:
        pool.cancel()
        raise
    pool.stop()
    return results


_running: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


@atexit.register
def _end_all() -> None:
    """A thread that is inside a library while Python shuts down can abort the process."""
    pools, deadline = list(_running), time.monotonic() + GRACE_SECONDS
    for pool in pools:
        pool.cancel()
    for pool in pools:
        pool.stop(deadline)
