"""The folders that pyarrow, Spark, Hive and their kind write."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.dataset as pds
import pytest
from small_folders import as_path, as_url, fill, served

import ladle

TABLE = {
    "x": [0, 1, 2, 3, 4],
    "label": ["cat", "a b/c=é%", None, "7", "cat"],
    "year": [2026, -3, 2026, 2025, 7],
    "big": [2**40, 1, 1, 1, 1],
}


def write_partitions(root, columns=TABLE, kind="parquet"):
    keys = [name for name in columns if name != "x"]
    pds.write_dataset(
        pa.table(columns), root, format=kind, partitioning=keys, partitioning_flavor="hive"
    )


def by_x(rows):
    return sorted(rows, key=lambda row: row["x"])


@pytest.mark.parametrize("place", [as_path, as_url])
@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_hive_keys_are_fields_as_in_pyarrow(tmp_path, place, kind):
    write_partitions(tmp_path, kind=kind)
    theirs = pds.dataset(tmp_path, format=kind, partitioning="hive").to_table()
    root = place(tmp_path)
    files = [f"{root}/{one.relative_to(tmp_path).as_posix()}" for one in tmp_path.rglob("part-*")]
    for source in (root, f"{root}/*/*/*/*.{kind}", files):
        ds = ladle.open(source)
        assert by_x(ds) == by_x(theirs.to_pylist())
        assert ds.fields["year"].dtype == theirs["year"].type.to_pandas_dtype()
        assert [one.rows for one in ds.files] == [1] * 5


def test_a_key_works_as_any_other_field(tmp_path):
    write_partitions(root := tmp_path / "run=1", {"x": range(40), "label": ["a", "b"] * 20})
    ds = ladle.open(root, fields={"y": "label"})
    assert ds["y"].tolist() == ["a"] * 20 + ["b"] * 20
    assert [one.path.parent.name for one in ds.files] == ["label=a", "label=b"]
    assert list(ladle.open(root, fields=["x"]).fields) == ["x"]
    assert list(ladle.open(root / "label=a").fields) == ["x"]
    ds = pickle.loads(pickle.dumps(ladle.open({"x": root, "label": root})))
    ds.save(tmp_path / "saved")
    for one in (ds, ladle.open(tmp_path / "saved")):
        for shuffle in (True, "block"):
            (batch,) = ladle.Loader(one, 40, shuffle=shuffle)
            assert batch["label"].tolist() == ["ab"[x % 2] for x in batch["x"]]


def test_a_null_integer_key_needs_a_value(tmp_path):
    write_partitions(tmp_path, {"x": [0, 1], "year": [2026, None]})
    with pytest.raises(ladle.DataError, match=r"__HIVE_DEFAULT_PARTITION__.* null"):
        ladle.open(tmp_path)
    rows = by_x(ladle.open(tmp_path, pad_value={"year": -1}))
    assert [row["year"] for row in rows] == [2026, -1]


def test_a_key_has_one_type_in_all_splits_and_yields_to_a_stored_column(tmp_path):
    fill(tmp_path, "train/id=1/x=9/0.parquet", "test/id=a/x=9/0.parquet")
    assert ladle.open(tmp_path, split="train")[0] == {"x": 0, "id": "1"}


def test_arrays_get_a_key_only_if_it_is_named(tmp_path):
    fill(tmp_path, "seed=1/0.npy", "seed=2/0.npy", "seed=2/1.npy")
    assert list(ladle.open(tmp_path).fields) == ["data"]
    np.testing.assert_equal(
        ladle.open(tmp_path, fields=["data", "seed"])[:], {"data": [0, 1, 2], "seed": [1, 2, 2]}
    )


@pytest.mark.parametrize("place", [as_path, as_url])
def test_a_folder_has_the_files_that_pyarrow_reads(tmp_path, place):
    names = ["a/0.parquet", "a/000000_0", "b/part-1.c000", "b/data", "_staging/0.parquet"]
    fill(tmp_path, *names, "_old/0.parquet", ".hive/0.parquet", "a/_1.parquet", "a/_metadata")
    theirs = sorted(pds.dataset(tmp_path).to_table()["x"].to_pylist())
    (tmp_path / "a/000001_0").touch()
    (tmp_path / "LICENSE").write_text("MIT")
    root = place(tmp_path)
    assert sorted(served(root)) == sorted(served(f"{root}/*/*")) == theirs == [0, 1, 2, 3]
    assert served(f"{root}/*/*.parquet") == [0]
    assert served(f"{root}/_staging") == served(f"{root}/_s*/*.parquet") == [4]


def test_other_formats_lose_only_unfinished_output(tmp_path):
    fill(tmp_path, "0.npy", "_noise_/0.npy", "_staging/0.npy", "_temporary/0/0.npy")
    assert sorted(served(tmp_path)) == sorted(served(tmp_path / "**/*.npy")) == [0, 1]


def test_a_folder_with_only_underscored_tables_says_how_to_open_them(tmp_path):
    fill(tmp_path, "_0.parquet")
    with pytest.raises(ladle.DataError, match="leading underscore") as caught:
        ladle.open(tmp_path)
    assert len(eval(str(caught.value).rpartition(": ")[2])) == 1


@pytest.mark.parametrize("place", [as_path, as_url])
@pytest.mark.parametrize(
    ("kind", "log", "data"),
    [
        ("a Delta", "_delta_log/0.json", "day=1"),
        ("a Hudi", ".hoodie/hoodie.properties", "day=1"),
        ("a Paimon", "snapshot/LATEST", "day=1/bucket-0"),
        ("a Spark streaming", "_spark_metadata/0", "day=1"),
        ("an Iceberg", "metadata/00001-a.metadata.json", "data/day=1"),
    ],
)
def test_a_table_with_a_log_is_refused_however_it_is_reached(tmp_path, place, kind, log, data):
    fill(tmp_path, f"t/{data}/0.parquet", f"t/{log}", "plain/0.parquet", "plain/metadata/a.json")
    root = place(tmp_path)
    for source in ("", "/t", "/t/**/*.parquet", f"/t/{data}", f"/t/{data}/*.parquet", "/*"):
        with pytest.raises(ladle.DataError, match=f"t is {kind} table"):
            ladle.open(root + source)
    assert served([f"{root}/t/{data}/0.parquet", f"{root}/plain"]) == [0, 2]


@pytest.mark.parametrize(
    ("kind", "name"), [("Hudi", "{}-0_1-22-333_20260101120000123"), ("DuckLake", "ducklake-{}")]
)
def test_some_tables_are_known_by_the_names_of_their_files(tmp_path, kind, name):
    fill(tmp_path, name.format("0f1e2d3c-0000-4000-8000-0123456789ab") + ".parquet")
    with pytest.raises(ladle.DataError, match=f"part of a {kind} table"):
        ladle.open(as_url(tmp_path))


@pytest.mark.parametrize("place", [as_path, as_url])
def test_the_data_of_an_img2dataset_folder_is_its_tars(tmp_path, place):
    others = [f"0000{n}{end}" for n in (0, 1) for end in (".parquet", "_stats.json")]
    fill(tmp_path, "00000.tar", "00001.tar", *others, "_tmp/0.arrow")
    assert served(place(tmp_path)) == [0, 1]
    assert served(f"{place(tmp_path)}/*.parquet") == [2, 4]


def test_tables_with_no_suffix_are_all_read_however_their_names_differ(tmp_path):
    fill(tmp_path, *(first + second for first in "ghijklmno" for second in "rstuvwxy"))
    assert len(ladle.open(tmp_path)) == pds.dataset(tmp_path).count_rows() == 72


@pytest.mark.parametrize("place", [as_path, as_url])
@pytest.mark.parametrize(("suffix", "text"), [("json", '{"x": 1}'), ("csv", "x\n1"), ("txt", "a")])
def test_a_spark_stream_of_text_is_refused_too(tmp_path, place, suffix, text):
    for name in (f"t/day=1/part-0.{suffix}", "t/_spark_metadata/0"):
        (path := tmp_path / name).parent.mkdir(parents=True)
        path.write_text(text)
    root = place(tmp_path)
    for source in ("", "/t", f"/t/**/*.{suffix}", "/t/day=1"):
        with pytest.raises(ladle.DataError, match="t is a Spark streaming table"):
            ladle.open(root + source)
    assert len(ladle.open(f"{root}/t/day=1/part-0.{suffix}")) == 1
