import json
import os
import pickle
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import write_tar
from recordings import by_ffmpeg, encoded, from_soundfile, put, sound

import ladle
from ladle._media.audio import headers, recording
from ladle._storage.local import LocalReader
from ladle.batches import Budget
from ladle.transforms import Normalize, RandomCrop

RATES = 8000, 16000, 22050, 44100, 48000
FILES = {
    f"{('no', 'yes')[n // 6]}/{n}.{kind.lower()}": encoded(
        sound(700 + 1777 * (n * 5 % 12), 1 + n % 2, n), RATES[n % 5], kind
    )
    for n, kind in enumerate(["FLAC", "WAV", "FLAC"] * 4)
}
EXPECTED = [from_soundfile(data, 16000, mono=True) for data in FILES.values()]
LENGTHS = list(map(len, EXPECTED))


@pytest.fixture
def folder(tmp_path):
    put(tmp_path / "clips", FILES)
    return tmp_path / "clips"


def as_arrays(rows):
    offsets = np.cumsum([0, *map(len, rows)])
    return ladle.open({"audio": np.concatenate(rows)}, offsets=offsets, pad_value=0)


def assert_rows(batch, index, name="audio"):
    assert batch[f"{name}_length"].tolist() == [LENGTHS[n] for n in index]
    assert batch[name].shape[1] == max(LENGTHS[n] for n in index)
    for row, number in zip(batch[name], index, strict=True):
        np.testing.assert_array_equal(row[: LENGTHS[number]], EXPECTED[number])
        assert not row[LENGTHS[number] :].any()


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


