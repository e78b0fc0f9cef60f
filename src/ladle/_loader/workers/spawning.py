"""Starts worker processes as new interpreters, where forking is missing or unsafe.

A worker says when it has imported the main module, gets the pickled dataset and transforms, and
answers whether it could load them. Sending them as the process's arguments would start the workers
one after another, and would hide the reason for a failure.
"""

import ast
import contextlib
import importlib
import multiprocessing
import os
import pathlib
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing import shared_memory
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

from ladle._fork import reset_in_child
from ladle._loader.workers.process_main import CHANNELS, Channel, Work, serve
from ladle._user_code import children, global_variables

_MAX_SHARED_BYTES = 2**28
_REASON = "Worker processes are spawned here, not forked"
_OTHERWISE = "Otherwise leave out executor=, and your code runs in the calling thread."


class CannotSend(TypeError):
    """The dataset or the transforms cannot get to a spawned process."""


class SharedMemory(shared_memory.SharedMemory):
    def __del__(self) -> None:
        with contextlib.suppress(BufferError):  # it is then unmapped along with its last array
            self.close()


def new_blocks(count: int, size: int) -> list[SharedMemory]:
    """Windows reserves room in its page file for all of them, touched or not."""
    return [SharedMemory(create=True, size=min(size, _MAX_SHARED_BYTES)) for _ in range(count)]


def views_of(blocks: Sequence[SharedMemory]) -> list[memoryview]:
    return [cast(memoryview, block.buf) for block in blocks]


def is_safe() -> bool:
    return children.can_start() and not _would_rerun_script()


def _would_rerun_script() -> bool:
    """Whether a spawned process, which imports the main script, would get as far as this one."""
    main = sys.modules["__main__"]
    path, module = getattr(main, "__file__", ""), getattr(main.__spec__, "name", "")
    if not path or module.rpartition(".")[2] == "__main__":  # which is not imported
        return False
    frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    lines = [line for frame, line in frames if frame.f_globals is vars(main)]
    try:
        script = ast.parse(pathlib.Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return True
    guards = (
        range(node.lineno, (node.end_lineno or 0) + 1)
        for node in ast.walk(script)
        if isinstance(node, ast.If) and "'__main__'" in ast.unparse(node.test)
    )
    return bool(lines) and not any(lines[-1] in guard for guard in guards)


class _Payload:
    """Pickles the work while its process is being started, as a shared lock or value requires."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.pickled = b""
        self.error: Exception | None = None  # raised later, or the process would be left running

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            self.pickled = pickled(self._work)
        except Exception as error:
            what = "transform or collate_fn" if _can_pickle(self._work.data) else "dataset"
            self.error = CannotSend(
                f"{_REASON}, so they need a pickle of the {what}, which failed: {error}. Define "
                "functions and classes at the top level of a module, use functools.partial instead "
                f"of a lambda, and open files on first use. {_OTHERWISE}"
            )
            self.error.__cause__ = error
        return int, ()


def pickled(work: Work) -> bytes:
    return bytes(ForkingPickler.dumps((work, global_variables.collect(work))))


def _can_pickle(value: object) -> bool:
    with contextlib.suppress(Exception):
        return bool(ForkingPickler.dumps(value))
    return False


def start(
    work: Work, workers: int, blocks: Sequence[SharedMemory], started: list[BaseProcess]
) -> list[list[Channel]]:
    """Returns each worker's channels, and adds its process to `started`."""
    with contextlib.ExitStack() as names:  # once they are unlinked, a crash cannot leak the memory
        for block in blocks:
            names.callback(block.unlink)
        each = [_start_one(work, blocks, started) for _ in range(workers)]
        for ((process, pipe), *_), payload in each:
            with _explaining_death(process):
                children.receive(pipe, process)
                pipe.send(payload.pickled)
        for ((process, pipe), *_), _ in each:
            with _explaining_death(process):
                error = children.receive(pipe, process)
            if error:
                raise CannotSend(
                    f"{_REASON}, and one could not load the dataset or the transforms: "
                    f"{type(error).__name__}: {error}. Move functions and classes into a module "
                    'that it can import, out of any notebook or `if __name__ == "__main__":` '
                    f"block. {_OTHERWISE}"
                )
    return [channels for channels, _ in each]


def _start_one(
    work: Work, blocks: Sequence[SharedMemory], started: list[BaseProcess]
) -> tuple[list[Channel], _Payload]:
    context: Any = multiprocessing.get_context("spawn")
    ours, theirs = zip(*(context.Pipe() for _ in range(CHANNELS)), strict=True)
    payload, has_torch = _Payload(work), "torch" in sys.modules
    arguments = (payload, theirs, blocks, os.getpid(), has_torch)
    process = context.Process(target=_main, args=arguments, name="ladle", daemon=True)
    process.start()
    started.append(process)
    reset_in_child(process, children.disown)
    for pipe in theirs:
        pipe.close()
    if payload.error:
        raise payload.error
    return [Channel(process, pipe) for pipe in ours], payload


@contextlib.contextmanager
def _explaining_death(process: BaseProcess) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise RuntimeError(
            f"{children.cause_of_death(process)} {_REASON}, so each begins by importing your "
            'script. Put the code that uses the loader under `if __name__ == "__main__":`. '
            f"{_OTHERWISE}"
        ) from None


def _main(
    _: object, pipes: list[Connection], blocks: list[SharedMemory], parent: int, has_torch: bool
) -> None:
    multiprocessing.current_process().name = children.PROCESS_NAME
    children.follow_parent(parent)
    pipes[0].send(None)
    if has_torch:  # its generator is seeded only if it has been imported
        importlib.import_module("torch")
    children.limit_threads()
    serve(None, pipes, views_of(blocks))
