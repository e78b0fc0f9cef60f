"""Turns a recording, or a part of one, into the user's rate and channels."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import soxr

from ladle._arrays import Array
from ladle._errors import RowError, argument, count_text
from ladle._media.audio.recording import Recording, check_size
from ladle._media.audio.sndfile import Decoder
from ladle._media.audio.tracks import AudioFile, Header, Unreadable
from ladle._media.codec import EncodedRow
from ladle._media.contents import unreadable

BAD_ROW = Unreadable, RowError, OSError
_FILTER_REACH = 128  # of soxr's filter to each side, in samples at the lower rate
_MAX_RATIO = 4096  # between the two rates
# What soxr.resample calls, after spending a twentieth of a short crop's time on its dtype. It is
# private, so a release may lack it.
_SOXR_CORE = getattr(getattr(soxr, "soxr_ext", None), "csoxr_divide_proc_float32", None)

T = TypeVar("T")


def row_error(row: EncodedRow, error: Exception) -> RowError:
    """For one of BAD_ROW. It raises an error of a store, which is no fault of the row."""
    if isinstance(error, OSError):
        if (path := row.contents.local_path) is None:
            raise error
        return unreadable(path, error)
    if isinstance(error, RowError):
        return type(error)(str(error))
    return RowError(f"{row.name} {error}" if isinstance(error, Unreadable) else str(error))


def opened(row: EncodedRow, stack: contextlib.ExitStack) -> Recording:
    """Its files stay open until the stack ends. That raises any error that a library has hidden."""
    contents = row.contents
    decoder = Decoder(AudioFile(stack.enter_context(contents.open()), contents.local_path))
    stack.callback(decoder.close)
    return Recording(decoder)


def with_recording(row: EncodedRow, use: Callable[[Recording], T]) -> T:
    """It raises RowError for a bad row."""
    try:
        with contextlib.ExitStack() as stack:
            return use(opened(row, stack))
    except BAD_ROW as error:
        raise row_error(row, error) from None


def header_of(row: EncodedRow) -> Header:
    return with_recording(row, lambda recording: recording.header)


def _resample(values: Array, stored_rate: int, rate: int) -> Array:
    if _SOXR_CORE is None:
        return np.ascontiguousarray(soxr.resample(values, stored_rate, rate))
    return np.asarray(_SOXR_CORE(stored_rate, rate, values, soxr.HQ))


class AudioCodec(NamedTuple):
    """Its fields are those of the result."""

    rate: int
    channels: int | None  # None if they are averaged
    resamples: bool
    first: str = ""  # the row that the others must be like, for messages

    def length_of(self, header: Header) -> int:
        """Rounded as soxr rounds it."""
        return int(header.length / (header.rate / self.rate) + 0.5)

    def check(self, header: Header) -> None:
        if header.rate != self.rate and not self.resamples:
            raise Unreadable(
                f"has a rate of {header.rate:,} Hz, but {self.first} has {self.rate:,} Hz. To "
                f"resample them all, pass {argument('rate', min(header.rate, self.rate))}."
            )
        if self.channels not in (None, header.channels):
            raise Unreadable(
                f"has {count_text(header.channels, 'channel')}, but {self.first} has "
                f"{self.channels}. To average each file's channels, pass {argument('mono', True)}."
            )
        if max(header.rate, self.rate) > _MAX_RATIO * min(header.rate, self.rate):
            raise Unreadable(
                f"has a rate of {header.rate:,} Hz, which is over {_MAX_RATIO:,} times from "
                f"{self.rate:,} Hz. If its header is damaged, replace it, or leave it out."
            )

    def decode(self, recording: Recording, first: int, end: int) -> Array:
        """The samples from `first` up to `end` of the whole result."""
        header = recording.header
        if header.rate == self.rate or first == end:
            values = self._mixed(recording.read(first, end))
        else:
            values = self._resampled(recording, first, end)
        return values if self.channels else values[:, 0]

    def _resampled(self, recording: Recording, first: int, end: int) -> Array:
        header = recording.header
        check_size((end - first) * (self.channels or 1))
        # The part begins where the samples of both rates coincide, so that it has the whole's grid.
        common = math.gcd(header.rate, self.rate)
        stored_step, step = header.rate // common, self.rate // common
        reach = _FILTER_REACH * max(header.rate, self.rate) // self.rate
        steps = max(first * stored_step // step - reach, 0) // stored_step
        stored_end = min(end * stored_step // step + reach, header.length)
        stored = self._mixed(recording.read(steps * stored_step, stored_end))
        values = _resample(stored, header.rate, self.rate)[first - steps * step :]
        if (missing := end - first - len(values)) > 0:  # a half sample may be rounded either way
            values = np.pad(values, [(0, missing), (0, 0)])
        return values[: end - first]

    def _mixed(self, values: Array) -> Array:
        """NumPy's mean along so short an axis takes almost as long as decoding."""
        if self.channels or values.shape[1] == 1:
            return values
        total: Array = values[:, 0] + values[:, 1]
        for channel in range(2, values.shape[1]):
            total += values[:, channel]
        total /= values.shape[1]
        return total[:, None]
