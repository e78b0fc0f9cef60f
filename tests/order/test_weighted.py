import hashlib
import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import column, counting
from scipy.stats import chisquare

import ladle

GOLDEN = Path(__file__).parent / "golden/v1-weighted-states.json"
SHUFFLES = st.sampled_from([False, True, "block"])


def epoch(sample, number, **options):
    return ladle.Loader(sample, len(sample), **options).batch(0, number)["_index"]


def assert_rounded(counts, expected):
    assert (np.floor(expected + 1e-9) <= counts).all()
    assert (counts <= np.ceil(expected - 1e-9)).all()


@given(
    st.lists(st.sampled_from([0, 0, 1e-300, 0.1, 1, 3, 1e308]), min_size=1, max_size=50).filter(
        any
    ),
    st.integers(1, 3000),
    SHUFFLES,
    st.integers(0, 2**62),
)
def test_a_row_comes_its_expected_number_of_times(either_kernel, weights, length, shuffle, number):
    rows = epoch(counting(len(weights)).weighted(weights, length), number, shuffle=shuffle)
    shares = np.divide(weights, max(weights))
    assert_rounded(np.bincount(rows, minlength=len(weights)), length * shares / shares.sum())
    assert np.take(weights, rows).all()


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=80),
    st.integers(1, 500),
    SHUFFLES,
    st.sampled_from(["i1", "u8", "f4", "U", "O"]),
)
def test_classes_come_in_equal_parts(labels, length, shuffle, dtype):
    values = (
        np.array(labels).astype("U").astype(object)
        if dtype == "O"
        else np.array(labels).astype(dtype)
    )
    rows = epoch(ladle.open({"label": values}).balanced("label", length), 3, shuffle=shuffle)
    sizes, classes = np.bincount(labels), len(set(labels))
    assert_rounded(np.bincount(rows, minlength=len(labels)), length / classes / sizes[labels])
    assert_rounded(
        np.bincount(np.take(labels, rows), minlength=len(sizes))[sizes > 0], length / classes
    )


def test_without_a_shuffle_rows_come_in_stored_order():
    weighted, balanced = counting(4).weighted([1, 0, 3, 1], 5), counting(4).balanced([1, 0, 1, 0])
    assert epoch(weighted, 0, shuffle=False).tolist() == [0, 2, 2, 2, 3]
    assert epoch(balanced, 0, shuffle=False).tolist() == [1, 3, 0, 2]


def test_the_average_over_epochs_is_exact():
    labels = np.repeat([-5, 2**40, 0], [3, 40, 11])
    weights = 1 / np.repeat([3, 40, 11], [3, 40, 11])
    ds = ladle.open({"label": labels, "weight": weights})
    for sample in (ds.weighted("weight", 20), ds.balanced("label", 20), ds.balanced(labels, 20)):
        counts = np.bincount(np.concatenate([epoch(sample, n) for n in range(500)]), minlength=54)
        np.testing.assert_allclose(counts / 500, 20 * weights / 3, atol=0.01)


def test_under_a_shuffle_the_classes_follow_no_cycle():
    labels = np.arange(30_000) % 10 * (np.arange(30_000) % 3 == 0)
    drawn = labels[epoch(ladle.open(labels).balanced("data"), 0, shuffle=True)]
    for lag in (1, 2, 10):
        assert chisquare(np.bincount(10 * drawn[lag:] + drawn[:-lag])).pvalue > 0.001


@pytest.mark.parametrize("period", [2, 10, 64])
def test_data_with_a_period_gives_a_fair_sample_in_each_epoch(period):
    ds = counting(64_000)
    labels = np.arange(64_000) >= 32_000
    for sample in (ds.weighted(np.ones(64_000), 6400), ds.balanced(labels, 1000)):
        for number in range(3):
            counts = np.bincount(epoch(sample, number, shuffle=True) % period, minlength=period)
            assert chisquare(counts).pvalue > 0.001


