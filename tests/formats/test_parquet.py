"""Parquet and compressed Arrow, against the same table as uncompressed Arrow, and pyarrow."""

import contextlib
import datetime
import decimal
import functools
import os
import pickle

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import assert_same, column, numbered, run_python, unpadded, write_arrow

import ladle
from ladle._cli import main
from ladle._columns import decoded
from ladle._formats.arrow import row_groups
from ladle._formats.arrow import tables as arrow_tables
from ladle._opening import unpacking
from ladle._storage import cache


def write_parquet(path, columns, rows=None, **options):
    pq.write_table(pa.table(columns), path, rows, **options)
    return path


WRITERS = {
    "parquet": write_parquet,
    "zstd file": lambda path, columns, rows=None: write_arrow(
        path, columns, rows, compression="zstd"
    ),
    "lz4 stream": lambda path, columns, rows=None: write_arrow(
        path, columns, rows, True, compression="lz4"
    ),
}
EVERYWHERE = WRITERS | {
    "in place": write_arrow,
    "in memory": lambda path, columns, rows=None: pa.table(columns),
}


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


@pytest.fixture(params=[0, 2**20], ids=["as if large", "small"])
def either_size(request, monkeypatch):
    monkeypatch.setattr(arrow_tables, "_SMALL_BYTES", request.param)
    monkeypatch.setattr(decoded, "_JOINED_OBJECTS", request.param)


FILLED = dict.fromkeys(
    ["int", "bool", "ragged", "frames", "point/x", "slashes/a/b/c", "slashes/a/b"], 1
)
FILLED |= {"words": "", "views": ""}


def every_type():
    def some(values, kind=None):
        return pa.array([None if row % 7 == 3 else values(row) for row in range(40)], kind)

    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(numbered(40, 2, 3))
    return {
        "int": some(int, pa.int16()),
        "float": some(float),
        "bool": some(lambda row: row % 2 == 0),
        "text": some(lambda row: "é" * row),
        "bytes": some(lambda row: bytes(row), pa.large_binary()),
        "date": some(lambda row: datetime.date(2000, 1, 1 + row % 28)),
        "time": some(int, pa.timestamp("us")),
        "category": some(lambda row: "ab"[row % 2]).dictionary_encode(),
        "equal": some(lambda row: [row, None, 1.5]),
        "fixed": pa.array([[row, 1] for row in range(40)], pa.list_(pa.uint8(), 2)),
        "tensor": tensors,
        "ragged": some(lambda row: list(range(row % 5))),
        "frames": some(lambda row: [[row, 2]] * (row % 3 + 1)),
        "words": some(lambda row: ["a", None, "bc"][: row % 4]),
        "point": some(lambda row: {"x": row, "a.b": {"c": str(row)}}),
        "tags": some(lambda row: ["ab"[row % 2]], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        "views": some(lambda row: ["a", "b" * 20][: row % 3], pa.list_(pa.string_view())),
        "price": some(lambda row: decimal.Decimal(row) / 100, pa.decimal128(9, 2)),
        "slashes": some(lambda row: {"a": {"b": {"c": row}}, "a/b": -row}),
        "boxes": some(lambda row: [{"w": row, "h": 0.5}] * (row % 3)),
    }


@pytest.mark.parametrize("shuffle", [False, "block", True])
def test_every_type_gives_the_same_values_as_in_place(tmp_path, write, either_size, shuffle):
    columns = every_type()
    plain = ladle.open(write_arrow(tmp_path / "plain", columns, 9), pad_value=FILLED)
    ds = ladle.open(write(tmp_path / "compressed", columns, 9), pad_value=FILLED)
    assert ds.fields == plain.fields
    for batch in ladle.Loader(ds, 6, shuffle=shuffle):
        assert_same({name: batch[name] for name in ds.fields}, plain[batch["_index"]])
    assert bool(cache.entries()) == (shuffle is True)
    assert_same(ds[:0], plain[:0])


def test_a_large_row_group_is_decoded_a_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "_BATCH_VALUES", 7)
    plain = ladle.open(write_arrow(tmp_path / "plain", every_type()), pad_value=FILLED)
    ds = ladle.open(write_parquet(tmp_path / "a", every_type(), 25), pad_value=FILLED)
    assert_same(ds[:], plain[:])
    path = write_parquet(tmp_path / "b", {"y": [*range(33), None]}, 20, write_statistics=False)
    with pytest.raises(ladle.DataError, match="has a null in row 33"):
        ladle.open(path)[30:]


