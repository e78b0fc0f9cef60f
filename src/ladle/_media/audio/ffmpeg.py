"""AAC, and whatever else libsndfile cannot decode in MP4, WebM and Ogg files, by PyAV."""

import collections
import contextlib
import errno
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Array
from ladle._errors import needs_extra
from ladle._media.audio.tracks import AudioFile, Header, Track, Unreadable, damaged
from ladle._media.videos import containers

_EDGE_PACKETS = 4  # at each end of an AAC stream, of which the container may drop some samples


def tracks(file: AudioFile, container_format: str) -> list[Track]:
    """The container's own duration is rounded, or a guess, and may count the encoder's padding."""
    if container_format == containers.MATROSKA:
        _check_matroska(file)
    length, frames_seen, last = 0, 0, None
    with _opened(file, container_format) as (container, stream):
        has_equal_packets = stream.codec_context.name == "aac"
        for packet, is_near_end in _with_lookahead(container.demux(stream)):
            is_inner = frames_seen >= _EDGE_PACKETS and not (is_near_end or packet.is_discard)
            if has_equal_packets and is_inner and last is not None:
                length += last.samples
                continue
            for last in packet.decode():
                length, frames_seen = length + last.samples, frames_seen + 1
    if last is None:
        raise damaged("its audio has no samples")
    header = Header(length, last.sample_rate, len(last.layout.channels))
    return [_AvTrack(file, container_format, header)]


def _check_matroska(file: AudioFile) -> None:
    """FFmpeg would leave out what it cannot parse, and raise no error."""
    try:
        containers.checked_structure(file.stream, containers.MATROSKA)
    except containers.CutShort:
        file.is_cut_short = True
    except containers.BadVideo as error:
        raise Unreadable(str(error)) from None


def _with_lookahead(packets: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    waiting: collections.deque[Any] = collections.deque()
    for packet in packets:
        waiting.append(packet)
        if len(waiting) > _EDGE_PACKETS:
            yield waiting.popleft(), False
    yield from ((packet, True) for packet in waiting)


class _AvTrack(NamedTuple):
    file: AudioFile
    container_format: str
    header: Header

    def read(self, first: int, out: Array) -> int:
        """Always from the start, since AAC's synthetic noise depends on all that came before."""
        at, end = 0, first + len(out)
        with _opened(self.file, self.container_format) as (container, stream):
            for frame in container.decode(stream):
                if (frame.sample_rate, len(frame.layout.channels)) != self.header[1:]:
                    raise Unreadable("changes its rate or its channels midway. Convert it to FLAC.")
                low, high = max(at, first), min(at + frame.samples, end)
                if low < high:
                    out[low - first : high - first] = _samples(frame)[low - at : high - at]
                at += frame.samples
                if at >= end and end < self.header.length:
                    break
        if at > self.header.length:
            raise damaged("its packets differ in length")
        return max(min(at, end) - first, 0)


def _samples(frame: Any) -> Array:
    """As (samples, channels), from -1 to 1."""
    values: Array = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype.kind == "f":
        return values
    half = np.float32(2 ** (8 * values.itemsize - 1))
    return np.asarray(values / half - (values.dtype.kind == "u"))


@contextlib.contextmanager
def _opened(file: AudioFile, container_format: str) -> Iterator[tuple[Any, Any]]:
    """The format is given, so that FFmpeg never takes the file for a playlist of others."""
    with needs_extra("video", "Reading AAC, M4A or WebM audio"):
        import av

    file.stream.seek(0)
    try:
        with av.open(file.stream, "r", container_format, metadata_errors="ignore") as container:
            streams = container.streams.audio
            if not streams or streams[0].codec_context is None:
                raise Unreadable("has no audio that FFmpeg can decode. Leave it out.")
            streams[0].codec_context.thread_count = 1  # FFmpeg's threads do not survive a fork
            yield container, streams[0]
    except (av.FFmpegError, OSError) as error:
        # The stream's own errors are the storage's, but for a seek to an impossible place.
        if not isinstance(error, av.FFmpegError) and error.errno != errno.EINVAL:
            raise
        raise damaged(error.strerror or str(error)) from None
