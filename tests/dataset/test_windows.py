import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import column, numbered, ten_billion_rows, write_shards

import ladle
from ladle._native import kernel
from ladle.transforms import Cast


def windows_in(runs, length, stride):
    return np.array(
        [s[at : at + length] for s in runs for at in range(0, len(s) - length + 1, stride)]
    )


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5), st.integers(1, 9), st.integers(1, 12))
def test_windows_slide_within_each_file(tmp_path_factory, lengths, length, stride):
    folder, lengths = tmp_path_factory.mktemp("shards"), [*lengths, 9]
    files = np.split(write_shards(folder, lengths, 2), np.cumsum(lengths)[:-1])
    windows = ladle.open(folder).windows(length, stride)
    np.testing.assert_array_equal(
        windows[:]["data"], windows_in(files, length, stride), strict=True
    )
    counts = [len(windows_in([file], length, stride)) for file in files]
    assert [file.rows for file in windows.files] == [count for count in counts if count]


def test_token_windows_are_one_range_each_and_are_cast_in_the_copy(tmp_path, monkeypatch):
    tokens = numbered(1000, dtype="uint16")
    tokens.tofile(tmp_path / "a.bin")
    windows = ladle.open(tmp_path / "a.bin", dtype="uint16", shape=()).windows(64)
    requests, gather = [], kernel.gather
    monkeypatch.setattr(kernel, "gather", lambda *a: requests.append(a[1:3]) or gather(*a))
    batch = ladle.Loader(windows, 15, transform=Cast("int64"))[0]
    np.testing.assert_array_equal(
        batch["data"], tokens[:960].reshape(15, 64).astype("i8"), strict=True
    )
    ((index, (request,)),) = requests
    assert (len(index), request[2]) == (15, 128)
    assert request[3] is batch["data"]


def test_fields_that_are_sharded_differently_share_their_windows(tmp_path):
    x = write_shards(tmp_path / "x", [10, 10], dtype=">f4")
    y = write_shards(tmp_path / "y", [4, 9, 7], 3)
    got = ladle.open({"x": tmp_path / "x", "y": tmp_path / "y"}).windows(4, 2)[:]
    for name, rows in {"x": x, "y": y}.items():
        np.testing.assert_array_equal(got[name], windows_in(np.split(rows, [4, 10, 13]), 4, 2))


def test_windows_of_a_view_never_bridge_a_gap():
    ds = ladle.open(np.arange(30))
    kept = ds.filter(lambda rows: rows["data"] % 10 != 6)
    expected = windows_in([range(6), range(7, 16), range(17, 26)], 5, 3)
    np.testing.assert_array_equal(kept.windows(5, 3)[:]["data"], expected)
    assert ds.select(slice(21, None)).windows(4)[:]["data"].tolist() == [
        [21, 22, 23, 24],
        [25, 26, 27, 28],
    ]
    with pytest.raises(ValueError, match="before splitting"):
        ds.split([0.5, 0.5])[0].windows(8)


def test_records_wrapped_rows_and_windows_make_windows_too(tmp_path):
    records = np.zeros(40, [("t", "i8"), ("v", "f4", 2)])
    records["t"], records["v"] = np.arange(40), numbered(40, 2)
    np.save(tmp_path / "a.npy", records)
    windows = ladle.open(tmp_path / "a.npy").windows(6, 4)
    batches = list(ladle.Loader(windows, 4, shuffle="block", block_size=2, window_size=4))
    for name in ("t", "v"):
        expected = windows_in([records[name]], 6, 4)[column(batches)]
        np.testing.assert_array_equal(column(batches, name), expected, strict=True)
    assert [(file.path.name, file.rows) for file in windows.files] == [("a.npy", 9)]
    wrapped = ladle.wrap([{"t": t} for t in range(40)]).windows(6, 4)
    np.testing.assert_array_equal(column(ladle.Loader(wrapped, 4, workers=0), "t"), windows[:]["t"])
    nested = ladle.open(np.arange(9)).windows(3, 1).windows(2, 5)[:]["data"]
    assert nested.tolist() == [[[0, 1, 2], [1, 2, 3]], [[5, 6, 7], [6, 7, 8]]]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((0,), ValueError), ((2, 0), ValueError), ((2.0,), TypeError), ((10,), ValueError)],
)
def test_impossible_windows_are_refused_at_once(arguments, error):
    with pytest.raises(error, match=r"length|stride|longest run of rows has 9"):
        ladle.open(np.arange(9)).windows(*arguments)


def test_neighbours_that_a_shuffle_left_together_make_no_windows():
    train, _ = ladle.open(np.arange(100_000)).split([0.9, 0.1], seed=1)
    with pytest.raises(ValueError, match=r"scattered.*only 6 of 90,000"):
        train.windows(2)


@pytest.mark.parametrize("length", [2, 1024, 2**70])
def test_windows_of_a_huge_split_are_refused_without_a_look_at_every_row(length):
    train, _ = ten_billion_rows().split([0.9, 0.1])
    with pytest.raises(ValueError, match=r"are scattered.*before splitting"):
        train.windows(length)
    with pytest.raises(ValueError, match=r"are scattered.*before splitting"):
        ladle.concat([ten_billion_rows(), train]).windows(length)


def test_a_large_view_that_is_only_mostly_scattered_has_its_windows():
    ds = ladle.open(np.arange(400_000))
    view = ladle.concat([ds.select(slice(8000)), ds.split([0.9, 0.1])[0]])
    np.testing.assert_array_equal(view.windows(1000)[:]["data"], np.arange(8000).reshape(8, -1))
