"""Uncompressed, plain Parquet columns, which are read by byte range."""

import contextlib
import datetime
import io
import json
import os
import pickle

import datasets
import numpy as np
import PIL.Image
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import ROOT, assert_same, column, free_port, numbered, write_arrow
from s3_server import Proxy, s3_server, set_environment

import ladle
from ladle._cli import main
from ladle._columns import held
from ladle._formats.arrow import row_groups
from ladle._storage import cache

PLAIN = {"compression": "none", "use_dictionary": False}
SMALL_PAGES = {"data_page_size": 64, "write_batch_size": 12}


def write_plain(path, columns, rows=None, **options):
    pq.write_table(pa.table(columns), path, rows, **PLAIN | options)
    return path


@pytest.fixture
def decoded(monkeypatch):
    """The name of each column that pyarrow is asked to decode."""
    names, decode = [], row_groups._RowGroups.decode
    monkeypatch.setattr(
        row_groups._RowGroups,
        "decode",
        lambda *given: names.append(given[0].name) or decode(*given),
    )
    return names


def plain_types():
    def some(values, kind=None):
        return pa.array([None if row % 7 == 3 else values(row) for row in range(60)], kind)

    dtypes = ["i1", "u2", "u4", "i8", "u8", "f2", "f4", "M8[us]", "m8[s]", "M8[D]"]
    return {dtype: (numbered(60, dtype="i8") - 9).astype(dtype) for dtype in dtypes} | {
        "float": some(float),
        "int": some(int, pa.int16()),
        "day": some(lambda row: datetime.date(2000, 1, 1 + row % 28)),
        "id": pa.array([bytes([row]) * 3 for row in range(60)], pa.binary(3)),
        "text": some(lambda row: "é" * row),
        "large": some(lambda row: bytes([row]) * 5000, pa.large_binary()),
        "nested": some(lambda row: {"a": None if row % 5 else b"", "b": {"c": str(row)}}),
        "vector": pa.FixedSizeListArray.from_arrays(numbered(180), 3),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(numbered(60, 2, 3)),
        "lists": numbered(60, 2, 3, dtype="i4").tolist(),
    }


@pytest.mark.parametrize(
    "options",
    [
        {"data_page_version": "1.0"},
        {"data_page_version": "2.0", "write_page_index": True},
        {"write_page_checksum": True},
    ],
    ids=["version 1", "index", "checksums"],
)
def test_plain_columns_give_pyarrows_values_and_are_never_decoded(tmp_path, decoded, options):
    path = write_plain(tmp_path / "a", plain_types(), 25, **SMALL_PAGES, **options)
    fill = {"pad_value": {"int": -1}}
    expected = ladle.open([write_arrow(tmp_path / "b", pq.read_table(path))] * 2, **fill)
    ds = pickle.loads(pickle.dumps(ladle.concat([ladle.open(path, **fill) for _ in range(2)])))
    assert ds.fields == expected.fields
    for shuffle in ("block", True, False):
        for batch in ladle.Loader(ds, 50, shuffle=shuffle):
            assert_same({name: batch[name] for name in ds.fields}, expected[batch["_index"]])
    assert_same(ds[:0], expected[:0])
    assert not decoded
    assert not cache.entries()
    assert main(["check", str(path), "--pad-value", "int=-1"]) == 0


@pytest.mark.parametrize("writer", ["pyarrow", "polars"])
def test_large_values_are_read_in_place_despite_a_dictionary(tmp_path, decoded, writer):
    rows = [None if row == 4 else np.random.default_rng(row).bytes(900) for row in range(90)]
    if writer == "polars":
        pl.DataFrame({"x": rows}).write_parquet(tmp_path / "a", compression="uncompressed")
    else:
        options = {"use_dictionary": True, "dictionary_pagesize_limit": 9000, **SMALL_PAGES}
        write_plain(tmp_path / "a", {"x": rows}, 50, **options)
    assert ladle.open(tmp_path / "a")["x"].tolist() == rows
    assert not decoded


