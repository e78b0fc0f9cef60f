"""Decodes with libsndfile: a whole file, or a section of one under a corrected header.

It calls the library that soundfile has loaded. soundfile's own class holds the GIL for a tenth of a
short crop's time, opens one file at a time, and ends each read with a seek.
"""

import os
from typing import Any, NamedTuple

import numpy as np
import soundfile

from ladle._arrays import Array
from ladle._media.audio.tracks import AudioFile, Header, Unreadable, damaged

try:  # these names are private
    ffi, library = soundfile._ffi, soundfile._snd
except AttributeError:
    raise ImportError(
        f"ladle cannot read audio with soundfile {soundfile.__version__}. Upgrade ladle, or run "
        'pip install "soundfile<0.15".'
    ) from None

# From sndfile.h.
_READ, _CONTAINER_MASK, _ENCODING_MASK = 0x10, 0x0FFF0000, 0xFFFF
_AIFF, _RAW, _W64, _CAF = 0x020000, 0x040000, 0x0B0000, 0x180000
_MPEG = 0x80, 0x81, 0x82
_UNRECOGNISED, _UNIMPLEMENTED = (0, 1), (4, 18)  # error codes

_UNKNOWN_LENGTH = 2**62  # libsndfile gives the largest int64
ANYWHERE, NOWHERE = range(_UNKNOWN_LENGTH), range(0)
_SKIPPED_AT_ONCE = 2**16  # values
_LARGEST_HEADER = 2**13  # of a file that is truly empty
_INFO, _FLOATS = ffi.typeof("SF_INFO *"), ffi.typeof("float[]")
_OPEN_WIDE = getattr(library, "sf_wchar_open", None)  # where paths are not bytes


class Section(NamedTuple):
    """What libsndfile is shown as a file: `head`, the bytes from `start` to `end`, then zeros."""

    start: int
    end: int
    head: bytes = b""
    zeros: int = 0


class _SectionStream:
    """It keeps any error, since one that a callback raises is only printed."""

    def __init__(self, file: AudioFile, section: Section) -> None:
        self._file, self._section, self.at = file, section, 0
        self._stored_end = len(section.head) + section.end - section.start
        self.size = self._stored_end + section.zeros
        self.failure: BaseException | None = None

    def seek(self, offset: int, whence: int) -> int:
        if 0 <= (at := offset + (0, self.at, self.size)[whence]) < 2**63:  # as a file refuses
            self.at = at
        return self.at

    def read(self, target: Any, count: int) -> int:
        (start, _, head, _), at = self._section, self.at
        end = max(min(at + count, self.size), at)
        first, last = max(at, len(head)), min(end, self._stored_end)
        data = head[at:end]
        try:
            if first < last:
                data += self._file.read(start + first - len(head), last - first)
        except BaseException as error:
            self.failure = error
            return 0
        ffi.memmove(target, data.ljust(end - at, b"\0"), end - at)
        self.at = end
        return end - at


_CALLBACKS = {
    "get_filelen": ffi.callback("sf_vio_get_filelen", lambda own: ffi.from_handle(own).size),
    "tell": ffi.callback("sf_vio_tell", lambda own: ffi.from_handle(own).at),
    "seek": ffi.callback("sf_vio_seek", lambda to, how, own: ffi.from_handle(own).seek(to, how)),
    "read": ffi.callback("sf_vio_read", lambda to, n, own: ffi.from_handle(own).read(to, n)),
}
_VIRTUAL_IO = ffi.new("SF_VIRTUAL_IO *", _CALLBACKS)


