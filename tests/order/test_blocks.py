import json
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import assert_same, column, counting

import ladle
from ladle._order.blocks import BlockShuffle, BlockSizes

SHAPES = st.tuples(st.integers(1, 20_000), st.integers(1, 1500), st.integers(1, 40))


def blocked(rows, batch_size=64, **options):
    options = {"block_size": 16, "window_size": 128} | options
    return ladle.Loader(counting(rows), batch_size, shuffle="block", **options)


@given(SHAPES, st.integers(0, 2**64 - 1))
def test_every_row_comes_once_however_the_positions_are_asked_for(shape, key):
    length, block, lanes = shape
    shuffle = BlockShuffle(length, BlockSizes(block, block * lanes), key)
    whole = shuffle.rows_at(np.arange(length))
    np.testing.assert_array_equal(np.sort(whole), np.arange(length))
    some = np.random.default_rng(length).integers(0, length, 50)
    np.testing.assert_array_equal(shuffle.rows_at(some.copy()), whole[some])


@pytest.mark.parametrize("first", [0, 77, 2**14 - 5000, 2**14 - 100, 70_000])
@pytest.mark.parametrize("key", range(4))
def test_a_long_run_gets_the_same_rows_as_its_positions_one_by_one(first, key):
    shuffle = BlockShuffle(100_003, BlockSizes(512, 2**14), key)
    positions = np.arange(first, first + 5000)
    np.testing.assert_array_equal(
        shuffle.rows_at(positions.copy()), shuffle.rows_at(positions[::-1].copy())[::-1]
    )


