"""The limit: two threads copy the files' bytes in long runs, into buffers that stay in the cache.

It is raced as a loader is. A batch is the numbers of the rows copied, and the last run of them.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.loaders import Epoch
from benchmarks.rows import Arrays, mapped_shards, read_ahead
from benchmarks.workloads import Workload

THREADS, RUN_BYTES, RUNS_A_TASK = 2, 2**21, 32

Run = tuple[range, Arrays]


def _runs(shards: list[Arrays], most_rows: int) -> Iterator[Run]:
    start = 0
    for shard in shards:
        numbers = range(start, start := start + len(next(iter(shard.values()))))
        for first in range(0, len(numbers), most_rows):
            part = slice(first, first + most_rows)
            yield numbers[part], {name: values[part] for name, values in shard.items()}


def epochs(workload: Workload, folder: Path, scratch: Path) -> Epoch:
    most_rows = RUN_BYTES // workload.row_bytes
    runs = list(_runs(mapped_shards(folder, scratch), most_rows))
    random.shuffle(runs)
    tasks = [runs[first : first + RUNS_A_TASK] for first in range(0, len(runs), RUNS_A_TASK)]
    numbers = [np.concatenate([np.arange(r.start, r.stop) for r, _ in task]) for task in tasks]
    fields = workload.fields.items()
    buffers = [
        {name: np.empty((most_rows, *shape), dtype) for name, (dtype, shape) in fields}
        for _ in range(2 * THREADS + 1)  # those in the making, and the consumer's
    ]

    def copy(job: tuple[list[Run], np.ndarray, Arrays]) -> dict:
        task, copied, buffer = job
        for rows, run in task:
            for name, values in run.items():
                buffer[name][: len(rows)] = values
        return {"numbers": copied, "last": {name: out[: len(rows)] for name, out in buffer.items()}}

    return lambda: read_ahead(copy, zip(tasks, numbers, itertools.cycle(buffers)), THREADS)


def check(workload: Workload, batch: dict) -> np.ndarray:
    last = replace(workload, normalise=False).check(batch["last"])
    np.testing.assert_array_equal(last, batch["numbers"][-len(last) :])
    return batch["numbers"]
