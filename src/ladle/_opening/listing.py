"""The folder walker: from a path, a folder or a glob to data files in natural order."""

import functools
import os
import re
import warnings
from collections.abc import Collection, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Literal, NamedTuple, Protocol

from ladle._errors import DataError, argument, list_text, source_text
from ladle._formats import FORMATS, NUMPY_SUFFIXES, folder_suffixes, manifest, megatron, raw, zarr
from ladle._opening import huggingface
from ladle._paths import join_path, with_slashes
from ladle._storage.local import LocalFile
from ladle._storage.remote.store import RemoteFile

_MAX_JSON_BYTES = 2**26
_NUMBER = re.compile(r"0*([0-9]+)")
WILDCARD = re.compile(r"[*?\[]")

Kind = Literal["file", "folder", "glob"]
OpenFile = tuple[LocalFile | RemoteFile, IO[bytes]]


class Entry(NamedTuple):
    name: str
    path: str
    is_folder: bool
    is_link: bool = False


class FileSystem(Protocol):
    """Local files, or the objects at one URL. Paths are absolute, or URLs without credentials."""

    def classify(self, path: str) -> Kind:
        """What the user's path is. Raises FileNotFoundError if it is none of the three."""

    def glob(self, pattern: str) -> list[tuple[str, bool]]:
        """Each match, and whether it is a folder. Raises FileNotFoundError if there is none."""

    def entries(self, folder: str) -> list[Entry]: ...

    def identity(self, folder: str) -> Hashable:
        """The same for all paths that lead to this folder."""

    def size(self, path: str) -> int | None:
        """None if there is no such file."""

    def file(self, path: str) -> LocalFile | RemoteFile:
        """One that was listed."""

    def open(self, path: str) -> AbstractContextManager[OpenFile]: ...


class Listing(NamedTuple):
    system: FileSystem
    paths: list[str]  # a saved dataset is listed as its manifest
    folder: str | None = None  # that was listed, if the user named one


def list_files(system: FileSystem, path: str, with_raw: bool) -> Listing:
    if (kind := system.classify(path)) == "file":
        return Listing(system, [path])
    matches = [(path, True)] if kind == "folder" else sorted(system.glob(path))
    for suffixes in folder_suffixes(with_raw):
        if found := set(_data_files(system, matches, suffixes, with_any_case(path)[1])):
            if NUMPY_SUFFIXES[0] not in suffixes or not with_raw:
                found = _one_per_dataset(system, path, found, NUMPY_SUFFIXES[0] in suffixes)
            paths = sorted(found, key=natural_key)
            return Listing(system, paths, path if kind == "folder" else None)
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
    system: FileSystem, matches: list[tuple[str, bool]], suffixes: tuple[str, ...], take_all: bool
) -> Iterator[str]:
    seen: dict[Hashable, str] = {}
    saved = set()
    for folder in (path for path, is_folder in matches if is_folder):
        for path in walk(system, folder, suffixes, seen=seen):
            if is_manifest(path):
                saved.add(os.path.dirname(path))
            yield path
    for path in (path for path, is_folder in matches if not is_folder):
        if os.path.dirname(path) not in saved and (
            take_all or path.lower().endswith(suffixes) or has_sidecar(system, path)
        ):
            yield path


def walk(
    system: FileSystem,
    top: str,
    suffixes: tuple[str, ...],
    arrays: bool = True,
    seen: dict[Hashable, str] | None = None,
) -> Iterator[str]:
    """Files with these suffixes and, with `arrays`, saved datasets and files with a sidecar."""
    seen = {} if seen is None else seen
    # Real folders go before links to folders, so that one that is reached twice has its real name.
    folders, links, files = [top], set[str](), set[str]()
    linked_folders: list[str] = []
    while folders or linked_folders:
        folder = (folders or linked_folders).pop()
        if seen.setdefault(system.identity(folder), folder) != folder:
            continue
        entries = _visible(everything := system.entries(folder))
        names = {entry.name for entry in entries} if arrays else set()
        if arrays and (metadata := [one.path for one in everything if one.name in zarr.METADATA]):
            if ".arrow" in suffixes:  # it is listed along with the other formats
                yield max(metadata)
                continue
            entries = [one for one in entries if not one.is_folder]
        if manifest.NAME in names:
            yield _saved_dataset(system, join_path(folder, manifest.NAME), entries, suffixes)
            continue
        read = functools.partial(_read_json, system)
        if ".arrow" in suffixes and (listed := huggingface.listed_files(folder, names, read)):
            yield from listed
            continue
        described = _described_files(names)
        yield from (join_path(folder, name) for name in described - names)
        for name, path, is_folder, is_link in entries:
            if is_folder:
                (linked_folders if is_link else folders).append(path)
            elif name.lower().endswith(suffixes) or name in described:
                (links if is_link else files).add(path)
    yield from files
    for link in sorted(links):  # which only a local file system has
        os.stat(link)  # raises for a broken one
        folder, name = os.path.split(os.path.realpath(link))
        if (target := join_path(seen.get(system.identity(folder), ""), name)) not in files:
            yield link
            continue
        warnings.warn(
            f"{link} is a link to {target}, so its rows are served once, not twice. To repeat "
            "them, name both in a list.",
            stacklevel=2,
        )


def visible_entries(system: FileSystem, folder: str) -> list[Entry]:
    return _visible(system.entries(folder))


def _visible(entries: list[Entry]) -> list[Entry]:
    entries = sorted(entries, reverse=True)
    return [one for one in entries if not one.name.startswith(".") and one.name != "lost+found"]


def _described_files(names: Collection[str]) -> set[str]:
    """Files with a sidecar. Similar ones that lack either half are included, for open to refuse."""
    sidecars = {name.removesuffix(raw.SIDECAR) for name in names if name.endswith(raw.SIDECAR)}
    described = {name for name in sidecars if name in names}
    kinds = tuple({os.path.splitext(name)[1] for name in described} - {""})
    return described | {name for name in (*sidecars, *names) if name.endswith(kinds)}


def _saved_dataset(
    system: FileSystem, path: str, entries: list[Entry], suffixes: tuple[str, ...]
) -> str:
    listed = set(read_manifest(system, path).files)
    for entry in entries:
        if entry.name not in listed and (entry.is_folder or entry.name.lower().endswith(suffixes)):
            raise DataError(
                f"{entry.path} is not part of the dataset saved in its folder, so its rows would "
                f"be left out. Move it elsewhere, or open {path} for the saved dataset alone."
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


def natural_key(path: str) -> str:
    """1, 2, 10, folder by folder, whatever the letter case or the locale."""
    # A number becomes its length and its digits, after a character that sorts before any letter.
    spelled = _NUMBER.sub(lambda number: f"\2{len(number[1]):03}{number[1]}", path.lower())
    return f"{with_slashes(spelled).replace('/', chr(1))}\0{path}"


def with_any_case(pattern: str) -> tuple[str, bool]:
    """The glob with a suffix that matches in any letter case, and whether it has a suffix."""
    stem, suffix = os.path.splitext(pattern)
    if not suffix or WILDCARD.search(suffix):
        return pattern, False
    any_case = re.sub("[a-zA-Z]", lambda one: f"[{one[0].lower()}{one[0].upper()}]", suffix)
    return stem + any_case, True
