"""Videos with the rest of ladle: loaders, transforms, other formats and the command line."""

import json
import os
import pickle
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import assert_same, free_port, write_tar
from making_videos import all_frames, clip_at, middle_clip, write_video
from PIL import Image
from s3_server import s3_server, set_environment

import ladle
from ladle._cli import main
from ladle._media.videos import codec, reading, table_cache
from ladle.transforms import (
    CenterCrop,
    Normalize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    Views,
)

GOLDEN = [[3, 0, 2, 12], [20, 14, 24, 6], [23, 7, 21, 11]]  # by epoch and row


def starts_of(batch, videos, stride=2, name="video"):
    """By row. It fails unless each clip is exactly a part of its video."""
    found = {}
    for row, clip in zip(batch["_index"].tolist(), batch[name], strict=True):
        video = videos[row]
        (found[row],) = (at for at, frame in enumerate(video) if (frame == clip[0]).all())
        np.testing.assert_array_equal(clip, clip_at(video, found[row], len(clip), stride))
    return [found[row] for row in sorted(found)]


def shuffled(ds, epoch=0, **options):
    loader = ladle.Loader(ds, len(ds), **{"shuffle": True} | options)
    loader.set_epoch(epoch)
    return next(iter(loader))


def test_a_folder_has_classes_and_gives_middle_clips_unless_it_is_shuffled(folder, videos):
    ds = ladle.open_videos(folder, 4, 2)
    assert (ds.classes, ds["label"].tolist()) == (["dive", "swim"], [0, 0, 1, 1])
    assert str(ds.fields["video"]) == "uint8 (4, 3, 64, 80)"
    middle = np.stack([middle_clip(one, 4, 2) for one in videos])
    np.testing.assert_array_equal(ds["video"], middle)
    np.testing.assert_array_equal(shuffled(ds, 3, shuffle=False)["video"], middle)


def test_golden_starts_are_fresh_each_epoch(folder, videos):
    ds = ladle.open_videos(folder, 4, 2)
    starts = [starts_of(shuffled(ds, epoch, seed=7), videos) for epoch in range(3)]
    assert starts == GOLDEN
    # As docs/formats.md has it.
    batch = shuffled(ds, 0, seed=7)
    for row, seed in zip(batch["_index"], batch["_seed"].tolist(), strict=True):
        assert starts[0][row] == mix(mix(11 + 0x9E3779B97F4A7C15) + seed) % (len(videos[row]) - 6)


