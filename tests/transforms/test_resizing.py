import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from making import assert_same, column
from PIL import Image
from sklearn.datasets import load_sample_image

import ladle
from ladle.transforms import (
    Cast,
    CenterCrop,
    ChannelsFirst,
    Normalize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)

PHOTO = Image.fromarray(load_sample_image("china.jpg"))
SIZES = [(64, 48), (37, 90), (50, 50), (121, 33), (40, 41)]
BOTH = ["image", "mask"]


def through(values, transform, **options):
    return ladle.Loader(ladle.open(values), len(values), transform=transform, **options)[0]["data"]


def one_by_one(steps):
    """Functions of the user's are never fused."""
    return [lambda batch, step=step: step(batch) for step in steps]


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4", "f8"])
@pytest.mark.parametrize("channels", [1, 3, 6])
@pytest.mark.parametrize(("size", "shape"), [(9, (9, 13)), ((31, 8), (31, 8)), ([40], (40, 62))])
def test_resize_is_pytorchs_antialiased_bilinear(dtype, channels, size, shape):
    values = np.random.default_rng(0).uniform(0, 255, (2, channels, 20, 31)).astype(dtype)
    tensor = torch.from_numpy(values.astype("f8"))
    expected = torch.nn.functional.interpolate(
        tensor, shape, mode="bilinear", antialias=True
    ).numpy()
    got = through(values, Resize(size))
    assert got.dtype == dtype
    np.testing.assert_allclose(got, expected, atol=1e-3 if dtype[0] == "f" else 1.01)
    last = through(values.transpose(0, 2, 3, 1), Resize(size, channels_last=True))
    np.testing.assert_array_equal(last.transpose(0, 3, 1, 2), got)


@pytest.mark.parametrize(
    ("side", "size", "expected"),
    [
        (5, 2, [3, 4]),
        (7, 4, [3, 4, 5, 6]),
        (3, 2, [1, 2]),
        (2, 5, [0, 1, 2, 0, 0]),
        (1, 4, [0, 1, 0, 0]),
    ],
)
def test_center_crop_rounds_and_pads_as_torchvision_does(side, size, expected):
    values, crop = np.arange(1, side + 1).reshape(1, 1, side), CenterCrop((1, size))
    assert through(values, crop).ravel().tolist() == expected
    assert crop({"x": values})["x"].ravel().tolist() == expected


def boxes(count, height, width, **options):
    """Each crop's top, left, height and width, read off an image of its coordinates."""
    grid = np.broadcast_to(np.indices((height, width)), (count, 2, height, width))
    got = through(
        grid.astype(np.uint8), RandomResizedCrop((height, width), nearest=True, **options)
    )
    corners = got[:, :, 0, 0].astype(int)
    return (*corners.T, *(got[:, :, -1, -1] - corners + 1).T)


def test_crops_cover_the_scales_ratios_and_places_evenly():
    top, left, height, width = boxes(2000, 100, 100, scale=(0.1, 0.5), ratio=(0.5, 2))
    areas, ratios = height * width / 1e4, np.log2(width / height)
    places = top / (100 - height + 1), left / (100 - width + 1)
    for values, low, high in ((areas, 0.1, 0.5), (ratios, -1, 1), *((one, 0, 1) for one in places)):
        quantiles = np.quantile(values, np.linspace(0, 1, 6))
        np.testing.assert_allclose(quantiles, np.linspace(low, high, 6), atol=0.05 * (high - low))
    assert abs(np.corrcoef([areas, ratios, *places]) - np.eye(4)).max() < 0.08


def test_an_image_that_no_crop_fits_gets_the_largest_central_one():
    assert np.unique(boxes(5, 6, 200, scale=(0.9, 1)), axis=1).T.tolist() == [[0, 96, 6, 8]]


def test_the_draws_of_a_resized_crop_stay_as_released():
    assert np.transpose(boxes(3, 60, 80)).tolist() == [
        [1, 24, 49, 43],
        [21, 12, 35, 32],
        [7, 7, 21, 24],
    ]


STEPS = st.sampled_from(
    [
        RandomResizedCrop((17, 19)),
        Resize(21),
        Resize((18, 25)),
        CenterCrop(17),
        CenterCrop((16, 30)),
        RandomCrop(16, 2),
        RandomCrop((2, 16, 16), 1),
        RandomFlip(),
        (Cast("f4"), Normalize(102, 76.5)),
        Cast("f4"),
    ]
)


