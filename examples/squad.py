"""Loads SQuAD-style .npz archives as batches for a question-answering model.

python examples/squad.py [FOLDER]   # FOLDER has train.npz and dev.npz; default: random data
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import ladle
import ladle.torch
from ladle.transforms import Prepend, TrimPadding

CONTEXT, QUESTION = ["context_idxs", "context_char_idxs"], ["ques_idxs", "ques_char_idxs"]
NO_ANSWER = 1


def make_up(path: Path, rows: int, seed: int = 0) -> None:
    """Writes random rows, padded with 0 as in BiDAF. A third have no answer, marked by -1."""
    generator, members = np.random.default_rng(seed), {}
    lengths = {
        "context": generator.gamma(6, 23, rows).clip(20, 400).astype(int),
        "ques": generator.gamma(9, 1.25, rows).clip(3, 50).astype(int),
    }
    for name, width in {"context": 400, "ques": 50}.items():
        is_word = np.arange(width) < lengths[name][:, None]
        members[f"{name}_idxs"] = generator.integers(2, 88_000, (rows, width), np.int32) * is_word
        letters = generator.integers(2, 1400, (rows, width, 16), np.int32)
        members[f"{name}_char_idxs"] = letters * is_word[..., None]
    answered, starts = generator.random(rows) < 2 / 3, generator.integers(0, lengths["context"] - 3)
    members["y1s"] = np.where(answered, starts, -1).astype(np.int32)
    members["y2s"] = np.where(answered, starts + 2, -1).astype(np.int32)
    np.savez(path, **members, ids=np.arange(1, rows + 1, dtype=np.int32))


def shift_answers(batch: dict) -> dict:
    return batch | {"y1s": batch["y1s"] + 1, "y2s": batch["y2s"] + 1}


def answerable(path: Path) -> ladle.Dataset:
    return ladle.open(path).filter(lambda rows: rows["y1s"] >= 0, fields=["y1s"])


PIPELINE = [
    Prepend(NO_ANSWER, field=CONTEXT + QUESTION),
    TrimPadding(0, field=CONTEXT),
    TrimPadding(0, field=QUESTION),
    shift_answers,
]


def main(folder: Path) -> None:
    train, dev = answerable(folder / "train.npz"), answerable(folder / "dev.npz")
    for name, dataset in {"train": train, "dev": dev}.items():
        # shift_answers is thread-safe, and too quick to be worth a worker process.
        loader = ladle.torch.Loader(
            dataset, 64, shuffle=name == "train", transform=PIPELINE, executor="thread"
        )
        widths, answers = [], 0
        for batch in loader:
            words = batch["context_idxs"]
            widths.append(words.shape[1])
            answers += int(words.gather(1, batch["y1s"].long()[:, None]).sum())
        print(
            f"{name}: {len(dataset)} answerable rows, {np.mean(widths):.0f} of 401 columns, "
            f"first answer words add up to {answers}"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            make_up(Path(scratch, "train.npz"), 1500)
            make_up(Path(scratch, "dev.npz"), 300, seed=1)
            main(Path(scratch))
