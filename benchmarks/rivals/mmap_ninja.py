"""mmap-ninja: one memmap a field. `take` beats indexing it."""

from pathlib import Path

import numpy as np
from mmap_ninja import numpy as ninja

from benchmarks.conversion import converted_once
from benchmarks.loaders import Epoch, finished, indexed_epochs
from benchmarks.rows import Arrays
from benchmarks.workloads import Workload


@converted_once
def convert(workload: Workload, shards: list[Arrays], scratch: Path) -> None:
    for name in workload.fields:
        ninja.from_ndarray(scratch / name, shards[0][name])
        for shard in shards[1:]:
            ninja.extend_dir(scratch / name, shard[name])


def epochs(workload: Workload, folder: Path, scratch: Path, threads: int) -> Epoch:
    convert(workload, folder, scratch)
    stored = {name: np.asarray(ninja.open_existing(scratch / name)) for name in workload.fields}

    def read(index: np.ndarray) -> dict:
        if workload.normalise:  # straight from the map, which saves a copy
            return finished(workload, {"data": [stored["data"][row] for row in index]})
        return finished(workload, {name: rows.take(index, 0) for name, rows in stored.items()})

    return indexed_epochs(workload, read, threads)