def test_pyarrow_needs_little_more_memory_than_a_large_row_group_has(tmp_path):
    offsets = np.append(np.arange(0, 2**23, 2**15), 2**23 - 1).astype(np.int32)  # the last is short
    lists = pa.ListArray.from_arrays(offsets, np.zeros(2**23 - 1, np.uint8))
    code = """
import sys, ladle, ladle._cli, ladle._formats.arrow.row_groups, pyarrow
ladle._formats.arrow.row_groups._BATCH_VALUES = 2**15
assert ladle.open(sys.argv[1], pad_value=0)["x_length"].sum() == 2**23 - 1
assert not ladle._cli.main(["check", sys.argv[1], "--pad-value", "0"])
print(pyarrow.default_memory_pool().max_memory())
"""
    said = run_python(code, write_parquet(tmp_path / "a", {"x": lists})).stdout
    assert int(said.split()[-1]) < 2 * 2**23


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_each_codec_gives_pyarrows_values(tmp_path, codec):
    path = write_parquet(tmp_path / "a", {"x": list(numbered(50, 4))}, 16, compression=codec)
    assert ladle.open(path)["x"].tolist() == pq.read_table(path)["x"].to_pylist()


@pytest.mark.parametrize(
    "lengths", [[2, 2, 2, 2, 2, 3], [2, 2, 2, 2, 0, 2], [0, 0, 0, 0, 1, 1], [2, 2, 3, 3, 3, 3]]
)
def test_lists_that_differ_only_later_need_a_pad_value(tmp_path, write, either_size, lengths):
    rows = [list(range(length)) for length in lengths]
    path = write(tmp_path / "a", {"data": rows}, 2)
    with pytest.raises(ladle.DataError, match=r"differ in length .*pad_value=0"):
        ladle.open(path)
    assert unpadded(ladle.open(path, pad_value=0)) == rows


def test_lists_that_only_average_the_same_length_give_no_wrong_row(tmp_path, write, monkeypatch):
    rows = [[1, 2], [3, 4], [5], [6, 7, 8]]
    path = write(tmp_path / "a", {"data": rows}, 2)
    monkeypatch.setattr(arrow_tables, "_SMALL_BYTES", 0)
    assert unpadded(ladle.open(path, pad_value=0)) == rows
    with pytest.raises(ladle.DataError, match=r"a list of 1 values in row 2, .*pad_value=0"):
        ladle.open(path)[:]
    assert main(["check", str(path)]) == 1


def test_lists_of_one_value_or_none_are_variable_length(tmp_path, write, either_size):
    path = write(tmp_path / "a", {"data": [[1]] * 300 + [[]]}, 300)
    assert unpadded(ladle.open(path, pad_value=-1)) == [[1]] * 300 + [[]]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (pa.array([1, 2], pa.int32()), pa.array([2**40, 3])),
        (pa.array([1, None], pa.uint8()), pa.array([0.5, 3])),
        (pa.array([5, None], pa.timestamp("us")), pa.array([1, 2], pa.timestamp("ns"))),
        (pa.array([[1, 2]] * 2, pa.list_(pa.int8())), pa.array([[300, 4]] * 2)),
        (pa.array([None, None]), pa.array([0.5, 3])),
        (pa.array([None, None]), pa.array(["a", None])),
        (pa.array([[None, None]] * 2), pa.array([[0.5, 3]] * 2)),
    ],
    ids=lambda values: str(values.type),
)
def test_shards_are_promoted_as_pyarrow_promotes_them(tmp_path, write, one, other):
    tables = [pa.table({"x": values}) for values in (one, other)]
    paths = [write(tmp_path / str(number), table) for number, table in enumerate(tables)]
    expected = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    assert_same(ladle.open(paths)[:], ladle.open(expected)[:])


