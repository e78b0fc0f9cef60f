"""Keeps a forked child from deadlocking on a lock that another thread held at the fork.

ladle's own locks are replaced in the child. Those of a user's transform, of NumPy's global
generator or of an import cannot be, so a fork also waits until ladle's threads are between tasks.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ladle._platform import register_at_fork

_WAIT_SECONDS = 2  # how long a fork waits for running tasks, since one may be stuck

T = TypeVar("T")

_resets: "weakref.WeakKeyDictionary[Any, Callable[[Any], object]]" = weakref.WeakKeyDictionary()


def reset_in_child(value: T, reset: Callable[[T], object]) -> None:
    """Have each forked child call reset(value), for as long as the value exists."""
    _resets[value] = reset


class ForkSafeLock:
    """A reentrant lock. In a forked child it is free, unless the thread that forked holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        reset_in_child(self, ForkSafeLock._free)

    def __reduce__(self) -> tuple[Any, ...]:
        return ForkSafeLock, ()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _free(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class _Tasks:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        # By thread id. False after a fork has timed out on the task, so later forks do not wait.
        self.awaited: dict[int, bool] = {}
        self.forks = 0  # number of forks that are waiting or in progress
        self.forks_begun = 0


_tasks = _Tasks()


@contextmanager
def delaying_forks(is_urgent: bool = False) -> Iterator[None]:
    """Forks wait for this block. If urgent (others depend on it), it starts even if one waits."""
    tasks, thread = _tasks, threading.get_ident()
    if thread in tasks.awaited:
        yield
        return
    try:
        with tasks.changed:
            while tasks.forks and not is_urgent:
                tasks.changed.wait()
            tasks.awaited[thread] = True
        yield
    finally:
        if tasks is _tasks:  # false in a child that this task forked
            with tasks.changed:
                tasks.awaited.pop(thread, None)
                if tasks.forks:
                    tasks.changed.notify_all()


@contextmanager
def tasks_paused() -> Iterator[None]:
    """Pause tasks across several forks. Unlike the wait in a fork hook, Ctrl-C interrupts this."""
    try:
        _pause()
        yield
    finally:
        _resume()


def fork_count() -> int:
    """A number that grows with each fork of this process."""
    return _tasks.forks_begun


def _pause() -> None:
    _tasks.changed.acquire()
    _tasks.forks += 1
    _tasks.forks_begun += 1
    awaited = _tasks.awaited
    if threading.get_ident() in awaited:  # a task that forks waits only for the others
        awaited[threading.get_ident()] = False
        _tasks.changed.notify_all()
    _tasks.changed.wait_for(lambda: not any(awaited.values()), _WAIT_SECONDS)
    awaited.update(dict.fromkeys(awaited, False))


def _resume() -> None:
    _tasks.forks -= 1
    _tasks.changed.notify_all()
    _tasks.changed.release()


def _reset() -> None:
    global _tasks
    _tasks = _Tasks()
    for value, reset in list(_resets.items()):
        reset(value)


register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_reset)
