"""Each use of a random transform on a row draws afresh, and the same on every run."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from making import column, numbered

import ladle
import ladle.torch
from ladle.transforms import RandomCrop, RandomFlip

IMAGES = numbered(200, 32, 32)
CROP = RandomCrop(24)


def make(transform, size=200, **options):
    return ladle.Loader(ladle.open(IMAGES), size, transform=transform, **options)


def corners(images):
    """Where each crop lies in its image."""
    return (np.asarray(images)[:, 0, 0] - IMAGES[:, 0, 0]).astype(int)


def assert_independent(*draws):
    for one, other in itertools.combinations(draws, 2):
        assert np.mean(one == other) < 0.1


class MyCrop(RandomCrop):
    pass


def two_views(batch):
    return {"a": CROP(batch)["data"], "b": CROP(batch)["data"]}


@pytest.mark.parametrize(
    "second",
    [CROP, RandomCrop(24), MyCrop(24), lambda batch: CROP(copy.deepcopy(batch))],
    ids=["the same", "another", "a subclass", "on a copy"],
)
def test_two_views_differ_and_the_first_is_that_of_a_single_use(second):
    batch = make(lambda batch: {"a": CROP(batch)["data"], "b": second(batch)["data"]})[0]
    assert_independent(corners(batch["a"]), corners(batch["b"]))
    np.testing.assert_array_equal(batch["a"], make(CROP)[0]["data"])


def test_a_single_use_keeps_the_draws_of_the_first_release():
    assert corners(make(CROP)[0]["data"])[:6].tolist() == [194, 259, 66, 101, 70, 132]


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 3}, {"executor": "process"}])
def test_the_views_are_the_same_for_any_workers_and_batch_size_and_new_each_epoch(options):
    expected, loader = make(two_views)[0], make(two_views, 7, **options)
    batches = list(loader)
    for name in "ab":
        np.testing.assert_array_equal(column(batches, name), expected[name])
    assert_independent(corners(column(loader, "b")), corners(expected["b"]))


def test_a_batch_that_is_transformed_in_parts_has_one_use_for_each_row():
    def in_parts(batch):
        return {"data": column(map(CROP, ladle.split_batch(batch, 3)), "data")}

    np.testing.assert_array_equal(make(in_parts)[0]["data"], make(CROP)[0]["data"])


@pytest.mark.parametrize("other", [MyCrop(24, field="b"), lambda b: RandomCrop(24, field="b")(b)])
def test_a_listed_transform_keeps_its_draws_beside_a_use_that_is_reached_otherwise(other):
    ds = ladle.open({"a": IMAGES, "b": IMAGES})
    batch = ladle.Loader(ds, 200, transform=[RandomCrop(24, field="a"), other])[0]
    assert_independent(corners(batch["a"]), corners(batch["b"]))
    np.testing.assert_array_equal(batch["a"], make(CROP)[0]["data"])


def test_uses_after_delivery_differ_and_repeat_when_the_batch_is_fetched_again():
    loader = make(None)
    once, again = two_views(loader.batch(0, 0)), two_views(next(iter(loader)))
    assert_independent(corners(once["a"]), corners(once["b"]))
    np.testing.assert_equal(once, again)


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("kind", [ladle.Loader, ladle.torch.Loader])
@pytest.mark.parametrize("transform", [RandomFlip(), lambda batch: RandomFlip()(batch)])
def test_a_flip_after_delivery_does_not_undo_the_loaders(transform, kind, executor):
    def flipped_again(batch):
        return RandomFlip()({name: np.asarray(values) for name, values in batch.items()})

    loader = kind(ladle.open(IMAGES), 5, transform=transform, executor=executor)
    expected = make([RandomFlip(), RandomFlip()])[0]["data"]
    np.testing.assert_array_equal(column(map(flipped_again, loader), "data"), expected)
    assert 0.35 < np.mean(corners(expected) == 0) < 0.65


def test_a_call_on_another_thread_counts_as_a_use_on_the_batch():
    crop = ladle.transforms.RandomCrop(2)

    def here_and_there(batch):
        with ThreadPoolExecutor(1) as pool:
            return {"a": pool.submit(crop, batch).result()["data"], "b": crop(batch)["data"]}

    def twice_here(batch):
        return {"a": crop(batch)["data"], "b": crop(batch)["data"]}

    ds = ladle.open(np.arange(8 * 81).reshape(8, 9, 9))
    found, expected = (
        ladle.Loader(ds, 8, transform=one)[0] for one in (here_and_there, twice_here)
    )
    assert (found["a"] == expected["a"]).all()
    assert (found["b"] == expected["b"]).all()
