"""Resumable DDP training that matches single-process training.

torchrun --nproc-per-node 3 examples/with_ddp.py data
"""

import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as distributed

import ladle
import ladle.torch

ACCUMULATE, EPOCHS, CHECKPOINT = 2, 3, "checkpoint.pt"

cuda = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
if cuda:
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if cuda else "gloo")

torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
ds = ladle.open(sys.argv[1])
loader = ladle.torch.Loader(
    ds, global_batch_size=64, shuffle=True, accumulate=ACCUMULATE, device=device
)

saved = {"model": model, "optimizer": optimizer, "loader": loader}
if os.path.exists(CHECKPOINT):  # it may have been saved with a different number of ranks
    for name, state in torch.load(CHECKPOINT, map_location=device).items():
        saved[name].load_state_dict(state)

for epoch in range(loader.epoch, EPOCHS):
    loader.set_epoch(epoch)
    for batch in loader:
        ends_window = loader.step % ACCUMULATE == 0 or loader.step == len(loader)
        with nullcontext() if ends_window else model.no_sync():
            losses = (model(batch["x"])[:, 0] - batch["y"]) ** 2
            ((losses * batch["_weight"]).sum() / ACCUMULATE).backward()
        if ends_window:
            optimizer.step()
            optimizer.zero_grad()
            if distributed.get_rank() == 0:
                torch.save({name: one.state_dict() for name, one in saved.items()}, "next.pt")
                os.replace("next.pt", CHECKPOINT)

errors = ladle.torch.Collector()
with torch.no_grad():
    for batch in ladle.torch.Loader(ds, global_batch_size=64, device=device):
        errors.add(batch, (model(batch["x"])[:, 0] - batch["y"]) ** 2)
squared = errors.gather()
if distributed.get_rank() == 0:
    print(f"mean squared error over {len(squared)} rows: {squared.mean():.4f}")
distributed.destroy_process_group()
