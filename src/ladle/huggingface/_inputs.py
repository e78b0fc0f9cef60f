"""Turns a loader's batch into a model's arguments."""

import inspect
from collections.abc import Collection
from typing import Any

import torch

from ladle._arrays import Batch
from ladle._batches import rows_of
from ladle._columns.fields import length_name
from ladle._columns.packed import POSITIONS, SEGMENTS
from ladle._order.epoch import INDEX, ROW_KEYS, WEIGHT

_IGNORED = -100  # the label that transformers leaves out of the loss
_WIDENED = (torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32)


class Inputs(dict[str, Any]):
    """A dict to the Trainer, which also rebuilds it as one."""

    index: torch.Tensor  # of the real rows. If there are none, the inputs are those of filler.
    count: int  # of what the loss is a mean over: labelled tokens, or rows
    share = 1.0  # what its mean loss is multiplied by


def model_inputs(
    batch: Batch, model: Any, label_names: Collection[str], keeps_others: bool, shifts_labels: bool
) -> Inputs:
    rows, real = len(batch[WEIGHT]), int((batch[WEIGHT] > 0).sum())
    named = {*inspect.signature(model.forward).parameters, *label_names, "labels"}
    added = {*ROW_KEYS, SEGMENTS, *map(length_name, batch)}
    if "label" in batch and "label" not in named and "labels" not in batch:
        batch = {"labels" if name == "label" else name: one for name, one in batch.items()}
    inputs = Inputs()
    for name, values in batch.items():
        if name in named or (keeps_others and name not in added):
            if 0 < real < rows and rows_of(values) not in (None, rows):
                raise ValueError(
                    f'The filler rows in {name!r} cannot be found. Use last_batch="keep".'
                )
            values = values[:real] if 0 < real < rows and rows_of(values) else values
            inputs[name] = values.long() if getattr(values, "dtype", None) in _WIDENED else values
    if SEGMENTS in batch and POSITIONS in batch:
        inputs.pop("attention_mask", None)  # or the model would not look for packed documents
        if "labels" in inputs:
            positions, segments = (
                batch[name][: len(inputs["labels"])] for name in (POSITIONS, SEGMENTS)
            )
            # A document's first token must not be predicted from the document before it.
            inputs["labels"] = inputs["labels"].masked_fill(
                (positions == 0) if shifts_labels else (segments == 0), _IGNORED
            )
    inputs.index, inputs.count = batch[INDEX][:real], _count(inputs, real, shifts_labels)
    return inputs


def _count(inputs: Inputs, rows: int, shifts_labels: bool) -> int:
    labels = inputs.get("shift_labels", inputs.get("labels"))
    if not rows or not torch.is_tensor(labels) or labels.is_floating_point():
        return rows
    if shifts_labels and "shift_labels" not in inputs:
        labels = labels[..., 1:]
    return int((labels != _IGNORED).sum())
