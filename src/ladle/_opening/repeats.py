"""Adds local .npy files whose header and size have been seen, without parsing them again."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator

from ladle._formats import npy
from ladle._formats.format import HEAD_BYTES
from ladle._opening.listing import FileSystem, has_sidecar
from ladle._opening.segments import Segment
from ladle._opening.shards import Parts
from ladle._opening.stacking import Stack
from ladle._platform import open_file
from ladle._storage.files import FileSet
from ladle._storage.local import LocalFile

_VERSION_1, _PREFIX_BYTES = npy.MAGIC + b"\1\0", 10  # the header's length is the prefix's end
_MAX_KNOWN = 2**16
_Key = tuple[bytes, int]


class Repeats:
    def __init__(self, stack: Stack, files: FileSet) -> None:
        self._stack, self._files = stack, files
        self._known: dict[_Key, Callable[[str, int], None]] = {}
        self._latest: tuple[_Key, LocalFile] | None = None  # of the path that was yielded last

    def others(self, system: FileSystem, paths: Iterable[str]) -> Iterator[str]:
        """Adds the repeats, and yields the rest. Add each, and call `learn`, before the next."""
        for path in paths:
            is_npy = path.endswith(npy.SUFFIXES) and not has_sidecar(system, path)
            found = self._latest = _probe(path) if is_npy else None
            if found and (repeat := self._known.get(found[0])):
                repeat(path, self._files.add(found[1]))
            else:
                yield path
        self._latest = None

    def learn(self, fields: dict[str, Parts]) -> None:
        """Takes note of the shard that was just added to the stack."""
        if not (repeat := self._stack.repeater()):
            self._known.clear()
        elif self._latest and len(self._known) < _MAX_KNOWN:
            key, file = self._latest
            if all(_is_in_place(parts, file) for parts in fields.values()):
                self._known[key] = repeat


def _is_in_place(parts: Parts, file: LocalFile) -> bool:
    if len(parts) != 1 or not isinstance(segment := parts[0], Segment):
        return False
    return isinstance(segment.storage, LocalFile) and segment.storage == file and segment.rows > 0


def _probe(path: str) -> tuple[_Key, LocalFile] | None:
    """Any error is left for the full parser to explain."""
    try:
        descriptor = open_file(path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            head = os.read(descriptor, HEAD_BYTES) if stat.S_ISREG(status.st_mode) else b""
        finally:
            os.close(descriptor)
    except OSError:
        return None
    end = _PREFIX_BYTES + int.from_bytes(head[len(_VERSION_1) : _PREFIX_BYTES], "little")
    if not head.startswith(_VERSION_1) or end > len(head):
        return None
    return (head[:end], status.st_size), LocalFile.of(path, status)
