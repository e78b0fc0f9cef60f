"""The same rules say whether shards agree, in any format, and however they are joined."""

import itertools

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import npy_bytes, unpadded, write_arrow, write_tar

import ladle

KINDS = ["parquet", "arrow", "tar"]
RAGGED, PAIRS, TRIPLES = [[1], [], [2, 3, 4]], [[5, 6], [7, 8]], [[9, 10, 11]]


def write_lists(folder, name, kind, rows):
    path = folder / f"{name}.{kind}"
    if kind == "tar":
        members = {f"{n}.npy": npy_bytes(np.array(row, np.int64)) for n, row in enumerate(rows)}
        write_tar(path, members)
    elif kind == "parquet":
        pq.write_table(pa.table({"npy": pa.array(rows, pa.list_(pa.int64()))}), path)
    else:
        write_arrow(path, {"npy": pa.array(rows, pa.list_(pa.int64()))})
    return path


def ragged(rows, pad_value, dtype=np.int64):
    values = np.array([value for row in rows for value in row], dtype)
    return ladle.open(values, offsets=np.cumsum([0, *map(len, rows)]), pad_value=pad_value)


@pytest.mark.parametrize("kinds", [*itertools.permutations(KINDS, 2)], ids=str)
@pytest.mark.parametrize("other", [RAGGED, TRIPLES], ids=["ragged", "longer"])
def test_lists_of_one_length_are_padded_beside_others_of_any_format(tmp_path, kinds, other):
    paths = [
        write_lists(tmp_path, "a", kinds[0], PAIRS),
        write_lists(tmp_path, "b", kinds[1], other),
    ]
    ds = ladle.open(paths, fields="npy", pad_value=-1)
    assert unpadded(ds, "npy") == PAIRS + other
    assert ds[[0, -1]]["npy"].tolist() == [[5, 6, -1], other[-1]]
    assert [file.rows for file in ds.files] == [2, len(other)]
    with pytest.raises(ladle.DataError, match=rf"differ in length \(.*b\.{kinds[1]}\).*pad_value"):
        ladle.open(paths, fields="npy")


def test_null_lists_take_their_length_from_a_shard_of_another_format(tmp_path):
    nulls = write_lists(tmp_path, "a", "arrow", [None])
    ds = ladle.open([nulls, write_lists(tmp_path, "b", "parquet", PAIRS)], pad_value=-1)
    assert ds["npy"].tolist() == [[-1, -1], *PAIRS]


def test_empty_lists_take_their_dtype_from_a_shard_of_another_format(tmp_path):
    write_arrow(tmp_path / "a.arrow", {"npy": pa.array([[], []], pa.list_(pa.float32()))})
    ds = ladle.open(
        [tmp_path / "a.arrow", write_lists(tmp_path, "b", "parquet", RAGGED)], pad_value=0
    )
    assert ds.fields["npy"].dtype == np.int64
    assert unpadded(ds, "npy") == [[], [], *RAGGED]


def test_a_saved_pad_value_counts_wherever_its_shard_is(tmp_path):
    ragged(RAGGED, -7).save(tmp_path / "saved")
    table = pa.table({"data": [[5, 6], [7]]})
    pq.write_table(table, tmp_path / "a.parquet")
    for other in (table, tmp_path / "a.parquet"):
        assert ladle.open([other, tmp_path / "saved"])[1:3]["data"].tolist() == [[7], [1]]
        assert ladle.open([tmp_path / "saved", other])[-2:]["data"].tolist() == [[5, 6], [7, -7]]
        assert ladle.open([other, tmp_path / "saved"])[:2]["data"].tolist() == [[5, 6], [7, -7]]


@pytest.mark.parametrize("is_packed", [False, True])
def test_open_concat_and_mix_refuse_two_pad_values_alike(tmp_path, is_packed):
    parts = [ragged(RAGGED, pad).pack(4) if is_packed else ragged(RAGGED, pad) for pad in (0, -1)]
    for number, part in enumerate(parts):
        part.save(tmp_path / str(number))
    for join in (
        ladle.concat,
        lambda some: ladle.mix(some, [1, 1]),
        lambda _: ladle.open(tmp_path),
    ):
        with pytest.raises(
            ladle.DataError, match=r"'data' padded with -1, .* with 0\. .*pad_value"
        ):
            join(parts)


def test_concat_widens_the_strings_of_variable_length_rows_as_open_does():
    ds = ladle.concat([ragged([["a"], []], "-", "U1"), ragged([["long", "b"]], "-", "U4")])
    assert ds[:]["data"].tolist() == [["a", "-"], ["-", "-"], ["long", "b"]]


def test_compressed_files_are_padded_like_plain_ones(tmp_path):
    rows = [np.arange(2 * length).reshape(length, 2) + 10 * length for length in (3, 1, 4, 2)]
    for number, row in enumerate(rows):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("data", data=row, compression="gzip" if number % 3 == 0 else None)
    ds = ladle.open(tmp_path, row_per_file=True, pad_value=-1)
    assert unpadded(ds) == [row.tolist() for row in rows]
    assert [file.rows for file in ds.files] == [1] * 4


def test_a_padded_dataset_is_checked_against_the_files_beside_it(tmp_path):
    for name, values in {"x_1": [1], "x_2": [2, 3], "y_1": 0, "y_3": 1}.items():
        np.save(tmp_path / f"{name}.npy", values)
    padded = ladle.open(tmp_path / "x_*.npy", row_per_file=True, pad_value=0)
    with pytest.raises(ladle.DataError, match=r"x_2\.npy .* paired with .*y_3\.npy"):
        ladle.open({"x": padded, "y": tmp_path / "y_*.npy"}, row_per_file=True)
