"""torchdata's nodes around the row loop or a batched `take`, with the files in place."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torchdata import nodes

from benchmarks.conversion import extract as convert
from benchmarks.loaders import Epoch, row_reader, shuffled_batches
from benchmarks.workloads import Workload


def epochs(workload: Workload, folder: Path, scratch: Path, threads: int, reader: str) -> Epoch:
    class Sampler:
        def __iter__(self) -> Iterator[np.ndarray]:
            return iter(shuffled_batches(workload))

    convert(workload, folder, scratch)
    read = row_reader(workload, folder, scratch, reader)
    loader = nodes.Loader(nodes.ParallelMapper(nodes.IterableWrapper(Sampler()), read, threads))
    return lambda: loader
