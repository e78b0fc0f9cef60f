"""Tracks which cache entries are being read by running processes.

Each process appends "+key" and "-key" lines to one file that it keeps locked. That costs one
descriptor however many entries it reads, and the lock is released when the process exits.
"""

import collections
import contextlib
import glob
import os
import secrets
import weakref
from collections.abc import Iterator

from ladle._platform import lock_file, locked, open_file

_SUFFIX = ".lease"
_descriptors: dict[tuple[int, str], int] = {}  # by process and folder


class Lease:
    """Protects entries from eviction for as long as it exists."""

    def __init__(self, folder: str, keys: list[str]) -> None:
        owner = (os.getpid(), folder)
        with _leases_lock(folder):
            if owner not in _descriptors or not os.fstat(_descriptors[owner]).st_nlink:
                _live_leases(folder)
                path = os.path.join(folder, secrets.token_hex(8) + _SUFFIX)
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
                _descriptors[owner] = open_file(path, flags)
                lock_file(_descriptors[owner])
            _append(_descriptors[owner], "+", keys)
        self.end = weakref.finalize(self, _release, os.getpid(), _descriptors[owner], keys)


def _append(descriptor: int, sign: str, keys: list[str]) -> None:
    lines = "".join(f"\n{sign}{key}" for key in keys).encode()
    while lines:
        lines = lines[os.write(descriptor, lines) :]


def _release(process: int, descriptor: int, keys: list[str]) -> None:
    if process == os.getpid():
        with contextlib.suppress(OSError):  # the entries then stay leased until exit
            _append(descriptor, "-", keys)


@contextlib.contextmanager
def leased_keys(folder: str) -> Iterator[set[str]]:
    """Yield the keys in use. While this is held, no new lease can be taken."""
    with _leases_lock(folder):
        lines: collections.Counter[str] = collections.Counter()
        for path in _live_leases(folder):
            with open(path, encoding="ascii", opener=open_file) as stream:
                lines.update(stream.read().split())
        yield {line[1:] for line in lines if line[0] == "+" and lines[line] > lines[f"-{line[1:]}"]}


def _leases_lock(folder: str) -> contextlib.AbstractContextManager[int]:
    return locked(os.path.join(folder, "leases.lock"))


def _live_leases(folder: str) -> list[str]:
    """Return the lease files of running processes, and remove the others."""
    live = []
    for path in glob.glob(os.path.join(glob.escape(folder), f"*{_SUFFIX}")):
        try:
            with locked(path, wait=False):
                os.unlink(path)
        except BlockingIOError:
            live.append(path)
    return live
