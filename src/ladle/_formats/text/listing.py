"""Which of a folder's text, JSON and CSV files are its data."""

import os
import re

from ladle._errors import DataError, list_text, source_text
from ladle._formats import dataset_cards
from ladle._formats.folders import Candidates, Rank
from ladle._formats.gzipped import COMPRESSED_SUFFIXES
from ladle._formats.sidecars import has_sidecar
from ladle._formats.text import csv_table, json_table
from ladle._formats.text.contents import with_compression
from ladle._paths import join_path

LINE_SUFFIXES = with_compression(".txt")
_BY_FORMAT = (json_table.SUFFIXES, csv_table.SUFFIXES, LINE_SUFFIXES)
SUFFIXES = tuple(suffix for suffixes in _BY_FORMAT for suffix in suffixes)
TABLE_SUFFIXES = json_table.SUFFIXES + csv_table.SUFFIXES
SPARK_LOG = "_spark_metadata"
_FEW_FILES = 16

# The names of files that are about the data.
_NOTE = re.compile(
    r"(?i:readme|licen[cs]e|requirements)(\..*)?"
    r"|(?i:readme)[-_].*"
    r"|(LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGELOG|CITATION|(MD5|SHA\d+)SUMS)([-.].*)?"
    r"|(?i:.*\.(md|rst|cff|yaml|yml|toml|ini|log|md5|sha\d+|py|sh|ipynb|crc))"
    r"|(?i:(.*[-_.])?(infos?|meta|metadata|config)\.json|thumbs\.db|makefile)"
    r"|(?i:(state|stats|schema|croissant|datapackage|tokenizer|special_tokens_map)\.json)"
    r"|_SUCCESS|_(started|committed)_\d+"
)
# These are about the data if it is in another format, and otherwise may be part of it.
_MAY_BE_NOTE = re.compile(r"(?i:.*(info|meta|config).*\.json)")
_METADATA = re.compile(r"(?i:metadata\.(jsonl|csv|tsv))")  # a note, unless there is nothing else


def select_data(found: Candidates) -> None:
    if found.rank is Rank.TEXT:
        _select_in_folder(found)
        return
    if found.rank is Rank.FOREIGN and len(found.paths) <= _FEW_FILES and _are_minor(found):
        found.paths.clear()
    # A glob has named any that are here.
    elif (notes := _notes(found, _texts(found.paths))) != found.paths:
        found.paths.difference_update(notes)


def _are_minor(found: Candidates) -> bool:
    """Whether files that ladle cannot read, such as figures, lie beside JSON or CSV data."""
    if found.source != found.root:
        return False
    tables = [
        name
        for name in found.system.files_in(found.root) or ()
        if name.lower().endswith(TABLE_SUFFIXES) and not (_is(_NOTE, name) or _is(_METADATA, name))
    ]
    is_declared = dataset_cards.names_suffix(found.system, found.root, SUFFIXES)
    return is_declared or len(tables) >= len(found.paths)


def _select_in_folder(found: Candidates) -> None:
    """Text beside files of an unknown kind, such as videos, is probably their labels or notes."""
    texts = _texts(found.paths)
    unknown = [path for path in found.paths - texts if not _is(_NOTE, path)] if texts else []
    # A stream is refused later, for what it is.
    unknown = [one for one in unknown if os.path.basename(os.path.dirname(one)) != SPARK_LOG]
    if texts and (declared := dataset_cards.declared_paths(found.system, found.root, texts)):
        unknown, texts = [], declared
    else:
        texts -= _notes(found, texts)
    found.paths.clear()
    if not unknown:
        _refuse_several_formats(found.source, texts)
        found.paths.update(texts)
        return
    tables = [path for path in texts if path.lower().endswith(TABLE_SUFFIXES)]
    if len(texts) > len(unknown) or len(tables) == len(unknown):
        raise DataError(
            f"{found.source} has text files, but also others that may be its data, such as "
            f"{min(unknown)}. Name the files with a glob, such as {_glob_for(min(tables or texts))}"
        )


def _texts(paths: set[str]) -> set[str]:
    return {path for path in paths if path.lower().endswith(SUFFIXES)}


def _notes(found: Candidates, texts: set[str]) -> set[str]:
    notes = {path for path in texts if _is(_NOTE, path) and not has_sidecar(found.system, path)}
    if (metadata := {path for path in texts if _is(_METADATA, path)}) != texts - notes:
        notes |= metadata
    unsure = {path for path in texts - notes if _is(_MAY_BE_NOTE, path)}
    if others := {_plain_suffix(path) for path in texts - notes - unsure}:
        notes.update(path for path in unsure if _plain_suffix(path) not in others)
    return notes


def _is(pattern: re.Pattern[str], path: str) -> bool:
    return pattern.fullmatch(os.path.basename(path)) is not None


def _plain_suffix(path: str) -> str:
    stem, suffix = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSED_SUFFIXES else suffix


def _glob_for(path: str) -> str:
    suffix = path[path.lower().rindex(_plain_suffix(path)) :]
    return source_text(join_path(os.path.dirname(path), f"*{suffix}"))


def _refuse_several_formats(source: str, paths: set[str]) -> None:
    each = ([path for path in paths if path.lower().endswith(ends)] for ends in _BY_FORMAT)
    if len(examples := [min(own) for own in each if own]) > 1:
        raise DataError(
            f"{source} has files of several formats, such as {list_text(examples)}. Pick one with "
            f"a glob: {_glob_for(examples[0])}"
        )