def test_a_value_that_promotion_would_change_names_its_file(tmp_path):
    paths = [write_parquet(tmp_path / str(one), {"x": [one]}) for one in (2**53 + 1, 0.5)]
    with pytest.raises(
        ladle.DataError, match=rf"{2**53 + 1}, field 'x', has the value {2**53 + 1}"
    ):
        ladle.open(paths)[:]


def test_a_column_of_empty_lists_takes_the_other_shards_type(tmp_path, write):
    parts = [[[], []], [[1], [2, 3]]]
    paths = [write(tmp_path / str(n), {"data": rows}) for n, rows in enumerate(parts)]
    ds = ladle.open(paths, pad_value=0)
    assert (ds.fields["data"].dtype, unpadded(ds)) == (np.int64, parts[0] + parts[1])


def test_files_may_differ_in_their_lists_length_or_have_no_rows(tmp_path, write):
    parts = [[[1, 2]] * 3, [], [[3]] * 2]
    kind = pa.list_(pa.int64())
    paths = [write(tmp_path / str(n), {"data": pa.array(one, kind)}) for n, one in enumerate(parts)]
    assert unpadded(ladle.open(paths[::2], pad_value=0)) == parts[0] + parts[2]
    assert ladle.open(paths[:2])["data"].tolist() == parts[0]


@pytest.mark.parametrize("values", [[1, 2, 3, None], [[1], [2], [3], [None]]])
def test_an_integer_null_is_refused_at_open_with_its_row(tmp_path, write, values):
    with pytest.raises(ladle.DataError, match=r"field 'y', has a null in row 3, .*pad_value="):
        ladle.open(path := write(tmp_path / "a", {"y": values}, 2))
    assert main(["check", str(path)]) == main(["inspect", str(path)]) == 1


def test_a_null_that_no_statistics_count_is_refused_when_it_is_read(tmp_path):
    ds = ladle.open(write_parquet(tmp_path / "a", {"y": [1, None]}, write_statistics=False))
    with pytest.raises(ladle.DataError, match="has a null in row 1"):
        ds[:]
    assert main(["check", str(tmp_path / "a")]) == 1


def test_what_cannot_be_served_is_left_out(tmp_path, write):
    columns = {"x": [1, 2], "clock": [datetime.time(1)] * 2, "deep": [[[1], [2, 3]], [[4]]]}
    with pytest.warns(UserWarning, match="It is left out") as warned:
        assert list(ladle.open(write(tmp_path / "a", columns)).fields) == ["x"]
    assert len(warned) == 2


