"""Finds out whether a model keeps the documents of a pack apart. Many do not."""

from typing import Any

import torch

from ladle._columns.packed import POSITIONS
from ladle.huggingface._inputs import Inputs

# Two packs of two documents each, which differ only in the first.
_PACKS, _POSITIONS = ([0, 0, 2, 1], [1, 2, 2, 1]), [0, 1, 0, 1]
# Rounding alone can change the second document's outputs by this share of the change in the first.
_FLOAT32_NOISE, _HALF_NOISE = 1e-4, 0.05


def refuse_if_documents_mix(model: Any, inputs: Inputs, is_float32: bool) -> None:
    """The model must be in eval mode, with no gradients."""
    if model.config.is_encoder_decoder or _mixes(model, inputs, is_float32):
        raise ValueError(
            f"In this {type(model).__name__}, the documents of a pack affect each other, since "
            "position_ids does not keep them apart. With flash attention, use a batch size of 1 "
            "and longer packs. Otherwise use bucket_by= instead of pack. To train on each pack as "
            "one text, give the loader "
            'transform=lambda batch: {k: v for k, v in batch.items() if k != "position_ids"}.'
        )


def _mixes(model: Any, inputs: Inputs, is_float32: bool) -> bool:
    rows = min(len(inputs["input_ids"]), 2)  # flash attention finds documents only in a single row
    outputs = []
    for pack in _PACKS:
        ids, positions = torch.tensor([[pack] * rows, [_POSITIONS] * rows], device=model.device)
        given = {"input_ids": ids, POSITIONS: positions, "use_cache": False}
        try:
            outputs.append(model(**{k: v for k, v in given.items() if k in inputs})[0])
        except (TypeError, ValueError):  # it needs other inputs too, so there is no telling
            return False
    if outputs[0].shape[:2] != (rows, len(_POSITIONS)):  # such as one prediction for a whole pack
        return True
    change = (outputs[0].float() - outputs[1].float()).abs().nan_to_num(0)
    noise = _FLOAT32_NOISE if is_float32 else _HALF_NOISE
    return bool(change[:, 2:].max() > noise * change[:, :2].max())
