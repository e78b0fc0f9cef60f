import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import assert_same, column

import ladle


def with_lengths(rows):
    lengths = np.random.default_rng(0).integers(1, 401, rows).astype(np.uint16)
    return ladle.open({"n": lengths, "x": np.ones((rows, 2))})


def bucketed(rows, batch_size=None, **options):
    return ladle.Loader(
        with_lengths(rows), batch_size, **{"shuffle": True, "bucket_by": "n"} | options
    )


def padding(batches):
    return 1 - column(batches, "n").sum() / sum(int(b["n"].max()) * len(b["n"]) for b in batches)


@given(
    st.integers(1, 1500),
    st.integers(1, 9),
    st.integers(1, 3),
    st.sampled_from(["keep", "pad", "merge"]),
    st.sampled_from([True, False, "block"]),
)
def test_every_row_comes_once_in_equal_steps(rows, size, world_size, last_batch, shuffle):
    options = {"last_batch": last_batch, "shuffle": shuffle, "world_size": world_size, "workers": 0}
    ranks = [
        list(bucketed(rows, global_batch_size=size, rank=r, **options)) for r in range(world_size)
    ]
    batches = [batch for step in zip(*ranks, strict=True) for batch in step]
    real = column(batches)[column(batches, "_weight") > 0]
    np.testing.assert_array_equal(np.sort(real), np.arange(rows))


def test_batches_have_little_padding_and_come_in_a_new_shuffled_order_each_epoch():
    loader = bucketed(20_011, 32)
    first, second = list(loader), list(loader)
    assert padding(first) < 0.015 < 0.4 < padding(list(bucketed(20_011, 32, bucket_by=None)))
    widths = [batch["n"].max() for batch in first]
    assert abs(np.corrcoef(widths[1:], widths[:-1])[0, 1]) < 0.15
    assert not {frozenset(b["_index"]) for b in first} & {frozenset(b["_index"]) for b in second}
    assert_same(loader.batch(300, epoch=0), first[300])
    np.testing.assert_array_equal(column(bucketed(20_011, 32, executor="process")), column(first))


def test_drop_loses_rows_of_other_lengths_each_epoch():
    loader = bucketed(1010, 20, last_batch="drop")
    lost = [np.setdiff1d(np.arange(1010), column(loader)) for _ in range(12)]
    means = [loader.dataset[rows]["n"].mean() for rows in lost]
    assert min(means) < 120 < 280 < max(means)


def test_a_mixture_can_be_bucketed():
    mixed = ladle.mix([with_lengths(900), with_lengths(3000)], [1, 1], 3000)
    batches = list(ladle.Loader(mixed, 16, shuffle=True, bucket_by="n"))
    assert (column(batches) < 900).sum() == 1500
    assert padding(batches) < 0.02


def test_a_resume_may_change_the_ranks_but_within_an_epoch_not_the_global_batch(monkeypatch):
    whole, loader = column(bucketed(3000, 12)), bucketed(3000, 12)
    for _ in zip(range(130), loader, strict=False):
        pass
    state = json.loads(json.dumps(loader.state_dict()))
    assert (state["bucket_by"], state["global_batch_size"]) == ("n", 12)
    ranks = [bucketed(3000, 4, rank=r, world_size=3) for r in range(3)]
    for rank in ranks:
        rank.load_state_dict(state)
        assert rank.state_dict() == state
    rest = column(batch for step in zip(*ranks, strict=True) for batch in step)
    np.testing.assert_array_equal(rest, whole[1560:])
    with pytest.raises(ValueError, match="global_batch_size=12"):
        bucketed(3000, 10).load_state_dict(state)
    with pytest.raises(ValueError, match="bucket_by 'n'"):
        bucketed(3000, 12, bucket_by=None).load_state_dict(state)
    between_epochs = bucketed(3000, 10)
    between_epochs.load_state_dict(ranks[0].state_dict())
    assert len(list(between_epochs)) == 300
    loader.load_state_dict(state)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ValueError, match="it is now 24"):
        next(iter(loader))


@pytest.mark.parametrize(("field", "error"), [("x", ValueError), ("y", ValueError), (1, TypeError)])
def test_a_field_that_is_no_length_is_refused_at_once(field, error):
    with pytest.raises(error, match="bucket_by"):
        bucketed(9, 3, bucket_by=field)
