"""One open video: its packets, and the frames that they decode to."""

import contextlib
import errno
import itertools
import operator
import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import IO, Any, NamedTuple

import av
from av.stream import Discard, Disposition
from av.video.frame import PictureType

from ladle._media.contents import Contents
from ladle._media.videos import containers
from ladle._media.videos.containers import FLV, MP4, MPEG_PS, MPEG_TS, BadVideo, damaged

MAX_PIXELS = 2**26  # of a frame: twice as many as 8K has

Packet = Any  # av.Packet, which is generic only in some releases

# These conceal damage, and mark the frame. Others raise an error, but only if asked to, which would
# make these refuse sound files for faults in their metadata.
_MARKING_CODECS = ("h264", "mpeg4", "mpeg1video", "mpeg2video")
# Their first packet may name the encoder, whose known bugs the decoder then imitates.
_PRIMED_CODECS = ("h264", "mpeg4")
# Side data that holds for all later packets too.
_LASTING_SIDE_DATA = ("palette", "new_extradata")
_IDR_SLICE, _PICTURE_PARAMETERS = 5, 8  # types of H.264's units
_UNIT_START = re.compile(rb"\0\0\x01(.)", re.DOTALL)
# The type and size of the SEI message for the display's orientation, after a header or a text.
_ORIENTATION_MESSAGE, _MESSAGE_BYTES = re.compile(rb"[\0\x01\x06]\x2f[\x03\x04]"), 4096
_has_buffer, _has_data = operator.attrgetter("buffer_ptr"), operator.attrgetter("size")
_ONE_THREAD = 1  # the loader has its own, and FFmpeg's would be missing in a forked child


class Keyframe(NamedTuple):
    packet: int  # its number, in the order of the file
    frame: int  # the first one that comes from this packet or a later one
    position: int  # in bytes
    time: int  # to seek to


