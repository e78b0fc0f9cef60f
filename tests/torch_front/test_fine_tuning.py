import signal

import numpy as np
import pytest
import torch
import transformers
from making import assert_succeeded, run_ranks
from torch_front import fine_tuning
from torch_front.fine_tuning import new_arguments, new_loader, new_model, weights_of

import ladle
import ladle.huggingface
import ladle.torch


def assert_as_in_one_process(weights):
    expected = fine_tuning.plain()
    assert (expected - weights_of(new_model())).abs().max() > 0.01
    assert (weights - expected).abs().max() < 1e-6


def assert_trained_and_evaluated(weights, loss, labels):
    assert_as_in_one_process(weights)
    torch.nn.utils.vector_to_parameters(weights, (model := new_model()).parameters())
    assert loss == pytest.approx(fine_tuning.unpacked_loss(model), abs=1e-5)
    assert labels.tolist() == new_loader().dataset["labels"].tolist()


def test_3_ranks_killed_and_resumed_on_2_end_as_one_process_does(tmp_path):
    killed = run_ranks(3, fine_tuning.__file__, tmp_path)
    assert -signal.SIGKILL in [rank.returncode for rank in killed], killed[0].stderr
    assert not (tmp_path / "ddp-0.pt").exists()
    assert_succeeded(run_ranks(2, fine_tuning.__file__, tmp_path))
    for rank in range(2):
        assert_as_in_one_process(torch.load(tmp_path / f"ddp-{rank}.pt"))
    for name in ("3-0", "3-2", "2-0", "2-1"):
        assert_trained_and_evaluated(*torch.load(tmp_path / f"trainer-{name}.pt"))


def test_the_trainer_resumes_at_any_step(tmp_path):
    assert_trained_and_evaluated(*fine_tuning.with_trainer(tmp_path))
    assert len(list(tmp_path.glob("checkpoint-*"))) == 6
    for step in range(1, 6):
        assert_as_in_one_process(fine_tuning.with_trainer(tmp_path, step)[0])
    for options, message in (
        ({"global_batch_size": 5}, "rows per optimiser step"),
        ({"seed": 1}, "seed"),
    ):
        trainer = ladle.huggingface.Trainer(
            new_model(), new_arguments(tmp_path), train_dataset=new_loader(**options)
        )
        with pytest.raises(ValueError, match=message):
            trainer.train(f"{tmp_path}/checkpoint-1")


class Classifier(torch.nn.Module):
    """It takes no extra keys."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(4, 3)

    def forward(self, x, labels):
        logits = self.linear(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class OwnLoss(ladle.huggingface.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]


@pytest.mark.parametrize("kind", [ladle.huggingface.Trainer, OwnLoss])
@pytest.mark.parametrize("last_batch", ["keep", "pad"])
def test_a_plain_model_gets_the_mean_per_row(tmp_path, kind, last_batch):
    generator = np.random.default_rng(0)
    x, labels = generator.random((13, 4), "f4"), generator.integers(0, 3, 13, "i4")
    ds, seen = ladle.open({"x": x, "label": labels, "id": np.arange(13)}), []
    loader = ladle.torch.Loader(ds, 4, accumulate=2, last_batch=last_batch)
    arguments = new_arguments(tmp_path, save_strategy="no", eval_strategy="steps", eval_steps=1)
    options = {"train_dataset": loader, "eval_dataset": loader}
    trainer = kind(
        Classifier(),
        arguments,
        **options,
        compute_metrics=lambda found: seen.append(found.label_ids) or {},
    )
    trainer.train()
    model = Classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=fine_tuning.RATE)
    for rows in [slice(8), slice(8, 13)] * 2:
        model(torch.tensor(x[rows]), torch.tensor(labels[rows]).long())["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (weights_of(trainer.model) - weights_of(model)).abs().max() < 1e-6
    expected = model(torch.tensor(x), torch.tensor(labels).long())["loss"].item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-6)
    assert [one.tolist() for one in seen] == [labels.tolist()] * 5


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"per_device_train_batch_size": 3}, {}, "per_device_train_batch_size=3"),
        ({"gradient_accumulation_steps": 1}, {}, "accumulate="),
        ({"dataloader_drop_last": True}, {}, "last_batch="),
        ({"data_seed": 5}, {}, "seed="),
        ({"use_cache": True}, {}, "attend to each other"),
        ({}, {"output": ("labels",)}, "output="),
        ({}, {"rank": 0, "world_size": 2}, "rank 0 of 2"),
    ],
)
def test_arguments_that_contradict_the_loaders_are_refused(tmp_path, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ladle.huggingface.Trainer(
            new_model(), new_arguments(tmp_path, **arguments), train_dataset=new_loader(**options)
        )


def test_what_would_lose_rows_or_be_ignored_is_refused(tmp_path):
    with pytest.raises(ValueError, match="leave out rows"):
        ladle.huggingface.Trainer(
            new_model(), new_arguments(tmp_path), eval_dataset=new_loader(last_batch="drop")
        )
    with pytest.raises(ValueError, match="collate_fn="):
        ladle.huggingface.Trainer(
            new_model(), new_arguments(tmp_path), transformers.default_data_collator, new_loader()
        )
