"""Many small requests at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ladle._storage.remote.store import CONNECTIONS

T = TypeVar("T")
R = TypeVar("R")


def together(request: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The results in order. The first failure is raised, and drops what has not begun."""
    if len(items) < 2:
        return list(map(request, items))
    threads = ThreadPoolExecutor(CONNECTIONS, "ladle-request")
    try:
        results = list(threads.map(request, items))
    except BaseException:
        threads.shutdown(wait=False, cancel_futures=True)
        raise
    threads.shutdown()
    return results
