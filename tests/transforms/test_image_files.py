"""What transforms know of image files, and PerImage on files that differ in size."""

import numpy as np
import pytest
from making import assert_same
from PIL import Image, ImageOps

import ladle
from ladle.transforms import CenterCrop, PerImage, RandomFlip, RandomResizedCrop, Resize

SIZES = [(64, 48), (37, 90), (50, 50), (121, 33)]
BOTH = ["image", "mask"]


@pytest.fixture
def pairs(tmp_path):
    for folder in BOTH:
        (tmp_path / folder).mkdir()
        for number, size in enumerate(SIZES):
            cells = np.random.default_rng(number).choice(np.uint8([0, 200]), (3, 3))
            image = Image.fromarray(cells).resize(size, Image.Resampling.NEAREST)
            image.save(tmp_path / folder / f"{number}.png")
    masks = ladle.open_images(tmp_path / "mask", mode="mask")
    return ladle.open({"image": ladle.open_images(tmp_path / "image"), "mask": masks})


def size_of(image):
    return np.array(image.size)


def batch_of(ds, transform, **options):
    return ladle.Loader(ds, len(ds), transform=transform, **{"workers": 0} | options)[0]


def test_first_in_the_list_it_gets_each_image_at_its_own_size(pairs, tmp_path):
    images, sizes = ladle.open_images(tmp_path / "image"), np.array(SIZES)
    files = np.array([path.read_bytes() for path in sorted(tmp_path.glob("image/*"))], object)
    for ds in (
        images,
        ladle.concat([images.select([0]), images.select([1, 2, 3])]),
        ladle.open({"image": files}).decode_images("image"),
    ):
        np.testing.assert_array_equal(batch_of(ds, PerImage(size_of))["image"], sizes)
    loader = ladle.Loader(images, 2, shuffle=True, transform=PerImage(size_of), workers=2)
    for batch in loader:
        np.testing.assert_array_equal(batch["image"], sizes[batch["_index"]])
    shorter = batch_of(images, [Resize(20), PerImage(size_of)])["image"]
    assert shorter.tolist() == [[26, 20], [20, 48], [20, 20], [73, 20]]


@pytest.mark.parametrize(
    "steps",
    [
        [RandomResizedCrop(16, field=BOTH), RandomFlip(field=BOTH)],
        [Resize(24, BOTH), CenterCrop(20, BOTH)],
    ],
)
def test_built_in_transforms_after_it_give_what_they_give_without_it(pairs, steps):
    twice = PerImage(lambda image: ImageOps.invert(ImageOps.invert(image)), "image")
    assert_same(batch_of(pairs, [twice, *steps]), batch_of(pairs, steps))


def test_files_that_end_in_no_one_size_are_refused(pairs):
    with pytest.raises(ValueError, match=r"in row 0 but .* in row 1"):
        batch_of(pairs, PerImage(ImageOps.mirror, BOTH))


def test_grey_files_of_a_given_size_are_not_taken_for_masks(pairs, tmp_path):
    modes = {"x": "RGB", "y": "L"}
    ds = ladle.open({n: ladle.open_images(tmp_path / "image", 30, mode=modes[n]) for n in modes})
    batch = batch_of(ds, Resize(7, list(modes)))
    np.testing.assert_allclose(batch["y"], batch["x"][:, :1], atol=1)


def test_windows_of_saved_masks_are_never_blended(tmp_path):
    (tmp_path / "masks").mkdir()
    for number in range(4):
        classes = np.indices((20, 20)).sum(0) % 2 * 200
        Image.fromarray(classes.astype(np.uint8)).save(tmp_path / "masks" / f"{number}.png")
    ladle.open_images(tmp_path / "masks", mode="mask").save(tmp_path / "saved")
    clips = ladle.open(tmp_path / "saved").windows(2)
    resized = ladle.Loader(clips, 2, transform=Resize((13, 13)))[0]["image"]
    assert set(np.unique(resized)) == {0, 200}
