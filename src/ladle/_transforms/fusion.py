"""The base class of the transforms that can be fused into a single copy, and their fusion."""

import contextvars
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arguments import field_names
from ladle._arrays import Allocate, Array, Batch, Index
from ladle._columns.fields import Field, RaggedField, length_name, mean_shape, pad_of
from ladle._columns.fused_ops import FusedOps, apply_all_ops
from ladle._dtypes import kind_of
from ladle._order.epoch import ROW_KEYS, SEED
from ladle._transforms.draws import take_places

FieldNames = str | Iterable[str] | None
Place = int | Index  # the use index of draws.py: one for all rows, or one per row
FieldOps = dict[str, FusedOps]
Extended = dict[str, FusedOps | None]  # None where the transform cannot be fused

# While a loader transforms a batch: its dataset's fields, which say more than the arrays do.
dataset_fields = contextvars.ContextVar[Mapping[str, Field]]("dataset_fields")


class BuiltIn:
    _min_axes = 0  # that a row must have
    _random_kind = ""  # shared by transforms that would draw the same numbers at the same use index

    def __init__(self, field: FieldNames, channels_last: bool | None = None, **shown: Any) -> None:
        if not isinstance(channels_last, bool | None):
            raise TypeError(f"channels_last must be True or False, not {channels_last!r}.")
        self._names = None if field is None else field_names(field)
        self._channels_last = channels_last
        self._shown = shown | {"field": self._names, "channels_last": channels_last}

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self._shown.items() if value is not None)
        return f"{type(self).__name__}({', '.join(shown)})"

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        """Return a new batch, without modifying the given arrays."""
        is_random = self._random_kind and SEED in batch
        place = take_places(self._random_kind, batch[SEED]) if is_random else 0
        return run_steps([Step(self, place)], dict(batch), np.empty)

    def _extend(self, field_ops: FieldOps, seeds: Index | None, place: Place) -> Extended:
        """Returns the ops of each field with this transform added."""
        raise NotImplementedError

    def _follows_length(self, name: str, ops: FusedOps) -> bool:
        """Whether it works within each row's own length. If so, it also extends that field."""
        return False

    def _targets(self, fields: Mapping[str, Field]) -> Sequence[str]:
        axes = {
            name: len(one.shape) for name, one in fields.items() if kind_of(one.dtype) in "buifc"
        }
        usable = [name for name, count in axes.items() if count >= self._min_axes]
        listed = (f"{name!r} ({one})" for name, one in fields.items() if name not in ROW_KEYS)
        has = f"the batch has {', '.join(listed)}."
        if self._names is not None:
            for name in self._names:
                if name not in usable:
                    rows = f" with {self._min_axes} axes or more per row" * bool(self._min_axes)
                    raise ValueError(f"{self} needs a field {name!r} of numbers{rows}: {has}")
            return self._names
        usable = [name for name in usable if name not in ROW_KEYS]
        # Prefer images to vectors, and vectors to scalars such as labels.
        wanted_axes = min(max((axes[name] for name in usable), default=0), 2)
        candidates = [name for name in usable if axes[name] >= wanted_axes]
        if len(candidates) != 1:
            raise ValueError(f"{self} cannot tell which field to work on. Pass field=; {has}")
        return candidates

    def _is_channels_last(self, name: str, field: Field) -> bool:
        shape = mean_shape(field)
        looks_so = len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) >= 16
        if self._channels_last is None and looks_so:
            raise ValueError(
                f"{self} expects channels first, but the rows of {name!r} are {shape}. "
                "Pass channels_last=True, or False if the channels really are first."
            )
        return bool(self._channels_last)


class Step(NamedTuple):
    transform: BuiltIn
    place: Place


def fuse(
    steps: Sequence[Step], fields: Mapping[str, Field], seeds: Index | None
) -> tuple[FieldOps, list[Step]]:
    """The ops that one copy of each field can apply, and the steps that must run after it."""
    field_ops: FieldOps = {}
    later, blocked = [], set[str]()

    def ops_of(name: str) -> FusedOps:
        return field_ops.get(name) or FusedOps.empty(fields[name])

    for step in steps:
        transform, place = step
        names = transform._targets({**fields, **{n: one.result for n, one in field_ops.items()}})
        before, after, needs_padding = {name: ops_of(name) for name in names}, {}, False
        for name in names:
            if transform._follows_length(name, before[name]):
                before[length_name(name)] = ops_of(length_name(name))
            else:
                needs_padding |= before[name].result._is_ragged
        if blocked.isdisjoint(before) and not needs_padding:
            after = {n: one for n, one in transform._extend(before, seeds, place).items() if one}
        if len(after) == len(before):
            field_ops |= after
        else:
            later.append(step)
            blocked.update(before)
    return field_ops, later


def run_steps(steps: Sequence[Step], batch: Batch, allocate: Allocate) -> Batch:
    seeds = np.asarray(batch[SEED]) if SEED in batch else None
    while steps:
        fields = {
            name: _field_in(batch, name)
            for name, values in batch.items()
            if isinstance(values, np.ndarray)
        }
        field_ops, steps = fuse(steps, fields, seeds)
        batch = apply_all_ops(batch, field_ops, allocate)
    return batch


def _field_in(batch: Batch, name: str) -> Field:
    values, lengths = batch[name], batch.get(length_name(name))
    dtype, known = values.dtype.newbyteorder("="), dataset_fields.get({}).get(name)
    padding: Array | None = None
    if isinstance(lengths, np.ndarray) and lengths.ndim == 1 and lengths.dtype.kind in "iu":
        if isinstance(known, RaggedField):
            padding = pad_of(known)
        elif known is None:
            padding = np.zeros((), dtype)
            is_padded = values.ndim > 1 and values.size and lengths < values.shape[1]
            for row in np.flatnonzero(is_padded)[:1]:
                padding = np.asarray(values[row, -1:].flat[0], dtype)
    return Field(
        dtype,
        values.shape[1:],
        _is_mask=bool(known and known._is_mask),
        _pad_value=padding,
        _has_lengths=padding is not None,
    )
