"""Calls a function in another process, so that it starts with none of this one's memory."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def _call(start_method: str, function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        return pool.submit(function, *arguments).result()


def in_fresh_process(function: Callable, *arguments: Any) -> Any:
    """It imports only the function's module, so the whole process's memory can be reported."""
    return _call("spawn", function, *arguments)


def in_preloaded_process(function: Callable, *arguments: Any) -> Any:
    """It starts at once, with the part's libraries imported."""
    return _call("forkserver", function, *arguments)
