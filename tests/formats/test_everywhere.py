"""Each format works with the features that know nothing about it."""

import gzip
import json
import os
import pickle

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import torch
import zarr
from making import column, free_port, idx_bytes, numbered, write_arrow, write_megatron, write_tar
from s3_server import Proxy, s3_server, set_environment

import ladle
from ladle._cli import main


def hdf5(path, rows, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=rows, **options)


WRITERS = {
    "a.pt": lambda path, rows: torch.save(torch.from_numpy(rows), path),
    "transposed.pt": lambda path, rows: torch.save(torch.from_numpy(rows.T.copy()).T, path),
    "a.h5": hdf5,
    "gzip.h5": lambda path, rows: hdf5(path, rows, compression="gzip"),
    "v2.zarr": lambda path, rows: zarr.create_array(
        path, data=rows, chunks=(64, 300), zarr_format=2
    ),
    "v3.zarr": lambda path, rows: zarr.create_array(
        path, data=rows, chunks=(8, 500), shards=(64, 500)
    ),
    "a.parquet": lambda path, rows: pq.write_table(pa.table({"data": list(rows)}), path, 64),
    "csr.npz": lambda path, rows: scipy.sparse.save_npz(path, scipy.sparse.csr_array(rows), False),
    "a.arrow": lambda path, rows: write_arrow(path, {"data": list(rows)}, 100),
    "a.arrows": lambda path, rows: write_arrow(path, {"data": list(rows)}, 100, stream=True),
    "lz4.feather": lambda path, rows: write_arrow(
        path, {"data": list(rows)}, 100, compression="lz4"
    ),
    "a.idx": lambda path, rows: write_megatron(path, rows, "i4", 4),
    "a-idx2-ubyte.gz": lambda path, rows: path.write_bytes(gzip.compress(idx_bytes(rows, 12))),
    "a.tar": lambda path, rows: write_tar(path, {f"{n}.npy": one for n, one in enumerate(rows)}),
    "a.tgz": lambda path, rows: write_tar(
        path, {f"{n}.npy": one for n, one in enumerate(rows)}, "w:gz"
    ),
}
ROWS = numbered(400, 500, dtype="i4")
LINES = [f"line {row} {'é' * row}" for row in range(400)]


@pytest.fixture(params=WRITERS)
def folder(request, tmp_path):
    (folder := tmp_path / "rows").mkdir()
    for number, rows in enumerate(np.split(ROWS, [300])):
        WRITERS[request.param](folder / f"{number}{request.param}", rows)
    return folder


def opened(source, **options):
    is_tar = "npy" in ladle.open(source, **options).fields
    return ladle.open(source, fields={"x": "npy" if is_tar else "data"}, **options)


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_views_ranks_transforms_and_processes(folder, shuffle):
    ds = pickle.loads(pickle.dumps(opened(folder, mmap=shuffle is True)))
    assert [file.rows for file in ds.files if file.path.suffix != ".bin"] == [300, 100]
    assert np.array_equal(ds.select_files(lambda path: path.name[0] == "1")["x"], ROWS[300:])
    places = [(path.name[0], at) for row in (0, 299, 399) for path, at in ds.locate(row)]
    assert places == [("0", 0), ("0", 299), ("1", 99)]
    options = {"shuffle": shuffle, "transform": ladle.transforms.Cast("f8"), "world_size": 2}
    executors = enumerate(["thread", "process"])
    batches = [
        b
        for rank, how in executors
        for b in ladle.Loader(ds, 50, rank=rank, executor=how, **options)
    ]
    assert sorted(column(batches)) == list(range(400))
    assert np.array_equal(column(batches, "x"), ROWS[column(batches)])


def test_a_changed_file_fails_the_pass(folder):
    loader = ladle.Loader(opened(folder), 100)
    list(loader)
    for path in min(folder.iterdir()).rglob("*") if ".zarr" in min(folder.iterdir()).name else ():
        os.utime(path, (0, 0))
    os.utime(min(folder.iterdir()), (0, 0))
    with pytest.raises(ladle.DataError, match="since the dataset was opened"):
        list(loader)


def test_commands(folder, capsys):
    assert main(["inspect", str(folder), "--json"]) == 0
    assert (report := json.loads(capsys.readouterr().out))["rows"] == 400
    is_chunked = min(folder.iterdir()).name.endswith(("gzip.h5", ".zarr", ".parquet", ".feather"))
    assert any("chunks" in field for field in report["fields"].values()) == is_chunked
    assert main(["check", str(folder)]) == 0
    assert "runs from 1 (in " in (said := capsys.readouterr().out)
    assert "to 200,000 (in " in said
    assert main(["bench", str(folder), "--seconds", "0.01"]) == 0
    assert main(["preview", str(folder), "-o", str(folder / "a.png")]) == 0


TEXT_WRITERS = {
    "a.txt": lambda lines: "\n".join(lines),
    "a.txt.gz": lambda lines: "\n".join(lines),
    "a.jsonl": lambda lines: "\n".join(json.dumps({"text": one, "n": len(one)}) for one in lines),
    "a.csv.gz": lambda lines: "n,text\n" + "\n".join(f"{len(one)},{one}" for one in lines),
}


