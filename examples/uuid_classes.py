"""Adds new UUID classes in every training cycle, and grows a sharded classifier to match.

    python examples/uuid_classes.py                             # the vocabulary in a file
    python examples/uuid_classes.py redis://localhost:6379/0    # or in Redis
    torchrun --nproc-per-node 3 examples/uuid_classes.py        # each rank holds a third

Each cycle reads image folders that are named by UUID, and passes over those that are not in the
vocabulary. It starts from the vocabulary and the checkpoint that the previous cycle saved.
"""

import os
import sys
import tempfile
import uuid
from pathlib import Path

import numpy as np
import torch.distributed as distributed
import torch.distributed.checkpoint as checkpoint
from PIL import Image

import ladle
import ladle.torch

CYCLES, NEW_CLASSES, OLD_CLASSES, UNLISTED, IMAGES_PER_CLASS, SIDE = 3, 200, 50, 5, 8, 8
# Simulates a long-lived vocabulary with many ids in use. The head's size does not depend on it.
FIRST_ID = 112_378_570
random, patterns = np.random.default_rng(0), {}


def new_classes(count):
    names = [str(uuid.UUID(bytes=random.bytes(16), version=4)) for _ in range(count)]
    patterns.update((name, random.standard_normal((SIDE, SIDE))) for name in names)
    return names


def write_images(folder, names, count):
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = 128 + 30 * (patterns[name] + random.standard_normal((SIDE, SIDE)))
            Image.fromarray(np.uint8(pixels.clip(0, 255))).save(folder / name / f"{number}.png")


def open_vocab(root):
    if len(sys.argv) > 1:
        return ladle.Vocab(sys.argv[1], name="ladle-example")
    return ladle.Vocab(root / "labels.db")


def prepare(root, cycle, known):
    """On one rank: what a labelling pipeline would do between two cycles."""
    new, old = new_classes(NEW_CLASSES), random.permutation(known)[:OLD_CLASSES].tolist()
    known += new
    if open_vocab(root).add(known).tolist() != list(range(len(known))):
        sys.exit("An old class changed its id.")
    write_images(root / f"train-{cycle}", old + new + new_classes(UNLISTED), IMAGES_PER_CLASS)
    write_images(root / f"new-{cycle}", new, 1)
    write_images(root / f"first-{cycle}", known[:NEW_CLASSES], 1)


def loader_of(root, name, **options):
    images = ladle.open_images(root / name, classes=open_vocab(root), unknown=-1, mode="L")
    listed = images.filter(lambda rows: rows["label"] >= 0, fields="label")
    normalize = ladle.transforms.Normalize(0.5, 0.12)
    return ladle.torch.Loader(listed, global_batch_size=128, transform=normalize, **options)


def open_head(root, cycle):
    head = ladle.torch.SampledSoftmax(SIDE**2, negatives=64, margin=0.2, scale=16, sharded=True)
    if cycle:
        checkpoint.load({"head": head}, checkpoint_id=root / f"head-{cycle}")
    return head


def train(root, cycle):
    head, loader = open_head(root, cycle - 1), loader_of(root, f"train-{cycle}", shuffle=True)
    for _ in range(5):
        for batch in loader:
            # A backbone and its optimiser would go here; the pixels serve as the features.
            losses = head(batch["image"].flatten(1), FIRST_ID + batch["label"], reduction="none")
            (losses * batch["_weight"]).sum().backward()
            head.step()
    checkpoint.save({"head": head}, checkpoint_id=root / f"head-{cycle}")
    return len(loader.dataset)


def accuracy(root, cycle, name):
    head, right = open_head(root, cycle), ladle.torch.Collector()
    for batch in loader_of(root, f"{name}-{cycle}"):
        right.add(batch, head.predict(batch["image"].flatten(1)) == FIRST_ID + batch["label"])
    return right.gather().float().mean()


def main(root, rank):
    known = []
    for cycle in range(1, CYCLES + 1):
        if rank == 0:
            prepare(root, cycle, known)
        distributed.barrier()
        images = train(root, cycle)
        new, first = (accuracy(root, cycle, name) for name in ("new", "first"))
        if rank == 0:
            print(
                f"cycle {cycle}: {len(known)} classes, ids up to {FIRST_ID + len(known) - 1:,}, "
                f"{images} images; accuracy {new:.1%} on new classes, {first:.1%} on the oldest"
            )


alone = {"store": distributed.HashStore(), "rank": 0, "world_size": 1}
distributed.init_process_group("gloo", **({} if "RANK" in os.environ else alone))
with tempfile.TemporaryDirectory() as temporary:
    distributed.broadcast_object_list(shared := [temporary])  # rank 0's, on this one machine
    main(Path(shared[0]), distributed.get_rank())
    distributed.barrier()
distributed.destroy_process_group()
