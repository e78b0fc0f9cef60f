import io
import pickle
import random

import numpy as np
import pytest
from PIL import Image

import ladle
from ladle._media.images import decoding, plain_jpegs
from ladle.transforms import (
    Cast,
    CenterCrop,
    ChannelsFirst,
    Normalize,
    PerImage,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    Views,
)

LARGE = [RandomResizedCrop(40, scale=(0.3, 1)), RandomFlip(), Normalize(0.5, 0.25)]
SMALL = [RandomCrop(16, padding=12, fill=9), RandomFlip()]
LISTS = {"a": LARGE, "b": LARGE, "c": SMALL, "d": [Resize(36), CenterCrop(20)]}
KEYS = ["_index", "_weight", "_seed"]


def same(image):
    return image


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEGs and PNGs, too small to be decoded at a reduced scale."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("photos")
    for row in range(12):
        pixels = rng.integers(0, 256, (*rng.integers(40, 70, 2), 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{row:02}.{'jpg' if row % 3 else 'png'}")
    return ladle.open({"image": ladle.open_images(folder), "label": np.arange(12)})


@pytest.fixture(scope="module")
def arrays():
    return ladle.open({"image": np.random.default_rng(0).integers(0, 256, (12, 3, 40, 44), "u1")})


def first_batch(ds, transform, **options):
    return ladle.Loader(ds, 12, transform=transform, executor="thread", **options)[0]


def assert_same(one, other):
    assert list(one) == list(other)
    for name in one:
        np.testing.assert_array_equal(one[name], other[name], name)


def test_each_key_becomes_a_field_in_the_place_of_the_image(photos):
    batch = first_batch(photos, Views(LISTS))
    assert list(batch) == [*LISTS, "label", *KEYS]
    assert [batch[key].shape[1:] for key in "acd"] == [(3, 40, 40), (3, 16, 16), (3, 20, 20)]
    assert (batch["a"] != batch["b"]).any(axis=(1, 2, 3)).all()
    plain = first_batch(photos, LISTS["d"])
    np.testing.assert_array_equal(batch["d"], plain["image"])
    np.testing.assert_array_equal(batch["_seed"], plain["_seed"])
    a, label = first_batch(photos, Views(LISTS), output=("a", "label"))
    assert (a == batch["a"]).all()
    assert label.tolist() == list(range(12))


@pytest.mark.parametrize("before", [[], [RandomFlip()], [Resize(48)], [RandomCrop(44, 5, fill=3)]])
@pytest.mark.parametrize("source", ["photos", "arrays", "mixed"])
def test_fused_views_equal_those_of_images_in_memory(request, source, before):
    if source == "mixed":
        parts = [request.getfixturevalue(name)[["image"]] for name in ("photos", "arrays")]
        ds = ladle.concat(parts).select(slice(1, None, 2))
    else:
        ds = request.getfixturevalue(source)
    unfused = first_batch(ds, [PerImage(same), *before, Views(LISTS)])
    assert_same(first_batch(ds, [*before, Views(LISTS)]), unfused)


def test_each_image_is_decoded_once(photos, monkeypatch):
    counts, decode, decode_jpegs = [], decoding.decode, plain_jpegs.decode
    loader = ladle.Loader(photos.select([*range(12)]), 12, transform=Views(LISTS))
    monkeypatch.setattr(decoding, "decode", lambda *given: counts.append(1) or decode(*given))
    monkeypatch.setattr(
        plain_jpegs, "decode", lambda *given: counts.append(len(given[0])) or decode_jpegs(*given)
    )
    loader[0]
    assert sum(counts) == 12


def test_a_large_jpeg_is_decoded_at_the_scale_that_its_finest_view_needs():
    pixels = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
    ds = ladle.open(np.array([jpeg.getvalue()], object)).decode_images("data")
    batch = first_batch(ds, Views({"tiny": Resize((16, 16)), "sharp": CenterCrop(8)}))
    np.testing.assert_array_equal(batch["sharp"][0], ds[0]["data"][:, 124:132, 124:132])


def test_views_are_fresh_each_epoch_and_depend_on_nothing_else(photos):
    loader = ladle.Loader(photos, 1, transform=pickle.loads(pickle.dumps(Views(LISTS))))
    first, second = (np.concatenate([batch["b"] for batch in loader]) for _ in range(2))
    assert (first != second).any(axis=(1, 2, 3)).all()
    np.testing.assert_array_equal(first_batch(photos, Views({"z": SMALL, "b": LARGE}))["b"], first)


def test_the_draws_do_not_change_between_releases():
    ds = ladle.open(np.tile(np.arange(1000), (3, 1, 1)))
    batch = first_batch(ds, Views({"a": RandomCrop(1), "b": RandomCrop(1)}))
    assert [batch[key].ravel().tolist() for key in "ab"] == [[584, 619, 995], [622, 299, 298]]


def brighten(image):
    return image.point(lambda value, by=random.randrange(100): value // 2 + by)  # noqa: B008


def test_the_users_code_draws_anew_for_each_view(photos):
    def noise(batch):
        batch["image"] += ladle.rng(batch).integers(1, 99, batch["image"].shape, np.uint8)
        return batch

    colours, noisy = [CenterCrop(32), PerImage(brighten)], [CenterCrop(32), noise]
    views = Views({"a": colours, "b": colours, "c": noisy, "d": noisy, "e": CenterCrop(32)})
    (batch,) = ladle.Loader(photos, 12, transform=views, workers=2)
    assert_same(batch, ladle.Loader(photos, 12, transform=views, workers=0)[0])
    assert (batch["a"] != batch["b"]).any(axis=(1, 2, 3)).sum() > 9
    assert (batch["c"] != batch["d"]).any()
    np.testing.assert_array_equal(batch["e"], first_batch(photos, CenterCrop(32))["image"])


@pytest.mark.parametrize("before", [[], [lambda batch: batch]])
def test_a_change_in_place_stays_in_its_view(arrays, before):
    def erase(batch):
        batch["image"][:] = 0
        return batch

    batch = first_batch(arrays, [*before, Views({"a": erase, "b": [], "c": []})])
    assert not batch["a"].any()
    assert not np.shares_memory(batch["b"], batch["c"])
    np.testing.assert_array_equal(batch["c"], arrays["image"])


def test_a_call_in_a_list_does_not_repeat_the_lists_draws(arrays):
    flip = RandomFlip()
    batch = first_batch(arrays, Views({"a": [flip, lambda batch: flip(batch)]}))
    assert (batch["a"] != arrays["image"]).any()


def test_a_list_that_begins_with_per_image_gets_each_own_size(photos):
    measure = PerImage(lambda image: np.array([[image.height, image.width]]))
    batch = first_batch(photos, Views({"size": measure, "d": LISTS["d"]}))
    assert batch["size"].reshape(-1, 2).tolist() == [[*row["image"].shape[1:]] for row in photos]
    np.testing.assert_array_equal(batch["d"], first_batch(photos, LISTS["d"])["image"])


def test_a_later_normalize_takes_all_the_views(photos):
    normalize, crops = Normalize((0.1, 0.2, 0.3), 0.5), {"a": LARGE[:2], "c": SMALL}
    inside = Views({key: [*crop, normalize] for key, crop in crops.items()})
    assert_same(first_batch(photos, [Views(crops), normalize]), first_batch(photos, inside))
    with pytest.raises(ValueError, match="cannot tell which field"):
        first_batch(photos, [Views(crops), PerImage(brighten)])


def test_each_view_of_variable_length_rows_has_its_lengths():
    ds = ladle.open(np.arange(1, 10), offsets=np.array([0, 7, 9]), pad_value=-1)
    batch = first_batch(ds, Views({"crop": RandomCrop((3,)), "whole": []}))
    assert list(batch) == ["crop", "crop_length", "whole", "whole_length", *KEYS]
    assert batch["crop"][1].tolist() == [8, 9, -1]
    assert (batch["crop_length"].tolist(), batch["whole_length"].tolist()) == ([3, 2], [7, 2])


def test_each_direct_call_draws_anew(arrays):
    batch, views = first_batch(arrays, None), Views({"a": SMALL})
    first, second = views(batch), views(batch)
    assert_same(first, first_batch(arrays, views))
    assert (first["a"] != second["a"]).any()


def test_an_image_that_one_view_cannot_take_is_named(photos):
    views = Views({"a": LARGE, "b": RandomCrop(41)})
    small = next(row for row in range(12) if min(photos[row]["image"].shape[1:]) < 41)
    with pytest.raises(ladle.DataError, match=rf"{small}\.(jpg|png) has height and width"):
        first_batch(photos, views)


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"mask": []}, "would replace the field 'mask'"),
        ({"_seed": []}, "would replace"),
        ({"a": RandomFlip()}, "line up"),
        ({"a": RandomFlip(field=["image", "mask"])}, "also changes 'mask'"),
        ({"a": lambda batch: batch | {"more": batch["mask"] + 1}}, "also changes 'more'"),
        ({"a": lambda batch: {}}, "drops 'image'"),
        ({"a": Views({"b": []})}, "Views of its own"),
        ({}, "at least one"),
    ],
)
def test_lists_that_would_lose_or_misalign_a_field_are_refused(arrays, lists, message):
    ds = ladle.open({"image": arrays, "mask": np.zeros((12, 40, 44), np.uint8)})
    with pytest.raises(ValueError, match=message):
        first_batch(ds, Views(lists, field="image"))


