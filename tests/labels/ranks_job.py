"""What each rank runs, and one process as the reference: ranks_job.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as distributed

import ladle
import ladle.torch

# The last batch has one row, so all ranks but one get filler.
ROWS = {"x": np.random.default_rng(0).normal(size=(43, 3)), "label": 10**8 + np.arange(43) % 29}
CASES = [({}, 1, "keep"), ({"margin": 0.2, "scale": 4}, 2, "pad")]


class Model(torch.nn.Module):
    def __init__(self, **kind):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Linear(3, 4)
        self.head = ladle.torch.SampledSoftmax(4, negatives=5, **kind)

    def forward(self, batch):
        return self.head(self.body(batch["x"]), batch["label"], reduction="none")


def train(kind, accumulate, last_batch, wrap=lambda model: model):
    model = Model(**kind).double()
    wrapped, optimiser = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
    options = {"accumulate": accumulate, "last_batch": last_batch, "shuffle": True}
    loader = ladle.torch.Loader(ladle.open(ROWS), global_batch_size=7, **options)
    for _ in range(2):
        for step, batch in enumerate(loader, 1):
            ((wrapped(batch) * batch["_weight"]).sum() / accumulate).backward()
            if step % accumulate == 0 or step == len(loader):
                optimiser.step()
                optimiser.zero_grad()
                model.head.step()
    return model.state_dict()


def outcome(ids, **arguments):
    head = ladle.torch.SampledSoftmax(4, **arguments)
    try:
        head(torch.ones(len(ids), 4), ids, "sum").backward()
    except (RuntimeError, ValueError) as error:
        return str(error)
    head.step()
    return head.state_dict()["ids"].tolist()


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank, folder = distributed.get_rank(), Path(sys.argv[1])
    own_group = distributed.new_subgroups(1)[0]
    results = {
        "trained": [train(*case, torch.nn.parallel.DistributedDataParallel) for case in CASES],
        "sharded": [
            train(kind | {"sharded": True}, *rest, torch.nn.parallel.DistributedDataParallel)[
                "body.weight"
            ]
            for kind, *rest in CASES
        ],
        "other seed": outcome([0], seed=rank),
        "negative id": outcome([-rank]),
        "no rows": outcome([7] * rank),
        "own group": outcome([rank], group=own_group),
        "vocab": ladle.Vocab(folder / "labels.db").add([rank, "shared"]).tolist(),
    }
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()
