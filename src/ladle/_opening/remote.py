"""Shards from URLs. Their listings, and then their headers, are read many at once."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ladle._formats import manifest, raw, read_members
from ladle._formats.raw import OpenOptions
from ladle._opening.listing import is_manifest, not_saved
from ladle._opening.objects import Found, list_objects
from ladle._opening.shards import Shard, file_shard, saved_shard, split
from ladle._storage.remote.s3 import S3Store
from ladle._storage.remote.store import CONNECTIONS, RemoteFile, Store
from ladle._storage.remote.stream import opened
from ladle._storage.remote.urls import WEB, Url
from ladle._storage.remote.web import WebStore
from ladle._threads import parallel_map

_KINDS: dict[str, type[Store]] = {"s3": S3Store, "s3a": S3Store} | dict.fromkeys(WEB, WebStore)


class Listed(NamedTuple):
    """What one path or URL stands for."""

    folder: str | None  # itself, if it is one
    paths: list[str]
    shards: Iterable[Shard]


class Stores:
    """The connections of one call to open."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(options).__name__}.")
        self._options = options or {}
        self._stores: dict[tuple[object, ...], Store] = {}

    def read(
        self, urls: list[Url], open_options: OpenOptions, split_structured: bool
    ) -> dict[Url, Listed]:
        stores = {url: self._store(url) for url in urls}
        with_raw = open_options.dtype is not None
        listings = parallel_map(
            lambda url: list_objects(stores[url], url, with_raw), urls, CONNECTIONS
        )
        everything = [one for found, _ in listings for one in found]
        shards = iter(parallel_map(lambda one: _shard(one, open_options), everything, CONNECTIONS))
        shards = map(split, shards) if split_structured else shards
        return {
            url: Listed(
                url.name if is_folder else None,
                [one.file.path for one in found],
                list(itertools.islice(shards, len(found))),
            )
            for url, (found, is_folder) in zip(urls, listings, strict=True)
        }

    def _store(self, url: Url) -> Store:
        place = (url.protocol, url.login, url.place.partition("/")[0], "%" in url.query)
        if place not in self._stores:
            kind = _KINDS.get(url.protocol, Store)
            if kind is S3Store and self._options.get("session"):  # which only s3fs itself can use
                if url.login:
                    raise ValueError(
                        f"{url} was given both a login and a session. Take the login out of the "
                        "URL, or the session out of storage_options."
                    )
                kind = Store
            self._stores[place] = kind(url, self._options)
        return self._stores[place]


def _shard(found: Found, open_options: OpenOptions) -> Shard:
    file = found.file
    if not is_manifest(file.path):
        return _file_shard(file, found.sidecar, open_options)
    with opened(file) as stream:
        saved = manifest.parse(stream, file.size, file.path)
    for stray in found.strays:
        if stray not in saved.files.values():
            raise not_saved(file.path.removesuffix(manifest.NAME) + stray, file.path)

    def read(path: str) -> Shard | None:
        field = found.beside(path.rpartition("/")[2])
        return field and _file_shard(field, None, OpenOptions())

    return saved_shard(file.path, saved, open_options, read)


def _file_shard(file: RemoteFile, sidecar: RemoteFile | None, open_options: OpenOptions) -> Shard:
    described = None
    if sidecar:
        with opened(sidecar) as stream:
            described = raw.parse_sidecar(stream, sidecar.path)
    with opened(file) as stream:
        members, is_archive = read_members(stream, file.size, file.path, described, open_options)
    return file_shard(file, members, is_archive, open_options)
