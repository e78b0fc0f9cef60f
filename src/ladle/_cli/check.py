"""Read everything: list every bad file, count NaN and infinity, and show integers' ranges."""

import argparse
import collections
import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ladle import _formats
from ladle._arrays import Array, Index
from ladle._cli.data_arguments import DataArguments, add_data_arguments, data_arguments
from ladle._cli.diagnosis import diagnose
from ladle._cli.images import Images, encoded_fields, find_images, joined, survey_all
from ladle._cli.terminal import echo
from ladle._columns.chunked import chunked_columns
from ladle._columns.column_set import ColumnSet
from ladle._columns.walking import paths_of
from ladle._dataset.dataset import Dataset
from ladle._dtypes import as_dtype, kind_of
from ladle._errors import DataError, count_text, list_text, size_text
from ladle._fields import length_name
from ladle._formats.format import DEFAULT_FIELD, OpenOptions
from ladle._formats.saved.manifest import is_manifest, read_manifest
from ladle._media.images.masks import served_size
from ladle._opening.files import open_data_file
from ladle._opening.listing import FileSystem
from ladle._paths import join_path
from ladle._progress import Advance, progress

Counts = collections.Counter[tuple[str, str]]  # by field and "NaN" or "infinite"
Extremes = dict[str, list[tuple[int, str]]]  # by field: the least and greatest, with their files


class _File(NamedTuple):
    system: FileSystem
    path: str
    options: OpenOptions
    field: str | None  # of an array with no name. None if its values are not a field's.
    is_renamed: bool = False  # whether any other array that it supplies has that name too


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    target = data_arguments(arguments)
    if not (files := find_images(target)):
        return _check_data(target)
    sizes: dict[str, Index] = {}
    failed = _check_images(files, sizes)
    if isinstance(target.source, dict):
        dataset = joined(target, {name: one.thumbnails for name, one in files.items()})
        failed |= _check_pairs(dataset, files, sizes)
        others = {name: path for name, path in target.source.items() if name not in files}
        wanted = {name: name for name in target.wanted or others if name in others}
        if wanted:
            rest = target._replace(source=others, wanted=wanted if target.wanted else None)
            failed |= _check_data(rest)
    return failed


def _check_pairs(dataset: Dataset, files: dict[str, Images], sizes: dict[str, Index]) -> int:
    """Crops refuse an image and a mask of different sizes."""
    photos = [name for name, one in files.items() if one.mode != "mask"]
    if len(photos) != 1 or len(files) != 2:
        return 0
    paths, paired = {}, {}
    for name, images in files.items():
        stored = paths_of(images.column, np.arange(len(images.thumbnails)))
        row_of = {path: row for row, path in enumerate(stored)}
        paths[name] = paths_of(dataset._columns.by_name[name], np.arange(len(dataset)))
        paired[name] = sizes[name][[row_of[path] for path in paths[name]]]
    failed = _match_orientations(dataset, photos[0], paired)
    one, other = paired.values()
    are_readable = one.all(axis=1) & other.all(axis=1)
    rows = np.flatnonzero(are_readable & (one != other).any(axis=1))
    if len(rows):
        at, count = rows[0], count_text(len(rows), "mask")
        first = (f"{paths[name][at]} is {tuple(paired[name][at].tolist())}" for name in files)
        echo(f"NOTE {count} of another size than the image: {' but '.join(first)}")
    return failed


def _match_orientations(dataset: Dataset, photo: str, sizes: dict[str, Index]) -> int:
    """Lists the photos that may be turned away from their masks, and corrects the sizes of those
    that are served as stored."""
    failed, column = 0, dataset._columns.by_name[photo]
    are_readable = np.all([one.all(axis=1) for one in sizes.values()], axis=0)
    for row in np.flatnonzero(are_readable).tolist():
        try:
            sizes[photo][row] = served_size(column, row)
        except DataError as error:
            echo(f"BAD  {error}")
            failed = 1
            sizes[photo][row] = 0
    return failed


def _check_images(fields: dict[str, Images], sizes: dict[str, Index]) -> int:
    """Fills `sizes` with each image's height and width."""
    failed = 0
    for name, images in fields.items():
        kinds, faults, sizes[name] = survey_all(images)
        for fault in faults:
            echo(f"BAD  {fault}")
        if kinds:
            commonest = (f"{n:,} of {dtype} {shape}" for (dtype, shape), n in kinds.most_common())
            unit = " sizes" if len(kinds) > 4 else ""  # after "and 3 more"
            echo(f"{name!r} has {list_text(commonest, 4)}{unit}")
        verdict = f"{len(faults):,} bad" if faults else "OK"
        echo(f"Decoded {count_text(len(images.thumbnails), 'image')}: {verdict}")
        failed |= bool(faults)
    return failed


