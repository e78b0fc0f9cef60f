import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import column

import ladle

LENGTHS = np.random.default_rng(0).integers(0, 9, 41)
VALUES = np.where(np.arange(LENGTHS.sum()) % 3, 5, -100)
OFFSETS = np.cumsum([0, *LENGTHS])
TOKENS = np.array([(one != -100).sum() for one in np.split(VALUES, OFFSETS[1:-1])])
RAGGED = ladle.open(VALUES, offsets=OFFSETS, pad_value=-100)
DATASETS = {
    "ragged": RAGGED,
    "scalar": ladle.open(TOKENS),
    "padded with 0": ladle.open(np.where(RAGGED["data"] < 0, 0, 5)),
    "padded with NaN": ladle.open(
        np.where(VALUES < 0, np.nan, 0), offsets=OFFSETS, pad_value=np.nan
    ),
    "wrapped": ladle.wrap([row["data"] for row in RAGGED], pad_value=-100),
}


def assert_means_per_token(ranks, accumulate, tokens, first_step=0):
    steps = list(zip(*ranks, strict=True))
    for window in {(first_step + step) // accumulate for step in range(len(steps))}:
        some = steps[
            max(window * accumulate - first_step, 0) : (window + 1) * accumulate - first_step
        ]
        batches = [batch for step in some for batch in step]
        weights = column(batches, "_weight")
        total = tokens[column(batches)][weights > 0].sum()
        np.testing.assert_allclose(
            weights[weights > 0], len(ranks) * accumulate / (total or 1), 1e-6
        )
    return sum((batch["_weight"] > 0).sum() for step in steps for batch in step)


@given(
    st.sampled_from(list(DATASETS)),
    st.integers(1, 4),
    st.integers(1, 9),
    st.integers(1, 3),
    st.sampled_from(["keep", "pad", "merge"]),
    st.sampled_from([False, True, "block"]),
)
def test_weights_give_the_mean_per_token_of_each_window(
    name, world_size, size, accumulate, last_batch, shuffle
):
    options = {"global_batch_size": size, "world_size": world_size, "accumulate": accumulate}
    options |= {"last_batch": last_batch, "shuffle": shuffle, "weight_by": "data", "workers": 0}
    options |= {"bucket_by": "data"} if name == "ragged" else {}
    ranks = [ladle.Loader(DATASETS[name], rank=rank, **options) for rank in range(world_size)]
    assert assert_means_per_token(ranks, accumulate, TOKENS) == len(TOKENS)
    assert (
        ranks[0].batch(-1, 0)["_weight"]
        == list(ladle.Loader(DATASETS[name], rank=0, **options))[-1]["_weight"]
    ).all()


def test_a_resume_within_a_window_keeps_its_weights():
    options = {"shuffle": True, "accumulate": 3, "weight_by": "data"}
    whole, stopped, resumed = (ladle.Loader(RAGGED, 4, **options) for _ in range(3))
    batches = iter(stopped)
    before = [next(batches) for _ in range(4)]
    resumed.load_state_dict(stopped.state_dict())
    assert (column([*before, *resumed], "_weight") == column(whole, "_weight")).all()


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_ranks_count_each_others_rows_in_compressed_chunks(tmp_path, monkeypatch, executor):
    monkeypatch.setattr("ladle._order.chunks._SMALL_BYTES", 0)
    tokens = np.arange(2000) % 13
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("n", data=tokens, chunks=(5,), compression="gzip")
    options = {
        "shuffle": "block",
        "window_size": 500,
        "block_size": 5,
        "accumulate": 2,
        "world_size": 2,
    }
    options |= {"weight_by": "n", "executor": executor}
    ranks = [
        ladle.Loader(ladle.open(tmp_path / "a.h5"), 8, rank=rank, **options) for rank in range(2)
    ]
    assert assert_means_per_token(ranks, 2, tokens) == 2000


def test_a_field_that_counts_nothing_is_refused():
    ds = ladle.open({"n": np.array([1, -2]), "text": np.array(["a", "b"])})
    for name, message in (("m", "no field 'm'"), ("text", "field of numbers")):
        with pytest.raises(ValueError, match=message):
            ladle.Loader(ds, 2, weight_by=name)
    with pytest.raises(ladle.DataError, match="row 1 has -2"):
        ladle.Loader(ds, 2, weight_by="n")[0]
