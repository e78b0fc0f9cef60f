"""Turns a loader's batch into a model's arguments."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ladle._arrays import Batch
from ladle._batches import rows_of
from ladle._columns.packed import POSITIONS, SEGMENTS
from ladle._fields import Field, RaggedField, length_name, pad_of
from ladle._order.epoch import INDEX, ROW_KEYS, WEIGHT
from ladle.huggingface._shifting import IGNORED, has_token_labels

_WIDENED = (torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.uint64)


class Inputs(dict[str, Any]):
    """A model's arguments. The Trainer's copies of it lose these attributes."""

    index: torch.Tensor  # of the real rows. If there are none, the inputs are those of filler.
    count: int  # of what the loss is a mean over: labelled tokens, or rows
    loss_scale = 1.0  # what its mean loss is multiplied by
    is_packed = False
    shifts_labels = False  # whether the loss leaves out each row's first label


class InputConverter:
    """`keeps_unused` also passes on the fields that the model's `forward` does not name.

    If `is_collated`, a collate_fn has done any padding, perhaps on the left. `shifts_labels` is
    asked about inputs that have a label per token.
    """

    def __init__(
        self,
        fields: Mapping[str, Field],
        model: Any,
        label_names: Collection[str],
        keeps_unused: bool,
        shifts_labels: Callable[[Inputs], bool],
        is_collated: bool,
    ) -> None:
        self._fields, self._keeps_unused, self._shifts_labels = fields, keeps_unused, shifts_labels
        self._named = {*inspect.signature(model.forward).parameters, *label_names, "labels"}
        # As transformers' collator does. The model cannot, if the Trainer keeps the labels from it.
        self._decoder_inputs = None
        if "decoder_input_ids" in self._named and not is_collated:
            self._decoder_inputs = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        self._pads = {
            name: int(pad_of(field))
            for name, field in fields.items()
            if isinstance(field, RaggedField) and field.dtype.kind in "iub" and not is_collated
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
        if SEGMENTS in batch:
            self._mask_ends_of_packs(batch)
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
        inputs.index, inputs.is_packed = batch[INDEX][kept], is_packed
        if has_token_labels(inputs):
            if self._decoder_inputs is not None and "decoder_input_ids" not in inputs:
                inputs["decoder_input_ids"] = self._decoder_inputs(labels=inputs["labels"])
            inputs.shifts_labels = self._shifts_labels(inputs)
        if is_packed and inputs.shifts_labels:
            # A document's first token must not be predicted from the document before it.
            positions = batch[POSITIONS][kept] if real else batch[POSITIONS]
            inputs["labels"] = inputs["labels"].masked_fill(positions == 0, IGNORED)
        inputs.count = self._count(inputs, real)
        return inputs

    def _separate_documents(self, batch: Batch) -> None:
        # A model looks for packed documents only if it has neither a mask nor a cache.
        batch.pop("attention_mask", None)
        if "use_cache" in self._named:
            batch["use_cache"] = False

    def _mask_ends_of_packs(self, batch: Batch) -> None:
        is_padding = batch[SEGMENTS] == 0
        for name in {"label", "labels"} & batch.keys():
            if batch[name].shape == is_padding.shape:
                batch[name] = batch[name].masked_fill(is_padding, IGNORED)
        if POSITIONS not in batch and "attention_mask" in self._named:  # each pack is one text
            batch.setdefault("attention_mask", (~is_padding).long())

    def _mask_padding(self, batch: Batch) -> None:
        """Does what transformers' collators do, whatever the fields' pad_value."""
        for name, value in (("label", IGNORED), ("labels", IGNORED), ("attention_mask", 0)):
            padding = self._padding(batch, name)
            if padding is not None and (value == 0 or batch[name].dtype == torch.int64):
                batch[name] = batch[name].masked_fill(padding, value)
        needs_mask = "attention_mask" in self._named and "attention_mask" not in batch
        if needs_mask and (padding := self._padding(batch, "input_ids")) is not None:
            batch["attention_mask"] = (~padding).long()

    def _padding(self, batch: Batch, name: str) -> torch.Tensor | None:
        """Where the loader has padded a field of token ids."""
        values = batch.get(name)
        if not self._pads or not torch.is_tensor(values) or values.ndim != 2:
            return None
        is_stored, lengths = name in self._fields, batch.get(length_name(name))
        if name not in self._pads and (is_stored or name == "attention_mask"):
            return None
        if lengths is None and not is_stored:  # a transform made it from another field
            lengths = self._token_lengths(batch, values.shape)
        if not torch.is_tensor(lengths):
            return None
        pads = [self._pads[name]] if is_stored else list(self._pads.values())
        # A transform may have put tokens there.
        return _is_beyond(values, lengths) & torch.isin(
            values, torch.tensor(pads).to(values.device)
        )

    def _token_lengths(self, batch: Batch, shape: torch.Size) -> torch.Tensor | None:
        """Those of input_ids, if it has this shape and is still padded on the right."""
        tokens = batch.get("input_ids")
        if not torch.is_tensor(tokens) or tokens.shape != shape:
            return None
        for name in ["input_ids"] if length_name("input_ids") in batch else self._pads:
            lengths = batch.get(length_name(name))
            if torch.is_tensor(lengths) and lengths.max() >= shape[1]:
                beyond = set(tokens[_is_beyond(tokens, lengths)].tolist())
                if len(beyond) < 2 and beyond <= {*self._pads.values()}:
                    return lengths
        return None

    def _count(self, inputs: Inputs, rows: int) -> int:
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if not rows or not torch.is_tensor(labels) or labels.is_floating_point():
            return rows
        if inputs.shifts_labels and "shift_labels" not in inputs:
            labels = labels[..., 1:]
        return int((labels != IGNORED).sum())


def _is_beyond(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return torch.arange(values.shape[1], device=values.device) >= lengths[:, None]


def _rows(values: Any, kept: torch.Tensor) -> Any:
    rows = kept.tolist()
    return values[rows] if hasattr(values, "shape") else [values[row] for row in rows]


def _widened(name: str, values: Any) -> Any:
    """Other uint8 fields, such as pixels, stay as they are."""
    dtype = values.dtype if torch.is_tensor(values) else None
    is_ids = dtype == torch.uint8 and name.endswith(("label", "labels", "_ids"))
    return values.long() if is_ids or dtype in _WIDENED else values