def test_damage_is_a_data_error_that_names_the_file(tmp_path, write):
    path = write(
        tmp_path / "rows.parquet" if write is write_parquet else tmp_path / "rows.arrow",
        {"x": np.arange(9000) % 50},
        3000,
    )
    whole = path.read_bytes()
    for size in range(0, len(whole), len(whole) // 40):
        path.write_bytes(whole[:size])
        with pytest.raises(ladle.DataError, match="rows"):
            ladle.open(path)
    at = whole.find(b"\x28\xb5\x2f\xfd" if b"ARROW1" in whole else b"\x04\x22\x4d\x18")
    at = 4 if write is write_parquet else at
    path.write_bytes(whole[:at] + b"\xee" * 8 + whole[at + 8 :])
    with pytest.raises(ladle.DataError, match=r"rows\.\w+, field 'x', has a damaged chunk"):
        ladle.open(path)[0]
    assert ladle.open(path)[8999]["x"] == 49


def test_page_checksums_are_verified(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    path = write_parquet(tmp_path / "a", {"x": np.arange(1000)}, **options)
    path.write_bytes(path.read_bytes().replace((500).to_bytes(8, "little"), bytes(8)))
    with pytest.raises(ladle.DataError, match="CRC"):
        ladle.open(path)[0]


def test_an_arrow_buffer_that_claims_too_much_is_not_decompressed(tmp_path):
    path = write_arrow(tmp_path / "a", {"x": np.zeros(1000)}, compression="zstd")
    claim = (8000).to_bytes(8, "little") + b"\x28\xb5\x2f\xfd"
    path.write_bytes(path.read_bytes().replace(claim, (2**40).to_bytes(8, "little") + claim[8:]))
    with pytest.raises(ladle.DataError, match=r"field 'x', .* claims 1\.1 TB"):
        ladle.open(path)[0]


def test_a_read_does_not_sum_all_the_lengths_of_its_row_group(tmp_path, monkeypatch):
    rows, summed, starts_of = [[1] * (row % 3) for row in range(2000)], [], decoded.starts_of
    ds = ladle.open(write_parquet(tmp_path / "a", {"data": rows}), pad_value=0)
    monkeypatch.setattr(decoded, "starts_of", lambda one: summed.append(len(one)) or starts_of(one))
    for first in range(0, 2000, 100):
        assert unpadded(ds.select(slice(first, first + 10))) == rows[first : first + 10]
    assert 2000 <= sum(summed) < 2 * 2000


def test_tiny_row_groups_are_decoded_together(tmp_path, monkeypatch):
    paths = [write_parquet(tmp_path / name, {"x": np.arange(6000)}, 50) for name in "ab"]
    ds, calls, decode = ladle.open(paths), [], row_groups._RowGroups.decode
    monkeypatch.setattr(row_groups._RowGroups, "decode", lambda *a: calls.append(1) or decode(*a))
    found = np.concatenate([ds[first : first + 70]["x"] for first in range(0, 12000, 70)])
    assert np.array_equal(found, np.arange(12000) % 6000)
    assert len(calls) == 4


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_a_split_keeps_a_rows_copies_together(tmp_path, compression):
    options = {"compression": compression, "use_dictionary": False}
    path = write_parquet(tmp_path / "a", {"x": list(map(str, range(200)))}, **options)
    one, other = ladle.concat([ladle.open(path), ladle.open(path)]).split([0.5, 0.5])
    assert not set(one["x"]) & set(other["x"])


def test_lengths_bucketing_and_concatenation(tmp_path, write):
    rows = [[row] * (row * 7 % 11) for row in range(300)]
    parts = [ladle.open(write(tmp_path / n, {"data": rows}, 32), pad_value=-1) for n in "ab"]
    batches = list(ladle.Loader(ladle.concat(parts), 2, shuffle="block", bucket_by="data"))
    assert sorted(column(batches)) == list(range(600))
    assert sum(batch["data"].size for batch in batches) < 1.05 * 2 * sum(map(len, rows))
    for batch in batches:
        found = [row[row >= 0].tolist() for row in batch["data"]]
        assert found == [rows[index % 300] for index in batch["_index"]]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_bool8_column_gives_booleans(tmp_path, compression):
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1, 2], pa.int8()))
    ds = ladle.open(write_arrow(tmp_path / "a", {"x": flags}, compression=compression))
    assert ds["x"].tobytes() == np.array(flags.to_pylist()).tobytes()
    assert ds["x"].dtype == bool


def test_a_null_is_padded_after_a_file_whose_format_has_none(tmp_path):
    with h5py.File(first := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=[1, 2], chunks=(1,))
    ds = ladle.open([first, write_parquet(tmp_path / "b", {"x": [3, None]})], pad_value={"x": -1})
    assert ds["x"].tolist() == [1, 2, 3, -1]


