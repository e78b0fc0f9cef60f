"""Windows of TIFF scenes, against rasterio and tifffile."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from making import assert_same, free_port
from rasterio.windows import Window
from s3_server import Proxy, s3_server, set_environment

import ladle
from ladle._cli import main
from ladle._media.images import scenes, tile_cache
from ladle._native import KERNEL_NAME, kernel
from ladle.transforms import CenterCrop, RandomCrop, RandomFlip, RandomResizedCrop, Views

TILED = {"tiled": True, "blockxsize": 32, "blockysize": 48}
BOTH = ["image", "mask"]


def pixels(bands=3, dtype="u1", size=(150, 170)):
    return np.random.default_rng(bands).integers(250, size=(bands, *size)).astype(dtype)


def creating(path, bands, size, dtype, **options):
    path.parent.mkdir(exist_ok=True)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
    shape = {"count": bands, "height": size[0], "width": size[1]}
    return rasterio.open(path, "w", "GTiff", dtype=np.dtype(dtype), **shape, **place, **options)


def write(path, values, **options):
    with creating(path, len(values), values.shape[1:], values.dtype, **options) as file:
        file.write(values)
    return path


def of_rasterio(path):
    with rasterio.open(path) as file:
        return file.read()


def patches(ds, *transforms, length=8, **options):
    sample = ds.weighted(np.ones(len(ds)), length)
    loader = ladle.Loader(sample, length, transform=list(transforms), **options)
    loader.set_epoch(0)
    return next(iter(loader))


def assert_windows_are(ds, whole, monkeypatch):
    """Against the same transforms on the whole image, in memory."""
    np.testing.assert_array_equal(ds[0]["image"], whole, strict=True)
    monkeypatch.setattr(scenes, "_LEAST_STRIPED_PIXELS", 0)
    monkeypatch.setattr("ladle._media.images.decoding.decode", None)
    plain = ladle.open({"image": whole[None]})
    for steps in (
        [RandomCrop((40, 60), 20, fill=7, channels_last=False), RandomFlip()],
        [CenterCrop(33, channels_last=False)],
        [RandomResizedCrop(16, scale=(0.02, 0.1), channels_last=False)],
    ):
        ours, theirs = (patches(one, *steps)["image"] for one in (ds, plain))
        np.testing.assert_array_equal(ours, theirs, strict=True)


LAYOUTS = {
    "plain": (pixels(), TILED),
    "deflate": (pixels(13, "u2"), TILED | {"compress": "deflate", "predictor": 2}),
    "planar": (pixels(5, "i2"), TILED | {"compress": "lzw", "predictor": 2, "interleave": "band"}),
    "floats": (pixels(2, "f4"), TILED | {"compress": "zstd", "predictor": 3, "bigtiff": "yes"}),
    "big-endian": (
        pixels(4, "u2"),
        TILED | {"compress": "lzw", "predictor": 2, "endianness": "big"},
    ),
    "JPEG planes": (pixels(), TILED | {"compress": "jpeg", "interleave": "band"}),
    "lerc": (pixels(1, "f8"), TILED | {"compress": "lerc"}),
    "12 bits": (pixels(1, "u2"), TILED | {"nbits": 12}),
    "strips": (pixels(), {"compress": "deflate", "blockysize": 7}),
    "raw strips": (pixels(3, "u2"), {"blockysize": 7, "endianness": "big"}),
    "raw planes": (pixels(2, "f4"), {"blockysize": 150, "interleave": "band"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_windows_are_rasterios(tmp_path, layout, monkeypatch):
    values, options = LAYOUTS[layout]
    path = write(tmp_path / "a.tif", values, **options)
    assert_windows_are(ladle.open_images(path, mode="unchanged"), of_rasterio(path), monkeypatch)


@pytest.mark.parametrize("mode", ["RGB", "unchanged"])
def test_jpeg_tiles_are_tifffiles(tmp_path, mode, monkeypatch):
    path = write(tmp_path / "a.tif", pixels(), **TILED, compress="jpeg", photometric="ycbcr")
    whole = tifffile.imread(path).transpose(2, 0, 1)
    assert_windows_are(ladle.open_images(path, mode=mode), whole, monkeypatch)


def test_overviews_and_gdals_masks_are_no_bands(tmp_path, monkeypatch):
    with rasterio.open(write(tmp_path / "a.tif", pixels(1)), "r+") as file:
        file.write_mask(pixels(1)[0] > 99)
    rasterio.shutil.copy(tmp_path / "a.tif", tmp_path / "cog.tif", driver="COG", blocksize=64)
    ds = ladle.open_images(tmp_path / "cog.tif", mode="unchanged")
    assert_windows_are(ds, pixels(1), monkeypatch)


def test_pages_are_bands_also_in_a_field_of_bytes(tmp_path, monkeypatch, either_kernel):
    tifffile.imwrite(tmp_path / "a.tif", pixels(5, "u2"), tile=(32, 32), compression="zlib")
    encoded = ladle.open({"image": np.array([(tmp_path / "a.tif").read_bytes()], object)})
    assert_windows_are(
        encoded.decode_images("image", mode="unchanged"), pixels(5, "u2"), monkeypatch
    )


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("kind", ["grey", "colour", "palette", "16 bits", "alpha"])
def test_a_window_in_any_mode_is_that_of_the_whole_image(tmp_path, kind, mode, monkeypatch):
    values = pixels({"grey": 1, "palette": 1, "alpha": 4}.get(kind, 3))
    values[:, :, :110] = 0  # so some windows are dark, or wholly transparent
    values[3:, :, 110:] = 255
    values = values.astype("u2") << 8 if kind == "16 bits" else values
    options = {"photometric": "rgb"} if len(values) > 1 else {}
    path = write(tmp_path / "a.tif", values, **TILED, **options, alpha="yes" * (kind == "alpha"))
    if kind == "palette":
        with rasterio.open(path, "r+") as file:
            file.write_colormap(1, {n: (n, 255 - n, n // 2, 255) for n in range(256)})
    ds = ladle.open_images(path, mode=mode)
    assert_windows_are(ds, ds[0]["image"], monkeypatch)


def test_a_band_of_data_is_not_taken_for_alpha(tmp_path):
    path = write(tmp_path / "a.tif", pixels(4), **TILED, photometric="rgb", alpha="yes")
    with pytest.raises(ladle.DataError, match=r"a.tif .* looks like data"):
        patches(ladle.open_images(path), RandomCrop(8))


@pytest.mark.parametrize(("dtype", "nodata"), [("u1", 9), ("i2", 32767), ("f4", -3.4028234e38)])
def test_sparse_tiles_are_nodata(tmp_path, dtype, nodata, monkeypatch):
    path = tmp_path / "a.tif"
    with creating(path, 3, (150, 170), dtype, **TILED, sparse_ok=True, nodata=nodata) as file:
        file.write(pixels(3, dtype, (20, 20)), window=Window(60, 60, 20, 20))
    ds = ladle.open_images(path, mode="RGB" if dtype == "u1" else "unchanged")
    assert_windows_are(ds, of_rasterio(path), monkeypatch)


@pytest.fixture
def huge(tmp_path):
    """A scene and a mask far over the limit, with values only in their middles."""
    options = {"tiled": True, "blockxsize": 1024, "blockysize": 1024, "compress": "zstd"}
    for name, bands in (("images", 3), ("masks", 1)):
        path = tmp_path / name / "a.tif"
        with creating(path, bands, (30_000, 40_000), "u1", **options, sparse_ok=True) as file:
            file.write(pixels(3, size=(64, 64))[:bands], window=Window(19_968, 14_968, 64, 64))
    return tmp_path


def with_masks(folder):
    images, masks = folder / "images", folder / "masks"
    return ladle.open(
        {"image": ladle.open_images(images), "mask": ladle.open_images(masks, mode="mask")}
    )


def test_the_limit_applies_to_what_is_decoded(huge):
    ds = with_masks(huge)
    assert ds.fields["image"].shape == (3, 30_000, 40_000)
    batch = patches(ds, CenterCrop(64, field=BOTH), length=1)
    assert (batch["image"] == pixels(3, size=(64, 64))).all()
    assert (batch["mask"] == batch["image"][:, 0]).all()
    with pytest.raises(ladle.DataError, match=r"a.tif is too large.*RandomCrop"):
        ds[0]
    with pytest.raises(ladle.DataError, match=r"a.tif is too large"):
        patches(ds, RandomResizedCrop(8, scale=(0.5, 1), field=BOTH))
    views = Views({"a": [RandomCrop(8)], "b": [CenterCrop(64)]})
    assert (patches(ladle.open_images(huge / "images"), views)["b"] == batch["image"]).all()


def test_the_commands_take_scenes(huge, capsys):
    fields = [f"image={huge / 'images'}", f"mask={huge / 'masks'}"]
    assert main(["inspect", "--json", *fields]) == 0
    assert json.loads(capsys.readouterr().out)["fields"]["mask"]["shape"] == [30_000, 40_000]
    assert main(["preview", *fields, "-o", str(huge / "middle.png")]) == 0
    assert main(["bench", *fields, "--seconds", "0.01", "--batch-size", "2"]) == 0
    assert "RandomCrop(256)" in capsys.readouterr().out


def test_scenes_of_several_sizes_crop_with_their_masks_and_boxes(tmp_path):
    for name, size in (("a", (150, 170)), ("b", (99, 260))):
        values = np.zeros((3, *size), "u1")
        values[:, 40:70, 50:120] = 1
        write(tmp_path / f"images/{name}.tif", values, **TILED, compress="lzw")
        write(tmp_path / f"masks/{name}.tif", values[:1])
    ds = with_masks(tmp_path)
    ds = ladle.open({"image": ds, "mask": ds, "box": np.array([[[50, 40, 120, 70]]] * 2)})
    crop = RandomCrop(64, 16, BOTH, fill={"mask": 255}, boxes="box")
    batch = patches(ds, crop, length=16)
    assert (batch["image"][:, 0] == (batch["mask"] == 1)).all()
    assert (batch["mask"] == 255).any()
    areas = (batch["box"][:, 0, 2:] - batch["box"][:, 0, :2]).prod(axis=1)
    assert areas.tolist() == (batch["mask"] == 1).sum(axis=(1, 2)).tolist()
    assert len(set(areas.tolist())) > 4
    assert_same(patches(pickle.loads(pickle.dumps(ds)), crop, length=16), batch)


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_damaged_tile_fails_only_the_patches_that_touch_it(tmp_path, is_cut, capsys):
    tifffile.imwrite(path := tmp_path / "a.tif", pixels(1)[0], tile=(64, 64), compression="zlib")
    data = path.read_bytes()
    path.write_bytes(data[:-50] if is_cut else data[:-50] + bytes(50))
    ds = ladle.open_images(path, mode="L")
    assert (patches(ds, CenterCrop(50))["image"] == pixels(1)[:, 50:100, 60:110]).all()
    with pytest.raises(ladle.DataError, match=r"a.tif has a damaged tile at line 128, column 128"):
        patches(ds, RandomCrop(100), length=32)
    with pytest.warns(UserWarning, match="damaged tile"):
        batch = patches(ds, RandomCrop(100), length=32, skip_errors=32)
    sound = patches(ladle.open({"image": pixels(1)[None]}), RandomCrop(100), length=32)
    is_kept = batch["_weight"] > 0
    assert 0 < is_kept.sum() < 32
    assert (batch["image"][is_kept] == sound["image"][is_kept]).all()
    assert main(["check", str(path)]) == 1
    assert "damaged tile" in capsys.readouterr().out


@pytest.fixture
def decoded(monkeypatch):
    """The numbers of the tiles that are decoded."""
    numbers, decode = [], scenes.Scene._decoded

    def counted(scene, stored):
        numbers.extend(number for number, _ in stored)
        return decode(scene, stored)

    monkeypatch.setattr(scenes.Scene, "_decoded", counted)
    return numbers


@pytest.mark.parametrize("layout", ["deflate", "planar", "floats", "big-endian"])
def test_tiles_that_are_read_again_are_kept(tmp_path, layout, decoded, either_kernel):
    values, options = LAYOUTS[layout]
    ds = ladle.open_images(write(tmp_path / "a.tif", values, **options), mode="unchanged")
    crop, counts = RandomCrop(50, channels_last=False), []
    expected = patches(ladle.open({"image": values[None]}), crop)["image"]
    for _ in range(4):
        decoded.clear()
        batch = patches(ds, crop)["image"]
        np.testing.assert_array_equal(batch, expected, strict=True)
        batch[...] = 0
        counts.append(len(decoded))
    assert counts[0] == counts[1] > 0 == counts[2] == counts[3]


def test_a_scene_that_is_read_whole_is_not_kept(tmp_path, decoded):
    ds = ladle.open_images(write(tmp_path / "a.tif", pixels(), **TILED, compress="lzw"))
    for _ in range(3):
        patches(ds, CenterCrop((150, 170)), length=1)
    assert decoded.count(0) == 3


@pytest.mark.parametrize("count", [1, 6])
def test_kept_tiles_stay_within_the_limit(tmp_path, count, monkeypatch):
    values = np.random.default_rng(0).integers(250, size=(count, 3, 6144 // count, 256), dtype="u1")
    for number, one in enumerate(values):
        tifffile.imwrite(
            tmp_path / f"{number}.tif", one, tile=(128, 128), compression="zstd", photometric="rgb"
        )
    monkeypatch.setattr(tile_cache, "limit_bytes", lambda: 2**20)
    each = ladle.open_images(tmp_path), ladle.open({"image": values})
    crop = RandomCrop(40)
    ours, theirs = (
        ladle.Loader(ds.weighted(np.ones(count), 320), 16, shuffle=True, transform=crop, workers=2)
        for ds in each
    )
    ours[0]
    tracemalloc.start()
    try:
        for batch, expected in zip(ours, theirs, strict=True):
            assert (batch["image"] == expected["image"]).all()
        kept = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, tile_cache.__file__)]
        )
    finally:
        tracemalloc.stop()
    assert 2**16 < sum(trace.size for trace in kept.traces) < 1.1 * 2**20


@pytest.mark.skipif(KERNEL_NAME != "native", reason="NumPy checks its own bounds")
@pytest.mark.parametrize(
    ("size", "use", "window"),
    [
        (15, (0, 0), (0, 0, 4, 4, 0)),
        (16, (4, 0), (0, 0, 4, 4, 0)),
        (16, (0, 1), (0, 0, 4, 4, 0)),
        (16, (0, 0), (-1, 0, 4, 4, 0)),
        (16, (0, 0), (0, 0, 4, 5, 0)),
        (16, (0, 0), (0, 0, 4, 4, 1)),
    ],
)
def test_the_kernel_pastes_nothing_out_of_bounds(size, use, window):
    tiling, out = (1, 2, 2, 4, 4, 1), np.empty(16, "u1")
    with pytest.raises(ValueError, match="bad tiles"):
        kernel.paste_tiles((bytes(size),), np.array([use]), np.array([window]), tiling, out)


def limit_of_worker(batch):
    return batch | {"limit": np.full(len(batch["_index"]), tile_cache.limit_bytes())}


def test_ranks_and_their_workers_divide_a_twentieth_of_the_memory(monkeypatch):
    monkeypatch.setattr("ladle._platform.available_memory", lambda: 2400)
    monkeypatch.setattr("ladle._platform.local_ranks", lambda: 4)
    assert tile_cache._rank_bytes.__wrapped__() == 30
    monkeypatch.undo()
    own, ds = tile_cache.limit_bytes(), ladle.open({"x": np.arange(4)})
    loader = ladle.Loader(ds, 1, transform=limit_of_worker, workers=2, executor="process")
    assert all(0.4 < batch["limit"][0] / own < 0.6 for batch in loader)


@pytest.mark.parametrize("is_same_size", [False, True])
def test_a_replaced_scene_is_read_as_it_is_now(tmp_path, is_same_size):
    values = np.full((3, 150, 170), 3, "u1")
    ds = ladle.open_images(path := write(tmp_path / "a.tif", values, **TILED, compress="lzw"))
    for _ in range(3):
        assert (patches(ds, CenterCrop(50))["image"] == 3).all()
    compression = "lzw" if is_same_size else "zstd"
    data = write(tmp_path / "b.tif", values + 1, **TILED, compress=compression).read_bytes()
    assert (len(data) == path.stat().st_size) == is_same_size
    path.write_bytes(data)
    assert (patches(ds, CenterCrop(50))["image"] == 4).all()


def test_a_patch_at_a_url_downloads_only_the_pieces_that_it_needs(tmp_path, monkeypatch):
    path = write(tmp_path / "a.tif", pixels(4, "u2", (1536, 1536)), tiled=True)
    with s3_server(free_port()) as server, Proxy(server) as proxy:
        set_environment(monkeypatch, proxy.endpoint)
        server.put("scenes")
        server.put("scenes/a.tif", path.read_bytes())
        each = [ladle.open_images(one, mode="unchanged") for one in ("s3://scenes", path)]
        assert_same(*(next(iter(ladle.Loader(one, 1, transform=CenterCrop(8)))) for one in each))
        assert proxy.downloaded() < path.stat().st_size / 3