def test_plain_shards_join_compressed_ones_and_wider_ones(tmp_path):
    paths = [
        write_plain(tmp_path / "a", {"x": np.int8([1, -2]), "t": ["a", None]}),
        write_plain(tmp_path / "b", {"x": [300], "t": ["b"]}, compression="zstd"),
        write_plain(tmp_path / "c", {"x": [0.5, None], "t": ["c", ""]}),
    ]
    expected = {"x": np.array([1, -2, 300, 0.5, np.nan]), "t": np.array(["a", None, "b", "c", ""])}
    for ds in (ladle.open(paths), ladle.concat([ladle.open(path) for path in paths])):
        batch = ladle.Loader(ds, 5, shuffle=True)[0]
        assert_same({n: batch[n][batch["_index"].argsort()] for n in expected}, expected)


def test_a_damaged_length_fails_only_its_own_row_group(tmp_path):
    rows = [bytes([row]) * 77 for row in range(40)]
    path = write_plain(tmp_path / "a", {"x": rows}, 20, write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b"M\0\0\0\x05", b"M\0\1\0\x05"))
    assert ladle.open(path)[20:]["x"].tolist() == rows[20:]
    with pytest.raises(ladle.DataError, match="field 'x', has a damaged chunk at or after row 0"):
        ladle.open(path)[7]


