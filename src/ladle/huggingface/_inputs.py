"""Turns a loader's batch into a model's arguments."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ladle._arrays import Batch
from ladle._batches import rows_of
from ladle._columns.fields import Field, RaggedField, length_name, pad_of
from ladle._columns.packed import POSITIONS, SEGMENTS
from ladle._order.epoch import INDEX, ROW_KEYS, WEIGHT

_IGNORED = -100  # the label that transformers leaves out of the loss
_WIDENED = (torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.uint64)


class Inputs(dict[str, Any]):
    """A model's arguments. The Trainer's copies of it lose these attributes."""

    index: torch.Tensor  # of the real rows. If there are none, the inputs are those of filler.
    count: int  # of what the loss is a mean over: labelled tokens, or rows
    loss_scale = 1.0  # what its mean loss is multiplied by
    is_packed = False


class InputConverter:
    """`keeps_unused` also passes on the fields that the model's `forward` does not name."""

    def __init__(
        self,
        fields: Mapping[str, Field],
        model: Any,
        label_names: Collection[str],
        keeps_unused: bool,
        shifts_labels: bool,
    ) -> None:
        self._fields, self._keeps_unused, self._shifts_labels = fields, keeps_unused, shifts_labels
        self._named = {*inspect.signature(model.forward).parameters, *label_names, "labels"}
        self._padded = {
            name: field
            for name, field in fields.items()
            if isinstance(field, RaggedField) and field.dtype.kind in "iub"
        }

    def __call__(self, batch: Batch) -> Inputs:
        if not isinstance(batch, Mapping):
            raise TypeError(
                "The Trainer needs batches that are dicts, but collate_fn returned a "
                f"{type(batch).__name__}. Return a dict of the model's arguments."
            )
        batch = {name: _widened(name, values) for name, values in batch.items()}
        if is_packed := SEGMENTS in batch and POSITIONS in batch:
            self._separate_documents(batch)
        else:
            self._mask_padding(batch)
        if "label" in batch and "label" not in self._named and "labels" not in batch:
            batch["labels"] = batch.pop("label")
        (kept,) = torch.nonzero(batch[WEIGHT] > 0, as_tuple=True)
        rows, real = len(batch[WEIGHT]), len(kept)
        added = {*ROW_KEYS, SEGMENTS, *map(length_name, [*batch, *self._fields])}
        inputs = Inputs()
        for name, values in batch.items():
            if name in self._named or (self._keeps_unused and name not in added):
                if 0 < real < rows and rows_of(values) not in (None, rows):
                    raise ValueError(
                        f"{name!r} does not have one entry per row, so the filler rows cannot be "
                        'taken out of it. Use last_batch="keep".'
                    )
                inputs[name] = (
                    _rows(values, kept) if 0 < real < rows and rows_of(values) else values
                )
        inputs.index, inputs.count = batch[INDEX][kept], self._count(inputs, real)
        inputs.is_packed = is_packed
        return inputs

    def _separate_documents(self, batch: Batch) -> None:
        # A model looks for packed documents only if it has neither a mask nor a cache.
        batch.pop("attention_mask", None)
        if "use_cache" in self._named:
            batch["use_cache"] = False
        # A document's first token must not be predicted from the document before it.
        is_ignored = batch[POSITIONS if self._shifts_labels else SEGMENTS] == 0
        for name in {"label", "labels"} & batch.keys():
            batch[name] = batch[name].masked_fill(is_ignored, _IGNORED)

    def _mask_padding(self, batch: Batch) -> None:
        """Does what transformers' collators do, whatever the fields' pad_value."""
        for name, value in (("label", _IGNORED), ("labels", _IGNORED), ("attention_mask", 0)):
            padding = self._padding(batch, name)
            if padding is not None and (value == 0 or batch[name].dtype == torch.int64):
                batch[name] = batch[name].masked_fill(padding, value)
        needs_mask = "attention_mask" in self._named and "attention_mask" not in batch
        if needs_mask and (padding := self._padding(batch, "input_ids")) is not None:
            batch["attention_mask"] = (~padding).long()

    def _padding(self, batch: Batch, name: str) -> torch.Tensor | None:
        """Where the loader has padded a field of token ids."""
        values, tokens = batch.get(name), batch.get("input_ids")
        if not torch.is_tensor(values) or values.ndim != 2:
            return None
        # A transform may have made it from another field, as labels are from input_ids.
        is_derived = name not in self._fields and getattr(tokens, "shape", None) == values.shape
        sources = [name, "input_ids", *self._padded] if is_derived else [name]
        field = next((self._padded[one] for one in sources if one in self._padded), None)
        each = (batch.get(length_name(one)) for one in sources)
        lengths = next((one for one in each if torch.is_tensor(one)), None)
        if field is None or lengths is None or (is_derived and lengths.max() != values.shape[1]):
            return None
        is_beyond = torch.arange(values.shape[1], device=values.device) >= lengths[:, None]
        # A transform may have put tokens there.
        return torch.logical_and(is_beyond, values == pad_of(field).item())

    def _count(self, inputs: Inputs, rows: int) -> int:
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if not rows or not torch.is_tensor(labels) or labels.is_floating_point():
            return rows
        if self._shifts_labels and "shift_labels" not in inputs:
            labels = labels[..., 1:]
        return int((labels != _IGNORED).sum())


def _rows(values: Any, kept: torch.Tensor) -> Any:
    rows = kept.tolist()
    return values[rows] if hasattr(values, "shape") else [values[row] for row in rows]


def _widened(name: str, values: Any) -> Any:
    """Other uint8 fields, such as pixels, stay as they are."""
    dtype = values.dtype if torch.is_tensor(values) else None
    is_ids = dtype == torch.uint8 and name.endswith(("label", "labels", "_ids"))
    return values.long() if is_ids or dtype in _WIDENED else values
