"""Vocabularies of millions of UUIDs, and a classifier over ids far out of range."""

from pathlib import Path

from benchmarks import labels_head, labels_vocab
from benchmarks.report import Targets


def run(root: Path, targets: Targets) -> None:
    labels_vocab.embedded(root, targets)
    labels_vocab.on_redis(targets)
    labels_head.cost(targets)
    labels_head.accuracy(targets)