@pytest.mark.parametrize("writer", EVERYWHERE)
@pytest.mark.full
def test_a_class_label_gives_its_names(tmp_path, writer):
    import datasets

    pets, tags = datasets.ClassLabel(names=["dog", "cat"]), datasets.ClassLabel(names=["O", "B"])
    features = datasets.Features(label=pets, tags=datasets.List(tags), box={"kind": pets})
    rows = {"label": [1, -1], "tags": [[0, 1], [1, 1]], "box": [{"kind": 0}, {"kind": 1}]}
    table = datasets.Dataset.from_dict(rows, features).data.table
    write = EVERYWHERE[writer]
    source = write(tmp_path / "a", table)
    assert ladle.open(source).classes == pets.names
    assert ladle.open(write(tmp_path / "box", table.select(["box"]))).classes == pets.names
    assert ladle.open(source)["label"].tolist() == [1, -1]
    assert ladle.open(write(tmp_path / "b", table.select(["tags"]))).classes == tags.names
    as_text = table.select(["label"]).cast(pa.schema({"label": pa.string()}, table.schema.metadata))
    assert ladle.open(write(tmp_path / "c", as_text)).classes is None


@pytest.mark.parametrize("writer", ["parquet", "in place"])
def test_a_decimal_is_the_nearest_float(tmp_path, writer):
    texts = ["19.99", "-0.07", "1234567890123456789012345.67", "-90071992547409.93", None]
    values = [text and decimal.Decimal(text) for text in texts]
    columns = {
        "narrow": pa.array(values[:2] * 2 + [None], pa.decimal128(5, 2)),
        "wide": pa.array(values, pa.decimal128(30, 2)),
        "widest": pa.array(values, pa.decimal256(70, 30)),
    }
    expected = {
        name: np.array([np.nan if one is None else float(one) for one in array.to_pylist()])
        for name, array in columns.items()
    }
    assert_same(ladle.open(EVERYWHERE[writer](tmp_path / "a", columns))[:], expected)


def conversations():
    turn = pa.struct(
        {
            "role": pa.dictionary(pa.int8(), pa.string()),
            "text": pa.string(),
            "tokens": pa.list_(pa.int16()),
            "score": pa.float32(),
            "at": pa.timestamp("us", "UTC"),
            "calls": pa.list_(pa.struct({"ok": pa.bool_(), "cost": pa.decimal128(4, 1)})),
            "extra": pa.map_(pa.string(), pa.int8()),
            "nothing": pa.null(),
        }
    )

    def one(n):
        calls = [{"ok": n % 2 == 0, "cost": decimal.Decimal(n)}, None][: n % 3]
        values = ["ab"[n % 2], "é" * n, [n, None], n / 2, n, calls, [("k", n)], None]
        return {field.name: None if n % 9 == at else values[at] for at, field in enumerate(turn)}

    rows = [None if n == 7 else [one(n), None, one(n + 1)][: n % 4] for n in range(30)]
    return pa.table({"id": range(30), "turns": pa.array(rows, pa.list_(turn))})


@pytest.mark.parametrize("writer", EVERYWHERE)
def test_a_list_of_structs_is_one_field_of_pyarrows_objects(tmp_path, writer):
    table = conversations()
    source, expected = EVERYWHERE[writer](tmp_path / "a", table, 8), table["turns"].to_pylist()
    ds = pickle.loads(pickle.dumps(ladle.open([source, source])))
    assert list(ds.fields) == ["id", "turns"]
    ds[1]["turns"][0]["text"] = "changed by the user"
    assert ds["turns"].tolist() == expected * 2
    for shuffle in ("block", True):
        for batch in ladle.Loader(ds, 16, shuffle=shuffle):
            assert batch["turns"].tolist() == [expected[row] for row in batch["id"]]
    assert bool(cache.entries()) == (writer in WRITERS)