def test_a_view_under_its_fields_own_name_leaves_later_batches_alike():
    ds = ladle.open({"x": np.random.default_rng(0).integers(0, 256, (12, 16, 16, 3), np.uint8)})
    views = Views({"x": ChannelsFirst(), "b": []})
    unfused = [Cast("int16"), Cast("uint8"), views]
    for batch in ladle.Loader(ds, 2, transform=unfused, workers=0):
        np.testing.assert_array_equal(batch["x"], batch["b"].transpose(0, 3, 1, 2))


def test_another_field_may_keep_its_sizes_until_after_the_views(photos):
    ds = ladle.open({"a": photos[["image"]], "b": photos[["image"]]})
    views = Views({"view": [Resize((8, 8)), PerImage(same)]}, field="a")
    batch = first_batch(ds, [views, PerImage(same, field="b"), Resize((8, 8), field="b")])
    np.testing.assert_array_equal(batch["view"], batch["b"])


@pytest.mark.parametrize("kind", [RandomCrop, RandomResizedCrop])
def test_a_crop_moves_boxes_before_views_and_is_refused_within_them(photos, kind):
    ds = ladle.open({"image": photos[["image"]], "boxes": np.tile([9.0, 9, 30, 30], (12, 1, 1))})
    crop = kind(24, boxes="boxes")
    alone, batch = first_batch(ds, crop), first_batch(ds, [crop, Views({"a": [], "b": []})])
    np.testing.assert_array_equal(batch["boxes"], alone["boxes"])
    np.testing.assert_array_equal(batch["b"], alone["image"])
    with pytest.raises(ValueError, match="also changes 'boxes'"):
        first_batch(ds, Views({"a": crop}, field="image"))


