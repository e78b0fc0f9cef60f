"""Read everything: list every bad file, and count NaN and infinity."""

import argparse
import collections
import contextlib
import os
from collections.abc import Iterator

import numpy as np

from ladle import _formats
from ladle._arrays import Array
from ladle._cli.data_arguments import DataArguments, add_data_arguments, data_arguments
from ladle._cli.diagnosis import diagnose
from ladle._cli.terminal import echo
from ladle._errors import DataError, count_text, size_text
from ladle._formats.format import DEFAULT_FIELD
from ladle._opening.listing import FileSystem, is_manifest, read_manifest
from ladle._opening.shards import open_data_file
from ladle._progress import Advance, progress

Counts = collections.Counter[tuple[str, str]]  # by field and "NaN" or "infinite"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    target = data_arguments(arguments)
    listed, _, faults = diagnose(target)
    files = [each for system, path in listed for each in _data_files(system, path)]
    sizes = {path: system.size(path) for system, path, _ in files}
    total = sum(filter(None, sizes.values()))
    counts: dict[str, Counts] = {}
    with progress("ladle: checking", total) as advance:
        for system, path, name in files:
            try:
                if sizes[path] is not None and path not in counts:
                    counts[path] = _read_file(system, path, name, target, advance)
            except (DataError, OSError) as error:
                faults[path] = str(error) if path in str(error) else f"{path}: {error}"
    problems = list(faults.values())
    try:
        target.describe()
    except (DataError, OSError) as error:  # the files may disagree with each other
        if str(error) not in problems:
            problems.append(f"ladle.open says: {error}")
    for problem in problems:
        echo(f"BAD  {problem}")
    _print_counts(counts)
    verdict = f"{len(faults):,} bad" if faults else "they do not go together" if problems else "OK"
    echo(f"Read {count_text(len(sizes), 'file')}, {size_text(total)}: {verdict}")
    return int(bool(problems))


def _data_files(system: FileSystem, path: str) -> Iterator[tuple[FileSystem, str, str]]:
    """The files that a listed path stands for, each with the field name of an unnamed array."""
    if not is_manifest(path):
        yield system, path, DEFAULT_FIELD
        return
    with contextlib.suppress(DataError):  # the diagnosis has reported it
        for name, file in read_manifest(system, path).files.items():
            yield system, os.path.join(os.path.dirname(path), file), name


def _read_file(
    system: FileSystem, path: str, unnamed: str, target: DataArguments, advance: Advance
) -> Counts:
    """Streams the values as they are stored, since counting needs neither rows nor the cache."""
    counts, done = Counts(), 0
    with open_data_file(system, path, target.open_options) as (_, file):
        members = _formats.describe(file)
        wanted = {
            n: one for n, one in members.items() if n is None or n in (target.wanted or members)
        }
        for name, values in _formats.find_format(file).verify(file, wanted):
            _count(unnamed if name is None else name, values, counts)
            advance(step := max(file.stream.tell() - done, 0))
            done += step
    advance(file.size - done)
    return counts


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
