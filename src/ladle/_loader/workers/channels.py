"""The parent's connection to a worker process."""

from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from ladle._platform import exit_text

CHANNELS = 2  # tasks in flight per worker, so that it stays busy while a result is collected
POLL_SECONDS = 0.2


class Channel(NamedTuple):
    process: BaseProcess
    pipe: Connection
    shared_memory: memoryview  # arrays that do not fit go by pipe
    owner: object = None  # which keeps that memory mapped

    def receive(self) -> Any:
        """Raises EOFError or OSError if the worker has died."""
        # A worker's own children may keep its end of the pipe open after it has died.
        while not self.pipe.poll(POLL_SECONDS):
            if not self.process.is_alive():
                raise EOFError
        return self.pipe.recv()


def cause_of_death(process: BaseProcess) -> str:
    process.join(1)
    return f"The loader's worker process {process.pid} died: it {exit_text(process.exitcode or 0)}."
