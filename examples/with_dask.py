"""Runs an expensive transform on a Dask cluster.

python examples/with_dask.py data [SCHEDULER_ADDRESS]
"""

import sys

import numpy as np
from distributed import Client

import ladle


def spectrum(batch):
    noisy = batch["x"] + ladle.rng(batch).normal(0, 0.1, batch["x"].shape)
    return {"spectrum": np.abs(np.fft.rfft(noisy, 1024)).astype(np.float32), "y": batch["y"]}


if __name__ == "__main__":
    ds = ladle.open(sys.argv[1])  # the workers need access to the same path or URL
    local = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with Client(sys.argv[2]) if sys.argv[2:] else Client(**local) as client:
        settings = {"batch_size": 64, "shuffle": True, "transform": spectrum}
        there = ladle.Loader(ds, **settings, executor=client.get_executor())
        here = ladle.Loader(ds, **settings)
        pairs = zip(there, here, strict=True)
        same = sum(np.array_equal(one["spectrum"], other["spectrum"]) for one, other in pairs)
    print(f"{same} of {len(here)} batches from the cluster are the same as local ones")
