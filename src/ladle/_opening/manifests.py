"""Checks that files which are joined with a manifest are what its rows describe."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Array, Index
from ladle._columns.column import Column, ReadContext
from ladle._columns.walking import pairing_of, paths_of, traits_of
from ladle._dataset.dataset import Dataset
from ladle._errors import DataError
from ladle._formats import text
from ladle._formats.table_folders import has_table_suffix
from ladle._opening.specs import is_path
from ladle._paths import with_slashes

_FIRST_ROWS, _SAMPLED_ROWS = 8, 32
# The fields of NeMo, Lhotse, Kaldi and others, in lower case.
_STARTS = "offset", "start", "start_time", "begin", "begin_time"
_ENDS = "end", "end_time", "stop"
_ROUNDING = 0.1  # in seconds, of a segment's times
_LOOSE_DURATION = 1  # the seconds by which that of a whole recording may be short


class _Files(NamedTuple):
    column: Column
    rows: Index  # of the column
    are_listed: bool  # in an order that the user gave


class _Times(NamedTuple):
    """The names of a manifest's fields."""

    start: str | None
    duration: str | None
    end: str | None


def refuse_mismatched(specs: Mapping[str, Any], opened: Callable[[Any], Dataset]) -> None:
    """`specs` are about to be joined. `opened` gives the fields of one that is a path."""
    datasets = {id(one): one for one in specs.values() if isinstance(one, Dataset)}.values()
    if not (each := [files for one in datasets for files in _files_of(one)]):
        return
    _refuse_any(each, _manifests(specs, opened))


def refuse_mismatched_volumes(
    specs: Mapping[str, Any], columns: Mapping[str, Column], opened: Callable[[Any], Dataset]
) -> None:
    """These may be given as paths, so they are checked once they are open and paired up.

    `columns` are by the names in `specs`.
    """
    each = []
    for name, column in columns.items():
        if column.field.is_volume and pairing_of(column) not in (None, "in order"):
            spec = specs[name]
            if is_path(spec) or (isinstance(spec, Dataset) and spec._columns.sorting is not None):
                each.append(_Files(column, np.arange(column.length), are_listed=False))
    if each:
        _refuse_any(each, _manifests(specs, opened))


def _manifests(specs: Mapping[str, Any], opened: Callable[[Any], Dataset]) -> list[Dataset]:
    found = list({id(one): one for one in specs.values() if isinstance(one, Dataset)}.values())
    for path in dict.fromkeys(os.fspath(one) for one in specs.values() if is_path(one)):
        if path.lower().endswith(text.SUFFIXES) or has_table_suffix(path):
            with contextlib.suppress(DataError):  # the join has the user's options, and will say
                found.append(opened(path))
    return found


def _refuse_any(each: list[_Files], manifests: list[Dataset]) -> None:
    for manifest in manifests:
        for files in each:
            is_joined = any(files.column is one for one in manifest._columns.by_name.values())
            if is_joined or len(manifest) != len(files.rows) or not len(manifest):
                continue
            if not files.are_listed:
                _refuse_other_order(files, manifest)
            is_audio = files.column.field.sample_rate and not traits_of(files.column).is_wrapped
            if is_audio and (times := _times_of(manifest)):
                _refuse_whole_recordings(files, manifest, times)


def _files_of(dataset: Dataset) -> list[_Files]:
    found = []
    for column in dataset._columns.by_name.values():
        if (pairing := pairing_of(column)) and column.field.shape and not column.field.is_volume:
            are_listed = pairing == "in order" or not dataset._rows.is_identity(column.length)
            found.append(_Files(column, dataset._rows(np.arange(len(dataset))), are_listed))
    return found


def _plain_fields(manifest: Dataset, kinds: str) -> list[str]:
    """Those with one stored value in each row, and a dtype of these kinds."""
    found = []
    for name, column in manifest._columns.by_name.items():
        if not column.field.shape and column.field.dtype.kind in kinds:
            traits = traits_of(column)
            if not (traits.is_slow or traits.is_wrapped):
                found.append(name)
    return found