@pytest.mark.parametrize("writer", EVERYWHERE)
def test_fields_can_name_a_child_of_a_list_of_structs(tmp_path, writer):
    rows = [{"boxes": [{"w": n, "h": 0.5}] * (n % 3), "size": n} for n in range(9)]
    source = EVERYWHERE[writer](tmp_path / "a", {"image": rows}, 4)
    assert list(ladle.open(source).fields) == ["image/boxes", "image/size"]
    ds = ladle.open(source, fields={"data": "image/boxes/w", "all": "image/boxes"}, pad_value=-1)
    assert unpadded(ds) == [[n] * (n % 3) for n in range(9)]
    assert ds["all"].tolist() == [row["boxes"] for row in rows]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_binary(), pa.list_(pa.string())], ids=str)
def test_text_that_repeats_is_held_and_cached_once(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(unpacking, "_SECTION_VALUES", 100)
    monkeypatch.setattr(unpacking, "_TASK_BYTES", 1)
    rows = [None if row == 5 else "abc"[row % 3] * 10**4 for row in range(900)]
    values = pa.array([[one] for one in rows] if pa.types.is_list(kind) else rows, kind)
    ds = ladle.open(write_parquet(tmp_path / "a", {"x": values}, 300))
    assert len(set(map(id, ds["x"].ravel()))) <= 10
    (batch,) = ladle.Loader(ds, 900, shuffle=True)
    assert batch["x"].tolist() == values.take(batch["_index"]).to_pylist()
    assert len(set(map(id, batch["x"].ravel()))) <= 10
    assert sum(os.path.getsize(one.path) for one in cache.entries()) < 2 * 10**5


@pytest.mark.parametrize("writer", ["zstd file", "prefixes"])
def test_the_size_of_text_is_not_taken_from_its_compressed_size(tmp_path, monkeypatch, writer):
    columns = {"x": ["a" * 10**4 + str(row) for row in range(500)]}
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    write = WRITERS.get(writer, functools.partial(write_parquet, **options))
    monkeypatch.setenv("LADLE_CACHE_MAX_GB", "0.001")
    with pytest.raises(ladle.DataError, match=r"That takes about 5(\.\d)? MB"):
        ladle.Loader(ladle.open(write(tmp_path / "a", columns, 100)), 8, shuffle=True)


@pytest.mark.parametrize("writer", ["parquet", "zstd file", "in place"])
def test_a_categorical_is_encoded_by_its_dictionary(tmp_path, monkeypatch, writer):
    values = pa.array(["owl", "eel", None, "yak"] * 500).dictionary_encode()
    ds = ladle.open(EVERYWHERE[writer](tmp_path / "a", {"x": values}))
    vocab, asked, encode = ladle.Vocab(tmp_path / "vocab"), [], ladle.Vocab.encode
    vocab.add(["eel", "owl"])
    monkeypatch.setattr(
        ladle.Vocab, "encode", lambda *given: asked.extend(given[1]) or encode(*given)
    )
    assert ds.encode("x", vocab, unknown=-1)["x"].tolist() == [1, 0, -1, -1] * 500
    assert asked == ["owl", "eel", "yak"]


@pytest.mark.parametrize("shuffle", [False, "block"])
def test_a_wide_file_is_not_opened_again_for_each_column(tmp_path, monkeypatch, shuffle):
    columns = {f"c{n}": np.arange(60) + n for n in range(100)}
    ds, opened = ladle.open(write_parquet(tmp_path / "a", columns, 20)), []
    monkeypatch.setattr(
        pq, "ParquetFile", lambda *a, new=pq.ParquetFile, **k: opened.append(1) or new(*a, **k)
    )
    for batch in ladle.Loader(ds, 7, shuffle=shuffle, workers=0):
        assert all((batch[f"c{n}"] == batch["_index"] + n).all() for n in range(100))
    assert 0 < len(opened) < 20


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "zstd", "data_page_version": "2.0", "write_page_checksum": True},
        {"compression": "snappy", "data_page_version": "1.0", "dictionary_pagesize_limit": 99},
        {"compression": "snappy", "data_page_version": "2.0", "use_dictionary": False},
    ],
    ids=["checksums", "version 1", "plain"],
)
def test_fixed_size_lists_are_decoded_without_their_levels(tmp_path, monkeypatch, options):
    expected = {
        dtype: numbered(40, 3, 400, dtype="i8").astype(dtype) for dtype in ("i1", "u4", "f8")
    }
    columns = {n: pa.FixedShapeTensorArray.from_numpy_ndarray(one) for n, one in expected.items()}
    path = write_parquet(tmp_path / "a", columns, 20, **options)
    with monkeypatch.context() as patch:
        patch.setattr(row_groups._RowGroups, "decode", None)
        assert_same(pickle.loads(pickle.dumps(ladle.open(path)))[:], expected)
    if "write_page_checksum" in options:
        data = bytearray(path.read_bytes())
        data[pq.read_metadata(path).row_group(0).column(0).data_page_offset - 1] ^= 1
        (damaged := tmp_path / "b").write_bytes(data)  # Windows cannot rewrite a mapped file
        with pytest.raises(ladle.DataError, match="CRC"):
            ladle.open(damaged)[0]


