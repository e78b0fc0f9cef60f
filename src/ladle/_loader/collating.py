"""The arguments collate_fn and output, which let a batch be something other than a dict."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from ladle._arguments import function
from ladle._arrays import Batch
from ladle._batches import as_rows
from ladle._columns.column_set import ColumnSet
from ladle._order.epoch import ROW_KEYS, WEIGHT

Collate = Callable[[list[Any]], Any]
Output = Sequence[str] | Callable[[Any], Any]

ITEMS = "_items"  # the field that has whole rows, or a wrapped dataset's own items
_COLLATED = "_collated"  # until its delivery, a result that is not a dict has this key
_NEW_MAPPING = "_new_mapping"  # for a class like dict: a function that gives an empty one
_HAS_FILLER = "_has_filler"  # beside _COLLATED, since `_weight` may be on a GPU by then
_SHOW_WEIGHTS = (
    'Return a dict, which gets "_weight", and weight each row\'s loss by that. For a tuple, add '
    'output=("x", "y", "_weight"), with the dict\'s own keys.'
)


class Collator:
    """The last stage of a pipeline."""

    def __init__(self, collate_fn: Collate, columns: ColumnSet) -> None:
        function("collate_fn", collate_fn)
        self._collate_fn = collate_fn
        self._ragged = [name for name, field in columns.fields.items() if field.is_ragged]

    def __call__(self, batch: Batch, ragged_views: list[str]) -> Batch:
        keys = {key: batch[key] for key in ROW_KEYS}
        fields = {name: values for name, values in batch.items() if name not in keys}
        ragged = self._ragged + ragged_views
        rows = fields[ITEMS].tolist() if ITEMS in fields else as_rows(fields, ragged)
        result = self._collate_fn(rows)
        if not isinstance(result, Mapping):
            return {_COLLATED: result, _HAS_FILLER: not keys[WEIGHT].all(), **keys}
        batch = {**result, **keys}
        if isinstance(result, MutableMapping) and type(result) is not dict:
            (empty := copy.copy(result)).clear()
            batch[_NEW_MAPPING] = functools.partial(copy.copy, empty)
        return batch


class Finisher:
    """Turns a batch into what the loop gets."""

    def __init__(
        self, output: Output | None, known: Sequence[str] | None, *, leaves_out_rows: bool
    ) -> None:
        """`known` has the names that batches will have, unless a user's function decides them."""
        is_names = isinstance(output, tuple | list) and all(isinstance(n, str) for n in output)
        if not (output is None or callable(output) or (is_names and output)):
            raise TypeError(
                f'output must be a function or a tuple of names like ("x", "y"), not {output!r}.'
            )
        self._output, self._leaves_out_rows = output, leaves_out_rows
        if known is not None:
            self._refuse_unknown([*known, *ROW_KEYS])

    def __call__(self, batch: Batch) -> Any:
        if _NEW_MAPPING in batch:
            values, batch = batch, batch.pop(_NEW_MAPPING)()
            batch.update(values)
        result, output = batch.get(_COLLATED, batch), self._output
        if output is None or callable(output):
            if result is not batch:
                self._check_filler(type(result).__name__, batch[_HAS_FILLER])
            return result if output is None else output(result)
        self._refuse_unknown(list(batch) if result is batch else [])
        return tuple(batch[name] for name in output)

    def _check_filler(self, kind: str, has_filler: bool) -> None:
        """For a result that has no place for `_weight`."""
        if self._leaves_out_rows:  # at the first batch, and not hours later at the first bad row
            raise TypeError(
                "With skip_errors= or exclude=, copies of other rows fill the places of those "
                f'left out. Only "_weight" marks them, and the {kind} that collate_fn returned '
                f"cannot have it, so they would count as real. {_SHOW_WEIGHTS}"
            )
        if has_filler:  # which the loop may know of, and cut off
            warnings.warn(
                "This batch ends in filler: copies of other rows, which pad it or give this rank a "
                f'row. Only "_weight" marks them, and the {kind} that collate_fn returned cannot '
                f'have it. {_SHOW_WEIGHTS} With a batch size, last_batch="drop" avoids filler.',
                stacklevel=5,
            )

    def _refuse_unknown(self, names: list[str]) -> None:
        if isinstance(self._output, Sequence) and (unknown := set(self._output) - set(names)):
            has = f"only {names}" if names else "no names, since collate_fn returned no dict"
            raise ValueError(f"output names {min(unknown)!r}, but a batch has {has}.")
