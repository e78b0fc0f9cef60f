"""Grain maps the row loop or a batched `take` over NumPy's permutations, with the files in place.

Its own `shuffle` and `batch` run Python for each row, which is ten times slower on small rows.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

import grain
import numpy as np
from absl import flags

from benchmarks.conversion import extract as convert
from benchmarks.rows import READERS, Arrays
from benchmarks.workloads import Workload

_EPOCHS = 10**6


@lru_cache(2)
def _order(rows: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(epoch).permutation(rows)


class _Batches:
    def __init__(self, workload: Workload, folder: Path, scratch: Path, reader: str) -> None:
        self._workload, self._arguments = workload, (folder, scratch, reader)
        self._read = READERS[reader](workload, folder, scratch)
        self.steps = math.ceil(workload.rows / workload.batch_size)

    def __reduce__(self) -> tuple:
        """Each process maps the files itself, since pickling a map would copy its contents."""
        return _Batches, (self._workload, *self._arguments)

    def __call__(self, number: int) -> Arrays:
        (epoch, step), size = divmod(number, self.steps), self._workload.batch_size
        return self._read(_order(self._workload.rows, epoch)[step * size : (step + 1) * size])


def epochs(
    workload: Workload,
    folder: Path,
    scratch: Path,
    reader: str,
    threads: int = 0,
    processes: int = 0,
) -> Callable[[], Iterator[dict]]:
    from benchmarks.loaders import tensors  # here, so that the workers do not import torch

    flags.FLAGS.mark_as_parsed()
    convert(workload, folder, scratch)
    batches = _Batches(workload, folder, scratch, reader)
    endless = grain.MapDataset.range(_EPOCHS * batches.steps).map(batches)
    dataset = endless.to_iter_dataset(grain.ReadOptions(threads, 2 * threads))
    if processes:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(processes, 2))
    at_epoch_start = []

    def epoch() -> Iterator[dict]:
        # Its workers are slow to start, so one iterator serves until an epoch is abandoned.
        stream = at_epoch_start.pop() if at_epoch_start else iter(dataset)
        try:
            yield from map(tensors, itertools.islice(stream, batches.steps))
        except GeneratorExit:
            stream.close()
            raise
        at_epoch_start.append(stream)

    return epoch
