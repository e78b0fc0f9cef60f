"""PerImage and the refusals, with the real torchvision, timm, kornia and albumentations."""

import functools
import os
import random
import re

import kornia
import numpy as np
import pytest
import timm.data
import torch
from making import column
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import ladle
from ladle.transforms import Normalize, PerImage, RandomFlip

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 40, 48), np.uint8)
IMAGES = [Image.fromarray(one.transpose(1, 2, 0)) for one in PIXELS]
DS = ladle.open({"image": PIXELS, "label": np.arange(6)})
JITTER = v2.ColorJitter(0.5, 0.5)
TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def images(transform, ds=DS, size=6, **options):
    return column(ladle.Loader(ds, size, transform=transform, **{"workers": 0} | options), "image")


class Stronger(v2.ColorJitter):
    pass


class OnTensors(v2.Transform):
    def forward(self, batch):
        return {"image": v2.RandomInvert(1)(torch.from_numpy(batch["image"])).numpy()}


@pytest.mark.parametrize(
    "transform",
    [
        JITTER,
        Stronger(0.9),
        JITTER.forward,
        v2.RandomHorizontalFlip(),
        v2.Normalize(MEAN, STD),
        v2.Lambda(np.negative),
        v2.Compose([JITTER]),
        v2.RandomApply([JITTER]),
        v2.functional.hflip,
        functools.partial(v2.functional.resize, size=8),
        torch.nn.Sequential(torch.nn.Sequential(JITTER)),
        v1.ToTensor(),
        v1.RandomHorizontalFlip(),
        v1.Compose([RandomFlip(), v1.ColorJitter(0.5)]),
        timm.data.create_transform(32, is_training=True),
        timm.data.rand_augment_transform("rand-m9", {}),
        kornia.augmentation.RandomHorizontalFlip(),
    ],
    ids=lambda one: type(one).__name__,
)
def test_a_transform_of_single_images_is_refused_when_the_loader_is_built(transform):
    for given in (transform, [RandomFlip(), transform]):
        with pytest.raises(TypeError, match=r"Write ladle\.transforms\.PerImage\("):
            ladle.Loader(DS, 2, transform=given)


@pytest.mark.parametrize("transform", [v2.MixUp(num_classes=6), timm.data.Mixup()])
def test_a_transform_that_mixes_rows_is_sent_to_the_training_loop(transform):
    with pytest.raises(TypeError, match="training loop"):
        ladle.Loader(DS, 2, transform=transform)


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1}, {"executor": "thread"}])
@pytest.mark.parametrize(
    "transform",
    [
        lambda batch: JITTER(batch),
        lambda batch: {"image": v2.Compose([v2.RandomHorizontalFlip()])(batch["image"])},
        PerImage(lambda image: JITTER(np.asarray(image))),
    ],
)
def test_a_function_that_passes_arrays_to_v2_is_refused_at_its_first_batch(transform, options):
    with pytest.raises(TypeError, match=r"returns unchanged.*PerImage"):
        column(ladle.Loader(DS, 2, transform=transform, **options), "image")


def test_what_does_work_on_a_batch_is_not_refused():
    np.testing.assert_array_equal(images(OnTensors()), 255 - PIXELS)
    composed = v1.Compose([RandomFlip(1), v1.Lambda(lambda batch: batch)])
    np.testing.assert_array_equal(images(composed), PIXELS[..., ::-1])
    assert JITTER(PIXELS) is PIXELS


@pytest.mark.parametrize(
    "transform",
    [
        v1.Compose([v1.Resize(20), v1.CenterCrop(16), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
        v2.Compose([v2.Resize(20), v2.Grayscale(), *TO_FLOAT]),
        v2.Compose([*TO_FLOAT, v2.ToDtype(torch.float16)]),
        timm.data.create_transform(32),
        timm.data.create_transform(32, use_prefetcher=True),
    ],
    ids=["v1", "v2", "float16", "timm", "timm's arrays"],
)
def test_per_image_gives_what_the_library_does(transform):
    expected = np.stack([np.asarray(transform(image)) for image in IMAGES])
    np.testing.assert_array_equal(images(PerImage(transform)), expected, strict=True)


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomResizedCrop(16), JITTER, v2.TrivialAugmentWide()]),
        timm.data.create_transform(32, is_training=True, auto_augment="rand-m9", re_prob=0.5),
    ],
    ids=["v2", "timm"],
)
def test_random_transforms_differ_by_row_and_not_by_workers_or_batch_size(transform):
    copies = ladle.open({"image": PIXELS[[0] * 6]})
    expected = images(PerImage(transform), copies)
    assert len(np.unique(expected, axis=0)) == 6
    np.testing.assert_array_equal(images(PerImage(transform), copies, 2, workers=2), expected)


def test_built_in_transforms_follow_per_image():
    got = images([PerImage(v2.RandomInvert(1)), Normalize(MEAN, STD)])
    expected = v2.Compose([*TO_FLOAT, v2.Normalize(MEAN, STD)])(torch.from_numpy(255 - PIXELS))
    np.testing.assert_allclose(got, expected.numpy(), atol=1e-6)


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
def test_an_image_and_its_mask_move_together_or_are_refused(library):
    cells = 200 * (PIXELS[:, 0, :2, :2] > 127).repeat(32, 1).repeat(32, 2).astype("u1")
    ds = ladle.open({"image": cells[:, None].repeat(3, 1), "mask": cells})
    bilinear = library.InterpolationMode.BILINEAR
    moves = [library.RandomResizedCrop(64), library.RandomRotation(30, bilinear)]
    moves = library.Compose([*moves, library.RandomHorizontalFlip()])
    batch = ladle.Loader(ds, 6, transform=PerImage(moves, ["image", "mask"]))[0]
    assert np.unique(batch["mask"]).tolist() == [0, 200]
    assert ((batch["image"][:, 0] > 100) == (batch["mask"] > 0)).mean() > 0.98
    with pytest.raises(ValueError, match=r"PerImage\(moves, field=\['image', 'mask'\]\)"):
        ladle.Loader(ds, 6, transform=PerImage(moves, "image"))
    jittered = ladle.Loader(ds, 6, transform=PerImage(JITTER, "image"))[0]
    np.testing.assert_array_equal(jittered["mask"], cells)
    with pytest.raises(ValueError, match="scaled or blended"):
        ladle.Loader(ds, 6, transform=PerImage(v1.ToTensor(), ["image", "mask"]))[0]


def test_the_function_advised_for_albumentations_is_seeded_by_row(monkeypatch):
    monkeypatch.setitem(os.environ, "NO_ALBUMENTATIONS_UPDATE", "1")  # it would ask PyPI
    import albumentations

    transform = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1)])
    with pytest.raises(TypeError, match="PerImage") as caught:
        ladle.Loader(DS, 2, transform=transform)
    names = {"transform": transform, "np": np, "random": random}
    exec(re.search(r"def augment.*", str(caught.value), re.S)[0], names)
    copies = ladle.open({"image": PIXELS[[0] * 6]})
    expected = images(PerImage(names["augment"]), copies)
    assert len(np.unique(expected, axis=0)) == 6
    np.testing.assert_array_equal(
        images(PerImage(names["augment"]), copies, 2, workers=2), expected
    )
