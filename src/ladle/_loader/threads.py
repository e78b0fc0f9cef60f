"""A pass's threads. They hand over by plain queues, which take far less Python than futures."""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")


class Promise(Generic[_Result]):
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


class Threads:
    def __init__(self, count: int) -> None:
        self._count = count
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_stopped = False

    def submit(self, work: Callable[..., _Result], *arguments: Any) -> Promise[_Result]:
        promise: Promise[_Result] = Promise()
        self._tasks.put((promise._outcome.put, work, arguments))
        if len(self._threads) < self._count:
            thread = threading.Thread(target=self._serve, name="ladle", daemon=True)
            thread.start()
            self._threads.append(thread)
            _running.add(self)
        return promise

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

    def join(self, seconds: float | None = None) -> bool:
        """Returns whether all have ended."""
        # The garbage collector may close a pass on one of these threads, which cannot join itself.
        if threading.current_thread() in self._threads:
            return True
        deadline = None if seconds is None else time.monotonic() + seconds
        for thread in self._threads:
            thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)


_running: weakref.WeakSet[Threads] = weakref.WeakSet()


@atexit.register
def _end_all() -> None:
    """A thread that is inside a library while Python shuts down can abort the process."""
    for threads in list(_running):
        threads.cancel()
        threads.join()
