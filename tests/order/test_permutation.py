import collections

import numpy as np
import pytest
from making import column, counting

import ladle
from ladle._permutation import Purpose, derive_key, permute


def order(length, seed=0, epoch=0, positions=None):
    positions = np.arange(length) if positions is None else np.array(positions)
    return permute(positions, length, derive_key(Purpose.SHUFFLE, seed, epoch))


def assert_uniform(counts):
    """Chi-squared, within five standard deviations."""
    counts = np.ravel(counts)
    statistic, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    assert abs(statistic - freedom) < 5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("bits", range(1, 19))
def test_every_row_comes_once_around_each_power_of_two(either_kernel, bits):
    for length in (2**bits - 1, 2**bits, 2**bits + 1):
        assert np.array_equal(np.sort(order(length, bits)), np.arange(length))


def test_every_order_of_a_short_length_is_equally_likely():
    counts = collections.Counter(tuple(order(5, epoch=epoch)) for epoch in range(12_000))
    assert len(counts) == 120
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("length", [1025, 2048, 5000])
def test_positions_and_their_neighbours_get_independent_rows(length):
    rows = np.array([order(length, seed, 0, [0, 1, 32, length - 1]) for seed in range(20_000)])
    for other in (1, 2, 3):
        assert_uniform(np.bincount(rows[:, other], minlength=length))
        assert_uniform(np.bincount((rows[:, other] - rows[:, 0]) % length, minlength=length)[1:])
        assert_uniform(np.bincount(rows[:, other] % 25 * 25 + rows[:, 0] % 25))


@pytest.mark.parametrize("length", [10**6, 10**10, 2**62])
def test_one_long_order_shows_no_pattern(length):
    rows, next_epoch = (order(length, 0, epoch, range(200_000)) for epoch in (0, 1))
    for cells in (lambda values: values % 20, lambda values: values // -(-length // 20)):
        assert_uniform(np.bincount(cells(rows[::2]) * 20 + cells(rows[1::2])))
        assert_uniform(np.bincount(cells(rows) * 20 + cells(next_epoch)))


# Checkpoints and splits in the wild depend on these numbers. They must never change.
GOLDEN_ORDERS = {
    (10, 0, 0): [7, 1, 9, 5],
    (1024, 1, 2): [697, 586, 617, 222],
    (1025, 1, 2): [265, 746, 680, 434],
    (5000000, 42, 7): [3500430, 3061192, 4234556, 2109760],
    (10000000000, -1, 0): [7950478105, 5211986614, 640538273, 8125774029],
    (4611686018427387904, 18446744073709551614, 1000000): [
        4284861547784204537,
        1577280157773236619,
        2587258094923985212,
        49217379456760053,
    ],
}
GOLDEN_SEEDS = [4484520877881954143, 8573293472659336148, 8178387727626477500]
GOLDEN_VIEWS = [[4126, 224, 1361], [2000, 2001, 5999], [905, 2840, 6497]]


@pytest.mark.parametrize(("length", "seed", "epoch"), GOLDEN_ORDERS)
def test_version_1_of_the_order_is_pinned(either_kernel, length, seed, epoch):
    ds = ladle.open(np.empty((length, 0), np.uint8))
    loader = ladle.Loader(ds, 1, shuffle=True, seed=seed)
    rows = column(loader.batch(step, epoch) for step in (0, 1, 2, -1))
    assert rows.tolist() == GOLDEN_ORDERS[length, seed, epoch]


def test_version_1_of_row_seeds_and_seeded_views_is_pinned(either_kernel, tmp_path):
    assert ladle.Loader(counting(9), 3, seed=7).batch(1, 2)["_seed"].tolist() == GOLDEN_SEEDS
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.arange(2000) + 2000 * number)
    ds = ladle.open(tmp_path)
    views = ds.split([0.5, 0.5], 1)[1], ds.split([0.5, 0.5], 1, "file")[1], ds.sample_per_file(1, 1)
    assert [view[[0, 1, -1]]["data"].tolist() for view in views] == GOLDEN_VIEWS
