"""Warnings are errors in these tests, so a case that expects none asserts only its rows."""

import importlib.metadata

import numpy as np
import pytest
from making import column, counting

import ladle
from ladle.transforms import Cast, RandomFlip


def noisy(batch):
    return batch | {"noise": ladle.rng(batch).random(len(batch["data"]))}


def chosen(ds, epoch):
    return ds.select(np.random.default_rng(epoch).permutation(len(ds)))


@pytest.mark.parametrize(
    "build",
    [
        lambda ds, path, epoch: ladle.Loader(ds, 4, shuffle=True),
        lambda ds, path, epoch: ladle.Loader(ds, 100, shuffle=True),
        lambda ds, path, epoch: ladle.Loader(ladle.open(path), 4, shuffle=True),
        lambda ds, path, epoch: ladle.Loader(ladle.wrap(ds), 4, shuffle=True),
        lambda ds, path, epoch: ladle.Loader(ds.weighted(np.ones(20)), 4),
        lambda ds, path, epoch: ladle.Loader(ds, 4, transform=noisy),
        lambda ds, path, epoch: ladle.Loader(ds, 4, collate_fn=lambda _: np.random.rand()),  # noqa: NPY002
        lambda ds, path, epoch: ladle.Loader(chosen(ds, epoch), 4, transform=RandomFlip()),
        lambda ds, path, epoch: ladle.Loader(chosen(ds, epoch), 4, transform=lambda batch: batch),
    ],
)
def test_a_new_loader_for_each_epoch_warns(build, tmp_path):
    np.save(path := tmp_path / "a.npy", np.ones((20, 16, 16)))
    ds = ladle.open(path)
    with pytest.warns(UserWarning, match=r"replays.*set_epoch") as caught:
        [list(build(ds, path, epoch)) for epoch in range(2)]
    assert [one.filename for one in caught] == [__file__]


@pytest.mark.parametrize(
    "options",
    [
        lambda epoch: {},
        lambda epoch: {"transform": Cast("f4")},
        lambda epoch: {"transform": lambda batch: batch},
        lambda epoch: {"shuffle": True, "seed": epoch},
        lambda epoch: {"shuffle": True, "workers": epoch},
    ],
)
def test_a_new_loader_that_repeats_nothing_random_does_not_warn(options):
    ds = counting(20)
    for epoch in range(3):
        assert sorted(column(ladle.Loader(ds, 4, **options(epoch)))) == list(range(20))


def test_setting_each_new_loaders_epoch_gives_new_orders_and_no_warning():
    ds, orders = counting(20), set()
    for epoch in range(3):
        (loader := ladle.Loader(ds, 4, shuffle=True)).set_epoch(epoch)
        orders.add(tuple(column(loader)))
    assert len(orders) == 3


def test_a_loop_over_the_parts_of_a_split_does_not_warn():
    parts = counting(20).split([0.5, 0.5])
    assert [len(list(ladle.Loader(part, 4, shuffle=True))) for part in parts] == [3, 3]


SHARED = counting(20)


@pytest.mark.parametrize("repeat", range(2))
def test_a_test_runner_that_repeats_a_function_gets_no_warning(repeat):
    assert len(list(ladle.Loader(SHARED, 4, shuffle=True))) == 5


def test_repeating_a_whole_run_does_not_warn():
    ds, runs = counting(20), []
    for _ in range(2):
        loader = ladle.Loader(ds, 4, shuffle=True)
        runs.append([column(loader).tolist() for _ in range(2)])
    assert runs[0] == runs[1]


@pytest.mark.parametrize("last_batch", ["keep", "pad", "merge", "drop"])
@pytest.mark.parametrize("rows", [2, 12, 23])
def test_the_samplers_length_is_the_number_of_this_ranks_real_rows(rows, last_batch):
    for rank in range(3):
        options = {"rank": rank, "world_size": 3, "last_batch": last_batch}
        loader = ladle.Loader(counting(rows), global_batch_size=4, **options)
        assert len(loader.sampler) == sum((batch["_weight"] > 0).sum() for batch in loader)
        assert loader.batch_size == [2, 1, 1][rank]
    assert ladle.Loader(counting(rows), 5, rank=1, world_size=3).batch_size == 5


def test_the_version_is_that_of_the_distribution():
    assert ladle.__version__ == importlib.metadata.version("ladle")