@given(st.lists(STEPS, max_size=4), st.sampled_from(["u1", "f4", ">i2"]), st.booleans())
@settings(max_examples=150)
def test_fusing_changes_no_value(either_kernel, steps, dtype, is_last):
    values = np.random.default_rng(0).uniform(0, 255, (3, 3, 20, 24)).astype(dtype)
    steps = [one for step in steps for one in (step if isinstance(step, tuple) else [step])]
    if is_last:
        expected = through(values, one_by_one(steps))
        got = through(values.transpose(0, 2, 3, 1).copy(), [ChannelsFirst(), *steps])
    else:
        got, expected = through(values, steps), through(values, one_by_one(steps))
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "c16", "?"])
def test_channels_first_follows_ops_on_channels_last(either_kernel, dtype):
    clips = np.random.default_rng(0).integers(0, 3, (3, 2, 40, 50, 3)).astype(dtype)
    steps = [RandomCrop(30, 2, channels_last=True), RandomFlip(channels_last=True)]
    steps += [Normalize((0.1, 0.2, 0.3), (0.3, 0.2, 0.1), channels_last=True)] * (dtype != "c16")
    for count in range(len(steps) + 1):
        expected = np.moveaxis(through(clips, steps[:count]), -1, -3)
        np.testing.assert_array_equal(through(clips, [*steps[:count], ChannelsFirst()]), expected)
    with pytest.raises(ValueError, match="first already"):
        through(expected, ChannelsFirst())


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number, size in enumerate(SIZES):
        PHOTO.rotate(40 * number).resize(size).save(root / f"{number}.png")
    return root


RECIPES = [
    [RandomResizedCrop(20), RandomFlip(), Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))],
    [Resize(24), CenterCrop(20), Normalize(0.5, 0.5)],
    [RandomFlip(), Resize(24), RandomCrop(20, 3), RandomFlip(), Cast("f2")],
    [CenterCrop(45), Resize(10)],
    [RandomFlip(), RandomCrop(30)],
]


@pytest.mark.parametrize("steps", RECIPES)
def test_images_of_any_size_come_out_as_their_arrays_would(photos, steps):
    ds = ladle.open_images(photos)
    joined = ladle.concat([ladle.open_images(photos / glob) for glob in ("[01].png", "[2-4].png")])
    batch = ladle.Loader(ds, 5, shuffle=True, transform=steps)[0]
    for slot, row in enumerate(batch["_index"].tolist()):
        alone = {"image": ds[row]["image"][None], "_seed": batch["_seed"][[slot]]}
        for step in steps:
            alone = step(alone)
        np.testing.assert_array_equal(batch["image"][slot], alone["image"][0], strict=True)
    for data, options in (
        (joined, {}),
        (ds, {"workers": 0}),
        (ds, {"workers": 2, "executor": "process"}),
    ):
        loader = ladle.Loader(data, 2, shuffle=True, transform=steps, **options)
        np.testing.assert_array_equal(column(loader, "image"), batch["image"])


