"""The container formats that are read, and the damage to them that FFmpeg would pass over.

FFmpeg is always told the format. Left to guess, it would also take a playlist or a script, and open
the files and URLs that those name.
"""

import itertools
import os
import re
import struct
from collections import Counter
from collections.abc import Mapping
from typing import IO, NamedTuple

SUFFIXES: tuple[str, ...] = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".ts", ".mts")
SUFFIXES += (".m2ts", ".flv", ".wmv", ".ogv", ".mpg", ".mpeg")
HEAD_BYTES = 1024
MP4, MATROSKA, AVI, FLV, MPEG_PS, MPEG_TS = "mov", "matroska", "avi", "flv", "mpeg", "mpegts"

# By FFmpeg's name: the usual one, and how a file starts.
_FORMATS = {
    MP4: ("MP4", rb"....(ftyp(?!avif|heic|heix|mif1|M4[AB] )|moov|mdat|free|skip|wide|pnot)"),
    MATROSKA: ("Matroska", rb"\x1aE\xdf\xa3"),
    AVI: ("AVI", rb"RIFF....AVI "),
    FLV: ("FLV", rb"FLV\x01"),
    "asf": ("WMV", rb"0&\xb2u\x8ef\xcf\x11"),
    "ogg": ("Ogg", rb"OggS.{0,400}\x80theora"),
    MPEG_PS: ("MPEG", rb"\0\0\x01\xba"),
    MPEG_TS: (
        "MPEG-TS",
        rb"(?P<before>.{0,191}?)((G.{187}){4}|(?P<timed>G.{191}){4})|(G.{187}){2,3}\Z",
    ),
}
_SIGNATURES = {name: re.compile(start, re.S) for name, (_, start) in _FORMATS.items()}
_SEGMENT, _CLUSTER, _BLOCK_GROUP, _BLOCKS = 0x18538067, 0x1F43B675, 0xA0, (0xA1, 0xA3)
_BLOCK_HEADER = 4  # bytes
# The header; the children of a segment, a cluster and a group; and those that may be anywhere.
_MATROSKA_IDS = {
    *(0x1A45DFA3, _SEGMENT),
    *(0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367, _CLUSTER),
    *(0xE7, 0x5854, 0xA7, 0xAB, 0xAF, _BLOCK_GROUP, *_BLOCKS),
    *(0xA2, 0x75A1, 0x9B, 0xFA, 0xFB, 0xFD, 0xA4, 0x75A2, 0x8E, 0xC8),
    *(0xEC, 0xBF),
}


class BadVideo(Exception):
    """Its text follows the file's name, and has the cause and the fix."""


class CutShort(BadVideo):
    """The file ends before its headers say that it does."""


def damaged(cause: str, kind: type[BadVideo] = BadVideo) -> BadVideo:
    return kind(f"is damaged: {cause}. Replace it, or leave it out.")


def format_of(head: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if start.match(head)), None)


def usual_name(format_name: str) -> str:
    return _FORMATS[format_name][0]


def checked_format(head: bytes) -> str:
    if name := format_of(head):
        return name
    if not head:
        raise damaged("it is empty")
    if head.startswith(b"version https://git-lfs"):
        raise BadVideo("is a Git LFS pointer. Download its data with `git lfs pull`.")
    names = ", ".join(usual for usual, _ in _FORMATS.values())
    raise BadVideo(
        f"is not a video in a format that ladle reads: {names} or WebM. If it is a playlist or a "
        "bare stream, convert it with `ffmpeg -i ... -c copy video.mp4`."
    )


class Structure(NamedTuple):
    size: int
    has_full_index: bool = False  # whether FFmpeg may know every packet once it has opened the file
    blocks: Mapping[int, int] = {}  # of Matroska: their number, by the first byte of their track


def checked_structure(stream: IO[bytes], format_name: str) -> Structure:
    """Of MP4 and AVI it reads a few headers. Of the others it may read all."""
    size = stream.seek(0, os.SEEK_END)
    if format_name == MP4:
        # With an index of segments, FFmpeg reads each fragment's own index only when it gets there.
        return Structure(size, b"sidx" not in _box_types(stream, size))
    if format_name == MATROSKA:
        return Structure(size, blocks=_counted_blocks(stream, size))
    if format_name == MPEG_TS:
        _check_sync_bytes(stream)
    if format_name == AVI:
        stream.seek(4)
        if size < (declared := int.from_bytes(stream.read(4), "little")) < 2**32 - 1:
            raise cut_short(size, declared + 8)
    return Structure(size, format_name == AVI)


def cut_short(size: int, needed: int) -> BadVideo:
    return damaged(f"it is cut short, with {size:,} of at least {needed:,} bytes", CutShort)


def _box_types(stream: IO[bytes], size: int) -> set[bytes]:
    """Those at the top level. Some cameras append data that is in no box."""
    found, at = set(), 0
    while at + 16 <= size:
        stream.seek(at)
        length, kind, long_length = struct.unpack(">I4sQ", stream.read(16))
        length = long_length if length == 1 else length
        if at + length > size and kind in (b"moov", b"moof", b"mdat"):
            raise cut_short(size, at + length)
        found.add(kind)
        if length < 8:
            break
        at += length
    return found


def _counted_blocks(stream: IO[bytes], size: int) -> Counter[int]:
    """After a bad element, FFmpeg would go on from the next cluster, and raise no error."""
    at, end, blocks = 0, size, Counter[int]()
    while at < end:
        stream.seek(at)
        head = stream.read(13).ljust(13, b"\0")
        id_bytes = 9 - head[0].bit_length()
        element = int.from_bytes(head[:id_bytes], "big")
        if element not in _MATROSKA_IDS or not head[id_bytes]:
            raise damaged(f"there is no Matroska element at byte {at:,}")
        length_bytes = 9 - head[id_bytes].bit_length()
        unknown = 2 ** (7 * length_bytes) - 1  # the length that a live recording has
        length = int.from_bytes(head[id_bytes : id_bytes + length_bytes], "big") & unknown
        at += id_bytes + length_bytes
        if length != unknown and at + length > size:
            raise cut_short(size, at + length)
        if element == _SEGMENT and length not in (0, unknown):
            end = at + length
        if element in _BLOCKS and length > _BLOCK_HEADER:
            blocks[head[id_bytes + length_bytes]] += 1
        if element not in (_SEGMENT, _CLUSTER, _BLOCK_GROUP):
            at += length
    return blocks


def _check_sync_bytes(stream: IO[bytes]) -> None:
    """FFmpeg drops the packets that lack one, and with them perhaps a whole frame."""
    stream.seek(0)
    start = _SIGNATURES[MPEG_TS].match(stream.read(HEAD_BYTES))
    assert start is not None
    step = 192 if start["timed"] else 188
    at = stream.seek(start.end("before") if start["before"] else 0)
    while data := stream.read(step * 2**13):
        marks = data[::step]
        end = (len(marks) - len(marks.lstrip(b"G"))) * step
        if end < len(data):
            rest = itertools.chain([data[end:]], iter(lambda: stream.read(2**20), b""))
            if any(part.strip(b"\0") for part in rest):  # recorders may leave zeros at the end
                raise damaged(f"there is no MPEG-TS packet at byte {at + end:,}")
        at += len(data)
