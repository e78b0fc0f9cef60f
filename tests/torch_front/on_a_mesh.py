"""One rank of a 2 x 2 mesh. It checks what it can itself, and saves the rest for the test."""

import errno
import pickle
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.distributed as distributed
import training
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh

import ladle
import ladle.torch
from ladle.torch import _collected_files

DATA = ladle.open(np.arange(23))


def trained(mesh):
    """Each rank of a tensor-parallel pair has half of the hidden units."""
    model, part = training.new_model(), mesh["tp"].get_local_rank()
    is_own = torch.arange(5) % 2 == part
    optimizer = training.new_optimizer(model)
    loader = training.new_loader(*training.LONG_CASE, group=mesh["dp"])
    accumulate = training.LONG_CASE[1]
    for _ in range(training.EPOCHS):
        for batch in loader:
            hidden = model[:2](batch["x"]) * is_own
            own = hidden @ model[2].weight[0] + model[2].bias * (part == 0)
            total = own.detach().clone()
            distributed.all_reduce(total, group=mesh["tp"].get_group())
            errors = total + own - own.detach() - batch["y"]
            ((errors**2 * batch["_weight"]).sum() / accumulate).backward()
            if loader.step % accumulate == 0 or loader.step == len(loader):
                for one in model.parameters():
                    distributed.all_reduce(one.grad)
                    one.grad /= mesh["dp"].size()
                optimizer.step()
                optimizer.zero_grad()
    return training.weights_of(model)


def check_arguments(mesh):
    rank = mesh["dp"].get_local_rank()
    expected = ladle.torch.Loader(DATA, 4, rank=rank, world_size=2, shuffle=True)
    for group in (mesh["dp"], mesh["dp"].get_group()):
        loader = pickle.loads(pickle.dumps(ladle.torch.Loader(DATA, 4, group=group, shuffle=True)))
        assert repr(loader) == repr(expected)
        assert loader[1]["_index"].tolist() == expected[1]["_index"].tolist()
    with pytest.raises(ValueError, match=r"one dimension.*\('dp', 'tp'\)"):
        ladle.torch.Loader(DATA, 4, group=mesh)
    with pytest.raises(ValueError, match="either group="):
        ladle.torch.Loader(DATA, 4, group=mesh["dp"], rank=0)
    first = distributed.new_group([0])
    if distributed.get_rank():
        with pytest.raises(ValueError, match="not in the group"):
            ladle.torch.Loader(DATA, 4, group=first)


def collected(group, collector):
    for batch in ladle.torch.Loader(DATA, 2, group=group, shuffle=True, last_batch="pad"):
        n, lengths = batch["data"], batch["data"] % 4
        padded = n[:, None].repeat(1, 3)
        collector.add(batch, {"n": n, "ids": padded, "ids_length": lengths})
    return collector.gather()


def check_collectors(mesh, folder):
    own = folder / f"machine{distributed.get_rank() // 3}"
    assert collected(mesh["dp"], ladle.torch.Collector(mesh["dp"]))["n"].tolist() == [*range(23)]
    for group, place in ((mesh["dp"], folder / "shared"), (None, own)):
        rows = list(collected(group, ladle.torch.Collector(group, place)))
        assert [row["n"] for row in rows] == [*range(23)]
        assert [row["ids"].tolist() for row in rows] == [[n] * (n % 4) for n in range(23)]
    with pytest.raises(ValueError, match=r"added twice.*group="):
        collected(mesh["dp"], ladle.torch.Collector(folder=own))

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left")

    if distributed.get_rank() == 3:
        _collected_files._OrderedFiles.write = fail
    with pytest.raises(OSError, match=r"Rank 3 could not write.*No space"):
        collected(None, ladle.torch.Collector(folder=own))


class Numbers:
    def __init__(self, bad, period=2):
        self.bad, self.period = bad, period

    def __len__(self):
        return 12

    def __getitem__(self, row):
        if row == self.bad:
            raise OSError("not on this machine")
        return {"n": 1 + row % self.period}


def check_plans_agree():
    def loader(has_bad_row, batches, **options):
        ds = ladle.wrap(Numbers(4 if has_bad_row else None))
        return ladle.torch.Loader(ds, batches=batches, workers=0, **options)

    for batches in (ladle.batches.Grouped("n", 4), ladle.batches.Budget("n", 8)):
        assert list(loader(True, batches, exclude=[4]))
        for options in ({"skip_errors": 1}, {"exclude": [4]}):
            own = loader(distributed.get_rank() == 3, batches, **options)
            if distributed.get_rank() == 3:
                distributed.barrier()
                with pytest.raises(ladle.DataError, match="4 on this rank, but none on another"):
                    next(iter(own))
            else:
                next(iter(own))
                distributed.barrier()

    # A loader that only one rank uses is not taken for the next one, over other rows.
    ds = ladle.wrap(Numbers(4))
    first, second = (
        ladle.torch.Loader(ds.select(rows), batches=batches, workers=0, skip_errors=1)
        for rows in (range(6), range(6, 12))
    )
    if distributed.get_rank() == 0:
        first.batch(0)
    distributed.barrier()
    assert list(second)

    # Nor for one over other data of the same shape, on which the ranks are still compared.
    for batches in (ladle.batches.Grouped("n", 5), ladle.batches.Budget("n", 9)):
        first, second, third = (
            ladle.torch.Loader(ladle.wrap(rows), batches=batches, workers=0, skip_errors=1)
            for rows in (Numbers(4), Numbers(None, 3), Numbers(1 + distributed.get_rank(), 4))
        )
        if distributed.get_rank() == 0:
            first.batch(0)
            third.batch(0)
        distributed.barrier()
        assert list(second)
        if distributed.get_rank() > 0:
            with pytest.raises(ladle.DataError, match="on this rank, but 1 on another"):
                third.batch(0)


class Module(lightning.LightningModule):
    def __init__(self, has_group):
        super().__init__()
        self.layer, self.has_group, self.rows = torch.nn.Linear(1, 1), has_group, []

    def configure_model(self):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        group = self.device_mesh["data_parallel"] if self.has_group else None
        return ladle.torch.Loader(DATA, 6, group=group)

    def training_step(self, batch):
        self.rows += batch["data"].tolist()
        return self.layer.weight.sum()


def check_lightning():
    def fit(module):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        strategy = ModelParallelStrategy(2, 2)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=4, strategy=strategy, max_steps=1, **quiet
        )
        trainer.fit(module)
        return module.rows

    with pytest.raises(ValueError, match=r'group=self\.device_mesh\["data_parallel"\]'):
        fit(Module(has_group=False))
    first = distributed.get_rank() // 2 * 6
    assert fit(Module(has_group=True)) == list(range(first, first + 6))


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    mesh, folder = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), Path(sys.argv[1])
    check_arguments(mesh)
    torch.save(trained(mesh), folder / f"{distributed.get_rank()}.pt")
    check_collectors(mesh, folder)
    check_plans_agree()
    check_lightning()
    distributed.barrier()
    distributed.destroy_process_group()
