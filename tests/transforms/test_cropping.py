import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import assert_same, column, numbered

import ladle
from ladle._storage.local import LocalReader
from ladle.transforms import Cast, Normalize, RandomCrop


def unfused(batch):
    return batch


def corner_of(patch, padded):
    """Where the patch lies in the padded row. It must lie there whole."""
    windows = np.lib.stride_tricks.sliding_window_view(padded, patch.shape)
    matches = (windows == patch).all(axis=tuple(range(patch.ndim, 2 * patch.ndim)))
    return tuple(np.argwhere(matches)[0].tolist())


@given(st.data(), st.sampled_from([1, 3]), st.booleans(), st.integers(0, 1), st.booleans())
def test_a_crop_is_a_patch_of_its_padded_row(tmp_path_factory, data, axes, last, padding, mmap):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=axes + last, max_size=5))
    first = len(shape) - axes - last
    size = tuple(data.draw(st.integers(1, side + 2 * padding)) for side in shape[first:][:axes])
    np.save(path := tmp_path_factory.mktemp("rows") / "a.npy", rows := numbered(4, *shape))
    ds, crop = ladle.open(path, mmap=mmap), RandomCrop(size, padding, channels_last=last)
    batch = ladle.Loader(ds, 4, transform=crop)[0]
    assert batch["data"].shape == (4, *shape[:first], *size, *shape[first + axes :])
    pads = [(padding * (first <= axis < first + axes),) * 2 for axis in range(len(shape))]
    for patch, row in zip(batch["data"], rows, strict=True):
        assert not any(corner_of(patch, np.pad(row, pads))[:first])
    assert_same(ladle.Loader(ds, 4, transform=[unfused, crop])[0], batch)


def test_every_corner_of_a_volume_is_as_likely_and_the_mask_follows():
    volumes = np.broadcast_to(numbered(1, 4, 5, 3), (4800, 4, 5, 3))
    ds = ladle.open({"scan": volumes[:, None], "mask": volumes.astype(np.uint8)})
    batch = ladle.Loader(ds, len(ds), transform=RandomCrop((2, 2, 2), field=["scan", "mask"]))[0]
    assert (batch["scan"][:, 0] == batch["mask"]).all()
    corners, counts = np.unique(batch["mask"][:, 0, 0, 0], return_counts=True)
    assert len(corners) == 3 * 4 * 2
    assert 150 < counts.min() <= counts.max() < 250
    assert batch["mask"][:6, 0, 0, 0].tolist() == [
        34,
        19,
        37,
        11,
        19,
        34,
    ]  # the draws stay as released


def clips(folder, lengths, *shape):
    rows = [numbered(length, *shape) + 10_000 * number for number, length in enumerate(lengths)]
    for number, row in enumerate(rows):
        np.save(folder / f"{number}.npy", row)
    return ladle.open(folder, row_per_file=True, pad_value=-1), rows


@pytest.mark.parametrize("size", [(16,), (16, 2), (16, 2, 3)])
def test_a_crop_lies_within_its_rows_own_length(tmp_path, size):
    lengths = [100] * 5 + [1000, 16, 5, 0]
    ds, rows = clips(tmp_path, lengths, *[4] * (len(size) - 1))
    crop = RandomCrop(size)
    loader = ladle.Loader(ds, 9, transform=crop)
    starts = set()
    for epoch in range(10):
        batch = loader.batch(0, epoch)
        assert batch["data_length"].tolist() == [16] * 7 + [5, 0]
        for patch, length, row in zip(batch["data"][:8], batch["data_length"], rows, strict=False):
            starts.add(corner_of(patch[:length], row)[0])
            assert (patch[length:] == -1).all()
        assert (batch["data"][8] == -1).all()
    assert len(starts) > 30
    assert max(starts) > 500
    for steps in ([unfused, crop], [Cast("f4"), crop], [lambda batch: crop(batch)]):
        np.testing.assert_array_equal(
            column(ladle.Loader(ds, 2, transform=steps), "data"), loader[0]["data"]
        )
    delivered = crop(ladle.Loader(ds, 9)[0])
    np.testing.assert_array_equal(delivered["data"][:7], loader[0]["data"][:7])


def test_later_transforms_see_the_new_lengths(tmp_path):
    ds, _ = clips(tmp_path, [3, 9, 40, 6])
    steps = [RandomCrop((8,)), Normalize(0, 2), RandomCrop((5,))]
    batch = ladle.Loader(ds, 4, transform=steps)[0]
    assert batch["data_length"].tolist() == [3, 5, 5, 5]
    assert (np.diff(batch["data"][1:]) == 0.5).all()


def test_a_fixed_shape_field_is_cropped_without_regard_to_a_length_field():
    images = numbered(6, 8, 8)
    plain = ladle.Loader(ladle.open({"x": images}), 6, transform=RandomCrop(4))[0]
    ds = ladle.open({"x": images, "x_length": np.full(6, 5)})
    for steps in ([RandomCrop(4)], [unfused, RandomCrop(4)]):
        batch = ladle.Loader(ds, 6, transform=steps)[0]
        assert (batch["x"] == plain["x"]).all()
        assert (batch["x_length"] == 5).all()


def test_fields_of_different_lengths_are_not_cropped_together():
    rows = {
        "a": np.arange(20),
        "b": np.arange(20),
        "i": np.array([0, 9, 20]),
        "j": np.array([0, 11, 20]),
    }
    ds = ladle.open(rows, offsets={"a": "i", "b": "j"}, pad_value=0)
    with pytest.raises(ValueError, match="length 9 in one and 11 in the other"):
        ladle.Loader(ds, 2, transform=RandomCrop((4,), field=["a", "b"]))[0]


@pytest.mark.parametrize("is_ragged", [False, True])
def test_only_the_crops_bytes_are_read(tmp_path, monkeypatch, is_ragged):
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", numbered(30, 30, 30))
    options = {"pad_value": 0} if is_ragged else {}
    ds = ladle.open(tmp_path, row_per_file=True, mmap=False, **options)
    asked, copy = [], LocalReader.copy

    def counting(reader, ranges, out):
        asked.append(ranges[:, 2].sum() if out.dtype == np.float32 else 0)
        copy(reader, ranges, out)

    monkeypatch.setattr(LocalReader, "copy", counting)
    monkeypatch.setattr(LocalReader, "prefetch", None)
    patches = column(ladle.Loader(ds, 2, transform=RandomCrop((4, 4, 4))), "data")
    assert sum(asked) == patches.nbytes == 4 * 4**3 * 4


def test_a_crop_of_a_delivered_batch_fills_with_that_batchs_padding():
    ds = ladle.open(np.arange(5, 10), offsets=np.array([0, 3, 5]), pad_value=-100)
    cropped = RandomCrop((4,))(ladle.Loader(ds, 2)[0])
    assert cropped["data"].tolist() == [[5, 6, 7, -100], [8, 9, -100, -100]]
