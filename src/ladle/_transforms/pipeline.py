"""Splits a loader's transforms into those fused into the read, and those run after it."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arguments import function
from ladle._arrays import Allocate, Batch, Index
from ladle._batches import rows_of
from ladle._fields import Field, field_bytes, mean_shape
from ladle._fused.cropping import Cropping
from ladle._fused.ops import FusedOps
from ladle._order.epoch import INDEX, ROW_KEYS, SEED
from ladle._transforms.draws import Counts, Draws, transforming
from ladle._transforms.foreign import refuse_foreign, refusing_v2_on_arrays
from ladle._transforms.fusion import BuiltIn, Step, fuse, fuse_again, run_steps
from ladle._transforms.known import Known, in_loader
from ladle._transforms.own_sizes import refuse_own_sizes, run_by_row, stacked, with_own_sizes
from ladle._transforms.pairs import MayBeCopiesError, Pairs
from ladle._transforms.per_image import PerImage
from ladle._transforms.sequences import SequenceEdit, run_edits

Transform = Callable[[Batch], Mapping[str, Any]]


class _Steps(list[Step]):
    """Consecutive transforms that can be fused."""


class _Edits(list[SequenceEdit]):
    """Consecutive sequence transforms, which share one copy."""


class _EachImage(NamedTuple):
    transform: PerImage
    place: int


_Stage = Transform | _Steps | _Edits | _EachImage


class Pipeline:
    def __init__(
        self, transform: Any, fields: dict[str, Field], last: Callable[[Batch], Batch] | None = None
    ) -> None:
        """`last` follows the transforms, and its result is not checked."""
        (self._stages, self._taken), self._fields = _stages(transform), fields
        self._last, self.is_empty = last, not self._stages and last is None
        self.runs_user_code = last is not None or not all(
            isinstance(stage, _Steps | _Edits) for stage in self._stages
        )
        self.seeds_each_row = any(isinstance(stage, _EachImage) for stage in self._stages)
        # One batch per read, if its size is unknown until then or far greater before its ops.
        self.reads_by_batch = last is not None or any(one._is_ragged for one in fields.values())
        self.reads_parts_of_rows = False
        self._fused: Sequence[Step] = ()
        self._fixed: dict[str, FusedOps] = {}  # the fused ops, if they are not random
        self._known = Known(fields, Pairs())  # of a batch that has just been read
        self._has_finished_a_batch = False
        field_ops = self._fuse_leading()
        fields = fields | {name: ops.result for name, ops in field_ops.items()}
        self.is_all_fused = not self._stages and last is None
        self.is_plain = self.is_all_fused and not self._taken  # so `finish` would change nothing
        self.row_bytes = sum(map(field_bytes, fields.values()))
        with contextlib.suppress(MayBeCopiesError):
            self._try_on_no_rows(fields)

    def _fuse_leading(self) -> dict[str, FusedOps]:
        """Moves the leading steps that the read can apply out of the stages."""
        fields, known, stages = self._fields, self._known.copy(), self._stages
        leading = stages[0] if stages and isinstance(stages[0], _Steps) else _Steps()
        try:
            field_ops, fused, unfused = fuse(leading, fields, np.empty(0, np.int64), known, {})
        except MayBeCopiesError:  # so the steps must see the values as they are stored
            return {}
        if self.runs_user_code and known.pairs.parts_possible_copies:  # its calls may do the same
            return {}
        results = fields | {name: ops.result for name, ops in field_ops.items()}
        following = next((one for one in stages if not isinstance(one, _Steps | _Edits)), None)
        if isinstance(following, _EachImage) and any(one._is_unsized for one in results.values()):
            self._fixed = {
                name: FusedOps(field, field, keeps_sizes=True)
                for name, field in fields.items()
                if field._is_unsized
            }
            self._known.own_sizes.update(self._fixed)
            self.reads_by_batch = True
            return {}
        self._fused, self._known = fused, known
        if leading:
            stages[:1] = [_Steps(unfused)] if unfused else []
        firsts = [ops.first for ops in field_ops.values() if ops.first]
        self.reads_by_batch |= bool(firsts)
        self.reads_parts_of_rows = any(isinstance(first, Cropping) for first in firsts)
        if not firsts and all(ops.geometry is None for ops in field_ops.values()):
            self._fixed = field_ops
        return field_ops

    def _try_on_no_rows(self, fields: dict[str, Field]) -> None:
        """Runs the built-in stages on an empty batch, so that mistakes raise at construction."""
        batch = {n: np.empty((0, *mean_shape(one)), one.dtype) for n, one in fields.items()}
        batch[SEED], known = np.empty(0, np.int64), self._known.copy()
        is_known = not any(field._is_ragged for field in fields.values())
        for stage in self._stages:
            if is_known and isinstance(stage, _EachImage):
                stage.transform._checked_targets(batch, known)
            is_known &= isinstance(stage, _Steps)
            if not (is_known or isinstance(stage, _Edits)):
                break
            batch = _run(stage, batch, np.empty, known)

    def field_ops(self, seeds: Index) -> dict[str, FusedOps]:
        return self._fixed or fuse_again(self._fused, self._fields, seeds)

    def finish(self, batch: Batch, allocate: Allocate) -> tuple[Batch, Counts]:
        """The batch to deliver, and the number of uses of each kind of random transform."""
        counts = self._taken
        if not self.is_all_fused:
            if self.runs_user_code:
                batch, counts = self._run_with_user_code(batch, allocate)
            else:
                batch = self._run_built_in(batch, allocate)
            batch = {name: _tidy(values) for name, values in batch.items()}
            self._has_finished_a_batch = True
        if counts and isinstance(batch[SEED], np.ndarray):
            batch[SEED] = batch[SEED].copy()  # later calls identify the batch by this memory
        return batch, counts

    def _run_built_in(self, batch: Batch, allocate: Allocate) -> Batch:
        """The first batch settles the steps, since the others have the same fields."""
        known = self._known if self._has_finished_a_batch else self._known.copy()
        stages: list[_Stage] = []
        for stage in self._stages:
            if isinstance(stage, _Steps):
                batch, settled = run_steps(stage, batch, allocate, known)
                stages.append(_Steps(settled))
            else:
                batch = _run(stage, batch, allocate, known)
                stages.append(stage)
        self._stages = stages
        return batch

    def _run_with_user_code(self, batch: Batch, allocate: Allocate) -> tuple[Batch, Counts]:
        known = self._known.copy()
        draws = Draws(self._taken, known.pairs)
        for name in with_own_sizes(batch, known):
            batch[name] = stacked(batch[name], allocate)
        with contextlib.ExitStack() as stack:
            stack.enter_context(transforming(draws, batch[SEED]))
            stack.callback(in_loader.reset, in_loader.set(known))
            if not self._has_finished_a_batch:  # it slows every PyTorch module in the process
                stack.enter_context(refusing_v2_on_arrays())
            for stage in self._stages:
                batch = _run(stage, batch, allocate, known)
            if self._last is None:
                refuse_own_sizes(batch, known)
            else:
                batch = self._last(batch)
        return batch, draws.counts()


def _run(stage: _Stage, batch: Batch, allocate: Allocate, known: Known) -> Batch:
    if isinstance(stage, _Steps):
        known.revise(batch)
        if with_own_sizes(batch, known):
            return run_by_row(stage, batch, allocate, known)
        return run_steps(stage, batch, allocate, known)[0]
    if isinstance(stage, _Edits):
        return run_edits(stage, batch, allocate)
    if isinstance(stage, _EachImage):
        known.revise(batch)
        return stage.transform._run(dict(batch), stage.place, allocate, known)
    refuse_own_sizes(batch, known)
    known.has_met_user_code = True
    return _checked_call(stage, batch)


def _stages(transform: Any) -> tuple[list[_Stage], Counts]:
    """Groups consecutive built-in transforms into stages, and counts the random ones by kind."""
    given: Sequence[Any] = transform if isinstance(transform, list | tuple) else [transform]
    taken: collections.Counter[str] = collections.Counter()
    stages: list[Any] = []
    for one in () if transform is None else given:
        function("transform", one)
        if isinstance(one, type) and issubclass(one, BuiltIn | SequenceEdit):
            raise TypeError(f"Pass {one.__name__}(...), not the class itself.")
        # A subclass that overrides __call__ is treated as a user's function.
        run: _Steps | _Edits
        if type(one).__call__ is BuiltIn.__call__:
            run = _Steps([Step(one, taken[one._random_kind])])
            taken[one._random_kind] += bool(one._random_kind)
        elif type(one).__call__ is SequenceEdit.__call__:
            run = _Edits([one])
        elif type(one).__call__ is PerImage.__call__:
            stages.append(_EachImage(one, taken[one._random_kind]))
            taken[one._random_kind] += 1
            continue
        else:
            refuse_foreign(one)
            stages.append(one)
            continue
        if stages and type(stages[-1]) is type(run):
            stages[-1] += run
        else:
            stages.append(run)
    return stages, dict(+taken)


def _checked_call(transform: Transform, batch: Batch) -> Batch:
    """Calls a user's transform, restores any row keys it dropped, and checks the row count."""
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
                f"{found or 'no'} rows in {name!r}. Every value needs one entry per row. To drop "
                "rows, use ds.filter."
            )
    return batch


def _tidy(values: Any) -> Any:
    """Copies arrays that cannot back a tensor, such as flipped or broadcast views."""
    if not isinstance(values, np.ndarray):
        return values
    flags = values.flags
    # NumPy treats an axis of length 1 as contiguous even if its stride is negative.
    if (
        flags.c_contiguous
        and flags.behaved
        and values.dtype.isnative
        and min((0, *values.strides)) >= 0
    ):
        return values
    return np.array(values, values.dtype.newbyteorder("="), order="C")


def _name(transform: Transform) -> str:
    return getattr(transform, "__qualname__", None) or repr(transform)
