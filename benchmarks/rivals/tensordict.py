"""TensorDict's memmaps. index_select on the plain tensors beats indexing the TensorDict."""

from pathlib import Path

import numpy as np
import torch
from tensordict import MemoryMappedTensor

from benchmarks.conversion import converted_once
from benchmarks.loaders import Epoch, indexed_epochs, normalise_tensor
from benchmarks.rows import Arrays
from benchmarks.workloads import Workload

_HUGE_BYTES = 2**22  # from here on NumPy asks for huge pages, which torch's own outputs lack


def _layouts(workload: Workload, scratch: Path) -> dict[str, dict]:
    return {
        name: {
            "filename": scratch / f"{name}.memmap",
            "dtype": getattr(torch, dtype),
            "shape": torch.Size((workload.rows, *shape)),
        }
        for name, (dtype, shape) in workload.fields.items()
    }


@converted_once
def convert(workload: Workload, shards: list[Arrays], scratch: Path) -> None:
    for name, layout in _layouts(workload, scratch).items():
        stored = MemoryMappedTensor.empty(**layout)
        np.concatenate([shard[name] for shard in shards], out=stored.numpy())


def epochs(workload: Workload, folder: Path, scratch: Path, threads: int) -> Epoch:
    """Inline, torch spreads each batch over its own threads. Else each thread takes whole ones."""
    convert(workload, folder, scratch)
    if threads:
        torch.set_num_threads(1)
    stored = {
        name: MemoryMappedTensor.from_filename(**layout).as_subclass(torch.Tensor)
        for name, layout in _layouts(workload, scratch).items()
    }
    on_huge_pages = workload.batch_size * workload.row_bytes >= _HUGE_BYTES

    def selected(name: str, rows: torch.Tensor) -> torch.Tensor:
        dtype, shape = workload.fields[name]
        out = torch.from_numpy(np.empty((len(rows), *shape), dtype))
        return torch.index_select(stored[name], 0, rows, out=out)

    def read(index: np.ndarray) -> dict:
        rows = torch.from_numpy(index)
        if on_huge_pages:
            batch = {name: selected(name, rows) for name in stored}
        else:
            batch = {name: values.index_select(0, rows) for name, values in stored.items()}
        return normalise_tensor(batch) if workload.normalise else batch

    return indexed_epochs(workload, read, threads)