@pytest.mark.parametrize("options", [{}, {"executor": "process"}, {"shuffle": "block"}])
def test_a_folder_gives_resampled_recordings_and_their_classes(folder, options):
    ds = pickle.loads(pickle.dumps(ladle.open_audio(folder, 16000)))
    assert ds.classes == ["no", "yes"]
    assert (ds.fields["audio"].shape, ds.fields["audio"].rate) == ((None,), 16000)
    batches = list(ladle.Loader(ds, 4, **{"shuffle": True} | options))
    assert len(batches) == 3
    for batch in batches:
        assert_rows(batch, batch["_index"])
        assert batch["label"].tolist() == (batch["_index"] // 6).tolist()


def test_a_batch_larger_than_the_reused_memory_is_whole(folder, monkeypatch):
    monkeypatch.setattr("ladle._media.audio.column._STAGED_VALUES", 20_000)
    monkeypatch.setattr("ladle._media.audio.column._idle", threading.local())
    ds = ladle.open_audio(folder, 16000)
    first, second = ds[:], ds[::-1]
    assert_rows(first, range(12))
    assert_rows(second, range(12)[::-1])


def test_splits_are_as_for_images(tmp_path):
    one = FILES["no/0.flac"]
    put(tmp_path, dict.fromkeys(["train/a/1.flac", "train/b/1.flac", "val/b/1.FLAC"], one))
    assert ladle.open_audio(tmp_path, split="val")["label"].tolist() == [1]
    with pytest.raises(ladle.DataError, match="split="):
        ladle.open_audio(tmp_path)


def test_files_must_agree_in_what_the_options_leave_open(folder):
    with pytest.raises(ladle.DataError, match=r"1\.wav has a rate of 16,000 .*0\.flac .*rate=8000"):
        ladle.open_audio(folder)
    with pytest.raises(ladle.DataError, match=r"1\.wav has 2 channels, .*0\.flac has 1"):
        ladle.open_audio(folder, 16000, mono=False)
    one, other = (ladle.open_audio([folder / name]) for name in ("no/0.flac", "no/1.wav"))
    assert one.fields["audio"].rate == 8000
    for join in ladle.concat, lambda parts: ladle.mix(parts, [1, 1]):
        with pytest.raises(ladle.DataError, match=r"at 16,000 Hz, but .* at 8,000 Hz"):
            join([one, other])


def test_a_later_row_of_a_field_with_another_rate_is_refused():
    rows = np.array([FILES["no/0.flac"]] * 30 + [FILES["no/1.wav"]], object)
    ds = ladle.open(rows).decode_audio("data")
    for key in 30, "data_length":
        with pytest.raises(ladle.DataError, match=r"row 30 .* has a rate of 16,000"):
            ds[key]


def test_channels_are_kept_last_and_averaged_by_default(tmp_path):
    data = encoded(sound(5000, 6), 44100, "WAV", "FLOAT")
    paths = put(tmp_path, {"a.wav": data})
    kept = ladle.open_audio(paths, 16000, mono=False)
    np.testing.assert_array_equal(kept[0]["audio"], from_soundfile(data, 16000))
    assert ladle.Loader(kept, 1, transform=RandomCrop((99,)))[0]["audio"].shape == (1, 99, 6)
    mixed = ladle.open_audio(paths)[0]["audio"]
    np.testing.assert_allclose(mixed, from_soundfile(data, mono=True), atol=1e-7)


def test_mistakes_say_what_to_write(folder):
    with pytest.raises(ladle.DataError, match=r"ladle\.open_audio"):
        ladle.open(folder)
    for manifest in "train.jsonl", ladle.open(np.array(["a.wav"])):
        with pytest.raises(ladle.DataError, match="column of paths"):
            ladle.open_audio(manifest)
    with pytest.raises(ladle.DataError, match="decode_audio"):
        ladle.open_audio("shards/*.tar")
    with pytest.raises(ValueError, match=r"RandomCrop\(size=\(800,\)"):
        ladle.Loader(ladle.open_audio(folder, 8000), 2, transform=RandomCrop(800))
    with pytest.raises(ValueError, match="rate"):
        ladle.open_audio(folder, 0)
    with pytest.raises(TypeError, match="mono"):
        ladle.open_audio(folder, mono="no")
    with pytest.raises(ladle.DataError, match=r"holds str, .*open_audio"):
        ladle.open(np.array(["a.wav"], object)).decode_audio("data")


def test_aac_without_pyav_says_what_to_install(tmp_path, monkeypatch):
    paths = put(tmp_path, {"a.m4a": by_ffmpeg(sound(3000), 16000, "ipod", "aac")})
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ModuleNotFoundError, match=r"AAC.*ladle\[video\]"):
        ladle.open_audio(paths)


def test_a_manifests_column_of_paths_joins_its_other_fields(folder):
    lines = [{"audio_filepath": str(folder / name), "text": name} for name in reversed(FILES)]
    (path := folder / "train.jsonl").write_text("\n".join(map(json.dumps, lines)))
    manifest = ladle.open(path)
    audio = ladle.open_audio(manifest["audio_filepath"], 16000)
    batch = ladle.open({"speech": audio, "text": manifest})[[0, 4]]
    assert_rows(batch, [11, 7], "speech")
    assert batch["text"].tolist() == ["yes/11.flac", "yes/7.wav"]


def test_the_padding_of_arrays_of_bytes_is_not_decoded():
    arrays = [np.frombuffer(data, np.uint8) for data in FILES.values()]
    lists = ladle.open(
        np.concatenate(arrays), offsets=np.cumsum([0, *map(len, arrays)]), pad_value=9
    )
    for ds in lists, ladle.open(np.array(list(FILES.values()))):
        assert_rows(ds.decode_audio("data", 16000)[:], range(12), "data")


