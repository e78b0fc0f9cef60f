"""A clip has exactly the frames of a decode from the start, wherever it begins."""

import av
import numpy as np
import pytest
from making_videos import RATE, all_frames, clip_at, middle_clip, pictures, remux, write_video

import ladle
from ladle._permutation import Purpose, derive_key


def assert_exact(path, frames=3, stride=2, expected=None):
    """For every start."""
    video = all_frames(path) if expected is None else expected
    starts = max(len(video) - (frames - 1) * stride, 1)
    ds = ladle.open_videos([path], frames, stride)
    np.testing.assert_array_equal(ds[0]["video"], middle_clip(video, frames, stride))
    column, seeds = ds._columns.by_name["video"], {}
    for seed in range(20 * starts):
        seeds.setdefault(derive_key(Purpose.CLIPS, seed) % starts, seed)
    assert len(seeds) == starts
    row = column.encoded_row(0)
    for start, seed in seeds.items():
        shuffled = row._replace(seed=seed, readers=row.readers._replace(is_shuffled=True))
        assert np.array_equal(column.codec.decode(shuffled), clip_at(video, start, frames, stride))


REGULAR = {
    "h264": "mp4 mov mkv ts m2ts flv",
    "h264 open": "mp4 mkv ts",
    "h264 plain": "avi",
    "hevc": "mp4 mkv ts",
    "hevc layers": "mp4",
    "vp8": "webm",
    "vp9": "mp4 webm",
    "av1": "mp4 mkv",
    "mpeg4": "mp4 avi mkv ts",
    "mpeg2": "ts",
}
IRREGULAR = {
    "h264": "avi",
    "h264 open": "avi",
    "h264 refresh": "mp4",
    "h264 interlaced": "ts",
    "mpeg2": "mpg",
    "ffv1": "mkv",
    "flv": "flv",
    "wmv": "wmv",
}


def cases(kinds):
    return [(encoder, suffix) for encoder, some in kinds.items() for suffix in some.split()]


@pytest.mark.parametrize(("encoder", "suffix"), cases(REGULAR))
def test_usual_videos_are_exact_with_no_decode_of_all(tmp_path, whole_decodes, encoder, suffix):
    assert_exact(write_video(tmp_path / f"a.{suffix}", encoder))
    assert not whole_decodes


@pytest.mark.parametrize(("encoder", "suffix"), cases(IRREGULAR))
def test_others_are_exact_and_decoded_whole_only_once(tmp_path, whole_decodes, encoder, suffix):
    assert_exact(write_video(tmp_path / f"a.{suffix}", encoder))
    assert len(whole_decodes) == 1


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_variable_rate_and_a_late_start(tmp_path, whole_decodes, suffix):
    times = 500 + np.random.default_rng(0).choice([1, 1, 2, 9], 40).cumsum()
    assert_exact(write_video(tmp_path / f"a.{suffix}", "h264 open", times=times))
    assert not whole_decodes


def test_an_avi_file_with_dropped_frames(tmp_path):
    times = np.random.default_rng(0).choice([1, 1, 3], 40).cumsum()
    assert_exact(write_video(tmp_path / "a.avi", "h264 plain", times=times))


