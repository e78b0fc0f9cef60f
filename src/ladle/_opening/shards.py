"""One file, saved dataset or object, as the parts of each of its fields."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ladle._arrays import Array
from ladle._columns.strided import RowFormat
from ladle._errors import DataError, argument, count_text, list_text
from ladle._fields import Classes
from ladle._formats.format import DEFAULT_FIELD, Members, OpenOptions, Unsupported
from ladle._formats.layouts import ArrayLayout, Layout, LibraryLayout
from ladle._opening.nested import Part
from ladle._opening.segments import Segment, segment_of

Parts = Sequence[Segment | Part]
Wanted = dict[str, str]  # each new name, with the name in the data


class Shard(NamedTuple):
    name: str
    fields: dict[str, Parts | DataError]  # an error is raised if its field is asked for
    is_unnamed: bool  # one array with no name, as opposed to named fields
    classes: Classes | None = None
    pads: Mapping[str, Array] = {}  # of saved packs
    masks: Collection[str] = ()  # the saved fields that are masks


def shard_of(path: str, file: Any, members: Members, options: OpenOptions) -> Shard:
    fields: dict[str, Parts | DataError] = {}
    for member, layouts in members.items():
        name = DEFAULT_FIELD if member is None else member
        if isinstance(layouts, DataError):
            fields[name] = layouts
        elif options.row_per_file and (layouts[1:] or not hasattr(layouts[0], "shape")):
            what = f"{len(layouts):,} arrays" if hasattr(layouts[0], "shape") else "a table of rows"
            raise DataError(
                f"{path} holds {what}, so it is not one row. Open it without "
                f"{argument('row_per_file', True)}, or save each array to its own file."
            )
        elif options.row_per_file or all(getattr(one, "shape", True) for one in layouts):
            fields[name] = parts_of(path, file, member, layouts, options)
        elif member is None:
            raise DataError(
                f"{path} holds a single value (a 0-d array), so it has no rows. If each file is "
                f"one row, pass {argument('row_per_file', True)}; otherwise leave this file out "
                "with a glob."
            )
    if not fields:
        raise DataError(f"{path} holds no array with rows. Write it again, or leave it out.")
    return Shard(path, fields, None in members)


def parts_of(
    path: str, file: Any, member: str | None, layouts: list[Layout], options: OpenOptions
) -> Parts:
    return [
        segment_of(file, one, options, member)
        if isinstance(one, ArrayLayout)
        else Part(path, file, one, options.row_per_file and isinstance(one, LibraryLayout), member)
        for one in layouts
    ]


def split_structured(shard: Shard) -> Shard:
    """The names of a bare array's structured dtype become fields."""
    if not shard.is_unnamed:
        return shard
    segments: Any = shard.fields[DEFAULT_FIELD]
    if isinstance(segments, DataError) or not isinstance(segments[0], Segment):
        return shard
    segments = [segment for segment in segments if segment.rows] or segments
    names = {segment.row_format.dtype.names for segment in segments}
    if len(names) > 1 or not segments[0].row_format.dtype.names:
        return shard
    fields: dict[str, Parts | DataError] = {
        name: [_part(segment, name) for segment in segments]
        for name in segments[0].row_format.dtype.names
    }
    return Shard(shard.name, fields, False)


def _part(segment: Segment, name: str) -> Segment:
    if segment.row_format.shape:  # a row is several records, so the member is not contiguous
        return segment._replace(row_format=segment.row_format._replace(name=name))
    assert segment.row_format.dtype.fields is not None
    dtype, offset, *_ = segment.row_format.dtype.fields[name]
    return segment._replace(
        offset=segment.offset + offset, row_format=RowFormat(dtype.base, dtype.shape)
    )


def rows_in(parts: Parts) -> int:
    return sum(part.rows for part in parts)


def only_field(place: str, names: Collection[str], key: str) -> str:
    """The field that a key of the user's dict stands for."""
    if key in names or len(names) == 1:
        return key if key in names else next(iter(names))
    raise DataError(
        f"{place} has the fields {list_text(map(repr, names))}, so it is unclear which of them is "
        f"{key!r}. Use one of their names as the key, and rename it with {argument('fields')} if "
        "needed."
    )


def pick(
    shard: Shard, wanted: Wanted | None, left_out: Callable[[str, Unsupported], object]
) -> dict[str, Parts]:
    """The wanted fields, or all that can be served. They must be equally long."""
    if wanted is None:
        unsupported = {n: one for n, one in shard.fields.items() if isinstance(one, Unsupported)}
        if len(unsupported) == len(shard.fields):
            raise DataError(next(iter(unsupported.values())))
        for name, error in unsupported.items():
            left_out(name, error)
        wanted = {name: name for name in shard.fields if name not in unsupported}
    picked = {}
    for new_name, name in wanted.items():
        parts = shard.fields.get(name)
        if parts is None:
            raise DataError(
                f"{shard.name} has no field {name!r}. Pick among those that it has: "
                f"{list_text(map(repr, shard.fields), 30)}."
            )
        if isinstance(parts, DataError):
            others = [other for other, found in shard.fields.items() if isinstance(found, list)]
            advice = f" To do without it, pass {argument('fields', others[:30])}." if others else ""
            raise DataError(f"{parts}{advice}")
        picked[new_name] = parts
    if len(picked) > 1:
        _refuse_different_lengths(shard.name, picked, wanted)
    return picked


def _refuse_different_lengths(name: str, picked: dict[str, Parts], wanted: Wanted) -> None:
    groups: dict[int, list[str]] = {}
    for field, parts in picked.items():
        groups.setdefault(rows_in(parts), []).append(wanted[field])
    if len(groups) > 1:
        options = [
            f"\n  {argument('fields', names[:30])}{' and more' * (len(names) > 30)} for "
            f"{count_text(rows, 'row')}"
            for rows, names in groups.items()
        ]
        raise DataError(
            f"{name} has members of different lengths, which cannot be fields of the same rows. "
            f"Open one group at a time:{list_text(options, 12)}"
        )