def test_tar_members_are_decoded(tmp_path):
    ds = ladle.open(write_tar(tmp_path / "a.tar", FILES), fields={"audio": "flac;wav"})
    assert_rows(ds.decode_audio("audio", 16000)[[7, 0, 3]], [7, 0, 3])
    either = ladle.open(tmp_path / "a.tar").decode_audio("flac;wav", 16000)
    assert_rows(either[:], range(12), "flac;wav")
    with pytest.raises(ladle.DataError, match=r"a\.tar, row 1 of field 'flac', holds a null"):
        ladle.open(tmp_path / "a.tar").decode_audio("flac", 16000)[:2]


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_the_hubs_audio_feature_is_decoded_by_its_name(tmp_path, compression):
    table = pa.table({"audio": [{"bytes": data, "path": name} for name, data in FILES.items()]})
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, 5, compression=compression, use_dictionary=False)
    ds = ladle.open(path).decode_audio("audio", 16000)
    assert list(ds.fields) == ["audio", "audio_length", "audio/path"]
    assert ds["audio_length"].tolist() == LENGTHS
    for batch in ladle.Loader(ds, 4, shuffle=True):
        assert_rows(batch, batch["_index"])


@pytest.mark.parametrize(
    "transform",
    [
        RandomCrop((3000,)),
        RandomCrop((1,)),
        [RandomCrop((3000,), padding=900, fill=0.5), Normalize(0.5, 2)],
    ],
)
@pytest.mark.parametrize("rate", [16000, 44100])
def test_a_crop_is_that_of_the_whole_recording(folder, transform, rate):
    arrays = as_arrays([from_soundfile(data, rate, mono=True) for data in FILES.values()])
    ds = ladle.open_audio(folder, rate)[["audio"]]
    joined = ladle.concat(
        [ds.select(slice(4)), arrays.select(slice(4, 7)), ds.select(range(7, 12))]
    )
    expected = ladle.Loader(arrays, 12, shuffle=True, transform=transform)[0]
    for one in ds, joined:
        batch = ladle.Loader(one, 12, shuffle=True, transform=transform)[0]
        np.testing.assert_array_equal(batch["audio_length"], expected["audio_length"])
        np.testing.assert_allclose(batch["audio"], expected["audio"], rtol=0, atol=1e-6)


def test_a_crop_decodes_and_reads_only_its_part(tmp_path, monkeypatch):
    data = encoded(sound(900_000), 44100, "WAV")
    files = ladle.open_audio(put(tmp_path, {"a.wav": data}), 16000)
    tar = ladle.open(write_tar(tmp_path / "a.tar", {"a.wav": data}), fields={"audio": "wav"})
    decodes = counted(monkeypatch, recording.Recording, "read")
    copies = counted(monkeypatch, LocalReader, "copy")
    ds = ladle.concat([files, tar.decode_audio("audio", 16000)])
    ladle.Loader(ds, 2, transform=RandomCrop((1600,)))[0]
    assert [4410 < end - first < 6000 for _, first, end in decodes] == [True, True]
    assert 0 < sum(ranges[:, 2].sum() for _, ranges, _ in copies) < len(data) / 3


def test_fields_that_are_listed_together_get_one_crop(folder):
    ds = ladle.open_audio([folder / name for name in FILES], 16000)
    crop = RandomCrop((500,), field=["clean", "noisy"])
    batch = ladle.Loader(
        ladle.open({"clean": ds[["audio"]], "noisy": ds[["audio"]]}), 12, transform=crop
    )[0]
    np.testing.assert_array_equal(batch["clean"], batch["noisy"])
    others = as_arrays(EXPECTED[::-1])
    with pytest.raises(ValueError, match="cannot crop two fields alike"):
        ladle.Loader(ladle.open({"clean": ds[["audio"]], "noisy": others}), 12, transform=crop)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "bucket_by": "audio"},
        {"batch_size": 3, "weight_by": "audio", "rank": 1, "world_size": 2},
        {"batches": Budget("audio", 50_000)},
    ],
)
def test_orders_by_length_decode_only_their_batches(folder, monkeypatch, options):
    decodes = counted(monkeypatch, recording.Recording, "read")
    batch = ladle.Loader(ladle.open_audio(folder, 16000), shuffle=True, **options)[0]
    assert_rows(batch, batch["_index"])
    assert len(decodes) == len(batch["_index"])


