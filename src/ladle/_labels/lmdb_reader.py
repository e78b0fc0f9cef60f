"""Looks up keys in an LMDB 0.9 file by read calls.

LMDB itself reads through a mapping, which kills the process if the file is overwritten meanwhile.
"""

import bisect
import functools
import struct

from ladle._platform import read_at

_MAGIC, _VERSION = 0xBEEFC0DE, 1
# The magic, the version and the page size; the main tree's entries and root; the last page, and
# the transaction's number.
_META = struct.Struct("<16xII16xI44x32xQQQQ")
_PAGE = struct.Struct("<Q2xHH2x")  # its number and flags, and the end of its nodes' offsets
_NODE = struct.Struct("<IHH")  # the value's size or the child's number; flags; the key's size
_BRANCH, _LEAF, _IS_OVERFLOW = 1, 2, 1
_MAX_DEPTH = 32
_KEPT_BRANCHES = 1024
_FEW_SEARCHES = 128  # as between two writes, for which parsing whole branches does not pay


class Foreign(Exception):
    """It is not a file of this version of LMDB."""


class Corrupt(Exception):
    pass


class LmdbReader:
    """The last committed state of a file, whose lock the caller must hold."""

    def __init__(self, descriptor: int, earlier: "LmdbReader | None") -> None:
        """`earlier` read the same version of the same file, if it is given."""
        self._descriptor = descriptor
        first = self._meta(0)
        latest, previous = sorted([first, self._meta(first[0])], key=lambda meta: -meta[-1])
        self._previous_entries = previous[1]
        self._page_size, self._entries, self._root, last_page, self._number = latest
        self.size = (last_page + 1) * self._page_size
        # By page number: the least key below each child, and the children.
        self._branches: dict[int, tuple[list[bytes], list[int]]] = {}
        self._searches = 0  # of branches that were not kept
        # The latest key but for its last byte, and its leaf, which often has others that begin so.
        self._leaf: tuple[bytes, bytes, memoryview] | None = None
        if earlier is not None and earlier._number == self._number:
            self._branches, self._searches = earlier._branches, earlier._searches

    def _meta(self, offset: int) -> tuple[int, ...]:
        data = read_at(self._descriptor, _META.size, offset)
        magic, version, *rest = _META.unpack(data.ljust(_META.size, b"\0"))
        if (magic, version) != (_MAGIC, _VERSION) or not 2**9 <= rest[0] <= 2**16:
            raise Foreign
        return tuple(rest)

    def stat(self) -> dict[str, int]:
        return {"entries": self._entries, "previous_entries": self._previous_entries}

    def get(self, key: bytes, default: bytes | None = None) -> bytes | None:
        number, branches = self._root, self._branches
        if not self._entries:
            return default
        try:
            leaf = self._leaf
            if leaf and key[:-1] == leaf[0] and (value := self._value(*leaf[1:], key, None)):
                return value
            for _ in range(_MAX_DEPTH):
                if branch := branches.get(number):
                    keys, children = branch
                    number = children[bisect.bisect_right(keys, key, 1) - 1]
                    continue
                page = self._read(number * self._page_size, self._page_size)
                own_number, flags, end = _PAGE.unpack_from(page)
                if own_number != number or flags not in (_BRANCH, _LEAF):
                    break
                offsets = memoryview(page)[_PAGE.size : end].cast("H")
                if flags == _LEAF:
                    self._leaf = key[:-1], page, offsets
                    return self._value(page, offsets, key, default)
                if self._searches >= _FEW_SEARCHES and len(branches) < _KEPT_BRANCHES:
                    keys = [_key(page, at) for at in offsets]
                    branches[number] = keys, [_child(page, at) for at in offsets]
                else:
                    self._searches += 1
                    at = bisect.bisect_right(offsets, key, 1, key=functools.partial(_key, page))
                    number = _child(page, offsets[at - 1])
        except (struct.error, IndexError, TypeError):
            pass
        raise Corrupt

    def _value(
        self, page: bytes, offsets: memoryview, key: bytes, default: bytes | None
    ) -> bytes | None:
        # Searching the bytes is faster than bisecting. A match counts only if a node begins there.
        pattern = len(key).to_bytes(2, "little") + key  # a node has these from its byte 6 on
        at = -1
        while (at := page.find(pattern, at + 1)) >= 0:
            offset = ((at - 6) & 0xFFFF).to_bytes(2, "little")
            listed = page.find(offset, _PAGE.size, _PAGE.size + offsets.nbytes)
            if listed >= 0 and (listed % 2 == 0 or at - 6 in offsets):
                break
        if at < 0:
            return default
        size, flags, _ = _NODE.unpack_from(page, at - 6)
        start = at + len(pattern)
        if not flags & _IS_OVERFLOW:
            return page[start : start + size]
        number = int.from_bytes(page[start : start + 8], "little")
        return self._read(number * self._page_size + _PAGE.size, size)

    def _read(self, offset: int, size: int) -> bytes:
        if offset + size > self.size or len(data := read_at(self._descriptor, size, offset)) < size:
            raise Corrupt
        return data


def _key(page: bytes, at: int) -> bytes:
    return page[at + _NODE.size : at + _NODE.size + (page[at + 6] | page[at + 7] << 8)]


def _child(page: bytes, at: int) -> int:
    return int.from_bytes(page[at : at + 6], "little")
