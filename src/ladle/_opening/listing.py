"""The folder walker: from a path, a folder or a glob to data files in natural order."""

import errno
import functools
import itertools
import os
import re
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, Literal, NamedTuple, Protocol

from ladle._errors import DataError, argument, list_text, source_text
from ladle._formats import FORMATS, NUMPY_SUFFIXES, folder_suffixes, manifest, megatron, raw, zarr
from ladle._opening import huggingface
from ladle._paths import Paths, in_parts, join_path, with_slashes
from ladle._storage.local import LocalFile
from ladle._storage.remote.store import RemoteFile

_MAX_JSON_BYTES = 2**26
_KEYS_AT_ONCE = 4096
_UNCOMMITTED = "_temporary"  # where Spark leaves the files of failed tasks
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_NUMBER = re.compile(r"0*([0-9]+)")
WILDCARD = re.compile(r"[*?\[]")

Kind = Literal["file", "folder", "glob"]
OpenFile = tuple[LocalFile | RemoteFile, IO[bytes]]


class Entries(NamedTuple):
    """The names in one folder, in any order."""

    files: list[str]
    folders: list[str]
    links: set[str]  # those of either kind that are symbolic links


class FileSystem(Protocol):
    """Local files, or the objects at one URL. Paths are absolute, or URLs without credentials."""

    def classify(self, path: str) -> Kind:
        """What the user's path is. Raises FileNotFoundError if it is none of the three."""

    def glob(self, pattern: str) -> tuple[Paths, list[str]]:
        """The files and the folders that match. Raises FileNotFoundError if none does."""

    def entries(self, folder: str) -> Entries: ...

    def identity(self, folder: str) -> Hashable:
        """The same for all paths that lead to this folder."""

    def size(self, path: str) -> int | None:
        """None if there is no such file."""

    def file(self, path: str) -> LocalFile | RemoteFile:
        """One that was listed."""

    def open(self, path: str) -> AbstractContextManager[OpenFile]: ...


class Listing(NamedTuple):
    system: FileSystem
    paths: Sequence[str]  # a saved dataset is listed as its manifest
    folder: str | None = None  # that was listed, if the user named one


def list_files(system: FileSystem, path: str, with_raw: bool) -> Listing:
    if (kind := system.classify(path)) == "file":
        return Listing(system, [path])
    files, folders = ((), [path]) if kind == "folder" else system.glob(path)
    for suffixes in folder_suffixes(with_raw):
        if found := Paths(_data_files(system, files, folders, suffixes, with_any_case(path)[1])):
            is_numpy = NUMPY_SUFFIXES[0] in suffixes
            if not (is_numpy and (with_raw or all(one.endswith(NUMPY_SUFFIXES) for one in found))):
                found = Paths(_one_per_dataset(system, path, set(found), is_numpy))
            return Listing(system, in_natural_order(found), path if kind == "folder" else None)
    raise DataError(
        f"{path} has no data files: none has a suffix that ladle knows, or a sidecar. "
        f"Name the files with a glob, and for headerless ones pass {argument('dtype')} and "
        f"{argument('shape')}."
    )


def _one_per_dataset(system: FileSystem, path: str, found: set[str], is_numpy: bool) -> set[str]:
    """Leaves out what would repeat rows: tokens beside their index, or a file's gzipped copy."""
    for tokens in [one for one in found if one.endswith(megatron.TOKENS)]:
        index = tokens.removesuffix(megatron.TOKENS) + megatron.INDEX
        if system.size(index) is not None and not has_sidecar(system, tokens):
            found.discard(tokens)
            found.add(index)
    found -= {f"{one}.gz" for one in found}
    kinds = {form: one for form in FORMATS for one in found if one.lower().endswith(form.SUFFIXES)}
    if stores := list(filter(zarr.is_metadata, found)):
        kinds[zarr] = os.path.dirname(min(stores))
    if len(kinds) > 1 and not is_numpy:
        pattern = join_path(path, f"*{os.path.splitext(min(kinds.values()))[1]}")
        raise DataError(
            f"{path} has files of several formats, such as {list_text(sorted(kinds.values()))}. "
            f"Pick one with a glob: {source_text(pattern)}"
        )
    return found