@pytest.fixture(params=TEXT_WRITERS)
def text_folder(request, tmp_path):
    (folder := tmp_path / "lines").mkdir()
    for number, lines in enumerate([LINES[:300], LINES[300:]]):
        with (gzip.open if request.param.endswith(".gz") else open)(
            folder / f"{number}{request.param}", "wb"
        ) as file:
            file.write(TEXT_WRITERS[request.param](lines).encode())
    return folder


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_text_with_views_ranks_processes_and_a_change(text_folder, shuffle):
    ds = pickle.loads(pickle.dumps(ladle.open(text_folder, mmap=shuffle is True)))
    assert [file.rows for file in ds.files] == [300, 100]
    assert ds.select_files(lambda path: path.name[0] == "1")["text"].tolist() == LINES[300:]
    loaders = [
        ladle.Loader(ds, 50, shuffle=shuffle, world_size=2, rank=rank, executor=how)
        for rank, how in enumerate(["thread", "process"])
    ]
    batches = [batch for loader in loaders for batch in loader]
    assert sorted(column(batches)) == list(range(400))
    assert column(batches, "text").tolist() == [LINES[row] for row in column(batches)]
    os.utime(min(text_folder.iterdir()), (0, 0))
    with pytest.raises(ladle.DataError, match="since the dataset was opened"):
        list(loaders[0])


def test_text_with_commands_and_saving(text_folder, tmp_path, capsys):
    assert main(["inspect", str(text_folder), "--json"]) == 0
    assert (report := json.loads(capsys.readouterr().out))["rows"] == 400
    assert report["fields"]["text"]["in_place"] == (min(text_folder.iterdir()).suffix != ".gz")
    assert main(["check", str(text_folder)]) == 0
    assert ("to 408 (in " in capsys.readouterr().out) == ("n" in report["fields"])
    assert main(["bench", str(text_folder), "--seconds", "0.01"]) == 0
    ladle.open(text_folder).save(tmp_path / "saved")
    assert ladle.open(tmp_path / "saved")["text"].tolist() == LINES


@pytest.fixture(scope="module")
def server():
    with s3_server(free_port()) as running:
        running.put("bucket")
        yield running


def test_urls(folder, server, monkeypatch, capsys):
    prefix = f"bucket/{folder.parent.name}"
    for path in filter(os.path.isfile, folder.rglob("*")):
        server.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
    last = max(folder.iterdir())
    with Proxy(server) as proxy:
        set_environment(monkeypatch, proxy.endpoint)
        ds = ladle.open(f"s3://{prefix}")
        if last.suffix not in (
            ".tar",
            ".tgz",
            ".gz",
            ".feather",
            ".parquet",
        ):  # which are read whole, if small
            assert proxy.downloaded() < ROWS.nbytes / 3
        assert np.array_equal(ds[next(iter(ds.fields))], ROWS)
        assert [(str(path).split("/1")[0], at) for path, at in ds.locate(301)] == [
            (f"s3://{prefix}", 1)
        ]
        assert np.array_equal(opened(f"s3://{prefix}/{last.name}")["x"], ROWS[300:])
        assert main(["check", f"s3://{prefix}"]) == 0
        assert "to 200,000" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a.npy", "a.parquet"])
def test_a_map_is_prefetched_from_a_url_as_its_inputs_are(server, monkeypatch, tmp_path, name):
    rows, path = np.random.default_rng(0).integers(0, 256, (2048, 512), np.uint8), tmp_path / name
    np.save(tmp_path / "a.npy", rows)
    pq.write_table(pa.table({"data": list(rows)}), tmp_path / "a.parquet", row_group_size=128)
    requests = []
    with Proxy(server) as proxy:
        set_environment(monkeypatch, proxy.endpoint)
        for view in (lambda ds: ds, lambda ds: ds.map(lambda row: row | {"more": 1})):
            server.put(key := f"bucket/mapped{len(requests)}/{name}", path.read_bytes())
            loader = ladle.Loader(view(ladle.open(f"s3://{key}")), 64, shuffle="block", workers=1)
            proxy.log.clear()
            batches = list(loader)
            assert all((batch["data"] == rows[batch["_index"]]).all() for batch in batches)
            assert len(batches) == 32
            assert proxy.downloaded() < 1.2 * path.stat().st_size
            requests.append(len(proxy.log))
    assert requests[1] <= requests[0] + 1


def test_text_at_urls(text_folder, server, monkeypatch):
    prefix = f"bucket/{text_folder.parent.name}"
    server.put(f"{prefix}/README.txt", b"a note")
    for path in text_folder.iterdir():
        server.put(f"{prefix}/{path.name}", path.read_bytes())
    with Proxy(server) as proxy:
        set_environment(monkeypatch, proxy.endpoint)
        assert ladle.open(f"s3://{prefix}")["text"].tolist() == LINES
        last = max(text_folder.iterdir())
        assert ladle.open(f"s3://{prefix}/{last.name}")["text"].tolist() == LINES[300:]
        assert main(["check", f"s3://{prefix}"]) == 0
