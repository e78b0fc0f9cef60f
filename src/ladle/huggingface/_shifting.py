"""Finds out whether a loss shifts its labels, so that a row's first label is never predicted."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

IGNORED = -100  # the label that transformers leaves out of the loss


def has_token_labels(inputs: Mapping[str, Any]) -> bool:
    labels = inputs.get("labels")
    return torch.is_tensor(labels) and labels.ndim == 2 and labels.dtype == torch.int64


def loss_shifts(
    loss_of: Callable[[torch.Tensor], Any], labels: torch.Tensor, knows_ignored: bool
) -> bool | None:
    """True if the loss depends on the rows' second labels, but not on their first.

    It is None if the loss depends on neither, or cannot be computed. Unless `knows_ignored`, the
    loss gets only values that are among `labels`: on a GPU, a bad one would end the process.
    """
    if not labels.numel():
        return None
    # With all others ignored, one label's effect is not lost to rounding.
    background = IGNORED if knows_ignored else int(labels.min())
    losses = []
    for columns in (slice(0), slice(0, 1), slice(1, 2)):
        changed = torch.full_like(labels, background)
        changed[:, columns] = max(int(labels.max()), 0)
        try:
            losses.append(float(loss_of(changed).float().mean().nan_to_num(0)))
        except Exception:  # if the real labels fail too, their step reports it
            return None
    first, second = (abs(loss - losses[0]) for loss in losses[1:])
    return first < second / 1000 if first or second else None


def class_shifts(model: Any) -> bool:
    """The answer from the model's classes, for when its loss gives none."""
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        return False
    # The decoder of an encoder-decoder family, such as BART's, takes labels that are shifted.
    if getattr(type(config), "is_encoder_decoder", False) or hasattr(config, "decoder_layers"):
        return False
    names = {kind.__name__ for kind in type(model).__mro__}
    return not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()) or (
        getattr(model, "loss_type", None) in ("ForCausalLM", "ForConditionalGeneration")
    )
