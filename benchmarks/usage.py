"""The memory and processor time of a process and its workers, read from outside them."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MAPPING = re.compile(r"Private_Dirty: +(\d+).*?Anonymous: +(\d+)", re.S)
_SAMPLE_SECONDS = 0.005
_WALKING_SHARE = 0.04  # of one processor, or watching would slow a conversion down


def family(process: int) -> Iterator[int]:
    yield process
    for children in Path(f"/proc/{process}/task").glob("*/children"):
        try:
            for child in children.read_text().split():
                yield from family(int(child))
        except OSError:  # it has just ended
            continue


def _read_family(process: int, file: str) -> Iterator[str]:
    for member in family(process):
        try:
            yield Path(f"/proc/{member}/{file}").read_text()
        except OSError:
            continue


def private_bytes(process: int) -> int:
    """Anonymous memory of a process and its workers, with shared pages counted once."""
    lines = "".join(_read_family(process, "smaps_rollup")).splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:"))


def cpu_seconds(process: int) -> float:
    fields = (text.rpartition(")")[2].split() for text in _read_family(process, "stat"))
    return sum(sum(map(int, one[11:15])) for one in fields) / os.sysconf("SC_CLK_TCK")


def _anonymous_bytes(process: int) -> int:
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def _workers_bytes(process: int) -> int:
    """What they hold beyond the pages that they inherited. This walks their page tables."""
    total = 0
    for worker in list(family(process))[1:]:
        with suppress(OSError):
            mappings = _MAPPING.findall(Path(f"/proc/{worker}/smaps").read_text())
            total += 1024 * sum(min(map(int, sizes)) for sizes in mappings)
    return total


class MemoryPeak:
    """The most anonymous memory that a process and its workers have been seen to add."""

    def __init__(self, process: int) -> None:
        self._process, self._baseline = process, _anonymous_bytes(process)
        self.bytes = 0

    def sample(self, workers_bytes: int | None = None) -> None:
        with suppress(OSError):
            if workers_bytes is None:
                workers_bytes = _workers_bytes(self._process)
            held = _anonymous_bytes(self._process) + workers_bytes - self._baseline
            self.bytes = max(self.bytes, held)

    @contextmanager
    def watching(self, workers: bool) -> Iterator[None]:
        """The process's own counter costs microseconds to read. Its workers' cost far more."""
        over = threading.Event()

        def watch() -> None:
            workers_bytes, next_walk = 0, 0.0
            while not over.wait(_SAMPLE_SECONDS):
                if workers and time.perf_counter() > next_walk:
                    began = time.thread_time()
                    workers_bytes = _workers_bytes(self._process)
                    next_walk = time.perf_counter() + (time.thread_time() - began) / _WALKING_SHARE
                self.sample(workers_bytes)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()


def settle(process: int) -> None:
    """Waits for a loader's prefetching to stop, so that it does not slow the next one's turn."""
    for _ in range(200):
        before = cpu_seconds(process)
        time.sleep(0.05)
        if cpu_seconds(process) == before:
            return
