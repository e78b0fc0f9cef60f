"""Carries an exception from a child process to its parent."""

import pickle
import traceback
from typing import Any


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
