import io
import runpy
import struct
from operator import methodcaller

import numpy as np
import pytest
import soundfile
from recordings import by_ffmpeg, encoded, from_ffmpeg, from_soundfile, put, sound

import ladle
from ladle._cli import main
from ladle._media.audio import ffmpeg, sndfile
from ladle._media.audio import wav as wav_format
from ladle._media.audio.codec import with_recording
from ladle._media.audio.tracks import AudioFile
from ladle._media.codec import EncodedRow
from ladle.transforms import RandomCrop

STEREO, MONO = sound(30_000, 2), sound(21_000, seed=1)
ID3 = b"ID3\4\0\0\0\0\1\0" + b"TIT2\0\0\0\x76\0\0\0" + b"\xff\xfb\x90" * 39
ID3V1 = b"TAG" + bytes(125)


def assert_gives(tmp_path, data, expected, tolerance=0, crop_tolerance=1e-6):
    """From a file and from bytes: whole, by its length alone, and in crops."""
    (path,) = put(tmp_path, {"recording": data})
    in_memory = ladle.open({"audio": np.array([data], object)}).decode_audio("audio", mono=False)
    for ds in ladle.open_audio([path], mono=False), in_memory:
        assert ds["audio_length"].tolist() == [len(expected)]
        whole = ds[0]["audio"]
        assert whole.dtype == np.float32
        np.testing.assert_allclose(whole, expected, rtol=0, atol=tolerance)
    crop = RandomCrop((900,), channels_last=True)
    ours, theirs = (
        ladle.Loader(one.select([0] * 6), 6, transform=crop, workers=0)[0]["audio"]
        for one in (ds, ladle.open({"audio": whole[None]}))
    )
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=crop_tolerance)


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [
        *(("WAV", one) for one in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        *(("WAV", one) for one in ("ULAW", "IMA_ADPCM", "GSM610")),
        *(("FLAC", one) for one in ("PCM_S8", "PCM_16", "PCM_24")),
        *((one, None) for one in ("WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST")),
        ("OGG", "VORBIS"),
        ("OGG", "OPUS"),
        ("MP3", None),
    ],
)
def test_each_format_gives_soundfiles_values(tmp_path, kind, subtype, capfd):
    data = encoded(MONO if subtype == "GSM610" else STEREO, 16000, kind, subtype)
    assert_gives(tmp_path, data, from_soundfile(data), 1e-6 * (kind == "MP3"))
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("kind", "codec"),
    [("ipod", "aac"), ("adts", "aac"), ("ipod", "alac"), ("webm", "libopus"), ("ogg", "flac")],
)
def test_aac_and_its_containers_give_pyavs_values(tmp_path, kind, codec):
    data = by_ffmpeg(STEREO, 48000, kind, codec)
    assert_gives(tmp_path, data, from_ffmpeg(data), crop_tolerance=0)


@pytest.mark.parametrize(
    ("subtype", "rate", "tolerance"),
    [("VORBIS", 8000, 0), ("OPUS", 48000, 0), ("OPUS", 8000, 1e-2)],
)
def test_an_ogg_is_cropped_right_up_to_its_end(monkeypatch, subtype, rate, tolerance):
    monkeypatch.setattr("ladle._media.audio.ogg._OPUS_EXACT_SECONDS", 0)
    data = encoded(sound(rate * 4 + 5012, seed=37012) * 3, rate, "OGG", subtype)
    expected, row = from_soundfile(data), EncodedRow(data, 0, 0, str, None)
    for first in *range(0, len(expected) - 300, rate), len(expected) - 300:
        values = with_recording(row, methodcaller("read", first, first + 300))
        np.testing.assert_allclose(values, expected[first:][:300], rtol=0, atol=tolerance)


def with_sizes(wav, riff, data):
    at = wav.index(b"data") + 4
    return wav[:4] + struct.pack("<I", riff) + wav[8:at] + struct.pack("<I", data) + wav[at + 4 :]


@pytest.mark.parametrize(
    "sizes", [(0, 0), (36, 0), (2**32 - 1, 2**32 - 1), (2**31 - 1, 2**31 - 45), (4036, 4000)]
)
@pytest.mark.parametrize("silence", [0, 5000])
def test_a_wav_with_wrong_sizes_is_read_whole(tmp_path, sizes, silence):
    wav = encoded(np.pad(STEREO, [(silence, 0), (0, 0)]), 8000, "WAV")
    assert_gives(tmp_path, with_sizes(wav, *sizes), from_soundfile(wav))


@pytest.mark.parametrize(
    "trailer",
    [b"LIST\4\0\0\0INFO", b"abcd\xc8\0\0\0" + b"." * 200, ID3, ID3V1, b"\0", b"\xff\n", bytes(999)],
    ids=len,
)
def test_what_follows_a_wavs_samples_is_not_read_as_samples(tmp_path, trailer):
    wav = encoded(MONO, 8000, "WAV")
    assert_gives(tmp_path, wav + trailer, from_soundfile(wav))