@given(SHAPES, st.integers(0, 99))
def test_the_runs_of_some_lanes_are_the_rows_that_they_give(shape, key):
    length, block, lanes = shape
    shuffle = BlockShuffle(length, BlockSizes(block, block * lanes), key)
    positions = np.arange(length - length % shuffle.lanes)
    windows = np.minimum(positions // shuffle.window, shuffle.window_count - 1)
    rows, every = shuffle.rows_at(positions.copy()), np.arange(shuffle.lanes)
    for window in {0, shuffle.window_count // 2, shuffle.window_count - 1}:
        for some in (every[:3], every[-3:], every):
            firsts, lengths = shuffle.runs(window, some)
            listed = np.concatenate(list(map(np.arange, firsts, firsts + lengths)))
            given = rows[(windows == window) & np.isin(positions % shuffle.lanes, some)]
            np.testing.assert_array_equal(np.sort(listed), np.sort(given))


def test_a_window_is_a_few_long_runs_and_a_batch_draws_on_all_of_them():
    index = column(blocked(100_000, 32, block_size=100, window_size=3200))
    for window in index[:96_000].reshape(-1, 3200):
        assert np.count_nonzero(np.diff(np.sort(window)) > 1) <= 34
        assert len(np.unique(window[:32] // 200)) > 20


def test_epochs_and_seeds_differ_and_workers_do_not():
    loader = blocked(5000)
    first, second = column(loader), column(loader)
    assert (first != second).mean() > 0.99
    assert (first != column(blocked(5000, seed=1))).mean() > 0.99
    np.testing.assert_array_equal(column(blocked(5000, 7, workers=0)), first)
    np.testing.assert_array_equal(column(blocked(5000, executor="process")), first)
    assert_same(loader.batch(-3, epoch=0), list(blocked(5000))[-3])


def test_each_window_is_a_fair_sample_of_sorted_classes():
    classes = column(blocked(64_000, block_size=50, window_size=6400)) // 8000
    for window in classes.reshape(10, -1):
        assert np.abs(np.bincount(window) - 800).max() <= 50


def test_an_epoch_does_not_end_on_a_few_blocks():
    last = column(blocked(16 * 8 * 5 + 16 + 7))[-32:]
    assert len(np.unique(last // 16)) >= 8


@pytest.mark.parametrize(("machines", "global_batch"), [(2, 64), (8, 256), (4, 32)])
def test_a_machine_reads_its_own_share_of_the_blocks(machines, global_batch):
    options = {"block_size": 64, "window_size": 64 * 256, "world_size": machines}
    own = np.sort(column(blocked(2**17, global_batch // machines, rank=1, **options)))
    runs = np.count_nonzero(np.diff(own) > 1) + 1
    assert len(own) / runs >= 55


def test_default_sizes_follow_the_row_size_and_the_length():
    assert BlockSizes.chosen(2**24, 256, None, None) == (1024, 1024 * 1024)
    assert BlockSizes.chosen(10**7, 150_528, None, None) == (6, 6 * 4096)
    assert BlockSizes.chosen(10**6, 10**7, None, None) == (1, 4096)
    assert BlockSizes.chosen(2**22, 256, None, None) == (512, 512 * 1024)
    assert BlockSizes.chosen(10**5, 256, None, None) == (256, 256 * 256)
    assert BlockSizes.chosen(2**24, 256, 10, None) == (10, 10 * 4096)
    assert BlockSizes.chosen(2**24, 256, None, 5000) == (4, 5000)


def test_a_resume_takes_its_sizes_from_the_state_on_any_ranks():
    loader = blocked(3000, 50)
    whole, loader = column(loader), blocked(3000, 50)
    for _ in zip(range(20), loader, strict=False):
        pass
    state = json.loads(json.dumps(loader.state_dict()))
    assert state == {
        "data": "1 3000 e8c9ceaf5aacc63c 1 3a6eb079:1a5b0cba7eaf:a04ba71090b0",
        **{"version": 1, "epoch": 0, "rows": 1000, "window_rows": 0, "length": 3000, "seed": 0},
        **{"shuffle": "block", "block_size": 16, "window_size": 128},
    }
    ranks = [
        ladle.Loader(counting(3000), 10, shuffle="block", rank=r, world_size=2) for r in (0, 1)
    ]
    for rank in ranks:
        rank.load_state_dict(state)
    rest = column(batch for step in zip(*ranks, strict=True) for batch in step)
    np.testing.assert_array_equal(rest, whole[1000:])
    assert ranks[0].state_dict()["block_size"] == 16
    with pytest.raises(ValueError, match="block_size 16, but this loader has block_size 8"):
        blocked(3000, block_size=8).load_state_dict(state)
    with pytest.raises(ValueError, match="shuffle 'block'"):
        ladle.Loader(counting(3000), 9, shuffle=True).load_state_dict(state)
    with pytest.raises(ValueError, match="damaged"):
        blocked(3000).load_state_dict(state | {"block_size": 0})


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"shuffle": "blocks"}, 'True, False or "block"'),
        ({"shuffle": True, "block_size": 4}, "applies only"),
        ({"shuffle": "block", "block_size": 9, "window_size": 8}, "at least block_size"),
        ({"shuffle": "block", "window_size": 0}, "at least 1"),
    ],
)
def test_wrong_sizes_are_refused_at_once(options, said):
    with pytest.raises(ValueError, match=said):
        ladle.Loader(counting(99), 4, **options)


def test_a_view_whose_rows_are_scattered_gets_a_warning():
    options = {"shuffle": "block", "block_size": 16, "window_size": 128}
    with pytest.warns(UserWarning, match="scattered"):
        ladle.Loader(counting(9000).split([0.9, 0.1])[0], 4, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ladle.Loader(counting(9000).filter(lambda rows: rows["data"] % 3 > 0), 4, **options)


def test_windows_that_do_not_fit_in_memory_get_a_warning(monkeypatch):
    monkeypatch.setattr("ladle._platform.available_memory", lambda: 1000)
    with pytest.warns(UserWarning, match="window_size below 128"):
        next(iter(blocked(3000)))


@given(
    SHAPES | st.tuples(st.integers(1, 2**62), st.integers(1, 5000), st.integers(1, 5000)),
    st.integers(0, 2**64 - 1),
)
def test_the_kernel_gives_single_positions_the_same_rows(either_kernel, shape, key):
    length, block, lanes = shape
    positions = np.append(np.random.default_rng(length).integers(0, length, 20), [0, length - 1])
    expected = BlockShuffle(length, BlockSizes(block, block * lanes), key).rows_at(positions.copy())
    lengths, keys = np.full(22, length), np.full(22, key, np.uint64)
    either_kernel.block_rows(positions, lengths, keys, block, block * lanes)
    np.testing.assert_array_equal(positions, expected)


def test_a_mix_of_very_many_sources_takes_python_for_few_of_them(monkeypatch):
    made, make = [], BlockShuffle.__init__
    monkeypatch.setattr(BlockShuffle, "__init__", lambda *a: made.append(a) or make(*a))
    whole = counting(300_000)
    mixture = ladle.mix(
        [whole.select(slice(n, n + 100)) for n in range(0, 300_000, 100)], [1] * 3000
    )
    options = {"shuffle": "block", "block_size": 4, "window_size": 32, "workers": 0}
    order = column(ladle.Loader(mixture, 256, **options), "data")
    assert len(made) <= 2 * 256  # to plan the pass, and to prefetch
    np.testing.assert_array_equal(np.sort(order), np.arange(300_000))
    np.testing.assert_array_equal(ladle.Loader(mixture, 300_000, **options)[0]["data"], order)


def test_fields_change_the_default_order_and_given_sizes_pin_it():
    fields = {"x": np.ones((50_000, 64), np.float32), "y": np.arange(50_000)}
    both, labels = ladle.open(fields), ladle.open(fields, fields="y")
    first = ladle.Loader(both, 100, shuffle="block")
    assert (ladle.Loader(labels, 100, shuffle="block")[0]["y"] != first[0]["y"]).any()
    sizes = {name: first.state_dict()[name] for name in ("block_size", "window_size")}
    pinned = ladle.Loader(labels, 100, shuffle="block", **sizes)
    np.testing.assert_array_equal(column(pinned, "y"), column(first, "y"))