class Decoder:
    """Keeps the last section open, so that its header and its samples take one opening."""

    def __init__(self, file: AudioFile) -> None:
        self.file = file
        self._sound: Any = None
        self._info: Any = None
        self._section: Section | None = None
        self._stream: Any = None  # a handle to a _SectionStream

    def close(self) -> None:
        if self._sound:
            library.sf_close(self._sound)
        stream, self._sound, self._stream = self._stream, None, None
        if stream and (failure := ffi.from_handle(stream).failure):
            raise failure

    def _open(self, section: Section | None) -> None:
        if self._sound and section == self._section:
            return
        self.close()
        self._section, self._info, path = section, ffi.new(_INFO), self.file.local_path
        if section or not path:
            stream = _SectionStream(self.file, section or Section(0, self.file.size))
            self._stream = ffi.new_handle(stream)
            self._sound = library.sf_open_virtual(_VIRTUAL_IO, _READ, self._info, self._stream)
        elif _OPEN_WIDE:
            self._sound = _OPEN_WIDE(path, _READ, self._info)
        else:
            self._sound = library.sf_open(os.fsencode(path), _READ, self._info)
        if not self._sound:
            raise _refusal(library.sf_error(ffi.NULL))
        if self._info.format & _CONTAINER_MASK == _RAW:  # a guess from the file's suffix
            raise _refusal(_UNRECOGNISED[0])

    def track(self, section: Section | None = None) -> "SoundTrack":
        """For a format whose header libsndfile can be trusted with. None is the whole file."""
        self._open(section)
        info = self._info
        length, can_seek, encoding = info.frames, info.seekable, info.format & _ENCODING_MASK
        if length >= _UNKNOWN_LENGTH or encoding in _MPEG:  # whose length is a guess
            length, can_seek = self._skip(_UNKNOWN_LENGTH), False
            self.close()
        is_large = self.file.size > _LARGEST_HEADER
        if not length and is_large and info.format & _CONTAINER_MASK in (_AIFF, _W64, _CAF):
            raise damaged(f"its header says that it is empty, but it has {self.file.size:,} bytes")
        header = Header(length, info.samplerate, info.channels)
        return SoundTrack(self, section, header, ANYWHERE if can_seek else NOWHERE)

    def read(self, section: Section | None, seek_to: int, skipped: int, out: Array) -> int:
        self._open(section)
        if self._info.channels != out.shape[1]:
            raise damaged("its number of channels changes")
        if seek_to and library.sf_seek(self._sound, seek_to, os.SEEK_SET) != seek_to:
            raise damaged(f"its sample {seek_to:,} cannot be found")
        if skipped:
            self._skip(skipped)
        count = self._read_into(out)
        self.close()
        return count

    def _read_into(self, out: Array) -> int:
        count: int = library.sf_readf_float(self._sound, ffi.from_buffer(_FLOATS, out), len(out))
        if code := library.sf_error(self._sound):
            raise damaged(_cause(code))
        return count

    def _skip(self, count: int) -> int:
        """Returns how many samples there were."""
        channels, done = self._info.channels, 0
        scratch = np.empty((_SKIPPED_AT_ONCE // channels, channels), np.float32)
        while done < count and (more := self._read_into(scratch[: count - done])):
            done += more
        return done


class SoundTrack(NamedTuple):
    decoder: Decoder
    section: Section | None
    header: Header
    seekable: range = ANYWHERE  # the samples from which it decodes as it would from its start
    lead: int = 0  # samples to decode before the first one wanted

    def read(self, first: int, out: Array) -> int:
        seek_to = min(first - self.lead, self.seekable.stop - 1)
        if seek_to < self.seekable.start:
            seek_to = 0
        return self.decoder.read(self.section, seek_to, first - seek_to, out)


def _cause(code: int) -> str:
    text: str = ffi.string(library.sf_error_number(code)).decode(errors="replace")
    return text.removeprefix("Error : ").rstrip(". ")


def _refusal(code: int) -> Unreadable:
    """All threads share that code, so another's success may have made it 0."""
    if code in _UNRECOGNISED:
        return Unreadable("is not audio, or its header is damaged. Replace it, or leave it out.")
    if code in _UNIMPLEMENTED:
        return Unreadable("has an encoding that libsndfile cannot decode. Convert it to FLAC.")
    return damaged(_cause(code))