@pytest.mark.parametrize(
    ("kind", "codec", "options"),
    [
        ("wav", "pcm_s24le", {}),
        ("wav", "pcm_s16le", {"rf64": "always"}),
        ("flac", "flac", {}),
        ("au", "pcm_s16be", {}),
        ("aiff", "pcm_s16be", {}),
        ("w64", "pcm_s16le", {}),
    ],
)
def test_a_file_that_was_written_to_a_pipe_is_read_whole(tmp_path, kind, codec, options):
    expected = from_soundfile(by_ffmpeg(STEREO, 22050, kind, codec))
    assert_gives(tmp_path, by_ffmpeg(STEREO, 22050, kind, codec, piped=True, **options), expected)


def with_total(flac, total):
    return flac[:22] + struct.pack(">I", total) + flac[26:]


@pytest.mark.parametrize("total", [0, 4096, 10_000, 10**9])
@pytest.mark.parametrize("samples", [1000, 30_000])
def test_a_flac_with_a_wrong_total_is_read_whole(tmp_path, total, samples):
    flac = encoded(STEREO[:samples], 8000)
    assert_gives(tmp_path, with_total(flac, total), from_soundfile(flac))


@pytest.mark.parametrize("kind", ["FLAC", "MP3"])
@pytest.mark.parametrize("trailer", [ID3V1, b"APETAGEX" + bytes(70_000)], ids=["ID3", "APE"])
def test_tags_are_passed_over(tmp_path, kind, trailer, capfd):
    data = encoded(STEREO, 44100, kind)
    assert_gives(tmp_path, ID3 + data + trailer, from_soundfile(data), 1e-6)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_a_variable_rate_mp3_with_no_summary_is_read_whole(tmp_path, rate, capfd):
    data = by_ffmpeg(sound(60_000), rate, "mp3", "libmp3lame", quality=5, write_xing="0")
    expected = from_ffmpeg(data)
    assert len(from_soundfile(data)) < len(expected) - 5000
    assert_gives(tmp_path, data, expected, 1e-5)
    assert not capfd.readouterr().err


