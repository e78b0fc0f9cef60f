"""Locks between processes. The system lets go of them when their holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def locked(path: str, wait: bool = True) -> Iterator[int]:
    """Hold the lock file `path`. Without `wait`, a held lock is a BlockingIOError."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield descriptor
    finally:
        # Closing is not enough: a child forked meanwhile would go on holding the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
