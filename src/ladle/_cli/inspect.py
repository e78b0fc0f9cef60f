"""Show splits, fields, classes, rows, files and size, from the headers alone."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

from ladle._cli.data_arguments import DataArguments, add_data_arguments, data_arguments
from ladle._cli.diagnosis import diagnose
from ladle._cli.media import HANDLERS
from ladle._cli.media_fields import describe_media_files, find_media_files, warn_of_unused_flags
from ladle._cli.terminal import echo, echo_table
from ladle._cli.views import add_view_arguments, has_view, viewed
from ladle._columns.chunked import ChunkedColumn, chunked_columns
from ladle._columns.column import Column
from ladle._columns.held import HeldColumn
from ladle._columns.volumes import volumes_of
from ladle._columns.walking import all_columns, traits_of
from ladle._dataset.dataset import Dataset
from ladle._errors import DataError, argument, count_text, list_text, size_text
from ladle._fields import Field, by_label
from ladle._opening import Described
from ladle._opening.splits import SeveralSplits
from ladle._storage.remote.urls import path_of
from ladle._storage.unpack import CachedArray

_MAX_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    add_view_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def run(arguments: argparse.Namespace) -> int:
    target = data_arguments(arguments)
    report = _of_view(viewed(target.open(), arguments)) if has_view(arguments) else _inspect(target)
    if arguments.json:
        print(json.dumps(report, indent=1))
    else:
        _print(report)
    if "error" in report:
        echo(f"ladle: {report['error']}", sys.stderr)
    return int("error" in report)


def _inspect(target: DataArguments) -> dict[str, Any]:
    try:
        files = find_media_files(target)
        warn_of_unused_flags(target, (one.handler for one in files.values()))
        return describe_media_files(target, files) if files else _report(target.describe())
    except SeveralSplits as error:
        return _each_split(target, error.splits)
    except (DataError, OSError) as error:
        return _refusal(target, error)


def _of_view(view: Dataset) -> dict[str, Any]:
    fields = _fields(view._table.fields)
    for name, field in fields.items():
        size = len(view) * view._table.row_bytes([name])
        field |= {"bytes": size, "in_place": False, "unpacked_because": [], "is_view": True}
    return {
        "rows": len(view),
        "bytes": sum(field["bytes"] for field in fields.values()),
        "cache_bytes": 0,
        "fields": fields,
        "files": [{"path": str(one.path), "rows": one.rows} for one in view.files],
    }


def _each_split(target: DataArguments, splits: dict[str, int]) -> dict[str, Any]:
    by_split = {
        name: _inspect(target._replace(open_options=target.open_options._replace(split=name)))
        for name in splits
    }
    report: dict[str, Any] = {"splits": splits, "by_split": by_split}
    if errors := [one["error"] for one in by_split.values() if "error" in one]:
        report["error"] = "\n".join(errors)
    return report


def _fields(fields: dict[str, Field]) -> dict[str, Any]:
    return {name: {"dtype": str(one.dtype), "shape": one.shape} for name, one in fields.items()}


def _compressed(column: Column) -> list[ChunkedColumn]:
    held = [one.chunked for one in all_columns([column]) if isinstance(one, HeldColumn)]
    return chunked_columns(traits_of(column)) + held


def _report(described: Described) -> dict[str, Any]:
    columns, opened, numbers = described.columns, described.fields, described.numbers
    columns.refuse_nulls()
    fields = _fields(columns.fields)
    for name, column in columns.by_name.items():
        reasons = sorted(numbers.unpacked.get(name, ()), reverse=True)
        arrays = [one for each in _compressed(column) for one in each.arrays]
        chunks = {"chunks": sum(len(one.starts) - 1 for one in arrays)} if arrays else {}
        size = opened[name].nbytes if name in opened else 0  # the others are their lengths
        fields[name] |= {"bytes": size, "in_place": not reasons, "unpacked_because": reasons}
        fields[name] |= chunks
        if name in opened and opened[name].decodings:
            fields[name]["decoded"] = list(opened[name].decodings)
        if column.field.is_volume and len(volumes_of(column)) == column.length:
            shapes = [
                one.layout.shape for one in volumes_of(column).values() if not one.layout.damage
            ]
            sides = zip(*shapes, strict=True)
            fields[name]["shape"] = tuple(one[0] if len(set(one)) == 1 else None for one in sides)
            fields[name]["bytes"] = sum(map(math.prod, shapes)) * column.field.dtype.itemsize
        if column.field.classes:
            fields[name]["classes"] = by_label(column.field.classes)
    cached = {n: one for n, one in numbers.files.others.items() if isinstance(one, CachedArray)}
    not_in_place = {one.path for one in cached.values() if one.reasons}
    names = {path_of(path).parts: path for one in columns.boundaries() for path in set(one.paths)}
    files = [(names[one.path.parts], one.rows) for one in Dataset(columns).files]
    return {
        "rows": len(columns),
        "bytes": sum(field["bytes"] for field in fields.values()),
        "cache_bytes": sum(one.nbytes for one in cached.values()),
        "splits": described.splits,
        "fields": fields,
        "files": [
            {"path": path, "rows": rows, "in_place": path not in not_in_place}
            for path, rows in files
        ],
    }


def _refusal(target: DataArguments, error: Exception) -> dict[str, Any]:
    try:
        _, kinds, faults = diagnose(target)
    except (DataError, OSError):  # there is nothing to list
        kinds, faults = [], {}
    return {
        "error": str(error),
        "kinds": [
            {"fields": _fields(kind.fields), "rows": sum(kind.rows.values()), "files": [*kind.rows]}
            for kind in kinds
        ],
        "faults": [{"path": path, "error": fault} for path, fault in faults.items()],
    }


def _print(report: dict[str, Any]) -> None:
    if "by_split" in report:
        echo(f"{count_text(len(report['splits']), 'split')}: {list_text(report['splits'])}")
        for name, one in report["by_split"].items():
            echo(f"\n{argument('split', name)}")
            _print(one)
    elif "error" in report:
        _print_refusal(report)
    else:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    files = report["files"]
    place = f" in {count_text(len(files), 'file')}" if files else ""  # a pack is in no one file
    echo(f"{count_text(report['rows'], 'row')}{place}, {size_text(report['bytes'])}")
    if len(report.get("splits", ())) > 1:
        echo(f"The source has the splits {list_text(report['splits'])}")
    if report["cache_bytes"]:
        echo(f"{size_text(report['cache_bytes'])} is unpacked or indexed, once, in the cache")
    echo()
    fields = [["field", "dtype", "row shape", "size", "read"]]
    for name, field in report["fields"].items():
        why = ", ".join(field["unpacked_because"])
        read = f"from the cache ({why})" if why else "in place"
        if field.get("is_view"):
            read = "through a view"
        if "chunks" in field:
            read = f"from {count_text(field['chunks'], 'compressed chunk')}"
        for handler in HANDLERS:
            if count := field.get(f"{handler.noun}s"):
                read = f"from {count_text(count, f'{handler.field} file')}"
        fields.append([name, field["dtype"], str(field["shape"]), size_text(field["bytes"]), read])
    _print_some(fields)
    echo()
    if meanings := list(_meanings(report["fields"])):
        echo("\n".join(meanings[:_MAX_LINES]))
        _print_rest(len(meanings))
        echo()
    if "classes" in report:
        _print_some(
            [["rows", "class"], *([f"{n:,}", name] for name, n in report["classes"].items())]
        )
    elif files:
        _print_some([["rows", "file"], *([f"{file['rows']:,}", file["path"]] for file in files)])


def _meanings(fields: dict[str, Any]) -> Iterator[str]:
    for name, field in fields.items():
        if classes := field.get("classes"):
            listed = list_text(f"{label} {one}" for label, one in classes.items())
            yield f"{name!r} has {len(classes):,} classes: {listed}"
        if "decoded" in field:
            yield f"{name!r} is decoded: {list_text(field['decoded'], 3)}"
        if "details" in field:
            yield f"A sample of {name!r} has {list_text(field['details'], 4)}"


def _print_refusal(report: dict[str, Any]) -> None:
    for kind in report["kinds"][:_MAX_LINES]:
        files = kind["files"]
        echo(
            f"{count_text(kind['rows'], 'row')} in {count_text(len(files), 'file')}, as {files[0]}"
        )
        _print_some([[name, f["dtype"], str(f["shape"])] for name, f in kind["fields"].items()])
    # The error itself follows, so the files that it is about are not listed too.
    if faults := [fault for fault in report["faults"] if fault["path"] not in report["error"]]:
        echo(f"Besides the error below, {count_text(len(faults), 'file')} cannot be opened:")
        _print_some([[fault["error"]] for fault in faults])


def _print_some(rows: list[list[str]]) -> None:
    echo_table(rows[:_MAX_LINES])
    _print_rest(len(rows))


def _print_rest(count: int) -> None:
    if count > _MAX_LINES:
        echo(f"  and {count - _MAX_LINES:,} more: --json lists them all")
