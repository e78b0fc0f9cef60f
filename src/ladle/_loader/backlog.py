"""Runs hints in order, on a thread that lasts only as long as there are some."""

import collections
import contextlib
import threading
from collections.abc import Callable

from ladle._fork import delaying_forks
from ladle._threads import GRACE_SECONDS


class Backlog:
    """Its thread is a daemon: nobody waits at exit for a read ahead."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open_options: collections.deque[Callable[[], object]] = collections.deque()
        self._added = self._done = 0
        self._thread: threading.Thread | None = None

    def add(self, hint: Callable[[], object]) -> int:
        """Returns the ticket to wait for."""
        with self._changed:
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="ladle-scout", daemon=True)
                thread.start()
                self._thread = thread
            self._open_options.append(hint)
            self._added += 1
            return self._added

    def wait(self, ticket: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._done >= ticket)

    def cancel(self) -> None:
        """Drops the hints that have not begun, and waits a moment for the one that has."""
        with self._changed:
            self._done += len(self._open_options)
            self._open_options.clear()
            self._changed.notify_all()
            thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join(GRACE_SECONDS / 2)

    def _work(self) -> None:
        while hint := self._next():
            # The read of the rows will raise any error too.
            with contextlib.suppress(Exception), delaying_forks(is_urgent=True):
                hint()
            with self._changed:
                self._done += 1
                self._changed.notify_all()

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            if self._open_options:
                return self._open_options.popleft()
            self._thread = None
            return None
