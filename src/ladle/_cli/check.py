"""Read everything: list every bad file, and count NaN and infinity."""

import argparse
import collections
import contextlib
import os
from collections.abc import Iterator
from typing import IO

import numpy as np

from ladle._arrays import Array
from ladle._cli.data_arguments import DataArguments, add_data_arguments, data_arguments
from ladle._cli.diagnosis import diagnose
from ladle._cli.terminal import echo
from ladle._errors import DataError, count_text, size_text
from ladle._formats import manifest, npz, read_contents
from ladle._formats.layout import DEFAULT_FIELD, StoredArray
from ladle._opening.listing import is_manifest
from ladle._progress import Advance, progress

_PIECE = 2**23

Counts = collections.Counter[tuple[str, str]]  # by field and "NaN" or "infinite"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    target = data_arguments(arguments)
    if target.has_urls:
        raise ValueError(
            "check reads local files only. Download the data, or check the headers behind a URL "
            "with ladle inspect."
        )
    paths, _, faults = diagnose(target)
    fields = {file: field for path in paths for file, field in _data_files(path).items()}
    sizes = {path: os.path.getsize(path) for path in fields if os.path.isfile(path)}
    counts: dict[str, Counts] = {}
    with progress("ladle: checking", sum(sizes.values())) as advance:
        for path in sizes:
            try:
                counts[path] = _read_file(path, fields[path], target, advance)
            except (DataError, OSError) as error:
                faults[path] = str(error) if path in str(error) else f"{path}: {error}"
    problems = list(faults.values())
    try:
        target.describe()
    except (DataError, OSError) as error:  # which may lie between files rather than in one
        if str(error) not in problems:
            problems.append(f"ladle.open says: {error}")
    for problem in problems:
        echo(f"BAD  {problem}")
    _print_counts(counts)
    verdict = f"{len(faults):,} bad" if faults else "they do not go together" if problems else "OK"
    echo(f"Read {count_text(len(fields), 'file')}, {size_text(sum(sizes.values()))}: {verdict}")
    return int(bool(problems))


def _data_files(path: str) -> dict[str, str]:
    """The files that a listed path stands for, each with the name of a bare array in it."""
    if not is_manifest(path):
        return {path: DEFAULT_FIELD}
    with contextlib.suppress(DataError):  # the survey has reported it
        saved = manifest.read(path).files
        return {os.path.join(os.path.dirname(path), file): name for name, file in saved.items()}
    return {}


def _read_file(path: str, bare_name: str, target: DataArguments, advance: Advance) -> Counts:
    """Streams the values as they are stored: counting needs neither rows nor the cache."""
    status, members, is_archive = read_contents(path, target.open_options)
    counts: Counts = collections.Counter()
    reported = 0

    def read(name: str, array: StoredArray, values: IO[bytes]) -> None:
        nonlocal reported
        for piece in _pieces(values, array, path):
            _count(name, piece, counts)
            advance(max(stream.tell() - reported, 0))
            reported = max(stream.tell(), reported)

    def visit(name: str, member: IO[bytes], size: int) -> None:
        arrays = members.get(name)
        if isinstance(arrays, list) and name in (target.wanted or members):
            member.read(size - arrays[0].nbytes)
            read(name, arrays[0], member)

    with open(path, "rb") as stream:
        if is_archive:
            npz.visit_members(stream, path, visit)
        elif isinstance(arrays := members[DEFAULT_FIELD], list):
            for array in arrays:
                stream.seek(array.offset)
                read(bare_name, array, stream)
    advance(status.st_size - reported)
    return counts


def _pieces(stream: IO[bytes], array: StoredArray, path: str) -> Iterator[Array]:
    step = max(_PIECE - _PIECE % max(array.dtype.itemsize, 1), array.dtype.itemsize)
    for at in range(0, array.nbytes, step):
        size = min(step, array.nbytes - at)
        if len(data := stream.read(size)) < size:
            raise DataError(f"{path} ended early while it was read. Copy or write it again.")
        yield np.frombuffer(data, array.dtype)


def _count(name: str, values: Array, counts: Counts) -> None:
    for part in values.dtype.names or ():
        _count(part if name == DEFAULT_FIELD else f"{name}.{part}", values[part], counts)
    if values.dtype.kind in "fc":
        counts[name, "NaN"] += int(np.count_nonzero(np.isnan(values)))
        counts[name, "infinite"] += int(np.count_nonzero(np.isinf(values)))


def _print_counts(counts: dict[str, Counts]) -> None:
    totals = {"NaN": 0, "infinite": 0}
    for path, found in counts.items():
        for name in dict.fromkeys(name for name, _ in +found):
            nan, infinite = found[name, "NaN"], found[name, "infinite"]
            echo(f"NOTE {path}: {nan:,} NaN, {infinite:,} infinite in {name!r}")
        for (_, kind), count in found.items():
            totals[kind] += count
    echo(f"In all, {totals['NaN']:,} NaN and {totals['infinite']:,} infinite values")
