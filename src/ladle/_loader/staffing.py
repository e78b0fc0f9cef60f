"""A loader's `workers` and `executor`, and the processes that outlive its passes."""

from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from ladle._arguments import one_of, whole_number
from ladle._loader.crews import Crew, ExecutorCrew, ProcessCrew, chunks_ahead
from ladle._loader.fetching import Fetcher
from ladle._loader.handover import Handover
from ladle._loader.processes import LANES, ProcessPool
from ladle._processors import default_workers


class Staffing:
    def __init__(self, workers: int | None, executor: Any, is_wrapped: bool) -> None:
        self.workers = default_workers() if workers is None else whole_number("workers", workers, 0)
        if executor is None:
            executor = "process" if is_wrapped else "thread"
        if not isinstance(executor, Executor):
            one_of("executor, if it is not an Executor,", executor, ["thread", "process"])
        on_threads = executor == "thread" or isinstance(executor, ThreadPoolExecutor)
        if is_wrapped and self.workers and on_threads:
            raise ValueError(
                "A wrapped dataset cannot be read on threads: they share the global random "
                'generators that are seeded for each row. Use executor="process", or workers=0.'
            )
        self._executor: str | Executor = executor if self.workers else "thread"
        self._pool: ProcessPool | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pool": None}

    @property
    def most_chunks(self) -> int:
        """In the making, with the consumer, and just let go of."""
        return chunks_ahead(self.workers * (LANES if self._executor == "process" else 1)) + 2

    def crew(self, fetcher: Fetcher, handover: Handover) -> Crew:
        if isinstance(self._executor, Executor):
            return ExecutorCrew(fetcher, handover, self.workers, self._executor)
        if self._executor == "thread":
            return Crew(fetcher, handover, self.workers)
        if self._pool is None or not self._pool.is_usable:
            self._pool = ProcessPool(fetcher, self.workers)
        return ProcessCrew(fetcher, handover, self.workers, self._pool)
