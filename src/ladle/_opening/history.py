"""Hands on what files know of their rows' past."""

import functools
from collections.abc import Mapping, Sequence

from ladle._columns.column import Boundaries
from ladle._columns.column_set import FindBoundaries
from ladle._history import NO_HISTORY, FindRepeats, History
from ladle._opening.field_builder import OpenedField


def with_history(
    fields: dict[str, OpenedField],
    by_shard: Mapping[int, History],
    shard_rows: Sequence[int],
    repeats: FindRepeats | None,
) -> dict[str, OpenedField]:
    """The fields have the same rows, so the first one speaks for all."""
    if not (by_shard or repeats):
        return fields
    each = [by_shard.get(number, NO_HISTORY) for number in range(len(shard_rows))]
    name, field = next(iter(fields.items()))
    history = History.concat(each, shard_rows)._replace(repeats=(repeats,) if repeats else ())
    find = functools.partial(_boundaries, field.boundaries, history)
    return fields | {name: field._replace(find_boundaries=find)}


def _boundaries(find: FindBoundaries, history: History) -> list[Boundaries]:
    return [one._replace(history=history) for one in find()]
