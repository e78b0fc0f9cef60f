import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from recordings import encoded, from_soundfile, put, sound

import ladle

FILES = {
    "no/1.flac": encoded(sound(9000, 2), 44100),
    "no/2.mp3": encoded(sound(9000), 16000, "MP3"),
    "yes/3.wav": encoded(np.zeros(800), 8000, "WAV"),
}


def test_a_folder_of_recordings_is_inspected_timed_and_saved(cli, tmp_path):
    put(tmp_path / "clips", FILES | {"no/cover.jpg": b"not looked at"})
    report = json.loads(cli("inspect", "clips", "--json"))
    assert report["classes"] == {"no": 2, "yes": 1}
    kinds = {"44100 Hz stereo", "16000 Hz mono", "8000 Hz mono"}
    assert set(report["fields"]["audio"]["details"]) == kinds
    assert "as mono at 8,000 Hz" in cli("bench", "clips", "--rate", 8000, "--seconds", 0.01)
    cli("save", "clips", "-o", "saved", "--rate", 8000)
    assert ladle.open("saved")["audio_length"].tolist() == [1633, 4500, 800]


def test_save_resamples_only_if_asked(cli, tmp_path):
    put(tmp_path / "clips", FILES)
    assert "pass --rate 16000" in cli("save", "clips", "-o", "saved", code=1)
    put(tmp_path / "alike", {"a.flac": (data := encoded(sound(9000), 44100))})
    cli("save", "alike", "-o", "saved")
    saved = ladle.open("saved")
    assert saved.fields["audio"].rate == 44100
    np.testing.assert_array_equal(saved[0]["audio"], from_soundfile(data, mono=True))


def test_check_lists_each_damaged_recording(cli, tmp_path):
    bad = {"no/0.wav": b"RIFF", "yes/4.flac": FILES["no/1.flac"][:5000]}
    put(tmp_path / "clips", FILES | bad)
    said = cli("check", "clips", code=1)
    assert "0.wav" in said
    assert "4.flac is damaged" in said
    assert "8000 Hz mono, silent" in said
    assert "Decoded 5 recordings: 2 bad" in said
    rows = [{"bytes": data, "path": name} for name, data in (bad | FILES).items()]
    pq.write_table(pa.table({"audio": rows}), "hub.parquet")
    assert "row 1 of field 'audio/bytes', is damaged" in cli("check", "hub.parquet", code=1)


def test_preview_draws_waveforms(cli, tmp_path):
    def ink(values):
        put(tmp_path / "clips", {"a.wav": encoded(values, 16000, "WAV")})
        cli("preview", "clips")
        with Image.open("preview.png") as sheet:
            return np.count_nonzero(np.asarray(sheet.convert("L"))[:140] < 100)

    assert ink(np.sin(np.arange(16000)) * 0.9) > ink(np.zeros(16000)) + 30_000


def test_preview_names_and_leaves_out_null_and_damaged_rows(cli):
    rows = [None, {"bytes": b"RIFF"}, {"bytes": FILES["no/1.flac"]}]
    pq.write_table(pa.table({"audio": rows}), "hub.parquet")
    said = cli("preview", "hub.parquet")
    assert said.count("Not drawn") == 2
    assert "row 0 of field 'audio/bytes', holds a null" in said
    with Image.open("preview.png") as sheet:
        assert np.count_nonzero(np.asarray(sheet.convert("L"))[:140] == 235) > 20_000


def test_preview_draws_saved_recordings_as_it_does_their_files(cli, tmp_path):
    (path,) = put(tmp_path, {"a.wav": encoded(sound(4000, 2) * 4, 16000, "WAV")})
    ladle.open_audio([path], mono=False).save("saved")
    cli("preview", path, "-o", "file.png")
    cli("preview", "saved", "-o", "saved.png")
    assert (tmp_path / "saved.png").read_bytes() == (tmp_path / "file.png").read_bytes()
