"""The head's entries in a state_dict. A stored format: see docs/labels.md."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ladle.torch._sampled_softmax.rows import ClassRows

VERSION = 1
NAMES = ("format", "seed", "draws", "ids", "weight", "squares")


class Checkpoint(NamedTuple):
    rows: ClassRows
    seed: int
    draws: int


def entries(state: Checkpoint) -> dict[str, torch.Tensor]:
    signed_seed = (state.seed + 2**63) % 2**64 - 2**63
    numbers = [torch.tensor(number) for number in (VERSION, signed_seed, state.draws)]
    # Copies, since torch.save would write a view's spare room as well.
    tensors = [used.clone() for used in (state.rows.ids, state.rows.weight, state.rows.squares)]
    return dict(zip(NAMES, numbers + tensors, strict=True))


def restored(saved: Mapping[str, torch.Tensor], like: torch.Tensor) -> Checkpoint:
    """`like` has the width, dtype and device that the weights must have."""
    if (version := int(saved["format"])) != VERSION:
        raise ValueError(
            f"it has format {version}, and this ladle reads format {VERSION}. Upgrade ladle."
        )
    ids, weight, squares = (saved[name].detach() for name in ("ids", "weight", "squares"))
    if weight.shape[1:] != like.shape[1:]:
        raise ValueError(
            f"its weights have shape {tuple(weight.shape)}, but this head has dim={like.shape[1]}. "
            "Make the head with the checkpoint's width."
        )
    if any(saved[name].dtype != torch.int64 for name in ("ids", "seed", "draws")):
        raise ValueError(
            "its ids or counters are no longer int64, and a cast can merge large ids. Load a copy "
            "that was not cast."
        )
    if not ids.shape == squares.shape == weight.shape[:1]:
        raise ValueError("its ids, weight and squares differ in length. Load an intact copy.")
    rows = ClassRows(
        ids.to(like.device, copy=True), weight.to(like, copy=True), squares.to(like, copy=True)
    )
    if len(rows) != len(ids) or bool((ids < 0).any()):
        raise ValueError("one of its class ids is repeated or negative. Load an intact copy.")
    return Checkpoint(rows, int(saved["seed"]) % 2**64, int(saved["draws"]))