@pytest.mark.parametrize("fill", ["none", b"I1\n.", ""])
def test_the_fill_of_a_null_list_of_structs_is_served_as_given(tmp_path, fill):
    rows = [[{"a": 1}], None]
    pq.write_table(pa.table({"x": rows}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"x": [None]}), tmp_path / "1.parquet")
    ds = ladle.open(tmp_path, pad_value={"x": fill})
    assert ds[:]["x"].tolist() == [rows[0], fill, fill]


@pytest.mark.parametrize("how", ["parquet", "zstd file", "in place"])
@pytest.mark.parametrize("rows", [["a", b"b"], [b"a", None, "b"], [["a"], [b"b"]]])
def test_text_and_bytes_are_not_served_as_one_field(tmp_path, how, rows):
    paths = [EVERYWHERE[how](tmp_path / str(n), {"x": [row]}) for n, row in enumerate(rows)]
    with pytest.raises(ladle.DataError, match=r"has \w+ in field 'x', but .*0 has (text|bytes)"):
        ladle.open(paths)


@pytest.mark.parametrize("how", EVERYWHERE)
def test_pandas_periods_are_not_served_as_ordinals(tmp_path, how):
    frame = pd.DataFrame({"x": [1, 2], "month": pd.period_range("2024-01", periods=2, freq="M")})
    source = EVERYWHERE[how](tmp_path / "a", frame)
    with pytest.raises(ladle.DataError, match=r"'month', has pandas periods.*to_timestamp"):
        ladle.open(source, fields=["month"])
    assert ladle.open(source, fields=["x"])["x"].tolist() == [1, 2]


def test_periods_are_known_before_pandas_has_registered_their_type(tmp_path):
    pd.DataFrame({"month": pd.period_range("2024-01", periods=2)}).to_parquet(tmp_path / "a")
    run_python(f"""
import ladle
try:
    ladle.open({str(tmp_path / "a")!r})
except ladle.DataError as error:
    assert "pandas periods" in str(error)
else:
    raise AssertionError("it was opened")
""")


def test_a_chunk_with_a_damaged_type_does_not_end_the_process(tmp_path):
    data = write_parquet(tmp_path / "a", {"x": [1, 2, 3]}).read_bytes()
    before, int64, after = data.rpartition(b"\x1c\x15\x04\x19")  # the start of its metadata
    assert int64
    (path := tmp_path / "b").write_bytes(before + b"\x1c\x15\x00\x19" + after)
    assert pq.read_metadata(path).row_group(0).column(0).physical_type == "BOOLEAN"
    with contextlib.suppress(ladle.DataError):  # not every version of pyarrow refuses it
        assert ladle.open(path)["x"].tolist() == [1, 2, 3]
