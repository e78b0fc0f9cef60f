"""Hugging Face datasets, with each field as a fixed-size list in one Arrow record batch.

`take` on the dataset's table is eight times faster on small rows than indexing the dataset, which
slices each row in Python. It needs the single record batch, or it joins them all on each call.
"""

import math
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.conversion import converted_once
from benchmarks.loaders import Epoch, finished, indexed_epochs
from benchmarks.rows import Arrays
from benchmarks.workloads import Workload


def _joined(parts: list[np.ndarray], path: Path) -> np.ndarray:
    """In a file that goes with the array, so that converting takes no private memory."""
    if len(parts) == 1:
        return parts[0]
    with path.open("wb") as file:
        file.writelines(parts)
    values = np.memmap(path, parts[0].dtype, "r")
    path.unlink()
    return values


@converted_once
def convert(workload: Workload, shards: list[Arrays], scratch: Path) -> None:
    columns = {}
    for name, (_, shape) in workload.fields.items():
        values = _joined([shard[name].reshape(-1) for shard in shards], scratch / name)
        columns[name] = pa.FixedSizeListArray.from_arrays(values, math.prod(shape))
    batch = pa.record_batch(columns)
    with pa.ipc.new_stream(str(scratch / "data.arrow"), batch.schema) as writer:
        writer.write_batch(batch)


def epochs(workload: Workload, folder: Path, scratch: Path, threads: int) -> Epoch:
    convert(workload, folder, scratch)
    (table,) = datasets.Dataset.from_file(str(scratch / "data.arrow")).data.table.to_batches()

    def read(index: np.ndarray) -> dict:
        taken, arrays = table.take(index), {}
        for name, (dtype, shape) in workload.fields.items():
            values = taken[name].values  # to_numpy would give a read-only array
            flat = np.frombuffer(values.buffers()[1], dtype, len(values))
            arrays[name] = flat.reshape(-1, *shape)
        return finished(workload, arrays)

    return indexed_epochs(workload, read, threads)