def test_an_mp3_whose_summary_is_wrong_gives_the_frames_that_it_has(tmp_path):
    data = encoded(STEREO, 44100, "MP3")
    at, expected = data.index(b"Xing") + 8, from_soundfile(data)
    too_few = data[:at] + struct.pack(">I", 5) + data[at + 4 :]
    assert_gives(tmp_path, too_few, expected, 1e-6)
    cut = ladle.open_audio(put(tmp_path, {"cut.mp3": data[: len(data) // 2]}), mono=False)[0]
    assert 9000 < cut["audio_length"] < 20_000
    np.testing.assert_allclose(cut["audio"], expected[: cut["audio_length"]], atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "subtype"), [("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None), ("FLAC", None)]
)
def test_joined_files_are_read_one_after_another(tmp_path, kind, subtype):
    one, other = (encoded(values, 48000, kind, subtype) for values in (MONO, MONO[:7000]))
    expected = np.concatenate([from_soundfile(data) for data in (one, one, other)])
    assert_gives(tmp_path, one + one + other, expected, 1e-6)


def test_large_files_are_measured_without_a_search(tmp_path, monkeypatch):
    monkeypatch.setattr("ladle._media.audio.mp3._COUNTED_BYTES", 0)
    monkeypatch.setattr("ladle._media.audio.ogg._SEARCHED_BYTES", 0)
    monkeypatch.setattr("ladle._media.audio.ogg._LARGEST_PAGE", 5000)
    for kind in "OGG", "MP3":
        data = encoded(sound(120_000, 2), 44100, kind, compression_level=0)
        expected = from_soundfile(data)
        assert_gives(tmp_path, data + data, np.concatenate([expected, expected]), 1e-6)
        with monkeypatch.context() as patch:
            patch.delattr("ladle._media.audio.mp3._count")
            patch.delattr("ladle._media.audio.tracks.AudioFile.offsets_of")
            assert_gives(tmp_path, data, expected, 1e-6)


def overwritten(data):
    return data[: len(data) // 2] + bytes(900) + data[len(data) // 2 + 900 :]


FLAC, OGG = encoded(STEREO, 16000), encoded(sound(99_000), 16000, "OGG")
BAD = {
    "empty": (b"", "is empty"),
    "text": (b"no audio here, only words" * 9, "is not audio"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    "WAV header": (encoded(MONO, 8000, "WAV")[:30], "damaged"),
    "FLAC header": (FLAC[:30], "damaged"),
    "FLAC with no frames": (FLAC[:86], "damaged"),
    "cut FLAC": (FLAC[: len(FLAC) // 2], "damaged"),
    "FLAC": (overwritten(FLAC), "damaged"),
    "one bit of FLAC": (FLAC[:9000] + bytes([FLAC[9000] ^ 1]) + FLAC[9001:], "damaged"),
    "Ogg": (overwritten(OGG), "damaged"),
    "MP3": (overwritten(encoded(STEREO, 16000, "MP3")), "damaged"),
    "M4A": (by_ffmpeg(MONO, 16000, "ipod", "aac")[:2000], "damaged"),
    "two rates": (OGG + encoded(MONO, 8000, "OGG"), "16000 Hz mono and another 8000 Hz"),
    "1 Hz": (encoded(MONO, 1, "WAV"), "rate of 1 Hz"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named(tmp_path, name):
    data, cause = BAD[name]
    ds = ladle.open_audio(put(tmp_path, {"bad.wav": data, "good.flac": FLAC}), 16000)
    with pytest.raises(ladle.DataError, match=rf"bad\.wav .*{cause}"):
        ds[:]
    assert ds[1]["audio_length"] == len(STEREO)


def test_a_webm_with_a_bad_cluster_is_refused_and_a_short_one_is_listed(tmp_path, capsys):
    data = by_ffmpeg(STEREO, 48000, "webm", "libopus", cluster_time_limit="100")
    at = data.index(b"\x1fC\xb6u", len(data) // 2)
    bad, short = put(tmp_path, {"a.weba": data[:at] + b"\0" + data[at + 1 :], "b.weba": data[:at]})
    with pytest.raises(ladle.DataError, match=r"a\.weba is damaged"):
        ladle.open_audio([bad])
    assert_gives(tmp_path, data[:at], from_ffmpeg(data[:at]))
    assert main(["check", str(short), "--rate", "48000"]) == 1
    assert "b.weba is cut short" in capsys.readouterr().out


def test_resampling_needs_no_private_name_of_soxr(tmp_path, monkeypatch):
    monkeypatch.setattr("ladle._media.audio.codec._SOXR_CORE", None)
    paths = put(tmp_path, {"a.flac": (data := encoded(STEREO, 44100))})
    for mono in False, True:
        values = ladle.open_audio(paths, 16000, mono=mono)[0]["audio"]
        np.testing.assert_allclose(values, from_soundfile(data, 16000, mono), rtol=0, atol=1e-6)


def test_a_soundfile_without_its_private_names_is_refused(monkeypatch):
    monkeypatch.delattr(soundfile, "_snd")
    with pytest.raises(ImportError, match='pip install "soundfile<'):
        runpy.run_path(sndfile.__file__)


def test_a_suffix_does_not_make_other_bytes_audio(tmp_path):
    with pytest.raises(ladle.DataError, match=r"words\.au is not audio"):
        ladle.open_audio(put(tmp_path, {"words.au": BAD["text"][0]}))


def test_a_recording_over_the_limit_is_refused_but_can_be_cropped(tmp_path, monkeypatch):
    monkeypatch.setattr("ladle._media.audio.recording.MAX_VALUES", 50_000)
    paths = put(tmp_path, {"long.flac": FLAC, "short.flac": encoded(MONO, 8000)})
    ds = ladle.open_audio(paths, 32000)
    for row, message in enumerate([r"long\.flac .* 60,000 values", r"short\.flac .* 84,000"]):
        with pytest.raises(ladle.DataError, match=message):
            ds[row]
    assert ladle.Loader(ds, 2, transform=RandomCrop((500,)))[0]["audio"].shape == (2, 500)


def test_an_empty_recording_has_no_samples(tmp_path):
    files = {"a.wav": encoded(MONO[:0], 8000, "WAV"), "b.wav": encoded(MONO[:1], 48000, "WAV")}
    ds = ladle.open_audio(put(tmp_path, files), 16000)
    assert ds[:]["audio"].shape == (2, 0)
    assert ds["audio_length"].tolist() == [0, 0]


def test_a_big_endian_wav_is_corrected_in_its_own_byte_order(tmp_path):
    wav = encoded(MONO, 8000, "WAV", endian="BIG")
    assert_gives(tmp_path, with_sizes(wav, 0, 0), from_soundfile(wav))


def test_samples_beyond_4_gib_get_an_rf64_header():
    description = encoded(MONO, 8000, "WAV")[12:36]
    header = wav_format._header("<", description, 2**33)

    class Huge(io.BytesIO):
        def seek(self, offset, whence=0):
            return super().seek(len(header) + 2**33 if whence == 2 else offset, whence % 2)

    assert soundfile.info(Huge(header)).frames == 2**32


def test_a_failure_of_the_storage_is_not_taken_for_damage():
    class Failing(io.BytesIO):
        def read(self, size=-1):
            raise ConnectionError("the store is gone")

    stream = Failing(by_ffmpeg(MONO, 16000, "mp4", "aac"))
    with pytest.raises(ConnectionError, match="the store is gone"):
        ffmpeg.tracks(AudioFile(stream, None), "mp4")
