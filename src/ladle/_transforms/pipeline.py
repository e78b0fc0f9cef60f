"""A loader's list of transforms: what fuses into the read, and what runs on each batch after it."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ladle._arguments import function
from ladle._batches import rows_of
from ladle._dataset.fields import Field, field_bytes
from ladle._dataset.recipes import Recipe
from ladle._order.epoch import INDEX, ROW_KEYS
from ladle._transforms.fusion import BuiltIn, Step, fuse, run_steps
from ladle._types import Allocate, Batch, Index

Transform = Callable[[Batch], Mapping[str, Any]]


class Pipeline:
    def __init__(self, transform: Any, fields: dict[str, Field]) -> None:
        stages = _stages(transform)
        self.is_empty = not stages
        leading = stages.pop(0) if stages and isinstance(stages[0], list) else []
        assert isinstance(leading, list)
        no_rows = np.empty(0, np.int64)
        recipes, unfused = fuse(leading, fields, no_rows)
        self._fields, self._fused = fields, leading[: len(leading) - len(unfused)]
        self._stages = [list(unfused), *stages] if unfused else stages
        self.is_all_fused = not self._stages
        fields = fields | {name: recipe.result for name, recipe in recipes.items()}
        self.row_bytes = sum(map(field_bytes, fields.values()))
        while unfused:  # tried on no rows, so that a mistake shows now
            recipes, unfused = fuse(unfused, fields, no_rows)
            fields = fields | {name: recipe.result for name, recipe in recipes.items()}

    def recipes(self, seeds: Index) -> dict[str, Recipe]:
        return fuse(self._fused, self._fields, seeds)[0]

    def finish(self, batch: Batch, allocate: Allocate) -> Batch:
        for stage in self._stages:
            if isinstance(stage, list):
                batch = run_steps(stage, batch, allocate)
            else:
                batch = _checked_call(stage, batch)
        return {name: _tidy(values) for name, values in batch.items()} if self._stages else batch


def _stages(transform: Any) -> list[Transform | list[Step]]:
    """Users' functions, with the runs of built-in transforms between them as lists."""
    given: Sequence[Any] = transform if isinstance(transform, list | tuple) else [transform]
    places: dict[type, itertools.count[int]] = collections.defaultdict(itertools.count)
    stages: list[Transform | list[Step]] = []
    for one in () if transform is None else given:
        function("transform", one)
        if isinstance(one, type) and issubclass(one, BuiltIn):
            raise TypeError(f"Pass {one.__name__}(...), not the class itself.")
        # A subclass that has a __call__ of its own is a user's function.
        if type(one).__call__ is not BuiltIn.__call__:
            stages.append(one)
            continue
        step = Step(one, next(places[type(one)]))
        if stages and isinstance(stages[-1], list):
            stages[-1].append(step)
        else:
            stages.append([step])
    return stages


def _checked_call(transform: Transform, batch: Batch) -> Batch:
    """Puts the three keys back, and holds the result to the shape of a batch."""
    rows, keys = len(batch[INDEX]), {key: batch[key] for key in ROW_KEYS}
    result = transform(batch)
    if not isinstance(result, Mapping):
        raise TypeError(
            f"The transform {_name(transform)} returned {type(result).__name__}. A transform "
            "takes a dict of arrays and returns one."
        )
    batch = {name: values for name, values in result.items() if name not in keys}
    batch.update({key: result.get(key, values) for key, values in keys.items()})
    for name, values in batch.items():
        if (found := rows_of(values)) != rows:
            raise ValueError(
                f"The transform {_name(transform)} was given {rows:,} rows, but returned "
                f"{found or 'no'} rows in {name!r}. Every value needs one entry a row. To leave "
                "rows out, use ds.filter."
            )
    return batch


def _tidy(values: Any) -> Any:
    """Flips and broadcasts are views that a tensor cannot be made of."""
    if not isinstance(values, np.ndarray):
        return values
    flags = values.flags
    # NumPy calls an axis of one entry contiguous whichever way it runs.
    if flags.c_contiguous and flags.behaved and values.dtype.isnative and min(values.strides) >= 0:
        return values
    return np.array(values, values.dtype.newbyteorder("="), order="C")


def _name(transform: Transform) -> str:
    return getattr(transform, "__qualname__", None) or repr(transform)