@pytest.mark.parametrize(
    ("name", "muxing"),
    [
        ("a.webm", {"live": "1"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mp4", {"movflags": "frag_keyframe"}),
        ("a.mp4", {"movflags": "frag_keyframe+dash+global_sidx"}),
        ("a.mp4", {"movflags": "negative_cts_offsets+faststart"}),
    ],
)
def test_no_duration_or_count_and_other_layouts(tmp_path, whole_decodes, name, muxing):
    assert_exact(write_video(tmp_path / name, "vp9" if "webm" in name else "h264", muxing=muxing))
    assert not whole_decodes


def shifted(packets, frames):
    for packet in packets:
        ticks = int(frames / RATE / packet.time_base)
        packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
    return packets


@pytest.mark.parametrize("encoder", ["h264", "h264 open", "hevc"])
@pytest.mark.parametrize("hidden", [5, 14])
def test_an_edit_list_hides_the_start(tmp_path, whole_decodes, encoder, hidden):
    whole = write_video(tmp_path / "whole.mp4", encoder)
    cut = remux(whole, tmp_path / "cut.mp4", lambda packets: shifted(packets, -hidden))
    assert len(all_frames(cut)) == 40 - hidden
    assert_exact(cut)
    assert not whole_decodes


def test_an_edit_list_that_repeats_and_reorders_parts(tmp_path):
    path = write_video(tmp_path / "a.mp4")
    data = bytearray(path.read_bytes())
    tick = av.open(path).streams.video[0].time_base.denominator // RATE
    edits = np.array([[400, 22 * tick, 2**16], [600, 5 * tick, 2**16], [200, 25 * tick, 2**16]])
    at = data.rindex(b"elst")
    data[at + 8 : at + 24] = np.array([3, *edits.flat], ">u4").tobytes()
    for box in (b"moov", b"trak", b"edts", b"elst"):
        at = data.rindex(box)
        data[at - 4 : at] = (int.from_bytes(data[at - 4 : at], "big") + 24).to_bytes(4, "big")
    path.write_bytes(data)
    assert len(all_frames(path)) == 30
    assert_exact(path)


@pytest.mark.parametrize("encoder", ["h264", "h264 open"])
def test_reordered_frames_with_the_times_of_their_decoding(tmp_path, encoder):
    """As `ffmpeg -i bare.h264 -c copy` writes them."""

    def untimed(packets):
        for packet in packets:
            packet.pts = packet.dts
        return shifted(packets, 2)

    assert_exact(remux(write_video(tmp_path / "a.mp4", encoder), tmp_path / "b.mp4", untimed))


def test_packets_that_are_falsely_flagged_as_keyframes(tmp_path):
    def flagged(packets):
        for packet in packets:
            packet.is_keyframe = True
        return packets

    for encoder in ("h264", "vp9"):
        assert_exact(remux(write_video(tmp_path / "a.mp4", encoder), tmp_path / "b.mkv", flagged))


@pytest.mark.parametrize("encoder", ["h264 open", "hevc", "mpeg2"])
def test_a_broadcast_that_is_recorded_from_anywhere(tmp_path, encoder):
    data = write_video(tmp_path / "a.ts", encoder, 60).read_bytes()
    (path := tmp_path / "b.ts").write_bytes(data[len(data) // 4 + 7 :])
    assert len(all_frames(path)) < 50
    assert_exact(path)


def test_transport_streams_that_are_joined(tmp_path):
    parts = [write_video(tmp_path / f"{seed}.ts", count=20, seed=seed) for seed in range(2)]
    (path := tmp_path / "a.ts").write_bytes(b"".join(one.read_bytes() for one in parts))
    assert_exact(path, expected=np.concatenate([all_frames(one) for one in parts]))


def test_packets_that_are_no_frame(tmp_path):
    """VP8's reference frames that are never shown."""

    def hide(packets):
        data = bytearray(bytes(old := packets[5]))
        data[0] &= ~0x10
        packets[5] = new = av.Packet(bytes(data))
        new.pts, new.dts, new.time_base = old.pts, old.dts, old.time_base
        return packets

    path = remux(write_video(tmp_path / "a.webm", "vp8"), tmp_path / "b.webm", hide)
    assert len(all_frames(path)) == 39
    assert_exact(path)


@pytest.mark.parametrize(
    ("count", "frames", "stride"), [(1, 4, 1), (5, 8, 1), (8, 4, 3), (7, 4, 2)]
)
def test_a_short_video_repeats_its_last_frame(tmp_path, count, frames, stride):
    assert_exact(write_video(tmp_path / "a.mp4", count=count), frames, stride)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_upright(tmp_path, suffix, turns, is_mirrored):
    def turn(stream):
        stream.set_display_rotation(90 * turns, hflip=is_mirrored)

    path = write_video(tmp_path / f"a.{suffix}", count=4, setup=turn)
    upright = np.rot90(all_frames(path), turns, axes=(2, 3))
    assert_exact(path, 2, 1, upright[..., ::-1] if is_mirrored else upright)
    ds = ladle.open_videos([path], 2)
    assert ds.fields["video"].shape == (2, 3, *upright.shape[2:])


@pytest.mark.parametrize(
    ("encoder", "suffix"), [("h264", "mp4"), ("mpeg4", "mkv"), ("mpeg4", "mov"), ("vp9", "webm")]
)
@pytest.mark.parametrize(("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
@pytest.mark.parametrize("is_full", [False, True])
def test_colours_have_the_range_and_matrix_of_the_file(
    tmp_path, encoder, suffix, matrix, red, blue, is_full
):
    name = {"h264": "libx264", "vp9": "libvpx-vp9"}.get(encoder, encoder)
    with av.open(path := tmp_path / f"a.{suffix}", "w") as file:
        stream = file.add_stream(name, RATE, width=32, height=32)
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + is_full
        planes = np.repeat(np.uint8([100, 90, 180]), [1024, 256, 256]).reshape(48, 32)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        frame.colorspace, frame.color_range = matrix, 1 + is_full
        file.mux(stream.encode(frame) + stream.encode(None))
    clip = ladle.open_videos([path], 1)[0]["video"]
    np.testing.assert_array_equal(clip, all_frames(path))
    if suffix != "mov":  # which has no place for the range
        y, u, v = (100, -38, 52) if is_full else (84 * 255 / 219, -38 * 255 / 224, 52 * 255 / 224)
        r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
        expected = r, (y - red * r - blue * b) / (1 - red - blue), b
        np.testing.assert_allclose(clip[0, :, 8, 8], expected, atol=3)


@pytest.mark.parametrize(
    ("name", "pixels", "suffix"),
    [
        ("libx264", "yuv444p10le", "mp4"),
        ("libx264rgb", "rgb24", "mp4"),
        ("mjpeg", "yuvj422p", "avi"),
        ("rawvideo", "bgr24", "avi"),
        ("rawvideo", "rgb24", "mov"),
        ("prores", "yuv422p10le", "mov"),
        ("png", "rgba", "mov"),
        ("ffv1", "gray", "mkv"),
    ],
)
def test_other_pixel_formats_and_odd_sizes(tmp_path, name, pixels, suffix):
    with av.open(path := tmp_path / f"a.{suffix}", "w") as file:
        stream = file.add_stream(name, RATE, width=38, height=21, pix_fmt=pixels)
        for picture in pictures(6, (21, 38)):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        file.mux(stream.encode(None))
    assert_exact(path)


@pytest.mark.parametrize(("suffix", "changes"), [("avi", False), ("mov", False), ("avi", True)])
def test_a_palette_holds_until_the_next(tmp_path, suffix, changes):
    rng = np.random.default_rng(0)
    palettes = rng.integers(0, 256, (2, 256, 4), np.uint8)
    with av.open(path := tmp_path / f"a.{suffix}", "w") as file:
        stream = file.add_stream("rawvideo", RATE, width=16, height=8, pix_fmt="pal8")
        for at in range(10):
            picture = rng.integers(0, 256, (8, 16), np.uint8), palettes[int(changes and at > 2)]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "pal8")))
    assert_exact(path)


def with_chroma_offset(path, encoder, offset):
    """A decoder that misses this setting gives wrong colours, and no error."""

    def setup(stream):
        stream.codec_context.options["chromaoffset"] = str(offset)

    return write_video(path, encoder, 20, times=np.arange(20) + (20 if offset else 0), setup=setup)


def test_an_flv_stream_whose_encoder_was_restarted_with_other_settings(tmp_path):
    old, new = (with_chroma_offset(tmp_path / f"{n}.flv", "h264 plain", n) for n in (0, 8))
    (path := tmp_path / "a.flv").write_bytes(old.read_bytes() + new.read_bytes()[13:])
    assert_exact(path)


def test_open_gops_that_are_joined_with_other_settings(tmp_path):
    parts = [with_chroma_offset(tmp_path / f"{n}.mp4", "h264 open", n) for n in (0, 8)]
    data = b"".join(remux(one, one.with_suffix(".ts")).read_bytes() for one in parts)
    (path := tmp_path / "a.ts").write_bytes(data)
    assert_exact(path)
    assert_exact(remux(path, tmp_path / "a.mp4", lambda each: each[:20] + shifted(each[20:], 5)))


def test_frames_after_a_change_of_size_get_that_of_the_clips_first(tmp_path):
    parts = [write_video(tmp_path / f"{n}.ts", count=4, size=(32 * n, 48 * n)) for n in (1, 2)]
    (path := tmp_path / "a.ts").write_bytes(b"".join(one.read_bytes() for one in parts))
    clip = ladle.open_videos([path], 8)[0]["video"]
    np.testing.assert_array_equal(clip[:4], all_frames(parts[0]))
    halved = all_frames(parts[1]).reshape(4, 3, 32, 2, 48, 2).mean((3, 5))
    assert np.abs(clip[4:] - halved).mean() < 20


def test_an_orientation_in_the_first_packet_turns_all_frames(tmp_path):
    def marked(packets):
        message = b"\x06\x2f\x03\x08\x00\x09\x80"  # SEI: a quarter turn anticlockwise
        new = av.Packet(len(message).to_bytes(4, "big") + message + bytes(old := packets[0]))
        new.pts, new.dts, new.time_base, new.is_keyframe = old.pts, old.dts, old.time_base, True
        return [new, *packets[1:]]

    path = remux(write_video(tmp_path / "a.mp4", count=20), tmp_path / "b.mp4", marked)
    assert_exact(path, expected=np.rot90(all_frames(path), 1, axes=(2, 3)))
