"""Supervised fine-tuning of a tiny transformers model, on packed documents with masked prompts.

python examples/fine_tuning.py   # or launch it with torchrun for several ranks

It first writes a Parquet file of made-up conversations, with one token per byte.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers

import ladle
import ladle.huggingface
import ladle.torch

LENGTH, ACCUMULATE, IGNORED = 64, 2, -100
SOUNDS = {"cat": "meow", "dog": "woof", "owl": "hoot", "cow": "moo", "bee": "buzz"}


def write_data(path):
    random, rows = np.random.default_rng(0), []
    for animal in random.choice(list(SOUNDS), 1500):
        prompt = list(f"{'Now, ' * random.integers(3)}the {animal} says ".encode())
        answer = list(f"{SOUNDS[animal]}.".encode())
        rows.append({"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer})
    pq.write_table(pa.Table.from_pylist(rows), path)


def main(folder):
    documents = ladle.open(folder / "chat.parquet", pad_value={"input_ids": 0, "labels": IGNORED})
    train, held_out = (part.pack(LENGTH) for part in documents.split([0.9, 0.1]))

    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_attention_heads=2, **sizes)
    arguments = transformers.TrainingArguments(
        folder / "checkpoints",
        num_train_epochs=4,
        learning_rate=5e-3,
        gradient_accumulation_steps=ACCUMULATE,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),  # or ranks on CPUs would not join up
    )
    trainer = ladle.huggingface.Trainer(
        transformers.LlamaForCausalLM(config),
        arguments,
        train_dataset=ladle.torch.Loader(
            train, global_batch_size=8, shuffle=True, accumulate=ACCUMULATE
        ),
        eval_dataset=ladle.torch.Loader(held_out, 16),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"{(train['segment_ids'] > 0).mean():.1%} of the packs' tokens are real")
    print(
        f"loss per answer token: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_data(Path(name, "chat.parquet"))
        main(Path(name))