def mix(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def unchanged(batch):
    return batch


def test_clips_do_not_depend_on_who_reads_them(folder):
    ds = ladle.open_videos(folder, 4, 2)
    expected = shuffled(ds, workers=0)
    for options in [{}, {"executor": "process"}, {"transform": unchanged}]:
        assert_same(shuffled(pickle.loads(pickle.dumps(ds)), **options), expected)
    ranks = [ladle.Loader(ds, 2, shuffle=True, rank=rank, world_size=2)[0] for rank in range(2)]
    rows = {
        row: clip for one in ranks for row, clip in zip(one["_index"], one["video"], strict=True)
    }
    np.testing.assert_array_equal([rows[row] for row in expected["_index"]], expected["video"])
    items = shuffled(ds, collate_fn=lambda rows: {"video": np.stack([x["video"] for x in rows])})
    np.testing.assert_array_equal(items["video"], expected["video"])


@pytest.mark.parametrize(
    "view",
    [
        lambda ds: ladle.concat([ds.select([0, 1]), ds.select([2, 3])]),
        lambda ds: ladle.open({"video": ds[["video"]], "number": np.arange(4)}),
        lambda ds: ds.map(unchanged),
    ],
)
def test_views_keep_the_random_start(folder, videos, view):
    ds = ladle.open_videos(folder, 4, 2)
    assert starts_of(shuffled(view(ds), seed=7), videos) == GOLDEN[0]


def test_more_clips_per_epoch_and_a_block_shuffle(folder, videos):
    ds = ladle.open_videos(folder, 4, 2)
    batch = shuffled(ds.weighted(np.ones(4), length=16))
    assert len({clip.tobytes() for clip in batch["video"]}) > 8
    middle = starts_of(shuffled(ds, shuffle=False), videos)
    assert starts_of(shuffled(ds, shuffle="block"), videos) != middle


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    root = tmp_path_factory.mktemp("sizes")
    write_video(root / "1.mp4", count=12, size=(48, 90))
    write_video(root / "2.mp4", count=3, size=(70, 52))
    write_video(root / "3.mp4", count=9, setup=lambda stream: stream.set_display_rotation(90))
    return root


@pytest.mark.parametrize(
    "transform",
    [
        [RandomResizedCrop(24), RandomFlip(), Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])],
        [Resize(40, interpolation="bicubic"), CenterCrop(32)],
        [RandomFlip(), RandomCrop(56, padding=9, fill=7)],
        [Resize((20, 30)), RandomCrop(16), Resize((40, 40))],
        [Views({"a": [RandomResizedCrop(24)], "b": [RandomCrop(16), RandomFlip()]})],
    ],
)
def test_leading_transforms_give_what_they_would_on_whole_clips(sizes, monkeypatch, transform):
    monkeypatch.setattr(codec, "_BYTES_AT_ONCE", 20_000)  # so that a clip takes several turns
    monkeypatch.setattr(codec, "_HELD_PIXELS", 10_000)
    ds = ladle.open_videos(sizes, 5)
    fused = ladle.Loader(ds, 3, transform=transform)[0]
    for row in range(3):
        arrays = ladle.open({"video": np.stack([ds[row]["video"]] * 3)})
        for name, values in ladle.Loader(arrays, 3, transform=transform)[0].items():
            np.testing.assert_array_equal(fused[name][row], values[row])


def test_views_decode_once(sizes, monkeypatch):
    ds, reads, read_clip = ladle.open_videos(sizes, 5), [], codec.read_clip
    views = Views({"a": [RandomResizedCrop(24)], "b": [RandomResizedCrop(8)]})
    loader = ladle.Loader(ds, 3, transform=views, workers=0)
    monkeypatch.setattr(codec, "read_clip", lambda *given: reads.append(read_clip(*given)))
    assert loader[0]["b"].shape == (3, 5, 3, 8, 8)
    assert len(reads) == 3


def test_other_sizes_need_a_crop(sizes):
    with pytest.raises(ladle.DataError, match=r"2.mp4 has .*\(70, 52\).*1.mp4.*RandomResizedCrop"):
        ladle.Loader(ladle.open_videos(sizes, 2), 3)[0]


@pytest.mark.parametrize("whole_below", [1, 2**20])
def test_tars_parquet_and_arrays_give_what_files_do(tmp_path, monkeypatch, paths, whole_below):
    monkeypatch.setattr(codec.VideoCodec, "whole_below", whole_below)
    expected = shuffled(ladle.open_videos(paths, 4, 2))["video"]
    data = [path.read_bytes() for path in paths]
    write_tar(tmp_path / "a.tar", {path.name: path.read_bytes() for path in paths})
    table = pa.table({"video": [{"bytes": one, "path": "a"} for one in data]})
    pq.write_table(table, tmp_path / "a.parquet")
    pq.write_table(table, tmp_path / "b.parquet", compression="none", use_dictionary=False)
    each = [
        (ladle.open(tmp_path / "a.tar"), "mp4;mkv;ts"),
        (ladle.open(tmp_path / "a.parquet"), "video/bytes"),
        (ladle.open(tmp_path / "b.parquet"), "video/bytes"),
        (ladle.open({"clip": np.array(data, object)}), "clip"),
    ]
    for ds, name in each:
        np.testing.assert_array_equal(shuffled(ds.decode_videos(name, 4, 2))[name], expected)


