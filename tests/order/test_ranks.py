import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import assert_same, column, counting

import ladle

MODES = st.sampled_from(["keep", "pad", "merge", "drop"])
JOBS = st.fixed_dictionaries(
    {
        "world_size": st.integers(1, 5),
        "global_batch_size": st.integers(1, 14),
        "last_batch": MODES,
        "accumulate": st.integers(1, 3),
    }
)


def ranks(length, job):
    return [
        ladle.Loader(counting(length), shuffle=True, seed=5, rank=rank, workers=0, **job)
        for rank in range(job["world_size"])
    ]


def whole_epoch(length, epoch=0):
    return ladle.Loader(counting(length), length, shuffle=True, seed=5).batch(0, epoch)


def real(step, name="_index"):
    return column(step, name)[column(step, "_weight") > 0]


def global_batches(order, job, start=0):
    """The oracle: the order cut on the grid, from row `start` on."""
    size, mode = job["global_batch_size"], job["last_batch"]
    batches = [list(range(len(order))[at : at + size]) for at in range(0, len(order), size)]
    if len(batches[-1]) < size and mode == "drop":
        batches.pop()
    elif len(batches[-1]) < size and mode == "merge" and len(batches) > 1:
        batches[-2:] = [batches[-2] + batches[-1]]
    return [order[max(batch[0], start) : batch[-1] + 1] for batch in batches if batch[-1] >= start]


@settings(max_examples=300)
@given(st.integers(1, 50), JOBS)
def test_ranks_share_each_global_batch_exactly(length, job):
    loaders, epoch = ranks(length, job), whole_epoch(length)
    steps, expected = list(zip(*loaders, strict=True)), global_batches(epoch["_index"], job)
    assert {len(loader) for loader in loaders} == {len(steps)} == {len(expected)}
    seed_of = dict(zip(epoch["_index"], epoch["_seed"], strict=True))
    world_size, accumulate = job["world_size"], job["accumulate"]
    full_sizes = map(len, np.array_split(np.arange(job["global_batch_size"]), world_size))
    least = [max(size, 1) if job["last_batch"] == "pad" else 1 for size in full_sizes]
    for number, (step, rows) in enumerate(zip(steps, expected, strict=True)):
        window = expected[number - number % accumulate :][:accumulate]
        weight = np.float32(world_size * accumulate / sum(map(len, window)))
        for rank, (batch, share) in enumerate(
            zip(step, np.array_split(rows, world_size), strict=True)
        ):
            filler = max(least[rank] - len(share), 0)
            assert batch["_index"][: len(share)].tolist() == share.tolist()
            assert batch["_weight"].tolist() == [weight] * len(share) + [0] * filler
            assert batch["data"].tolist() == batch["_index"].tolist()
            assert batch["_seed"].tolist() == [seed_of[row] for row in batch["_index"]]
            assert_same(loaders[rank].batch(number, epoch=0), batch)


def stopped(loaders, steps):
    for loader in loaders:
        loader.set_epoch(2)
    taken = [step for _, step in zip(range(steps), zip(*loaders, strict=True), strict=False)]
    (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
    return taken, json.loads(state)


@settings(max_examples=150)
@given(st.integers(1, 40), JOBS, st.integers(0, 15), st.booleans())
def test_a_resumed_job_goes_on_as_if_it_had_not_stopped(length, job, steps, sets_epoch):
    reference = ranks(length, job)[-1]
    taken, state = stopped(ranks(length, job), steps)
    loader = ranks(length, job)[-1]
    loader.load_state_dict(state)
    assert (loader.state_dict(), loader.step) == (state, len(taken))
    expected = [reference.batch(step, 2) for step in range(len(taken), len(reference))]
    if sets_epoch or expected:
        if sets_epoch:
            loader.set_epoch(2)
        for batch, wanted in zip(loader, expected, strict=True):
            assert_same(batch, wanted)
    for batch, step in zip(loader, range(len(reference)), strict=True):
        assert_same(batch, reference.batch(step, 3))


@settings(max_examples=300)
@given(st.integers(1, 50), JOBS, JOBS, st.integers(0, 8))
def test_a_job_resumes_on_any_world_size_and_batch_size(length, before, after, windows):
    taken, state = stopped(ranks(length, before), windows * before["accumulate"])
    done, order = sum(len(real(step)) for step in taken), whole_epoch(length, 2)["_index"]
    if taken and len(taken) == len(ranks(length, before)[0]):
        done = length  # what "drop" left out of a finished epoch stays out
    loaders = ranks(length, after)
    for loader in loaders:
        loader.load_state_dict(state)
        loader.set_epoch(2)
    first_step = loaders[0].step
    steps = list(zip(*loaders, strict=True))
    expected = global_batches(order, after, done) if state["rows"] < length else []
    assert [real(step).tolist() for step in steps] == [rows.tolist() for rows in expected]
    totals = np.zeros(length + 1)
    for number, step in enumerate(steps, first_step):
        totals[number // after["accumulate"]] += column(step, "_weight").sum()
    scale = after["world_size"] * after["accumulate"]
    np.testing.assert_allclose(totals[totals > 0], scale, rtol=1e-5)


def test_batch_size_is_per_rank_and_ranks_are_looked_up_for_each_pass(monkeypatch):
    loader, everything = ladle.Loader(counting(10), 2), ladle.Loader(counting(10), 2, world_size=1)
    assert len(loader) == 5
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.warns(UserWarning, match="RANK is not set"):
        assert len(loader) == 5
    monkeypatch.setenv("RANK", "1")
    assert [batch["_index"].tolist() for batch in loader] == [[2, 3], [8]]
    assert column(everything).tolist() == list(range(10))
    assert column(ladle.Loader(counting(10), 2, rank=2)).tolist() == [4, 5, 9]
    with pytest.raises(ValueError, match="needs rank="):
        ladle.Loader(counting(10), 2, world_size=2)


def test_ten_billion_rows_on_4096_ranks_resume_and_index_at_once():
    ds = ladle.open(np.empty((10**10, 0), np.uint8))
    loader = ladle.Loader(ds, 64, shuffle=True, rank=4095, world_size=4096)
    loader.load_state_dict(loader.state_dict() | {"rows": 10**10 - 5000})
    (last,) = loader
    assert len(last["_index"]) == 1
    assert last["_weight"][0] == np.float32(4096 / 5000)
    assert len(loader[-1]["_index"]) == 10**10 % (64 * 4096) // 4096


@pytest.mark.parametrize(
    ("environment", "fix"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, 'environ\\["SLURM_PROCID"'),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "4"}, 'environ\\["SLURM_STEP_NUM_TASKS"'),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "OMPI_COMM_WORLD_RANK"),
        ({"PMI_SIZE": "4"}, "PMI_RANK"),
        ({"RANK": "2"}, "rank= and world_size="),
        ({"PMIX_RANK": "1"}, "rank= and world_size="),
    ],
)
def test_a_launcher_that_sets_no_rank_gets_a_warning_with_the_fix(monkeypatch, environment, fix):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    ds = ladle.open(np.arange(8))
    with pytest.warns(UserWarning, match=f"each of them gets all rows.*{fix}"):
        assert len(list(ladle.Loader(ds, 2))) == 4
    assert len(list(ladle.Loader(ds, 2, world_size=1))) == 4
    assert len(list(ladle.Loader(ds, 2, rank=1, world_size=4))) == 1
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert len(list(ladle.Loader(ds, 2))) == 1


def test_one_task_of_a_larger_job_gets_no_warning(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert len(ladle.Loader(ladle.open(np.arange(8)), 2)) == 4