class Video:
    def __init__(
        self, file: IO[bytes], local_path: str | None, stack: contextlib.ExitStack
    ) -> None:
        self._file, self._local_path = file, local_path
        self.format = containers.checked_format(file.read(containers.HEAD_BYTES))
        try:
            self._container = self._opened()
        except av.error.MemoryError:  # this is how FFmpeg refuses an absurd count in a header
            raise damaged("its header asks for more memory than FFmpeg can have") from None
        stack.callback(lambda: self._container.close())
        self._choose_stream()

    def _opened(self) -> av.container.InputContainer:
        options = {"protocol_whitelist": "file" if self._local_path else "none"}
        if self.format == MP4:
            # Its header says all that is needed. FFmpeg would decode some frames to learn more.
            options |= {"probesize": "32", "codec_whitelist": "none"}
        self._file.seek(0)
        return av.open(
            f"file:{self._local_path}" if self._local_path else self._file,
            "r",
            format=self.format,
            container_options=options,
            options={"max_pixels": str(MAX_PIXELS)},
            metadata_errors="replace",
        )

    def _choose_stream(self) -> None:
        streams = self._container.streams
        moving = [one for one in streams.video if not one.disposition & Disposition.attached_pic]
        if not moving:
            raise BadVideo("has no video stream. Leave it out.")
        self.stream, self._is_at_start = moving[0], True
        self._peeked, self._unread = list[Packet](), self._demuxed()
        for other in streams:
            if other is not self.stream:
                other.discard = Discard.all
        self.decoder = decoder = self.stream.codec_context
        if decoder is None:
            raise BadVideo("has a codec that PyAV cannot decode. Convert it to H.264.")
        if decoder.width * decoder.height > MAX_PIXELS:
            raise BadVideo(
                f"has frames of {decoder.width:,} x {decoder.height:,}, and the limit is "
                f"{MAX_PIXELS:,} pixels. Save it at a smaller size."
            )
        self.codec: str = decoder.codec.canonical_name
        decoder.thread_count = _ONE_THREAD
        options = {"max_pixels": str(MAX_PIXELS)}
        if self.codec == "h264":  # or it guesses how far frames are reordered, and may drop some
            options["strict"] = "strict"
        if self.codec not in _MARKING_CODECS:
            options["err_detect"] = "explode"
        decoder.options = dict(options)

    @contextlib.contextmanager
    def file(self) -> Iterator[IO[bytes]]:
        """Its position is put back, since FFmpeg may be reading from it too."""
        position = self._file.tell()
        try:
            yield self._file
        finally:
            self._file.seek(position)

    @property
    def can_skip(self) -> bool:
        """Whether the decoder can pass over a frame, having seen that no other depends on it."""
        if self.codec == "hevc":  # where that holds only within a temporal layer
            header = self.decoder.extradata or b""
            return len(header) > 22 and header[0] == 1 and header[21] >> 3 & 7 == 1
        return self.codec in _MARKING_CODECS

    @property
    def _has_plain_h264(self) -> bool:
        """Whether each packet is units of H.264, with four bytes for the length of each."""
        header = self.decoder.extradata or b""
        return self.codec == "h264" and len(header) > 4 and header[0] == 1 and header[4] & 3 == 3

    def may_start_turned(self) -> bool:
        """Whether the first packet may say how all frames are turned, in place of the container.

        FFmpeg then marks only the first frame.
        """
        first = next(self.first_packets(), None) if self.codec in ("h264", "hevc") else None
        return bool(first and _ORIENTATION_MESSAGE.search(memoryview(first), 0, _MESSAGE_BYTES))

    def _demuxed(self) -> Iterator[Packet]:
        # PyAV ends with packets that have no buffer, and may fail on those of streams found late.
        packets = itertools.takewhile(_has_buffer, self._container.demux(self.stream))
        return filter(_has_data, packets)

    def _rewind(self) -> None:
        """With the decoder as new. No seek is certain to reach the very first packet."""
        if not self._is_at_start:
            self._container.close()
            self._container = self._opened()
            self._choose_stream()

    def first_packets(self) -> Iterator[Packet]:
        """To look at. `packets` gives them again, without opening the file again."""
        self._rewind()
        yield from self._peeked
        for packet in self._unread:
            self._peeked.append(packet)
            yield packet

    def packets(self) -> Iterator[Packet]:
        """From the start."""
        self._rewind()
        self._is_at_start = False
        return itertools.chain(self._peeked, self._unread)

    def packets_from(self, key: Keyframe) -> Iterator[Packet]:
        """With the decoder ready for them."""
        if not key.packet:
            return self.packets()
        if (first := next(self.packets(), None)) is None:
            return iter(())
        # A seek would miss any new palette on the way, and any new header in FLV.
        if self.format != FLV and not first.has_sidedata("palette"):
            self._prime(first)
            found = next(packets := self._sought(key), None)
            if found and found.pos == key.position and not self._may_lack_parameters(found, first):
                return itertools.chain([found], packets)
        # A seek may also overshoot. Reading up to the keyframe still costs less than decoding.
        return self._from_first(self.packets(), lambda one: one.pos == key.position)

    def _sought(self, key: Keyframe) -> Iterator[Packet]:
        is_by_bytes = self.format == MPEG_TS
        target = key.position if is_by_bytes else key.time
        try:
            self._container.seek(target, stream=self.stream, unsupported_byte_offset=is_by_bytes)
            return self._from_first(self._demuxed(), lambda one: (one.pos or -1) >= key.position)
        except av.PermissionError:  # FFmpeg's -1, for a seek that it cannot do
            return iter(())

    def _may_lack_parameters(self, key: Packet, first: Packet) -> bool:
        """Where H.264 streams were joined, each IDR frame has its own. An open GOP need not."""
        if self.codec != "h264":
            return False
        if {_IDR_SLICE, _PICTURE_PARAMETERS} & _unit_types(key, self._has_plain_h264):
            return False
        return _PICTURE_PARAMETERS in _unit_types(first, self._has_plain_h264)

    def _from_first(
        self, packets: Iterator[Packet], is_first: Callable[[Packet], bool]
    ) -> Iterator[Packet]:
        """The decoder still learns the settings in those that are passed over."""
        lasting: dict[str, Any] = {}
        for number, packet in enumerate(packets):
            for kind in filter(packet.has_sidedata, _LASTING_SIDE_DATA):
                lasting[kind] = packet.get_sidedata(kind)
            if is_first(packet):
                for side_data in lasting.values():
                    packet.set_sidedata(side_data)
                self.decoder.flush_buffers()
                return itertools.chain([packet], packets)
            if packet.is_keyframe or not number:
                self._prime(packet)
        return iter(())

    def _prime(self, packet: Packet) -> None:
        if self.codec in _PRIMED_CODECS:
            self.decoder.skip_frame = "ALL"
            with contextlib.suppress(av.InvalidDataError):  # a recording may start anywhere
                self.decoder.decode(packet)
            self.decoder.skip_frame = "DEFAULT"

    def frames(
        self, packets: Iterable[Packet], first: int, needed: Container[int] | None = None
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """In the order in which they are shown, each after the number of its packet.

        `first` is the number of the first packet. Frames that are not `needed` may be left out.
        """
        decoder, hidden, early = self.decoder, set[int](), set[int]()
        start, is_skipping = _Start(), False
        numbered: Iterable[tuple[int, Packet]] = enumerate(packets, first)
        if needed is not None and self._has_plain_h264:  # which saves the calls
            numbered = [one for one in numbered if one[0] in needed or not _is_disposable(one[1])]
        for number, packet in itertools.chain(numbered, [(-1, None)]):
            if packet is not None:  # None makes the decoder give the frames that it holds
                if not start.is_past and start.is_before(packet):
                    early.add(number)
                if packet.is_discard:  # an edit list hides it, but other frames may depend on it
                    hidden.add(number)
                    packet = _without_flags(packet)
                packet.pts = number
                if needed is not None and is_skipping == (number in needed):
                    is_skipping = not is_skipping
                    decoder.skip_frame = "NONREF" if is_skipping else "DEFAULT"
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError as error:
                if is_system_error(error):
                    raise
                # Only a stream can be cut anywhere. Elsewhere, the first keyframe is what is bad.
                if number in early and (start.has_key or self.format in (MPEG_TS, MPEG_PS)):
                    continue
                raise damaged("a frame cannot be decoded") from None
            for frame in frames:
                source = frame.pts
                if source in early and (first or source in hidden):
                    continue
                if source is None or frame.is_corrupt:
                    raise damaged("a frame has errors")
                if source not in hidden:
                    yield source, frame


class _Start:
    """Finds the packets that precede the first keyframe, in the file or in time.

    They may depend on frames that the decoder has not seen, and then yield none.
    """

    def __init__(self) -> None:
        self.is_past, self.has_key = False, False
        self._time: int | None = None

    def is_before(self, packet: Packet) -> bool:
        if not self.has_key:
            self.has_key, self._time = packet.is_keyframe, packet.pts
            return not self.has_key
        self.is_past = self._time is None or packet.pts is None or packet.pts >= self._time
        return not self.is_past


def is_keyframe(frame: av.VideoFrame) -> bool:
    """Whether decoding can start with it. A packet may be flagged as such, and be none."""
    return frame.key_frame and frame.pict_type == PictureType.I


def _is_disposable(packet: Packet) -> bool:
    """Whether plain H.264 starts with a slice of a frame that no other refers to."""
    return len(data := memoryview(packet)) > 4 and data[4] == 1


def _unit_types(packet: Packet, is_plain: bool) -> set[int]:
    """Those of H.264. Unless it is plain, only of those near its start."""
    data = memoryview(packet)
    if not is_plain:
        return {head[0] & 0x1F for head in _UNIT_START.findall(data, 0, _MESSAGE_BYTES)}
    found, at = set(), 0
    while at + 4 < len(data):
        found.add(data[at + 4] & 0x1F)
        at += 4 + int.from_bytes(data[at : at + 4], "big")
    return found


def _without_flags(packet: Packet) -> Packet:
    # One that is made from bytes lacks the padding that decoders read past its end.
    copy: Packet = av.Packet(packet.size)
    copy.update(packet)
    for side_data in packet.iter_sidedata():
        copy.set_sidedata(side_data)
    return copy


def is_system_error(error: av.FFmpegError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.EIO, errno.ENOMEM)


def as_damage(error: av.FFmpegError) -> BadVideo:
    """It raises an error that is no fault of the file."""
    if is_system_error(error):
        raise error
    return damaged(f'FFmpeg says "{error.strerror}"')


@contextlib.contextmanager
def open_video(contents: Contents) -> Iterator[Video]:
    """It raises BadVideo for a fault of the file. Nothing stays open afterwards."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(contents.open())
        try:
            yield Video(file, contents.local_path, stack)
        except av.FFmpegError as error:
            # It says more than FFmpeg, if it finds the cause.
            file.seek(0)
            name = containers.checked_format(file.read(containers.HEAD_BYTES))
            containers.checked_structure(file, name)
            raise as_damage(error) from None
