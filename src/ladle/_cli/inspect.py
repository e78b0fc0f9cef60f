"""Show fields, rows, files and size, from the headers alone."""

import argparse
import contextlib
import json
import sys
from typing import Any

from ladle._cli.survey import Survey, survey
from ladle._cli.target import Target, add_target, target_of
from ladle._cli.terminal import say, say_table
from ladle._dataset.arrays import ArraySource
from ladle._dataset.dataset import Dataset
from ladle._dataset.fields import Field, field_bytes
from ladle._dataset.ragged import RaggedSource
from ladle._errors import DataError, count_text, size_text
from ladle._storage.remote.urls import path_of
from ladle._storage.unpack import Packed

_MOST_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def run(arguments: argparse.Namespace) -> int:
    target = target_of(arguments)
    try:
        report = _report(target.describe())
    except (DataError, OSError) as error:
        report = _refusal(target, error)
    if arguments.json:
        print(json.dumps(report, indent=1))
    elif "error" in report:
        _print_refusal(report)
    else:
        _print_report(report)
    if "error" in report:
        say(f"ladle: {report['error']}", sys.stderr)
    return int("error" in report)


def _fields(fields: dict[str, Field]) -> dict[str, Any]:
    return {name: {"dtype": str(one.dtype), "shape": one.shape} for name, one in fields.items()}


def _report(source: ArraySource | RaggedSource) -> dict[str, Any]:
    packed = {n: one for n, one in source.files.special.items() if isinstance(one, Packed)}
    fields = _fields(source.fields)
    for field in fields.values():  # as it stays for a padded field's lengths, which no file holds
        field |= {"bytes": 0, "in_place": True, "unpacked_because": []}
    for name, column in source.columns.items():
        unpacked = [packed[file] for file in column.segments[:, 0].tolist() if file in packed]
        reasons = ["deflated"] * any(one.deflated for one in unpacked)
        reasons += ["Fortran order"] * any(one.fortran_shape for one in unpacked)
        size = column.length * field_bytes(column.field)
        fields[name] |= {"bytes": size, "in_place": not reasons, "unpacked_because": reasons}
    not_in_place = {one.path for one in packed.values()}
    names = {path_of(path).parts: path for path in source.files.paths}
    files = [(names[one.path.parts], one.rows) for one in Dataset(source).files]
    return {
        "rows": len(source),
        "bytes": sum(field["bytes"] for field in fields.values()),
        "cache_bytes": sum(one.nbytes for one in packed.values()),
        "fields": fields,
        "files": [
            {"path": path, "rows": rows, "in_place": path not in not_in_place}
            for path, rows in files
        ],
    }


def _refusal(target: Target, error: Exception) -> dict[str, Any]:
    _, kinds, faults = Survey([], [], {})
    if not target.has_urls:
        with contextlib.suppress(DataError, OSError):  # there is nothing to list
            _, kinds, faults = survey(target)
    return {
        "error": str(error),
        "kinds": [
            {"fields": _fields(kind.fields), "rows": sum(kind.rows.values()), "files": [*kind.rows]}
            for kind in kinds
        ],
        "faults": [{"path": path, "error": fault} for path, fault in faults.items()],
    }


def _print_report(report: dict[str, Any]) -> None:
    files = report["files"]
    say(
        f"{count_text(report['rows'], 'row')} in {count_text(len(files), 'file')}, "
        f"{size_text(report['bytes'])}"
    )
    if report["cache_bytes"]:
        say(f"{size_text(report['cache_bytes'])} of it is unpacked, once, into the cache")
    say()
    fields = [["field", "dtype", "row shape", "size", "read"]]
    for name, field in report["fields"].items():
        why = ", ".join(field["unpacked_because"])
        read = f"from the cache ({why})" if why else "in place"
        fields.append([name, field["dtype"], str(field["shape"]), size_text(field["bytes"]), read])
    _print_some(fields)
    say()
    _print_some([["rows", "file"], *([f"{file['rows']:,}", file["path"]] for file in files)])


def _print_refusal(report: dict[str, Any]) -> None:
    for kind in report["kinds"][:_MOST_LINES]:
        files = kind["files"]
        say(f"{count_text(kind['rows'], 'row')} in {count_text(len(files), 'file')}, as {files[0]}")
        _print_some([[name, f["dtype"], str(f["shape"])] for name, f in kind["fields"].items()])
    if faults := report["faults"]:
        say(f"{count_text(len(faults), 'file')} cannot be opened like this:")
        _print_some([[fault["error"]] for fault in faults])


def _print_some(rows: list[list[str]]) -> None:
    say_table(rows[:_MOST_LINES])
    if len(rows) > _MOST_LINES:
        say(f"  and {len(rows) - _MOST_LINES:,} more: --json lists them all")