@pytest.mark.parametrize(
    "values", [np.arange(495, 505), [b"%05d" % row for row in range(495, 505)]]
)
def test_a_wrong_checksum_is_found_by_reading_and_by_check(tmp_path, values):
    path = write_plain(tmp_path / "a", {"x": values}, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[data.index(b"00500" if isinstance(values, list) else (500).to_bytes(8, "little"))] ^= 1
    path.write_bytes(data)
    with pytest.raises(ladle.DataError, match="CRC"):
        ladle.open(path)[0]
    assert main(["check", str(path)]) == 1


def test_an_unknown_codec_gives_a_data_error_or_the_right_values(tmp_path):
    data, good = write_plain(tmp_path / "a", {"x": [1, 2]}).read_bytes(), b"\x01x\x15\0"
    assert data.count(good) == 1  # the column's path, and then its codec
    (tmp_path / "a").write_bytes(data.replace(good, b"\x01x\x15\x03"))
    with contextlib.suppress(ladle.DataError):  # pyarrow 24 takes it for no compression
        assert ladle.open(tmp_path / "a")["x"].tolist() == [1, 2]


def test_check_finds_a_page_index_that_disagrees_with_its_pages(tmp_path):
    path = write_plain(tmp_path / "a", {"x": np.arange(48)}, write_page_index=True, **SMALL_PAGES)
    data, good = path.read_bytes(), b"\x16\x30\0"  # a page's first row, 24
    assert data.count(good) == 1
    path.write_bytes(data.replace(good, b"\x16\x32\0"))
    assert main(["check", str(path)]) == 1


def test_lists_that_only_average_one_length_give_no_wrong_row(tmp_path, monkeypatch):
    monkeypatch.setattr("ladle._formats.arrow.tables._SMALL_BYTES", 0)
    path = write_plain(tmp_path / "a", {"x": [[1, 2], [3, 4], [5], [6, 7, 8]]}, 2)
    with pytest.raises(ladle.DataError, match=r"a list of 1 values in row 2, .*pad_value=0"):
        ladle.open(path)[3]
    assert main(["check", str(path)]) == 1


def png(row):
    pixels = np.random.default_rng(row).integers(0, 256, (80, 80, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(stream := io.BytesIO(), "png", compress_level=0)
    return stream.getvalue()


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """5 MB of images, as datasets writes them."""
    datasets.disable_progress_bars()
    images = [png(row) for row in range(256)]
    rows = {
        "image": [{"bytes": data, "path": f"{row}.png"} for row, data in enumerate(images)],
        "label": np.arange(256) % 2,
        "boxes": [[{"w": row}] for row in range(256)],
    }
    label, boxes = datasets.ClassLabel(names=["a", "b"]), [{"w": datasets.Value("int64")}]
    features = datasets.Features(image=datasets.Image(), label=label, boxes=boxes)
    path = tmp_path_factory.mktemp("hub") / "rows.parquet"
    datasets.Dataset.from_dict(rows, features).to_parquet(path, batch_size=128)
    return path, images


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_the_hubs_images_need_no_cache_and_are_mixed_like_any_file(hub, decoded, shuffle):
    path, images = hub
    ds = ladle.open(path).decode_images("image/bytes")
    batches = list(loader := ladle.Loader(ds, 32, shuffle=shuffle))
    index = column(batches)
    assert sorted(index) == list(range(256))
    assert 8 < (index[:32] < 128).sum() < 24
    assert column(batches, "label").tolist() == (index % 2).tolist()
    assert column(batches, "image/path").tolist() == [f"{row}.png" for row in index]
    assert column(batches, "boxes").tolist() == [[{"w": row}] for row in index]
    expected = np.asarray(PIL.Image.open(io.BytesIO(images[index[0]]))).transpose(2, 0, 1)
    assert np.array_equal(batches[0]["image/bytes"][0], expected)
    assert "image" not in decoded
    assert not cache.entries()
    assert loader.state_dict()["shuffle"] == shuffle


def test_a_split_keeps_the_copies_of_a_held_row_together(hub):
    one, other = ladle.concat([ladle.open(hub[0])[["boxes"]] for _ in range(2)]).split([0.5, 0.5])
    assert not {row[0]["w"] for row in one["boxes"]} & {row[0]["w"] for row in other["boxes"]}


def test_columns_too_large_to_hold_are_cached_without_the_images(hub, monkeypatch):
    monkeypatch.setattr(held, "_MAX_BYTES", 0)
    batches = list(loader := ladle.Loader(ladle.open(hub[0]), 64, shuffle="block"))
    assert column(batches, "label").tolist() == (column(batches) % 2).tolist()
    assert loader.state_dict()["shuffle"] == "block"
    assert (
        0 < sum(os.path.getsize(one.path) for one in cache.entries()) < hub[0].stat().st_size / 100
    )


def test_a_url_is_opened_and_read_without_downloading_the_rest(hub, tmp_path, monkeypatch):
    path, images = hub
    pl.DataFrame({"x": images}).write_ipc(tmp_path / "polars.arrow")
    with s3_server(free_port()) as server, Proxy(server) as proxy:
        set_environment(monkeypatch, proxy.endpoint)
        server.put("bucket")
        for file, name in {path: "image/bytes", tmp_path / "polars.arrow": "x"}.items():
            server.put(f"bucket/{file.name}", file.read_bytes())
            proxy.log.clear()
            ds = ladle.open(f"s3://bucket/{file.name}", fields=[name])
            assert proxy.downloaded() < 10**5
            assert len(proxy.log) < 8
            assert ds[200][name] == images[200]
            assert proxy.downloaded() < 0.45 * file.stat().st_size
            batches = list(ladle.Loader(ds, 64, shuffle="block"))
            assert column(batches, name).tolist() == [images[row] for row in column(batches)]
            assert proxy.downloaded() < 1.2 * file.stat().st_size


GOLDEN = ROOT / "tests/formats/golden"


def test_a_state_from_when_row_groups_were_decoded_resumes_on_its_batches():
    for case in json.loads((GOLDEN / "v1-row-group-states.json").read_text()):
        ds = ladle.concat([ladle.open(GOLDEN / "plain.parquet")] * case["copies"])
        loader = ladle.Loader(ds, 8, shuffle=case["shuffle"])
        loader.load_state_dict(case["state"])
        assert next(iter(loader))["_index"].tolist() == case["next"]
