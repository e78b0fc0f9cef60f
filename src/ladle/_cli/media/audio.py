"""What the commands do for audio."""

import argparse
from typing import TYPE_CHECKING

import numpy as np

from ladle._arrays import Array
from ladle._cli.media.handler import Handler, Kind, Timed
from ladle._dataset.dataset import Dataset
from ladle._media.audio import signatures
from ladle._media.audio.tracks import Unreadable
from ladle._media.codec import Codec, EncodedRow
from ladle._media_folders.audio import audio_medium, open_audio
from ladle._media_folders.finding import Medium

if TYPE_CHECKING:
    from ladle._media.audio.recording import Recording

_USUAL_RATE = 16000
_HEIGHT, _WIDTH = 96, 400  # of a waveform
_PAPER, _INK = 235, 60


class AudioHandler(Handler):
    field, noun = "audio", "recording"
    usual_suffixes = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac")
    batch_size, previewed_rows, picture_size = 16, 16, (1, 4)

    def __init__(self, flags: argparse.Namespace, name: str) -> None:
        super().__init__(flags, name)
        self._rate: int | None = flags.rate
        if flags.rate is None and flags.command != "save":  # which must lose nothing unasked
            self._rate = _USUAL_RATE

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--rate",
            type=int,
            metavar="HZ",
            help=f"to resample audio to ({_USUAL_RATE}, but save keeps the files' own)",
        )

    def is_asked_for(self) -> bool:
        return self.flags.rate is not None

    def medium(self) -> Medium:
        return audio_medium()

    def is_encoded(self, data: bytes) -> bool:
        return signatures.format_of(data[: signatures.HEAD_BYTES]) is not None

    def open_files(self, paths: str | list[str], split: str | None) -> Dataset:
        return open_audio(paths, self._rate, split=split)

    def decode_field(self, dataset: Dataset) -> Dataset:
        return dataset.decode_audio(self.name, self._rate)

    def idle_codec(self) -> Codec:
        idle = super().idle_codec()
        idle.whole_below = 0  # so that `inspect` reads only headers
        return idle

    def probe(self, row: EncodedRow) -> Kind:
        from ladle._media.audio.codec import header_of  # imports soundfile

        return Kind("float32", (None,), header_of(row).kind_text)

    def examine(self, row: EncodedRow) -> Kind:
        from ladle._media.audio.codec import with_recording  # imports soundfile

        return with_recording(row, _examined)

    def timed(self, names: list[str]) -> Timed:
        return Timed([], [f"audio: whole recordings, as mono at {self._rate:,} Hz"])

    def picture(self, value: Array) -> Array:
        """The lowest and highest sample of each column, from -1 to 1."""
        value = value.mean(axis=1) if value.ndim > 1 else value
        value = np.nan_to_num(value).clip(-1, 1) if len(value) else np.zeros(1)
        starts = np.arange(_WIDTH) * len(value) // _WIDTH
        top, bottom = (
            ((1 - extreme.reduceat(value, starts)) / 2 * (_HEIGHT - 1)).round()
            for extreme in (np.maximum, np.minimum)
        )
        lines = np.arange(_HEIGHT)[:, None]
        return np.where((top <= lines) & (lines <= bottom), _INK, _PAPER).astype(np.uint8)


def _examined(recording: "Recording") -> Kind:
    header = recording.header
    values, detail = recording.read(0, header.length), header.kind_text
    if recording.is_cut_short:
        raise Unreadable(
            f"is cut short, so a loader gets only its first {header.length / header.rate:,.2f} "
            "seconds. Copy it again, or leave it out."
        )
    if not values.size:
        detail += ", empty"
    elif not np.isfinite(values).all():
        detail += ", with NaN or infinity"
    elif not values.any():
        detail += ", silent"
    return Kind("float32", (None,), detail)
