"""Refuses Delta, Iceberg and their kind: a log says which of their files are current."""

import os
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ladle._errors import DataError
from ladle._formats.folders import Candidates, Files, ListingRules
from ladle._formats.table_folders import is_table_file
from ladle._formats.text import listing as text_listing
from ladle._paths import join_path

_EXPORT = "Export its current rows to plain Parquet files, with the engine that wrote it."
_IN_MEMORY = (
    "If its current rows fit in memory, pass {} to ladle.open. If not, export them to Parquet."
)


class _Table(NamedTuple):
    name: str
    log: str  # a folder beside the data
    is_log: Callable[[list[str]], bool]  # given the files in that folder
    advice: str = _EXPORT
    file_name: str | None = None  # that only its data files have


# Unlike the others, it may be JSON, CSV or lines of text.
_STREAM = _Table("a Spark streaming", text_listing.SPARK_LOG, lambda files: True)
_TABLES = [
    _Table(
        "a Delta",
        "_delta_log",
        lambda files: True,
        _IN_MEMORY.format("deltalake.DeltaTable(path).to_pyarrow_table()"),
    ),
    _Table(
        "an Iceberg",
        "metadata",
        lambda files: any(re.search(r"\.metadata\.json(\.gz)?$", name) for name in files),
        _IN_MEMORY.format("pyiceberg's table.scan().to_arrow()"),
    ),
    _Table(
        "a Hudi",
        ".hoodie",
        lambda files: True,
        file_name=r"[0-9a-f-]{36}-\d+_\d+-\d+-\d+_\d{14,17}\.parquet",
    ),
    _Table("a Paimon", "snapshot", lambda files: "LATEST" in files or "snapshot-1" in files),
    _STREAM,
]
_DUCKLAKE_FILE = re.compile(r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet")  # its log is a database
_INNER_FOLDER = re.compile(r".+=.*|data|bucket-\d+|_delta_log|_change_data")


def _refuse_tables(found: Candidates) -> None:
    _refuse_among(found, filter(is_table_file, found.paths), _TABLES)
    texts = (path for path in found.paths if path.lower().endswith(text_listing.SUFFIXES))
    _refuse_among(found, texts, [_STREAM])


def _refuse_among(found: Candidates, paths: Iterable[str], tables: list[_Table]) -> None:
    examples = {os.path.dirname(path): path for path in paths}
    checked: set[str] = set()
    for folder, path in sorted(examples.items()):
        if _DUCKLAKE_FILE.fullmatch(os.path.basename(path)):
            raise _refusal(folder, "part of a DuckLake", _EXPORT)
        for table in tables:
            if table.file_name and re.fullmatch(table.file_name, os.path.basename(path)):
                raise _refusal(folder, f"part of {table.name}", table.advice)
        while folder not in checked:
            checked.add(folder)
            _refuse_table(found.system, folder, tables)
            # Above a URL, each step is a request, and is taken only from a table's kind of folder.
            is_cheap = len(folder) > len(found.root) or "://" not in folder
            if is_cheap or _INNER_FOLDER.fullmatch(os.path.basename(folder)):
                folder = os.path.dirname(folder)


def _refuse_table(system: Files, folder: str, tables: list[_Table]) -> None:
    for table in tables:
        files = system.files_in(join_path(folder, table.log))
        if files is not None and table.is_log(files):
            raise _refusal(folder, table.name, table.advice)


def _refusal(folder: str, what: str, advice: str) -> DataError:
    return DataError(
        f"{folder} is {what} table, whose files may include deleted, outdated or uncommitted "
        f"rows. {advice}"
    )


LISTING = ListingRules(select=_refuse_tables)