def test_images_that_end_in_no_one_size_are_named(photos):
    ds = ladle.open_images(photos)
    for steps in ([], [Resize(24)], [Normalize(0, 1), Resize((8, 8))]):
        with pytest.raises(ladle.DataError, match=r"1\.png has height .*RandomResizedCrop"):
            ladle.Loader(ds, 2, transform=steps)[0]
    with pytest.raises(ladle.DataError, match=r"1\.png .*too small .*Resize"):
        ladle.Loader(ds, 2, transform=RandomCrop(40))[0]
    with pytest.raises(ladle.DataError, match="RandomResizedCrop"):
        ladle.concat([ladle.open_images([photos / name]) for name in ("0.png", "1.png")])[:]


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("size", [150, 60, 20])
def test_a_jpeg_decoded_at_a_smaller_scale_shows_the_same_crop(tmp_path, size, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    PHOTO.resize((637, 421)).save(tmp_path / "a.jpg", quality=95, exif=exif)
    ds = ladle.open_images([tmp_path / "a.jpg"] * 16)
    got = ladle.Loader(ds, 16, transform=RandomResizedCrop(size))[0]["image"]
    expected = through(ds["image"], RandomResizedCrop(size))
    assert 0 < np.abs(got - expected.astype(int)).mean((1, 2, 3)).max() < 5


@pytest.fixture
def pairs(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for number, size in enumerate(SIZES):
        cells = np.random.default_rng(number).choice(np.uint8([0, 200]), (3, 3))
        for folder in ("images", "masks"):
            Image.fromarray(cells).resize(size, Image.NEAREST).save(
                tmp_path / f"{folder}/{number}.png"
            )

    def open_pairs(size=None):
        masks = ladle.open_images(tmp_path / "masks", size, mode="mask")
        return ladle.open({"image": ladle.open_images(tmp_path / "images", size), "mask": masks})

    return open_pairs


def test_a_mask_gets_its_images_crop_and_is_never_blended(pairs):
    steps = [RandomResizedCrop(64, field=BOTH), RandomFlip(field=BOTH)]
    arrays = ladle.open(pairs(48)[:])
    for ds, transform in (
        (pairs(), steps),
        (pairs(48), [Cast("f4", "image"), *steps]),
        (pairs(48), one_by_one(steps)),
        (arrays, [RandomResizedCrop(64, nearest="mask"), steps[1]]),
    ):
        batch = ladle.Loader(ds, 5, transform=transform)[0]
        assert np.unique(batch["mask"]).tolist() == [0, 200]
        assert ((batch["image"][:, 0] > 100) == (batch["mask"] > 0)).mean() > 0.98
    assert_same(
        *(ladle.Loader(pairs(48), 5, transform=one)[0] for one in (steps, one_by_one(steps)))
    )


def test_a_mask_of_another_size_than_its_image_is_named(pairs, tmp_path):
    Image.new("L", (70, 70)).save(tmp_path / "masks/3.png")
    for step in (RandomResizedCrop(8, field=BOTH), RandomCrop(8, field=BOTH)):
        with pytest.raises(ladle.DataError, match=r"masks/3\.png has height and width \(70, 70\)"):
            ladle.Loader(pairs(), 5, transform=step)[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomResizedCrop(0), "size must be at least 1"),
        (lambda: RandomResizedCrop(4, scale=(1, 0.5)), "in order"),
        (lambda: RandomResizedCrop(4, ratio=(0, 1)), "above 0"),
        (lambda: Resize((1, 2, 3)), "height, width"),
        (lambda: Resize(4, "image", nearest="mask"), "does not list"),
        (lambda: through(np.ones((2, 3, 8, 8)), Resize(4, nearest="mask")), "needs a field 'mask'"),
        (lambda: through(np.ones((2, 32, 32, 3)), Resize(4)), "channels_last=True"),
    ],
)
def test_mistakes_are_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_flip_before_resizing_a_mask_picks_the_same_pixels_when_fused(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 9, (40, 52), "u1")).save(
        tmp_path / "a.png"
    )
    masks, steps = ladle.open_images(tmp_path, mode="mask"), [RandomFlip(1), Resize((30, 22))]
    fused, unfused = (
        ladle.Loader(masks, 1, transform=one)[0] for one in (steps, one_by_one(steps))
    )
    assert_same(fused, unfused)


@pytest.mark.parametrize("step", [CenterCrop(4), Resize(4), RandomResizedCrop(4)])
def test_an_axis_of_variable_length_is_not_resized_with_its_padding(step):
    frames = ladle.open(np.ones((9, 6)), offsets=np.array([0, 7, 9]), pad_value=0)
    with pytest.raises(ValueError, match="would take the padding of 'data' for data"):
        ladle.Loader(frames, 2, transform=step)
    clips = ladle.open(np.ones((9, 6, 6)), offsets=np.array([0, 7, 9]), pad_value=0)
    assert ladle.Loader(clips, 2, transform=step)[0]["data"].shape == (2, 7, 4, 4)


def test_a_centre_crop_refuses_an_image_and_a_mask_of_different_sizes(tmp_path):
    crop = CenterCrop(4, field=BOTH)
    with pytest.raises(ValueError, match="needs fields of one height and width"):
        crop({"image": np.ones((1, 3, 12, 12)), "mask": np.ones((1, 6, 6))})
    fields = {}
    for name, side in zip(BOTH, (12, 6), strict=True):
        Image.new("L", (side, side)).save(tmp_path / f"{name}.png")
        fields[name] = ladle.open_images([tmp_path / f"{name}.png"])
    with pytest.raises(ladle.DataError, match="cannot treat them alike"):
        ladle.Loader(ladle.open(fields), 1, transform=crop)[0]