def test_boxes_cannot_follow_a_view_that_has_moved_without_them(arrays):
    ds = ladle.open({"image": arrays, "boxes": np.tile([2.0, 2, 9, 9], (12, 1, 1))})
    with pytest.raises(ValueError, match="Views cannot move boxes"):
        first_batch(ds, Views({"a": Resize(20)}, field="image"))
    ds = ladle.open({"image": arrays, "y": ds["boxes"]})
    with pytest.raises(ValueError, match="only some of the moves of 'a'"):
        first_batch(ds, [Views({"a": Resize(20)}, field="image"), RandomFlip(boxes="y")])


def test_views_of_variable_length_rows_reach_collate_fn_without_padding(tmp_path):
    for length in 3, 5:
        np.save(tmp_path / f"{length}.npy", np.arange(1, length + 1))
    ds = ladle.open(tmp_path, row_per_file=True, pad_value=0)
    views = Views({"whole": [], "part": RandomCrop((4,))})
    rows = ladle.Loader(ds, 2, transform=views, collate_fn=list)[0]
    assert [(len(row["whole"]), len(row["part"])) for row in rows] == [(3, 3), (5, 4)]
    with pytest.raises(ValueError, match="would replace the field 'part_length'"):
        first_batch(ladle.open({"data": ds, "part_length": np.arange(2)}), views)