def _data_files(
    system: FileSystem,
    files: Iterable[str],
    folders: list[str],
    suffixes: tuple[str, ...],
    take_all: bool,
) -> Iterator[str]:
    seen: dict[Hashable, str] = {}
    saved = set()
    for folder in sorted(folders):
        for path in walk(system, folder, suffixes, seen=seen):
            if path.endswith(manifest.NAME) and is_manifest(path):
                saved.add(os.path.dirname(path))
            yield path
    for path in files:
        if not (saved and os.path.dirname(path) in saved) and (
            take_all or path.lower().endswith(suffixes) or has_sidecar(system, path)
        ):
            yield path


def _unbroken(links: list[str], needed: tuple[str, ...]) -> list[str]:
    unbroken, broken = [], []
    for link in links:
        try:
            os.stat(link)
            unbroken.append(link)
        except FileNotFoundError:
            if link.lower().endswith(needed):
                broken.append(link)
    if broken:
        others = f", as are {list_text(broken[1:], 100)}" if broken[1:] else ""
        cause = f"Restore the target of this symbolic link, or remove it. It is broken{others}"
        raise FileNotFoundError(errno.ENOENT, cause, broken[0])
    return unbroken


def walk(
    system: FileSystem,
    top: str,
    suffixes: tuple[str, ...],
    arrays: bool = True,
    seen: dict[Hashable, str] | None = None,
    needed: tuple[str, ...] = ("",),
) -> Iterator[str]:
    """Files with these suffixes and, with `arrays`, saved datasets and files with a sidecar.

    A broken link is an error if it has one of the `needed` suffixes, and is skipped otherwise.
    """
    seen = {} if seen is None else seen
    # Real folders go before links to folders, so that one that is reached twice has its real name.
    folders, linked_folders, links = [top], list[str](), list[str]()
    listed: dict[str, Collection[str]] = {}  # the names of each folder's files that were yielded
    while folders or linked_folders:
        folder = (folders or linked_folders).pop()
        if seen.setdefault(system.identity(folder), folder) != folder:
            continue
        entries = _visible(everything := system.entries(folder))
        names = entries.files if arrays else []
        if arrays and (metadata := [one for one in zarr.METADATA if one in everything.files]):
            if ".arrow" in suffixes:  # it is listed along with the other formats
                yield join_path(folder, max(metadata))
                continue
            entries = entries._replace(folders=[])
        if ".parquet" in suffixes:
            _refuse_table_with_history(folder, everything.folders)
            entries = entries._replace(folders=[n for n in entries.folders if n != _UNCOMMITTED])
        if manifest.NAME in names:
            yield _saved_dataset(system, folder, entries, suffixes)
            continue
        read = functools.partial(_read_json, system)
        if ".arrow" in suffixes and (
            shards := huggingface.listed_files(folder, {*names, *entries.folders}, read)
        ):
            yield from shards
            continue
        for name in sorted(entries.folders, reverse=True):
            (linked_folders if name in entries.links else folders).append(join_path(folder, name))
        described, prefix = _described_files(names), join_path(folder, "")
        wanted = [
            one for one in entries.files if one.lower().endswith(suffixes) or one in described
        ]
        listed[folder] = [one for one in wanted if one not in entries.links]
        links += [prefix + one for one in wanted if one in entries.links]
        yield from map(prefix.__add__, listed[folder])
        yield from map(prefix.__add__, described.difference(names, entries.folders))
    listed = {folder: set(names) for folder, names in listed.items()} if links else {}
    for link in _unbroken(sorted(links), needed):  # which only a local file system has
        folder, name = os.path.split(os.path.realpath(link))
        if name not in listed.get(folder := seen.get(system.identity(folder), ""), ()):
            yield link
            continue
        target = join_path(folder, name)
        warnings.warn(
            f"{link} is a link to {target}, so its rows are served once, not twice. To repeat "
            "them, name both in a list.",
            stacklevel=2,
        )


