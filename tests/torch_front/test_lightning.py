import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from making import counting

import ladle.lightning
import ladle.torch

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::lightning_utilities")


class Recorder(lightning.LightningModule):
    def __init__(self, lengths, estimates):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []
        self._lengths, self._estimates = lengths, estimates

    def train_dataloader(self):
        return [ladle.torch.Loader(counting(4 * n), 4, shuffle=True) for n in self._lengths]

    def training_step(self, batches):
        self.seen.append([tuple(batch["_seed"].tolist()) for batch in batches])
        return self.weight * 1

    def configure_optimizers(self):
        assert not self._estimates or self.trainer.estimated_stepping_batches == 3 * max(
            self._lengths
        )
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, *callbacks, resume=None, **options):
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"enable_checkpointing": bool(callbacks), "accelerator": "cpu", "max_epochs": 3}
    trainer = lightning.Trainer(callbacks=[ladle.lightning.ExactResume(), *callbacks], **options)
    trainer.fit(module, ckpt_path=resume)
    return module.seen


@pytest.mark.parametrize("reloads", [0, 1])
@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("lengths", [[6], [6, 2], [4, 6]])
def test_every_checkpoint_resumes_exactly_and_no_pass_is_replayed(
    tmp_path, lengths, estimates, reloads
):
    options = {"reload_dataloaders_every_n_epochs": reloads}
    each_step = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    each_epoch = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(Recorder(lengths, estimates), each_step, each_epoch, **options)
    assert [len(set(batches)) for batches in zip(*whole, strict=True)] == [18] * len(lengths)
    for name, step in {"epoch=0": 6, **{f"step={n}": n for n in (2, 5, 6, 9, 10)}}.items():
        resumed = fit(Recorder(lengths, estimates), resume=tmp_path / f"{name}.ckpt", **options)
        assert resumed == whole[step:], name


def test_a_peek_before_training_does_not_use_up_the_resumed_position(tmp_path):
    class Peeking(Recorder):
        def on_train_start(self):
            next(iter(self.trainer.train_dataloader[0]))

    each_step = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = fit(Peeking([6], False), each_step)
    for step in (2, 5, 6, 9):
        assert fit(Peeking([6], False), resume=tmp_path / f"step={step}.ckpt") == whole[step:]
