"""Adds local .npy files whose header and size have been seen, without parsing them again."""

import itertools
import os
from collections.abc import Iterable, Iterator

import numpy as np

from ladle._arrays import Index
from ladle._formats import npy
from ladle._formats.format import HEAD_BYTES
from ladle._formats.sidecars import has_sidecar
from ladle._native import fallback, kernel
from ladle._opening.listing import FileSystem
from ladle._opening.shards import ShardField
from ladle._opening.stacking import Stack, Template
from ladle._paths import in_parts
from ladle._storage.files import FileSet
from ladle._storage.local import FileVersion, LocalFile

_VERSION_1, _PREFIX_BYTES = npy.MAGIC + b"\1\0", 10  # the header's length is the prefix's end
_MAX_KNOWN = 2**16
_FILES_PER_CALL = 1024  # few enough that Ctrl-C is prompt on a slow file server
_Key = tuple[bytes, int] | None  # a header, and the file's size


class Repeats:
    def __init__(self, stack: Stack, files: FileSet) -> None:
        self._stack, self._files = stack, files
        self._known: dict[_Key, Template] = {}
        self._latest: tuple[_Key, LocalFile] | None = None  # of the path that was yielded last

    def others(self, system: FileSystem, paths: Iterable[str]) -> Iterator[str]:
        """Adds the repeats, and yields the rest. Add each, and call `learn`, before the next."""
        for part in in_parts(paths, _FILES_PER_CALL):
            keys, status = _probe(system, part)
            first = 0
            while first < len(part):
                rest = map(keys.__getitem__, range(first, len(part)))
                known = itertools.takewhile(self._known.__contains__, rest)
                templates = list(map(self._known.__getitem__, known))
                end = first + len(templates)
                if templates:
                    number = self._files.add_local(part[first:end], status[first:end])
                    self._stack.repeat(part[first:end], number, templates)
                if end < len(part):
                    *version, ctime_ns = status[end].tolist()
                    self._latest = keys[end], LocalFile(part[end], FileVersion(*version), ctime_ns)
                    yield part[end]
                first = end + 1
        self._latest = None

    def learn(self, fields: dict[str, ShardField]) -> None:
        """Takes note of the shard that was just added to the stack."""
        if not self._stack.can_repeat:
            self._known.clear()
        elif self._latest and len(self._known) < _MAX_KNOWN:
            key, file = self._latest
            is_one_array = key and all(len(one.parts) == 1 for one in fields.values())
            if is_one_array and (template := self._stack.last_template(file)):
                self._known[key] = template


def _probe(system: FileSystem, paths: list[str]) -> tuple[list[_Key], Index]:
    """Each file's key and status. Any error is left for the full parser to explain."""
    heads = np.zeros((len(paths), HEAD_BYTES), np.uint8)
    status = np.zeros((len(paths), 4), np.int64)
    wanted = [
        path if path.endswith(npy.SUFFIXES) and not has_sidecar(system, path) else ""
        for path in paths
    ]
    if not any(wanted):
        return [None] * len(paths), status
    joined = os.fsencode("\0".join(wanted))
    if not kernel.read_heads(joined, heads, status):
        fallback.read_heads(joined, heads, status)
    ends = _PREFIX_BYTES + heads.view("<u2")[:, len(_VERSION_1) // 2].astype(np.int64)
    is_whole = ends <= status[:, 0].clip(max=HEAD_BYTES)
    is_whole &= (heads[:, : len(_VERSION_1)] == list(_VERSION_1)).all(axis=1)
    data, starts = heads.tobytes(), range(0, heads.size, HEAD_BYTES)
    files = zip(starts, np.where(is_whole, ends, 0).tolist(), status[:, 0].tolist(), strict=True)
    return [(data[at : at + end], size) if end else None for at, end, size in files], status
