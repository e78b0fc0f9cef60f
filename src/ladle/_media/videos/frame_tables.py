"""How many frames a video has, and which keyframes they follow.

A header's count or duration may be absent or wrong, and times say nothing of numbers if the rate
varies. So frames are counted, in the cheapest way that is exact for the file: from its index, else
from its packets, else by decoding it.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ladle._arrays import Array, Index, starts_of
from ladle._media.videos import containers
from ladle._media.videos.containers import AVI, FLV, MATROSKA, MP4, MPEG_TS, BadVideo, damaged
from ladle._media.videos.reading import Keyframe, Packet, Video, is_keyframe

# No frame is stored after more than this many that are shown later.
MAX_REORDERING = 16

# Those for which it is known when a packet is not exactly one frame.
_REGULAR_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mpeg2video")
_REGULAR_FORMATS = (MP4, MATROSKA, AVI, MPEG_TS, FLV)
_MAX_PLACEHOLDER = 19  # bytes of an MPEG-4 packet that may stand for another frame, or for none
_AVI_CHUNK_HEADER = 8
_ENTRY = operator.attrgetter("pos", "size", "timestamp", "is_keyframe", "is_discard")
_UNKNOWN = -(2**62)


class _Packets(NamedTuple):
    """In the order of the file."""

    positions: Index
    sizes: Index
    times: Index
    are_keys: Array
    are_hidden: Array

    @classmethod
    def of(cls, each: Iterator[tuple[int, int, int, bool, bool]]) -> "_Packets":
        columns = np.fromiter(itertools.chain.from_iterable(each), np.int64).reshape(-1, 5).T
        return cls(columns[0], columns[1], columns[2], columns[3] > 0, columns[4] > 0)


class FrameTable(NamedTuple):
    frames: int  # 0 if only decoding can tell
    sizes: Array  # of the packets
    keyframes: Index  # each a Keyframe. The first is the start of the file, whatever is there.
    # If it was made by decoding, each frame's packet. A Keyframe's `frame` is then its own.
    packets: Array

    def keyframe_number(self, frame: int) -> int:
        return int(self.keyframes[:, 1].searchsorted(frame, "right")) - 1

    def keyframe(self, number: int) -> Keyframe:
        return Keyframe(*self.keyframes[number].tolist())

    @property
    def nbytes(self) -> int:
        return self.sizes.nbytes + self.keyframes.nbytes + self.packets.nbytes


def _table(packets: _Packets, frames: int, first_frames: Index, of_frames: Index) -> FrameTable:
    """`first_frames` has, for each packet, the `frame` that it would have as a Keyframe."""
    positions = packets.positions
    keys = np.flatnonzero(packets.are_keys[1:] & (positions[1:] > 0)) + 1
    # A keyframe is recognised by its position, which an edit list may use twice.
    if (positions[1:] <= positions[:-1]).any():
        values, counts = np.unique(positions, return_counts=True)
        keys = keys[np.isin(positions[keys], values[counts == 1])]
    keyframes = np.zeros((len(keys) + 1, 4), np.int64)
    keyframes[1:] = np.column_stack(
        [keys, first_frames[keys], positions[keys], packets.times[keys]]
    )
    sizes = packets.sizes.astype(np.uint32)
    return FrameTable(frames, sizes, keyframes, of_frames.astype(np.uint32))


def _undecoded_table(video: Video, packets: _Packets, is_regular: bool) -> FrameTable:
    if not len(packets.sizes):
        raise BadVideo("has no frames. Leave it out.")
    is_regular &= video.format in _REGULAR_FORMATS and bool(packets.are_keys[0])
    is_regular &= video.codec in _REGULAR_CODECS or video.decoder.codec.intra_only
    is_regular &= video.codec != "mpeg4" or bool(packets.sizes.min() > _MAX_PLACEHOLDER)
    before = starts_of((~packets.are_hidden).astype(np.int64))
    return _table(packets, int(before[-1]) if is_regular else 0, before, np.zeros(0, np.int64))


def from_index(video: Video) -> FrameTable | None:
    """None if the file has no index of all its packets. It reads none but the first few."""
    if video.format not in (MP4, AVI) or video.codec == "vp8":
        return None
    with video.file() as file:
        structure = containers.checked_structure(file, video.format)
    if not structure.has_full_index:
        return None
    entries = video.stream.index_entries
    count = len(entries)
    if not count or (video.format == AVI and count != video.stream.frames):
        return None
    packets = _Packets.of(map(_ENTRY, map(entries.__getitem__, range(count))))
    if not packets.sizes.all():
        return None
    if video.format == AVI:
        packets.positions[:] += _AVI_CHUNK_HEADER
    if (end := int((packets.positions + packets.sizes).max())) > structure.size:
        raise containers.cut_short(structure.size, end)
    # The index has the times of decoding, but a seek takes those of showing, which are later.
    keys = np.flatnonzero(packets.are_keys)
    packets.times[keys] = packets.times[(keys + np.append(keys[1:], count)) // 2]
    return _undecoded_table(video, packets, _starts_closed(video.first_packets()))


def _starts_closed(packets: Iterator[Packet]) -> bool:
    """Whether no frame is shown before the first keyframe. Such a one may not be decodable."""
    if (first := next(packets, None)) is None or first.pts is None:
        return False
    for packet in itertools.islice(packets, MAX_REORDERING):
        if packet.pts is None or (packet.pts < first.pts and not packet.is_discard):
            return False
        if packet.pts >= first.pts:
            break
    return True


def from_packets(video: Video) -> FrameTable:
    """It reads the whole file, and decodes nothing."""
    with video.file() as file:
        blocks = containers.checked_structure(file, video.format).blocks
    flagged, decoding_times, codec = [], [], video.codec

    def described() -> Iterator[tuple[int, int, int, bool, bool]]:
        for number, packet in enumerate(video.packets()):
            if packet.is_corrupt:
                flagged.append(number)
            decoding_times.append(packet.dts or 0)
            is_hidden = packet.is_discard or not _has_picture(codec, packet)
            yield *_place_of(packet), packet.is_keyframe, is_hidden

    packets = _Packets.of(described())
    count, steps = len(packets.sizes), np.diff(decoding_times)
    for number in flagged:
        if video.format != MPEG_TS or not _is_join(packets, steps, number):
            raise damaged(f"data is missing at packet {number:,}")
    if blocks and count:
        with video.file() as file:
            file.seek(int(packets.positions[0]))  # where the block's track is named
            _check_count(count, blocks.get(file.read(1)[0], 0))
    return _undecoded_table(video, packets, not packets.are_hidden.any() and _is_timed(packets))


def _is_join(packets: _Packets, steps: Index, number: int) -> bool:
    """Where transport streams were joined, FFmpeg flags a packet as if data had been lost."""
    if not packets.are_keys[number + 1 : number + 3].any():
        return False
    return bool(steps[max(number - 1, 0) : number + 3].max() < 1.5 * np.median(steps))


def _check_count(packets: int, expected: int) -> None:
    if packets < expected:
        raise damaged(f"only {packets:,} of its {expected:,} packets can be read")


def _place_of(packet: Packet) -> tuple[int, int, int]:
    return packet.pos or -1, packet.size, _UNKNOWN if packet.pts is None else packet.pts


def _has_picture(codec: str, packet: Packet) -> bool:
    """VP8 and VP9 may give a packet of its own to a frame that only serves as a reference."""
    if codec == "vp8":
        return bool(memoryview(packet)[0] & 0x10)
    if codec == "vp9":
        data = memoryview(packet)
        bits = data[0] << (data[0] & 0x30 == 0x30)  # profile 3 has one more bit before these
        is_superframe = data[-1] & 0xE0 == 0xC0
        return is_superframe or bool(bits & 0x0A)  # it shows an earlier frame, or itself
    return True


def _is_timed(packets: _Packets) -> bool:
    """Whether the times put the frames in one order, in which each keyframe follows the last."""
    times = packets.times
    if not len(times) or times.min() == _UNKNOWN or times.argmin():
        return False
    keys = np.flatnonzero(packets.are_keys[1:]) + 1
    latest, earliest = np.maximum.accumulate(times), np.minimum.accumulate(times[::-1])[::-1]
    return bool((earliest[keys] > latest[keys - 1]).all()) and len(np.unique(times)) == len(times)


def by_decoding(video: Video, expected_packets: int) -> FrameTable:
    """It raises BadVideo for damage anywhere in the file."""
    places: list[tuple[int, int, int, bool, bool]] = []
    of_frames: list[int] = []  # each one's packet
    key_frames: dict[int, int] = {}  # by the packet of each true keyframe

    def noted(packet: Packet) -> Packet:
        places.append((*_place_of(packet), packet.is_keyframe, False))
        return packet

    for number, (packet, frame) in enumerate(video.frames(map(noted, video.packets()), 0)):
        if is_keyframe(frame):
            key_frames.setdefault(packet, number)
        of_frames.append(packet)
    _check_count(len(places), expected_packets)
    if not of_frames:
        raise damaged("none of its frames can be decoded")
    packets = _Packets.of(iter(places))
    own_frames = np.full(len(places), -1)
    own_frames[list(key_frames)] = list(key_frames.values())
    packets.are_keys[:] &= (own_frames > 0) & (packets.times != _UNKNOWN)
    return _table(packets, len(of_frames), own_frames, np.array(of_frames))
