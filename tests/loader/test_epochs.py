import copy
import itertools
import pickle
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


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("keeps_the_peek", [False, True])
def test_a_peek_inside_a_pass_leaves_its_step_state_and_epoch(executor, keeps_the_peek):
    loader, undisturbed, peeks = make(executor=executor), make(), []
    for _ in range(2):
        for batch, expected in zip(loader, undisturbed, strict=True):
            if not keeps_the_peek:
                next(iter(loader))
            assert batch["_index"].tolist() == expected["_index"].tolist()
            assert loader.state_dict() == undisturbed.state_dict()
            assert loader.step == loader.stats.batches == undisturbed.step
            if keeps_the_peek and loader.step < 9:
                peeks.append(iter(loader))
                next(peeks[-1])
        assert loader.epoch == undisturbed.epoch
    assert loader.epoch == 1


def test_the_position_is_that_of_the_pass_that_last_delivered():
    loader = make(shuffle=False)
    one, other = iter(loader), iter(loader)
    steps = [next(batches) and loader.step for batches in (one, one, one, other, one, other, one)]
    assert steps == [1, 2, 3, 1, 4, 2, 5]
    other.close()
    assert loader.step == 5


def test_an_epoch_that_is_set_during_a_pass_waits_for_the_next():
    loader = make()
    next(batches := iter(loader))
    loader.set_epoch(7)
    next(batches)
    assert (loader.epoch, loader.step) == (0, 2)
    list(batches)
    assert column(loader).tolist() == order(7)


def test_a_replay_beside_a_pass_that_is_still_open_warns_once_it_is_more_than_a_peek():
    loader = make()
    held, again = iter(loader), iter(loader)
    next(held), next(held), next(again)
    with pytest.warns(UserWarning, match="stopped at step 2 of 10") as caught:
        next(again)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("shuffle", [True, False])
def test_peeking_as_a_training_loop_warns_once(shuffle):
    loader = make(shuffle=shuffle)
    next(iter(loader)), next(iter(loader))
    with pytest.warns(UserWarning, match="same first batch.*keep one iterator") as caught:
        column(next(iter(loader)) for _ in range(10))
    assert [warning.filename for warning in caught] == [__file__]


def test_peeking_at_set_epochs_or_at_epochs_of_one_batch_is_no_replay():
    loader, whole = make(), make(batch_size=40)
    for epoch in range(5):
        loader.set_epoch(epoch)
        assert take(loader, 1) == order(epoch)[:4]
        assert take(whole, 1) == order(epoch)


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_loader_has_its_own_epoch(copied, executor):
    loader = make(executor=executor)
    list(loader)
    other = copied(loader)
    other.set_epoch(5)
    for step in range(2):
        assert column(loader).tolist() == order(1 + step)
        assert column(other).tolist() == order(5 + step)


def test_indexing_an_epoch_twice_warns_once():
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
        transform=lambda b: (b["_index"][0] == order(0)[12] and ahead.set()) or b,
        workers=2,
        executor="thread",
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
