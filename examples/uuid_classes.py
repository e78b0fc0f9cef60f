"""Adds new UUID classes in every training cycle, and grows a classifier to match.

    python examples/uuid_classes.py                             # the vocabulary in a file
    python examples/uuid_classes.py redis://localhost:6379/0    # or in Redis

Each cycle starts from the vocabulary and the checkpoint that the previous cycle saved.
"""

import sys
import tempfile
import uuid
from pathlib import Path

import numpy as np
import torch

import ladle
import ladle.torch

CYCLES, NEW_CLASSES, OLD_CLASSES, ROWS_A_CLASS, DIM = 3, 200, 50, 20, 64
# Simulates a long-lived vocabulary with many ids in use. The head's size does not depend on it.
FIRST_ID = 112_378_570
random = np.random.default_rng(0)


def new_classes():
    names = [str(uuid.UUID(bytes=random.bytes(16), version=4)) for _ in range(NEW_CLASSES)]
    return {name: random.standard_normal(DIM) for name in names}


def write_rows(path, centres):
    labels = np.repeat(list(centres), ROWS_A_CLASS)
    x = np.repeat(list(centres.values()), ROWS_A_CLASS, axis=0)
    np.savez(path, x=(x + random.standard_normal(x.shape)).astype(np.float32), label=labels)
    return path


def open_vocab(folder):
    if len(sys.argv) > 1:
        return ladle.Vocab(sys.argv[1], name="ladle-example")
    return ladle.Vocab(folder / "labels.db")


def open_head(folder):
    head = ladle.torch.SampledSoftmax(DIM, negatives=64, margin=0.2, scale=16)
    if (folder / "head.pt").exists():
        head.load_state_dict(torch.load(folder / "head.pt"))
    return head


def train(folder, path):
    vocab, head, ds = open_vocab(folder), open_head(folder), ladle.open(path)
    vocab.add(ds[:]["label"])
    loader = ladle.torch.Loader(ds.encode("label", vocab), batch_size=128, shuffle=True)
    for _ in range(3):
        for batch in loader:
            # A backbone and its optimiser would go here; x serves as the features.
            losses = head(batch["x"], FIRST_ID + batch["label"], reduction="none")
            (losses * batch["_weight"]).sum().backward()
            head.step()
    torch.save(head.state_dict(), folder / "head.pt")


def accuracy(folder, path):
    rows = ladle.open(path)[:]
    ids = open_head(folder).predict(torch.from_numpy(rows["x"])) - FIRST_ID
    return np.mean(rows["label"] == open_vocab(folder).decode(ids))


with tempfile.TemporaryDirectory() as temporary:
    folder, known, ids_before = Path(temporary), {}, []
    for cycle in range(1, CYCLES + 1):
        old = {name: known[name] for name in random.permutation(list(known))[:OLD_CLASSES]}
        new = new_classes()
        train(folder, write_rows(folder / f"cycle-{cycle}.npz", old | new))
        known |= new

        ids = open_vocab(folder).encode(list(known)).tolist()
        if ids[: len(ids_before)] != ids_before:
            sys.exit("An old class changed its id.")
        ids_before = ids
        first = write_rows(folder / f"first-{cycle}.npz", dict(list(known.items())[:NEW_CLASSES]))
        latest = write_rows(folder / f"latest-{cycle}.npz", new)
        print(
            f"cycle {cycle}: {len(known)} classes, ids up to {FIRST_ID + max(ids):,}, checkpoint "
            f"of {(folder / 'head.pt').stat().st_size / 1000:.0f} kB; accuracy "
            f"{accuracy(folder, latest):.1%} on new classes, {accuracy(folder, first):.1%} on the "
            "first cycle's"
        )
