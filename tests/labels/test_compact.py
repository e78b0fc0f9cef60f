import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ladle


@given(st.lists(st.integers(0, 2**63 - 1) | st.integers(0, 5)))
def test_without_negatives_it_is_unique_with_its_inverse(ids):
    expected = np.unique(np.array(ids, np.int64), return_inverse=True)
    for got, wanted in zip(ladle.compact(ids), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@given(
    st.lists(st.integers(0, 39)),
    st.integers(0, 60),
    st.sampled_from([40, 1100, 112_378_571, 2**62]),
    st.integers(0, 2**64 - 1),
)
def test_negatives_are_new_distinct_and_in_range(ids, negatives, limit, seed):
    classes, targets = ladle.compact(ids, negatives=negatives, num_classes=limit, seed=seed)
    assert classes[targets].tolist() == ids
    assert len(classes) == min(len(set(ids)) + negatives, limit)
    assert (np.diff(np.r_[-1, classes, limit]) > 0).all()


@pytest.mark.parametrize("limit", [30, 2000])
def test_negatives_are_uniform(limit):
    taken, draws, each = [0, 7, 8, limit - 1], 600, limit // 5
    drawn = [ladle.compact(taken, each, limit, seed)[0] for seed in range(draws)]
    counts = np.delete(np.bincount(np.concatenate(drawn)), taken)
    share = each / (limit - 4)
    assert np.abs(counts - draws * share).max() < 4.5 * np.sqrt(draws * share * (1 - share))


def test_negatives_follow_the_seed_or_else_the_batch():
    def classes(ids, **seed):
        return ladle.compact(ids, 5, 10**6, **seed)[0].tolist()

    assert classes([1, 2], seed=3) == classes([2, 1], seed=3) != classes([1, 2], seed=4)
    assert classes([1, 2]) == classes([1, 2]) != classes([2, 1])


def test_shapes_and_tensors_are_taken():
    ids = torch.tensor([[112_378_570, 4], [4, 9]], dtype=torch.int32)
    classes, targets = ladle.compact(ids)
    assert (classes.tolist(), targets.tolist()) == ([4, 9, 112_378_570], [[2, 0], [0, 1]])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([3, -1],), ValueError, "not be negative, but one is -1"),
        (([1.0],), TypeError, "must be integers, not float64"),
        ((["cat"],), TypeError, "Vocab"),
        (([True],), TypeError, "not bool"),
        (([2**63],), ValueError, "does not fit in int64"),
        (([1], 5), ValueError, "needs num_classes"),
        (([1], -1, 5), ValueError, "negatives must be at least 0"),
        (([5], 0, 5), ValueError, "5 is not below num_classes=5"),
        (([1], 1, 2**63), ValueError, "num_classes must be at most"),
        (([1], 10**12, 10**13), ValueError, "negatives must be at most"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ladle.compact(*arguments)
