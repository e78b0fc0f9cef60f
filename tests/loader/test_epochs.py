import itertools
import threading

import pytest
from making import column, counting

import ladle


def make(**options):
    return ladle.Loader(**{"dataset": counting(40), "batch_size": 4, "shuffle": True} | options)


def order(epoch):
    return column(make().batch(step, epoch) for step in range(10)).tolist()


def take(loader, steps):
    return column(itertools.islice(loader, steps)).tolist()


def test_each_completed_pass_is_followed_by_the_next_epoch():
    loader = make()
    assert take(loader, 10) == order(0)  # never asked for an eleventh, as under Lightning
    assert loader.epoch == 0
    assert column(loader).tolist() == order(1) != order(0)
    assert loader[0]["_index"].tolist() == order(1)[:4]
    assert column(loader).tolist() == order(2)


def test_set_epoch_overrides_and_counts_until_the_first_next():
    loader = make()
    list(loader)
    iter(loader)
    batches = iter(loader)
    loader.sampler.set_epoch(7)
    assert column(batches).tolist() == order(7)
    loader.set_epoch(7)
    assert column(loader).tolist() == order(7)
    with pytest.raises(ValueError, match="epoch"):
        loader.set_epoch(-1)


def test_a_peek_is_free_but_a_longer_abandoned_pass_warns_once():
    loader = make()
    take(loader, 1)
    assert take(loader, 3) == order(0)[:12]
    with pytest.warns(UserWarning, match="stopped at step 3 of 10.*set_epoch") as caught:
        assert take(loader, 3) == order(0)[:12]
    assert caught[0].filename.endswith(("making.py", "test_epochs.py"))
    assert column(loader).tolist() == order(0)


def test_a_second_indexed_sweep_warns_once():
    loader = make()
    for step in (*range(10), 9, 9, 3, 0, 5):
        loader[step]
    loader.set_epoch(1)
    for step in range(10):
        loader[step]
    with pytest.warns(UserWarning, match="gone over epoch 1 before") as caught:
        column(loader[step] for step in [*range(10)] * 3)
    assert [warning.filename for warning in caught] == [__file__]
    assert loader.epoch == 1


@pytest.mark.parametrize("options", [{"shuffle": False}, {}])
def test_no_warning_without_randomness_or_with_set_epoch(options):
    loader = make(**options)
    for _ in range(3):
        if not options:
            loader.set_epoch(0)
        assert take(loader, 5) == column(loader[step] for step in range(10)).tolist()[:20]


def test_state_counts_delivered_batches_and_not_prefetched_ones():
    ahead = threading.Event()
    loader = make(
        transform=lambda b: (b["_index"][0] == order(0)[12] and ahead.set()) or b, workers=2
    )
    batches = iter(loader)
    next(batches)
    assert ahead.wait(60)
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    assert column(resumed).tolist() == column(batches).tolist() == order(0)[4:]


# Checkpoints in the wild hold this. It must always load.
STATE_V1 = {
    "version": 1,
    "epoch": 3,
    "rows": 32,
    "window_rows": 0,
    "length": 40,
    "seed": 0,
    "shuffle": True,
}


def test_version_1_of_the_state_is_pinned():
    loader = make()
    loader.load_state_dict(STATE_V1)
    assert loader.state_dict() == STATE_V1
    assert column(loader).tolist() == [39, 27, 20, 35, 14, 15, 21, 26]


def test_set_epoch_keeps_a_loaded_position_only_for_its_own_epoch():
    loader = make()
    loader.load_state_dict(STATE_V1)
    loader.set_epoch(4)
    assert column(loader).tolist() == order(4)
    loader.set_epoch(3)
    assert column(loader).tolist() == order(3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 41}, "saved with length 41, but this loader has length 40"),
        ({"seed": 1}, "saved with seed 1"),
        ({"shuffle": False}, "saved with shuffle False"),
        ({"version": 99}, "Upgrade"),
        ({"rows": 41}, "damaged"),
        ({"epoch": "3"}, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_with_the_reason(change, message):
    loader = make()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(STATE_V1 | change)
    with pytest.raises(ValueError, match="lacks"):
        loader.load_state_dict({"model": 1})
    assert column(loader).tolist() == order(0)