def test_headers_are_read_once_until_their_file_changes(folder, tmp_path, monkeypatch):
    tar = write_tar(tmp_path / "a.tar", FILES)
    reads = counted(monkeypatch, headers, "header_of")
    for _ in range(2):
        ds = ladle.open_audio(folder, 16000)
        members = ladle.open(tar, fields={"audio": "flac;wav"}).decode_audio("audio", 16000)
        assert ds["audio_length"].tolist() == members["audio_length"].tolist() == LENGTHS
        assert len(reads) == 24
    before = os.stat(path := folder / "no/0.flac")
    path.write_bytes(FILES["no/2.flac"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ds["audio_length"].tolist() == [LENGTHS[2], *LENGTHS[1:]]
    assert ladle.open_audio(folder, 16000)["audio_length"][0] == LENGTHS[2]
    assert len(reads) == 25


def test_two_fields_of_one_file_keep_their_headers_apart(tmp_path):
    values = list(FILES.values())
    pq.write_table(pa.table({"a": values, "b": values[::-1]}), path := tmp_path / "a.parquet")
    for name, expected in {"a": LENGTHS, "b": LENGTHS[::-1]}.items():
        ds = ladle.open(path, fields={"audio": name}).decode_audio("audio", 16000)
        assert ds["audio_length"].tolist() == expected


def test_a_damaged_or_unwritable_cache_changes_no_length(folder, cache_dir, monkeypatch):
    ladle.open_audio(folder, 16000)
    (entry,) = cache_dir.rglob("*.rows")
    entry.write_bytes(entry.read_bytes()[:-32] + b"\1" + entry.read_bytes()[-31:])
    assert ladle.open_audio(folder, 16000)["audio_length"].tolist() == LENGTHS
    monkeypatch.setenv("LADLE_CACHE_DIR", str(entry))
    assert ladle.open_audio(folder, 16000)["audio_length"].tolist() == LENGTHS


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "bucket_by": "audio", "weight_by": "audio"},
        {"batch_size": 4, "transform": RandomCrop((400,)), "executor": "process"},
        {"batches": Budget("audio", 50_000)},
    ],
)
def test_bad_rows_are_skipped_even_if_first(tmp_path, options):
    good = FILES["no/3.flac"]
    files = {f"{n}.flac": good for n in range(8)} | {"0.flac": good[:20], "5.flac": good[:9000]}
    paths = put(tmp_path, files)
    ds = ladle.open_audio(tmp_path)
    paths[6].unlink()
    with pytest.raises(ladle.DataError, match=r"[056]\.flac"):
        list(ladle.Loader(ds, shuffle=True, **options))
    loader = ladle.Loader(ds, shuffle=True, skip_errors=3, **options)
    with pytest.warns(UserWarning, match=r"[056]\.flac"):
        kept = [row for batch in loader for row in batch["_index"][batch["_weight"] > 0]]
    assert sorted(kept) == [1, 2, 3, 4, 7]
    assert {error.index: error.path for error in loader.errors} == {n: paths[n] for n in (0, 5, 6)}


def test_saving_and_resuming_give_the_same_rows(folder, tmp_path):
    ds = ladle.open_audio(folder, 16000)
    ds.save(tmp_path / "saved")
    assert_rows(ladle.open(tmp_path / "saved")[:], range(12))
    first, second = (ladle.Loader(ds, 4, shuffle=True, bucket_by="audio") for _ in range(2))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    for ours, theirs in zip(batches, second, strict=True):
        assert_rows(theirs, ours["_index"])


@pytest.mark.linux
def test_no_file_stays_open(folder):
    (folder / "no/bad.flac").write_bytes(FILES["no/3.flac"][:9000])
    ds, before = ladle.open_audio(folder, 16000), len(os.listdir("/proc/self/fd"))
    with pytest.raises(ladle.DataError) as kept:
        ds[:]
    assert len(os.listdir("/proc/self/fd")) <= before, kept