def _check_data(target: DataArguments) -> int:
    problem = None
    try:
        columns = target.describe().columns
        if target.offsets is not None:  # reading the lengths checks every offset
            for name in [name for name, one in columns.fields.items() if one.is_ragged]:
                Dataset(columns)[length_name(name)]
    except (DataError, OSError) as error:
        problem = str(error)
    listed, _, faults = diagnose(target, compares=problem is not None)
    files = list({one.path: one for entry in listed for one in _data_files(*entry)}.values())
    sizes = {file.path: file.system.size(file.path) for file in files}
    total = sum(filter(None, sizes.values()))
    counts, extremes = dict[str, Counts](), Extremes()
    with progress("ladle: checking", total) as advance:
        for file in files:
            if sizes[file.path] is None:
                continue
            try:
                for name, values in _values(file, target, advance):
                    own = counts.setdefault(file.path, Counts())
                    _count(name, values, file.path, own, extremes)
            except (DataError, OSError) as error:
                text = str(error)
                faults[file.path] = text if file.path in text else f"{file.path}: {text}"
    try:
        if not (problem or faults):
            _check_rows(columns, any(is_manifest(entry[1]) for entry in listed))
    except (DataError, OSError) as error:
        problem = str(error)
    problems = list(dict.fromkeys(faults.values()))
    if problem is not None and not any(path in problem for path in faults):
        problems.append(problem)
    for problem in problems:
        echo(f"BAD  {problem}")
    _print_counts(counts)
    _print_extremes(extremes, names_files=len(counts) > 1)
    verdict = "OK"
    if faults:
        verdict = f"{len(faults):,} bad"
    elif problems:
        verdict = "they cannot be opened"
    echo(f"Read {count_text(len(sizes), 'file')}, {size_text(total)}: {verdict}")
    return 1 if problems else _check_images(encoded_fields(Dataset(columns), target.mode), {})


def _check_rows(columns: ColumnSet, is_saved: bool) -> None:
    """Reads what shows its faults only as rows, and not as each file's values."""
    for column in chunked_columns(columns.traits):
        column.check_rows()
    if not is_saved:
        return
    for name, field in columns.fields.items():
        if field.is_ragged or field.dtype.hasobject:  # their offsets are in files of their own
            collections.deque(Dataset(columns)._table.scan([name]), 0)


def _data_files(
    system: FileSystem, path: str, options: OpenOptions, key: str | None
) -> Iterator[_File]:
    """The files that a listed path stands for."""
    if not is_manifest(path):
        yield _File(system, path, options, key or DEFAULT_FIELD, key is not None)
        return
    with contextlib.suppress(DataError):  # the diagnosis has reported it
        for name, field in read_manifest(system, path).fields.items():
            for file in field.files:
                is_values = file == field.file and not field.strings
                options = OpenOptions(as_dtype(field.dtype) if field.dtype and is_values else None)
                inner = join_path(os.path.dirname(path), file)
                yield _File(system, inner, options, name if is_values else None)


def _values(entry: _File, target: DataArguments, advance: Advance) -> Iterator[tuple[str, Array]]:
    """Streams the values as they are stored, since counting needs no rows."""
    done = 0
    with open_data_file(entry.system, entry.path, entry.options) as file:
        members = _formats.describe(file)
        wanted = target.wanted or members
        if entry.is_renamed:
            wanted = {entry.field or "": ""} if entry.field in members else members
        members = {name: one for name, one in members.items() if name is None or name in wanted}
        for name, values in _formats.find_format(file).verify(file, members):
            if entry.field is not None:
                yield entry.field if name is None else name, values
            step = max(file.stream.tell() - done, 0)
            advance(step)
            done += step
    advance(file.size - done)


def _count(name: str, values: Array, path: str, counts: Counts, extremes: Extremes) -> None:
    for part in values.dtype.names or ():
        inner = part if name == DEFAULT_FIELD else f"{name}.{part}"
        _count(inner, values[part], path, counts, extremes)
    if kind_of(values.dtype) in "fc":
        counts[name, "NaN"] += int(np.count_nonzero(np.isnan(values)))
        counts[name, "infinite"] += int(np.count_nonzero(np.isinf(values)))
    elif values.dtype.kind in "iu" and values.size:
        found = [*extremes.get(name, ()), (int(values.min()), path), (int(values.max()), path)]
        extremes[name] = [pick(found, key=lambda one: one[0]) for pick in (min, max)]


def _print_extremes(extremes: Extremes, names_files: bool) -> None:
    for name, ends in extremes.items():
        low, high = (f"{n:,} (in {path})" if names_files else f"{n:,}" for n, path in ends)
        echo(f"{name!r} runs from {low} to {high}")


def _print_counts(counts: dict[str, Counts]) -> None:
    totals = {"NaN": 0, "infinite": 0}
    for path, found in counts.items():
        for name in dict.fromkeys(name for (name, _), count in found.items() if count):
            nan, infinite = found[name, "NaN"], found[name, "infinite"]
            echo(f"NOTE {path}: {nan:,} NaN, {infinite:,} infinite in {name!r}")
        for (_, kind), count in found.items():
            totals[kind] += count
    echo(f"In all, {totals['NaN']:,} NaN and {totals['infinite']:,} infinite values")
