"""Opens each file separately, to find all faults. ladle.open stops at the first."""

from collections.abc import Iterator
from typing import NamedTuple

from ladle._cli.data_arguments import DataArguments
from ladle._columns.fields import Field, RaggedField, common_field
from ladle._errors import DataError, list_text
from ladle._opening.builder import only_field
from ladle._opening.listing import FileSystem
from ladle._opening.ragged import Padding
from ladle._opening.shards import Segment, pick, read_shard, rows_in, split_structured
from ladle._opening.specs import FileSystems, path_or_url


class FileKind(NamedTuple):
    """Files whose rows agree."""

    fields: dict[str, Field]
    rows: dict[str, int]  # by path

    def __str__(self) -> str:
        return list_text(f"{name}: {field}" for name, field in self.fields.items())

    def accepts(self, fields: dict[str, Field]) -> bool:
        return fields.keys() == self.fields.keys() and all(
            common_field(field, self.fields[name]) for name, field in fields.items()
        )


class Diagnosis(NamedTuple):
    files: list[tuple[FileSystem, str]]
    kinds: list[FileKind]
    faults: dict[str, str]  # by path


def diagnose(target: DataArguments) -> Diagnosis:
    found, systems = Diagnosis([], [], {}), FileSystems()
    with_raw = target.open_options.dtype is not None
    for field, specs in _entries(target):
        listings = [systems.list_files(path_or_url(spec), with_raw) for spec in specs]
        files = [(one.system, path) for one in listings for path in one.paths]
        found.files.extend(files)
        kinds: list[FileKind] = []
        for system, path in files:
            try:
                shard = read_shard(system, path, target.open_options)
                shard = split_structured(shard) if field is None else shard
                picked = pick(shard, target.wanted if field is None else only_field(shard, field))
                _sort_into(kinds, path, picked, Padding(target.pad_value))
            except (DataError, OSError) as error:
                found.faults[path] = str(error)
        kinds.sort(key=lambda kind: -len(kind.rows))
        found.kinds.extend(kinds)
        for kind in kinds[1:]:
            for path in kind.rows:
                found.faults[path] = f"{path} has {kind}, but other files have {kinds[0]}."
    return found


def _entries(target: DataArguments) -> Iterator[tuple[str | None, list[str]]]:
    if isinstance(target.source, list):
        yield None, target.source
    else:
        wanted = target.wanted or target.source
        yield from ((name, [spec]) for name, spec in target.source.items() if name in wanted)


def _sort_into(
    kinds: list[FileKind], path: str, picked: dict[str, list[Segment]], padding: Padding
) -> None:
    if not (rows := rows_in(next(iter(picked.values())))):
        return
    fields = {}
    for name, segments in picked.items():
        first, *others = (segment.row_format.field() for segment in segments if segment.rows)
        if not all(common_field(first, other) for other in others):
            raise DataError(
                f"{path} holds several arrays whose rows disagree. Save them separately."
            )
        fields[name] = first
        if first.shape and padding.covers(name):
            if not first.shape[0]:  # np.save of an empty list gives float64, which open skips
                return
            fields[name] = RaggedField.shape_of(Field(first.dtype, first.shape[1:]))
    kind = next((kind for kind in kinds if kind.accepts(fields)), None)
    if kind is None:
        kinds.append(kind := FileKind(fields, {}))
    kind.rows[path] = rows
