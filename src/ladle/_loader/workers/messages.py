"""Sends a worker's result to the parent: arrays through shared memory, the rest by pipe."""

import pickle
import traceback
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Allocate

_ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)


class Message(NamedTuple):
    pickled: bytes
    places: list[tuple[int, int]]  # where each array starts and ends in the shared memory
    is_error: bool = False


def pack(answer: Any, shared_memory: memoryview) -> Message:
    places = [(0, 0)]

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        start = -(-places[-1][1] // _ALIGNMENT) * _ALIGNMENT
        if start + len(data) > len(shared_memory):
            return True
        shared_memory[start : start + len(data)] = data
        places.append((start, start + len(data)))
        return False

    return Message(pickle.dumps(answer, 5, buffer_callback=stays_in_pickle), places[1:])


def unpack(message: Message, shared_memory: memoryview, allocate: Allocate) -> Any:
    """Copies the arrays out, so that the caller owns them and the shared memory can be reused."""
    buffers = []
    for start, end in message.places:
        buffers.append(allocate((end - start,), _BYTE))
        buffers[-1][:] = np.frombuffer(shared_memory, _BYTE, end - start, start)
    answer = pickle.loads(message.pickled, buffers=buffers)
    if message.is_error:
        raise answer
    return answer


class WorkerTraceback(Exception):
    """Shows where in the worker an exception was raised."""


class _PicklableError(Exception):
    """Pickles as another exception, with that one's traceback as its cause."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_cause, self.args


def _with_cause(error: Exception, trace: str) -> Exception:
    error.__cause__ = WorkerTraceback(trace)
    return error


def picklable_error(error: Exception) -> Exception:
    trace = "".join(["\n", *traceback.format_exception(error)]).rstrip()
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:  # for example, if its constructor's arguments differ from its `args`
        error = RuntimeError(f"{type(error).__name__}: {error}")
    # Once Dask has been imported, tblib gives an unpickled exception the cause of the pickled one.
    return _with_cause(_PicklableError(error, trace), trace)
