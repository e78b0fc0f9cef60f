import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import assert_same

import ladle
from ladle.transforms import Prepend, TrimPadding

WORDS = np.array([[5, 0, 6, 0, 0], [7, 0, 0, 0, 0]], np.int32)


def test_trimming_takes_only_the_last_columns_and_leaves_one():
    assert TrimPadding()({"x": WORDS})["x"].tolist() == [[5, 0, 6], [7, 0, 0]]
    assert TrimPadding(9)({"x": WORDS})["x"].shape == (2, 5)
    assert TrimPadding()({"x": WORDS * 0})["x"].shape == (2, 1)
    assert TrimPadding(np.nan)({"x": np.where(WORDS, WORDS, np.nan)})["x"].shape == (2, 3)
    assert TrimPadding()({"x": WORDS, "x_length": np.array([4, 1])})["x"].shape == (2, 4)


def test_fields_that_are_trimmed_together_keep_the_widest_ones_width():
    letters = np.zeros((2, 5, 3), np.uint8)
    letters[1, 3, 2] = 1
    got = TrimPadding(field=["x", "letters"])({"x": WORDS, "letters": letters})
    assert (got["x"].shape, got["letters"].shape) == ((2, 4), (2, 4, 3))


def test_each_field_can_have_a_value_of_its_own():
    batch = {"x": WORDS, "y": np.where(WORDS, WORDS, -100)}
    got = TrimPadding({"x": 0, "y": -100})(Prepend({"x": 1, "y": -100})(batch))
    assert got["x"].tolist() == [[1, 5, 0, 6], [1, 7, 0, 0]]
    assert got["y"].tolist() == [[-100, 5, -100, 6], [-100, 7, -100, -100]]


@pytest.mark.parametrize("dtype", ["u1", ">i2", "i8", "f4", "?", "M8[s]"])
@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (3, 9, 0), (3, 9), (70, 300, 16)])
def test_any_dtype_and_shape_matches_numpy(either_kernel, dtype, shape):
    x = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    x[:, shape[1] * 2 // 3 :] = 0
    padded = np.insert(x, 0, 1, axis=1)
    used = (padded != np.zeros((), dtype)).any(axis=(0, *range(2, x.ndim)))
    width = np.flatnonzero(used).max(initial=0) + 1
    one = np.array(1).astype(dtype)[()]
    got = TrimPadding()(Prepend(one)({"x": x}))["x"]
    np.testing.assert_array_equal(got, padded[:, :width].astype(dtype), strict=True)


def test_a_string_that_is_too_long_is_refused_and_not_cut():
    batch = {"x": np.array([["a", "bc"]])}
    assert Prepend("<s")(batch)["x"].tolist() == [["<s", "a", "bc"]]
    with pytest.raises(ValueError, match="must be one <U2"):
        Prepend("<bos>")(batch)


def test_prepending_lengthens_the_sequence_and_its_length():
    batch = {"x": WORDS.copy(), "x_length": np.array([255, 1], np.uint8), "c": np.ones((2, 1, 2))}
    got = Prepend(9, ["x", "c"])(batch)
    np.testing.assert_array_equal(got["x"], np.insert(WORDS, 0, 9, axis=1), strict=True)
    assert got["c"].tolist() == [[[9, 9], [1, 1]]] * 2
    assert (got["x_length"].tolist(), batch["x_length"].tolist()) == ([256, 2], [255, 1])
    np.testing.assert_array_equal(batch["x"], WORDS)


@given(
    st.lists(st.sampled_from([Prepend(1), Prepend(0), TrimPadding(), TrimPadding(1)]), max_size=4),
    st.integers(0, 99),
)
def test_a_list_gives_what_its_transforms_give_one_by_one(edits, seed):
    generator = np.random.default_rng(seed)
    x = generator.integers(0, 2, (6, 7)) * (np.arange(7) < generator.integers(0, 7, (6, 1)))
    ds = ladle.open({"x": x})
    for got, batch in zip(ladle.Loader(ds, 2, transform=edits), ladle.Loader(ds, 2), strict=True):
        for edit in edits:
            batch = edit(batch)
        assert_same(got, batch)
        assert got["x"].flags.c_contiguous


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (TrimPadding(), "cannot tell which field"),
        (Prepend(1, "y"), "needs a field 'y' of sequences"),
        (Prepend(-1, "x"), "must be one uint8"),
        (TrimPadding(0.5, "x"), "must be one uint8"),
    ],
)
def test_a_mistake_is_refused_when_the_loader_is_built(edit, said):
    ds = ladle.open({"x": WORDS.astype("u1"), "z": WORDS, "y": np.arange(2)})
    with pytest.raises(ValueError, match=said):
        ladle.Loader(ds, 2, transform=edit)


def test_prepending_to_whole_packs_is_refused():
    packs = ladle.open(np.arange(5), offsets=np.array([0, 3, 5]), pad_value=0).pack(6)
    with pytest.raises(ValueError, match="would not line up with position_ids"):
        ladle.Loader(packs, 1, transform=Prepend(1, "data"))
