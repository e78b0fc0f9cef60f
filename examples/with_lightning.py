"""Training with Lightning.

python examples/with_lightning.py data   # or launch it with torchrun for several ranks
"""

import os
import sys

import lightning
import torch

import ladle
import ladle.torch

ACCUMULATE = 2
ds = ladle.open(sys.argv[1])


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)
        self.errors = ladle.torch.Collector()

    def losses(self, batch):
        return (self.linear(batch["x"])[:, 0] - batch["y"]) ** 2

    def training_step(self, batch):
        return (self.losses(batch) * batch["_weight"]).sum()  # Lightning divides by ACCUMULATE

    def test_step(self, batch):
        self.errors.add(batch, self.losses(batch))

    def on_test_epoch_end(self):
        squared = self.errors.gather()
        self.print(f"mean squared error over {len(squared)} rows: {squared.mean():.4f}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


torch.manual_seed(0)
model = Regression()
trainer = lightning.Trainer(
    max_epochs=3,
    accumulate_grad_batches=ACCUMULATE,
    devices=int(os.environ.get("WORLD_SIZE", 1)),
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(
    model, ladle.torch.Loader(ds, global_batch_size=64, shuffle=True, accumulate=ACCUMULATE)
)
trainer.test(model, ladle.torch.Loader(ds, global_batch_size=64), verbose=False)
