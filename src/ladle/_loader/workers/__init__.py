"""Worker back ends: threads, processes or an Executor."""

from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from ladle._arguments import checked_choice, checked_int
from ladle._loader.fetching import Fetcher
from ladle._loader.output import OutputConverter
from ladle._loader.workers.channels import CHANNELS
from ladle._loader.workers.executor import ExecutorWorkers
from ladle._loader.workers.processes import ProcessPool, ProcessWorkers
from ladle._loader.workers.threads import SPARE_GROUPS, ThreadWorkers
from ladle._platform import default_workers


class WorkerConfig:
    """A loader's `workers` and `executor`, and the processes that outlive its passes."""

    def __init__(self, workers: int | None, executor: Any, is_wrapped: bool) -> None:
        self.workers = default_workers() if workers is None else checked_int("workers", workers, 0)
        if executor is None:
            executor = "process" if is_wrapped else "thread"
        if not isinstance(executor, Executor):
            checked_choice("executor, if it is not an Executor,", executor, ["thread", "process"])
        on_threads = executor == "thread" or isinstance(executor, ThreadPoolExecutor)
        if is_wrapped and self.workers and on_threads:
            raise ValueError(
                "A wrapped dataset cannot be read on threads: they share the global random "
                'generators that are seeded for each row. Use executor="process", or workers=0.'
            )
        self._executor: str | Executor = executor if self.workers else "thread"
        self.are_threads = on_threads or not self.workers  # and so share what is prefetched
        self._pool: ProcessPool | None = None
        threads = self.workers * (CHANNELS if self._executor == "process" else 1)
        self.max_groups = threads + SPARE_GROUPS + 2  # plus the current and the previous group

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pool": None}

    def start(self, fetcher: Fetcher, converter: OutputConverter) -> ThreadWorkers:
        if isinstance(self._executor, Executor):
            return ExecutorWorkers(fetcher, converter, self.workers, self._executor)
        if self._executor == "thread":
            return ThreadWorkers(fetcher, converter, self.workers)
        if self._pool is None or not self._pool.is_usable:
            self._pool = ProcessPool(fetcher, self.workers)
        return ProcessWorkers(fetcher, converter, self.workers, self._pool)