def test_a_manifest(tmp_path, paths, videos):
    lines = [json.dumps({"path": str(paths[at]), "caption": f"clip {at}"}) for at in (2, 0)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    manifest = ladle.open(tmp_path / "a.jsonl")
    clips = ladle.open_videos(manifest["path"], 2)
    row = ladle.open({"video": clips, "caption": manifest[["caption"]]})[0]
    assert row["caption"] == "clip 2"
    np.testing.assert_array_equal(row["video"], middle_clip(videos[2], 2))


def test_videos_at_a_url_are_those_on_disk(folder, paths, monkeypatch):
    with s3_server(free_port()) as server:
        set_environment(monkeypatch, server.endpoint)
        server.put("clips")
        for path in paths:
            server.put(f"clips/all/{path.relative_to(folder).as_posix()}", path.read_bytes())
        expected = shuffled(ladle.open_videos(folder, 4, 2))
        for whole_below in (1, 2**20):
            monkeypatch.setattr(codec.VideoCodec, "whole_below", whole_below)
            assert_same(shuffled(ladle.open_videos("s3://clips/all", 4, 2)), expected)


@pytest.mark.posix
def test_a_forked_child_decodes_too(folder):
    ds = ladle.open_videos(folder, 4)
    expected = ds["video"]
    if not (child := os.fork()):
        os._exit(0 if np.array_equal(ds["video"], expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.linux
def test_no_file_stays_open_and_no_thread_is_started(folder, tmp_path):
    ds = ladle.open_videos([*folder.glob("*/*"), write_video(tmp_path / "a.mp4", "av1", 4)], 4)
    before = [set(os.listdir(f"/proc/self/{one}")) for one in ("fd", "task")]
    ds["video"]
    assert len(os.listdir("/proc/self/fd")) <= len(before[0])
    assert set(os.listdir("/proc/self/task")) <= before[1]


def bytes_read(function):
    def count():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    before = count()
    function()
    return count() - before


@pytest.mark.linux
@pytest.mark.parametrize("suffix", ["mp4", "avi", "mkv", "ts"])
def test_a_clip_reads_little_of_a_long_file(tmp_path, monkeypatch, whole_decodes, suffix):
    """One without an index is read once, by the first process that needs it."""
    monkeypatch.setattr(table_cache, "_ON_DISK_FROM", 0)
    part = write_video(tmp_path / "part.ts", "h264 plain", 12, size=(128, 160))
    with av.open(part) as old, av.open(path := tmp_path / f"a.{suffix}", "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        stream.time_base = tick = 1 / old.streams.video[0].average_rate
        packets = [(bytes(one) + bytes(12_000), one.is_keyframe) for one in old.demux() if one.size]
        for number, (data, is_keyframe) in enumerate(packets * 100):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, tick, is_keyframe
            packet.pts, packet.dts, packet.duration = number, number, 1
            new.mux(packet)
    ds, size = ladle.open_videos([path], 4), path.stat().st_size
    if suffix in ("mkv", "ts"):
        assert bytes_read(lambda: ds[0]) >= size
        table_cache._tables.clear()
    assert bytes_read(lambda: ds[0]) < size / 5
    np.testing.assert_array_equal(ds[0]["video"], all_frames(part)[[10, 11, 0, 1]])
    # The same within a tar, where FFmpeg reads through Python.
    write_tar(tmp_path / "a.tar", {path.name: path.read_bytes()})
    member = ladle.open(tmp_path / "a.tar").decode_videos(suffix, 4)
    np.testing.assert_array_equal(member[0][suffix], ds[0]["video"])
    assert not whole_decodes


def test_frames_that_nothing_needs_are_not_decoded(paths, monkeypatch):
    ds, decoded, frames = ladle.open_videos(paths[:1], 2, 12), [], reading.Video.frames
    monkeypatch.setattr(
        reading.Video, "frames", lambda *given: (decoded.append(1) or x for x in frames(*given))
    )
    ds[0]  # frames 8 and 20
    assert len(decoded) < 14


def test_a_file_that_is_replaced_is_counted_again(tmp_path):
    ds = ladle.open_videos([write_video(tmp_path / "a.mkv", count=10)], 2)
    ds[0]
    video = all_frames(write_video(tmp_path / "a.mkv", count=30, seed=1))
    np.testing.assert_array_equal(ds[0]["video"], middle_clip(video, 2))


def test_sound_is_passed_over(tmp_path):
    silent = write_video(tmp_path / "silent.mp4", count=20)
    with av.open(silent) as old, av.open(path := tmp_path / "é a%d.mp4", "w") as new:
        sound = new.add_stream("aac", 8000, layout="mono")
        stream = new.add_stream_from_template(old.streams.video[0])
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000), "f4"), "fltp", "mono")
        samples.rate = 8000
        new.mux(sound.encode(samples) + sound.encode(None))
        for packet in filter(lambda one: one.size, old.demux()):
            packet.stream = stream
            new.mux(packet)
    clip = ladle.open_videos([path], 3)[0]["video"]
    np.testing.assert_array_equal(clip, middle_clip(all_frames(silent), 3))


def test_arguments_are_checked_and_open_says_what_to_call(folder):
    for frames, stride in [(0, 1), (1, 0), (2**16 + 1, 1)]:
        with pytest.raises(ValueError, match="must be at"):
            ladle.open_videos(folder, frames, stride)
    with pytest.raises(TypeError, match="frames must be an integer"):
        ladle.open_videos(folder, 2.5)
    with pytest.raises(TypeError, match="decode_videos needs a field of bytes"):
        ladle.open(np.ones(3)).decode_videos("data", 2)
    with pytest.raises(ladle.DataError, match=r"ladle.open_videos\(folder, frames=16\)"):
        ladle.open(folder)


def test_the_commands(tmp_path, paths, capsys):
    def call(*arguments, code=0):
        assert main(list(map(str, arguments))) == code
        return capsys.readouterr().out

    root = tmp_path / "clips"
    for path in paths:
        (root / path.parent.name).mkdir(parents=True, exist_ok=True)
        (root / path.parent.name / path.name).write_bytes(path.read_bytes())
    Image.new("RGB", (8, 8)).save(root / "dive" / "poster.jpg")
    (root / "labels.csv").write_text("a,b\n1,2\n")
    write_tar(tar := tmp_path / "a.tar", {f"{at}.mp4": paths[at].read_bytes() for at in (0, 2)})
    report = json.loads(call("inspect", root, "--json"))
    assert report["classes"] == {"dive": 2, "swim": 2}
    assert report["fields"]["video"]["shape"] == [None, 3, 64, 80]
    assert "h264 in MP4, h264 in Matroska" in call("inspect", root)
    for source, count in [(root, 4), (tar, 2)]:
        assert f"Decoded {count} videos: OK" in call("check", source)
        timed = call("bench", source, "--frames", 2, "--stride", 3, "--seconds", 0.01)
        assert "clips of 2 frames at stride 3" in timed
        call("preview", source, "-o", tmp_path / "a.png")
        with Image.open(tmp_path / "a.png") as sheet:
            assert sheet.height > 100 * count
    (root / "dive" / "1.mp4").write_bytes(paths[0].read_bytes()[:-900])
    report = json.loads(call("check", root, "--json", code=1))
    assert (report["bad_rows"], len(report["videos"]["video"])) == ([0], 3)


def test_the_hubs_video_feature_goes_by_its_own_name(tmp_path):
    write_video(path := tmp_path / "clip.mp4")
    data = path.read_bytes()
    pq.write_table(pa.table({"video": [{"bytes": data, "path": "a"}]}), tmp_path / "hub.parquet")
    clip = ladle.open(tmp_path / "hub.parquet").decode_videos("video", 4)[0]["video"]
    np.testing.assert_array_equal(clip, ladle.open_videos([path], 4)[0]["video"])


def test_another_file_that_cannot_be_opened_is_skipped(tmp_path, monkeypatch):
    write_video(tmp_path / "1.mp4")
    (tmp_path / "notes.txt").write_text("private")
    real_open = open

    def open_if_allowed(path, *arguments, **options):
        if str(path).endswith("notes.txt"):  # since root may read a file whatever its mode
            raise PermissionError(13, "Permission denied")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr("builtins.open", open_if_allowed)
    assert len(ladle.open_videos(tmp_path, frames=2)) == 1