def samples():
    ds = ladle.open({"n": np.arange(3000) * 7919 % 101})
    return {"weighted": ds.weighted("n", 5003), "balanced": ds.select(slice(2000)).balanced("n")}


@pytest.mark.parametrize("golden", json.loads(GOLDEN.read_text()))
def test_a_stored_state_resumes_with_the_same_rows(either_kernel, golden):
    loader = ladle.Loader(samples()[golden["name"]], 11, shuffle=golden["shuffle"], seed=7)
    loader.load_state_dict(golden["state"])
    assert loader.state_dict() == golden["state"]
    assert hashlib.sha256(column(loader).astype("<i8").tobytes()).hexdigest()[:16] == golden["rest"]


@pytest.mark.parametrize(
    "golden", [one for one in json.loads(GOLDEN.read_text()) if one["shuffle"] != "block"]
)
def test_a_stored_state_keeps_its_order_where_shuffle_is_left_out(golden):
    loader, later = (ladle.Loader(samples()[golden["name"]], 11, seed=7) for _ in range(2))
    loader.load_state_dict(golden["state"])
    assert hashlib.sha256(column(loader).astype("<i8").tobytes()).hexdigest()[:16] == golden["rest"]
    later.load_state_dict(loader.state_dict())
    assert np.array_equal(column(later), column(loader))


def test_sorted_classes_are_mixed_unless_shuffle_is_false():
    ds = ladle.open({"y": np.repeat([0, 1, 2], [900, 90, 10])})
    for sample in (ds.balanced("y"), ds.weighted(1 / np.bincount(ds["y"])[ds["y"]])):
        assert all(len(set(batch["y"])) == 3 for batch in ladle.Loader(sample, 50))
        assert (np.diff(column(ladle.Loader(sample, 50, shuffle=False))) >= 0).all()


@pytest.mark.parametrize("name", ["weighted", "balanced"])
def test_ranks_share_an_epoch_and_other_weights_refuse_its_state(name):
    sample, options = samples()[name], {"global_batch_size": 12, "shuffle": True}
    ranks = [ladle.Loader(sample, **options, rank=rank, world_size=3) for rank in range(3)]
    batches = [batch for step in zip(*ranks, strict=True) for batch in step]
    real = column(batches)[column(batches, "_weight") > 0]
    assert (real == epoch(sample, 0, shuffle=True)).all()
    state, length = ranks[0].state_dict(), len(sample)
    for other in (counting(length), counting(3000).weighted(np.ones(3000), length)):
        with pytest.raises(ValueError, match="repeat some rows"):
            ladle.Loader(other, **options).load_state_dict(state)
    with pytest.raises(ValueError, match="Use the same shuffle"):
        ladle.Loader(sample, 12, shuffle=False).load_state_dict(state)


@pytest.mark.parametrize("shuffle", [False, True, "block"])
def test_compressed_chunks_can_be_sampled(tmp_path, shuffle):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(500) % 7, chunks=(9,), compression="gzip")
    batches = list(ladle.Loader(ladle.open(tmp_path / "a.h5").balanced("x"), 64, shuffle=shuffle))
    assert (column(batches, "x") == column(batches) % 7).all()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "row 1 has -1"),
        ([1, 1, np.nan], "row 2 has nan"),
        ([np.inf, 1, 1], "row 0 has inf"),
        ([0, 0, 0], "all 0"),
        (np.ma.array([1, 1, 99], mask=[0, 0, 1]), "masked entries"),
        ([1, 1], r"shape \(3,\)"),
        ("weight", "no field 'weight'"),
    ],
)
def test_bad_weights_are_refused_at_once(weights, message):
    with pytest.raises(ValueError, match=message):
        counting(3).weighted(weights)


@pytest.mark.parametrize(
    "labels", [np.array([1, np.nan]), np.array(["a", None]), pd.array(["a", None])]
)
def test_a_missing_label_is_refused(labels):
    with pytest.raises(ValueError, match="Row 1 has the label"):
        counting(2).balanced(labels)