def _refuse_table_with_history(folder: str, subfolders: list[str]) -> None:
    for log in _TABLE_LOGS.keys() & subfolders:
        raise DataError(
            f"{folder} is a {_TABLE_LOGS[log]} table, whose files may include deleted and outdated "
            "rows. Export its current rows to plain Parquet files."
        )


def visible_entries(system: FileSystem, folder: str) -> Entries:
    return _visible(system.entries(folder))


def _visible(entries: Entries) -> Entries:
    files, folders = (
        [name for name in names if name[:1] != "." and name != "lost+found"]
        for names in entries[:2]
    )
    return Entries(files, folders, entries.links)


def _described_files(names: Collection[str]) -> set[str]:
    """Files with a sidecar. Similar ones that lack either half are included, for open to refuse."""
    sidecars = {name.removesuffix(raw.SIDECAR) for name in names if name.endswith(raw.SIDECAR)}
    described = sidecars.intersection(names)
    kinds = tuple({os.path.splitext(name)[1] for name in described} - {""})
    return described | {name for some in (sidecars, names) for name in some if name.endswith(kinds)}


def _saved_dataset(
    system: FileSystem, folder: str, entries: Entries, suffixes: tuple[str, ...]
) -> str:
    path = join_path(folder, manifest.NAME)
    data = {*entries.folders, *(one for one in entries.files if one.lower().endswith(suffixes))}
    if others := data.difference(read_manifest(system, path).files):
        raise DataError(
            f"{join_path(folder, max(others))} is not part of the dataset saved in its folder, so "
            f"its rows would be left out. Move it elsewhere, or open {path} for the saved dataset "
            "alone."
        )
    return path


def _read_json(system: FileSystem, path: str) -> bytes:
    with system.open(path) as (file, stream):
        return stream.read(min(file.size, _MAX_JSON_BYTES))


def has_sidecar(system: FileSystem, path: str) -> bool:
    return system.size(path + raw.SIDECAR) is not None


def is_manifest(path: str) -> bool:
    return os.path.basename(path) == manifest.NAME


def read_manifest(system: FileSystem, path: str) -> manifest.Manifest:
    with system.open(path) as (file, stream):
        return manifest.parse(stream, file.size, path)


def in_natural_order(paths: Paths) -> Paths:
    """Without repeats."""
    names = in_parts((path[len(paths.folder) :] for path in paths), _KEYS_AT_ONCE)
    keys = sorted(itertools.chain.from_iterable(map(_natural_keys, names)))
    return Paths(paths.folder + key.rpartition("\0")[2] for key, _ in itertools.groupby(keys))


def natural_key(path: str) -> str:
    """1, 2, 10, folder by folder, whatever the letter case or the locale."""
    return _natural_keys([path])[0]


def _natural_keys(paths: list[str]) -> list[str]:
    # A number becomes its length and its digits, after a character that sorts before any letter.
    parts = _NUMBER.split("\0".join(map(str.lower, paths)))
    parts[1::2] = [f"\2{len(digits):03}{digits}" for digits in parts[1::2]]
    spelled = with_slashes("".join(parts)).replace("/", "\1").split("\0")
    return list(map("\0".join, zip(spelled, paths, strict=True)))


def with_any_case(pattern: str) -> tuple[str, bool]:
    """The glob with a suffix that matches in any letter case, and whether it has a suffix."""
    stem, suffix = os.path.splitext(pattern)
    if not suffix or WILDCARD.search(suffix):
        return pattern, False
    any_case = re.sub("[a-zA-Z]", lambda one: f"[{one[0].lower()}{one[0].upper()}]", suffix)
    return stem + any_case, True
