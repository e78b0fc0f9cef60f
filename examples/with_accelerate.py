"""Training with accelerate.

python examples/with_accelerate.py data   # or launch it with torchrun for several ranks
"""

import sys
from contextlib import nullcontext

import torch
from accelerate import Accelerator

import ladle
import ladle.torch

ACCUMULATE = 2
accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATE, cpu=not torch.cuda.is_available())

torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05))

# The loader needs no prepare(): it detects its rank and moves batches to the device itself.
ds = ladle.open(sys.argv[1])
loader = ladle.torch.Loader(
    ds, global_batch_size=64, shuffle=True, accumulate=ACCUMULATE, device=accelerator.device
)
accelerator.register_for_checkpointing(loader)

for epoch in range(loader.epoch, 3):
    loader.set_epoch(epoch)
    for batch in loader:
        # accelerator.accumulate() would carry a short last accumulation window into the next epoch.
        ends_window = loader.step % ACCUMULATE == 0 or loader.step == len(loader)
        with nullcontext() if ends_window else accelerator.no_sync(model):
            losses = (model(batch["x"])[:, 0] - batch["y"]) ** 2
            accelerator.backward((losses * batch["_weight"]).sum())  # divides by ACCUMULATE
        if ends_window:
            optimizer.step()
            optimizer.zero_grad()

errors = ladle.torch.Collector()
with torch.no_grad():
    for batch in ladle.torch.Loader(ds, global_batch_size=64, device=accelerator.device):
        errors.add(batch, (model(batch["x"])[:, 0] - batch["y"]) ** 2)
squared = errors.gather()
accelerator.print(f"mean squared error over {len(squared)} rows: {squared.mean():.4f}")
accelerator.end_training()