def _refuse_other_order(files: _Files, manifest: Dataset) -> None:
    """Raises if a field names every file, and no field does so in the files' order."""
    if not (fields := _plain_fields(manifest, "OU")):
        return
    paths = paths_of(files.column, files.rows)
    stems = list(map(_stem, paths))
    known, refusal = set(stems), None
    for field in fields:
        for key_of in _stem, _first_word:
            if not known.issuperset(map(key_of, manifest[[field]][:_FIRST_ROWS][field])):
                continue
            if (keys := list(map(key_of, manifest[field]))) == stems:
                return
            if sorted(keys) == sorted(stems):
                row = next(row for row, key in enumerate(keys) if key != stems[row])
                refusal = DataError(
                    f"Row {row:,} of the manifest is about {keys[row]!r}, by its field {field!r}, "
                    f"but would be joined with {paths[row]}. Open the files as a list of paths "
                    "made from that field, in place of their folder or glob."
                )
    if refusal:
        raise refusal


def _stem(path: object) -> str:
    if not isinstance(path, str):
        return ""
    return os.path.splitext(with_slashes(path).rpartition("/")[2].removesuffix(".gz"))[0]


def _first_word(line: object) -> str:
    """As LibriSpeech's transcripts begin with their recording's name."""
    return line.partition(" ")[0] if isinstance(line, str) else ""


def _times_of(manifest: Dataset) -> _Times | None:
    names = {name.lower(): name for name in _plain_fields(manifest, "iufO")}
    start = next((names[one] for one in _STARTS if one in names), None)
    end = next((names[one] for one in _ENDS if one in names), None)
    if "duration" in names:
        return _Times(start, names["duration"], end=None)
    return _Times(start, None, end) if "offset" in names or (start and end) else None


def _refuse_whole_recordings(files: _Files, manifest: Dataset, times: _Times) -> None:
    """Files that are already cut often keep their times in the source, so lengths must decide."""
    try:
        starts, durations, ends = (_seconds(manifest, name) for name in times)
    except (TypeError, ValueError):  # they are not numbers
        return
    starts = np.nan_to_num(starts)
    durations = ends - starts if times.end else durations
    index = np.union1d(_spread(np.arange(len(manifest))), _spread(np.flatnonzero(starts > 0)))
    whole, starts = _seconds_of_audio(files.column, files.rows[index]), starts[index]
    durations = np.where(durations[index] > 0, durations[index], whole - starts)
    spare = whole - durations
    fits = (durations > 0) & (starts <= spare + _ROUNDING)
    is_part = fits & ((starts > 2 * _ROUNDING) | (spare > _LOOSE_DURATION))
    if not is_part.any():
        return
    at = int(is_part.argmax())
    (path,) = paths_of(files.column, files.rows[index[at : at + 1]])
    arguments = [f'offset=manifest["{times.start}"]'] if times.start else []
    if times.duration:
        arguments.append(f'duration=manifest["{times.duration}"]')
    elif times.end:
        arguments.append(f'duration=manifest["{times.end}"] - manifest["{times.start}"]')
    raise DataError(
        f"Row {index[at]:,} of the manifest describes {durations[at]:,.2f} seconds from "
        f"{starts[at]:,.2f} on, but would be joined with all {whole[at]:,.2f} seconds of {path}. "
        f"To read each row's segment, pass {', '.join(arguments)} to open_audio. To keep whole "
        'recordings, join the manifest\'s fields as arrays, such as manifest["text"].'
    )


def _seconds(manifest: Dataset, name: str | None) -> Array:
    return np.array(manifest[name], np.float64) if name else np.full(len(manifest), np.nan)


def _seconds_of_audio(column: Column, rows: Index) -> Array:
    """It is 0 for a damaged file, which fails when it is read."""
    assert column.lengths
    context = ReadContext(rows)
    context.skips_rows = True
    lengths = column.lengths.read(context)
    context.finish()
    return np.asarray(lengths / column.field.sample_rate)


def _spread(rows: Index) -> Index:
    return rows[:: max(len(rows) // _SAMPLED_ROWS, 1)]
