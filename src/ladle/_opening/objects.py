"""From a URL of a file, a folder or a glob to objects in natural order, as for local paths."""

import errno
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ladle._errors import DataError
from ladle._formats import manifest, raw
from ladle._opening import listing
from ladle._storage.remote.store import RemoteFile, Store
from ladle._storage.remote.urls import WEB, Url

_PAGE = 1000  # a listing up to this long is one request, so it is the cheap way to look again


class Found(NamedTuple):
    file: RemoteFile
    beside: Callable[[str], RemoteFile | None]  # finds a file in the same folder, by its name
    sidecar: RemoteFile | None
    strays: list[str]  # for a manifest: what else in its folder has rows, if it is not listed


def list_objects(store: Store, url: Url, with_raw: bool) -> tuple[list[Found], bool]:
    """The objects, and whether the URL is a folder. A saved dataset is listed as its manifest."""
    key, name = store.key(url), url.name.rstrip("/")
    wildcard = None if url.protocol in WEB else listing.WILDCARD.search(url.place)
    if not wildcard and not url.name.endswith("/"):
        if version := store.version(key, name):
            return [_named(RemoteFile(store, key, name, version), url)], False
        if url.protocol in WEB:
            raise FileNotFoundError(errno.ENOENT, "No such file", name)
    tree = _Tree(store, key, name, url.place[wildcard.start() :].rstrip("/") if wildcard else "")
    suffixes = listing.data_suffixes(with_raw)
    folder, _, leaf = name.rpartition("/")
    is_folder = name in tree.folders
    if is_folder:
        found = list(tree.walk(name, suffixes))
    elif leaf in tree.folders.get(folder, ()):  # its brackets are no wildcard
        found = [tree.found(folder, leaf)]
    elif wildcard:
        found = tree.matches(name, suffixes)
    else:
        raise FileNotFoundError(errno.ENOENT, "No such object or prefix", url.name)
    if not found:
        raise listing.no_data_files(url.name)
    return sorted(found, key=lambda one: listing.natural_key(one.file.path)), is_folder


def _named(file: RemoteFile, url: Url) -> Found:
    def beside(name: str) -> RemoteFile | None:
        key, path = (f"{one.rpartition('/')[0]}/{name}" for one in (file.key, file.path))
        version = file.store.version(key, path)
        return version and RemoteFile(file.store, key, path, version)

    sidecar = None
    # A header needs no sidecar, and a signature is good for one object.
    if not url.query and not file.path.lower().endswith((".npy", ".npz", manifest.NAME)):
        sidecar = beside(file.path.rpartition("/")[2] + raw.SIDECAR)
    return Found(file, beside, sidecar, [])


class _Tree:
    """One listing, as folders by their URLs. `wild` is the URL from its first wildcard on."""

    def __init__(self, store: Store, key: str, name: str, wild: str) -> None:
        prefix, shown = (one.removesuffix(wild) if wild else f"{one}/" for one in (key, name))
        deep = "/" in wild or "**" in wild or not listing.with_any_case(wild)[1]
        versions = store.list(prefix, deep, name)
        is_cheap = len(versions) <= _PAGE and all(one.tag for one in versions.values())
        short = (prefix, deep) if is_cheap else None
        self._root = shown.rpartition("/")[0]
        # A subfolder is in its folder as None.
        self.folders: dict[str, dict[str, RemoteFile | None]] = {}
        for one, version in versions.items():
            path = shown + one.removeprefix(prefix)
            if "/." in path[len(self._root) :]:
                continue
            folder, _, leaf = path.rpartition("/")
            entries = self._folder(folder)
            if leaf:  # consoles make an empty object to stand for a folder
                entries[leaf] = RemoteFile(store, one, path, version, short)

    def _folder(self, path: str) -> dict[str, RemoteFile | None]:
        if path not in self.folders:
            self.folders[path] = {}
            if len(path) > len(self._root):
                above, _, leaf = path.rpartition("/")
                self._folder(above).setdefault(leaf, None)
        return self.folders[path]

    def found(self, folder: str, leaf: str) -> Found:
        entries = self.folders[folder]
        if (file := entries.get(leaf)) is None:
            raise DataError(
                f"{folder}/{leaf} is missing, though its sidecar is there. Copy it again, or "
                "remove the sidecar."
            )
        return Found(file, entries.get, entries.get(leaf + raw.SIDECAR), [])

    def walk(self, top: str, suffixes: tuple[str, ...]) -> Iterator[Found]:
        entries = self.folders[top]
        inner = {leaf for leaf in entries if f"{top}/{leaf}" in self.folders}
        data = {leaf for leaf, file in entries.items() if file and leaf.lower().endswith(suffixes)}
        if entries.get(manifest.NAME):
            yield self.found(top, manifest.NAME)._replace(strays=sorted(inner | data))
            return
        for leaf in data | (listing.described_files(entries) - inner):
            yield self.found(top, leaf)
        for leaf in inner:
            yield from self.walk(f"{top}/{leaf}", suffixes)

    def matches(self, pattern: str, suffixes: tuple[str, ...]) -> list[Found]:
        from fsspec.utils import glob_translate

        below, names_a_suffix = listing.with_any_case(pattern[len(self._root) + 1 :])
        below = re.sub(r"(?<=[^/])\*\*|\*\*(?=[^/])", "*", below)  # as glob takes it
        fits = re.compile(re.escape(f"{self._root}/") + glob_translate(below)).match
        folders = [folder for folder in self.folders if fits(folder)]
        files = [
            (folder, leaf)
            for folder, entries in self.folders.items()
            for leaf, file in entries.items()
            if file and fits(file.path)
        ]
        if not folders and not files:
            raise FileNotFoundError(errno.ENOENT, "No object matches", pattern)
        found = {one.file.path: one for top in folders for one in self.walk(top, suffixes)}
        for folder, leaf in files:
            is_data = leaf.lower().endswith(suffixes) or leaf + raw.SIDECAR in self.folders[folder]
            if (names_a_suffix or is_data) and f"{folder}/{manifest.NAME}" not in found:
                found[f"{folder}/{leaf}"] = self.found(folder, leaf)
        return list(found.values())
