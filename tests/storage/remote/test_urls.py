"""What ladle.open makes of URLs."""

import json
import pickle
import threading
import uuid

import fsspec
import numpy as np
import pytest
from making import assert_same, npy_bytes, numbered, run_python, write_shards

import ladle
from ladle._cli import main
from ladle._storage.remote.urls import Url, path_of


@pytest.fixture
def memory():
    """A store that is not S3, and quick."""
    fs, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    yield fs, root
    fs.rm(root, recursive=True)


def write_all_kinds(folder):
    rows = write_shards(folder / "plain", [3, 5, 1, 2, 2, 4, 1, 1, 1, 6, 2], 2)
    write_shards(folder / "plain" / "more [1]", [2, 3], 2, name="{}.NPY")
    write_shards(folder / "plain" / ".hidden", [7], 2)
    (folder / "plain" / "notes.txt").write_text("no rows")
    for name in ("raw", "zips", "odd", "pairs"):
        (folder / name).mkdir()
    (folder / "raw" / "a.mem").write_bytes(b"skip" + rows.tobytes())
    sidecar = {"shape": rows.shape, "dtype": "float32", "offset": 4}
    (folder / "raw" / "a.mem.conf").write_text(json.dumps(sidecar))
    rows.tofile(folder / "raw" / "b.bin")
    np.savez(folder / "zips" / "stored.npz", x=rows, y=rows[:, 0].astype(">i2"))
    np.savez_compressed(
        folder / "zips" / "deflated.npz", x=np.asfortranarray(rows), y=rows[:, 1].astype("i2")
    )
    np.save(folder / "odd" / "fortran.npy", np.asfortranarray(rows))
    np.save(folder / "odd" / "records.npy", rows.view([("a", "f4"), ("b", "f4")])[:, 0])
    write_shards(folder / "pairs", [3, 3], 2, name="X_{}.npy")
    write_shards(folder / "pairs", [3, 3], name="y_{}.npy")
    ladle.open(folder / "zips").save(folder / "saved")


def opened_alike(local, url, spec, **arguments):
    def at(root, spec):
        if isinstance(spec, dict):
            return {name: at(root, one) for name, one in spec.items()}
        return [at(root, one) for one in spec] if isinstance(spec, list) else f"{root}/{spec}"

    here, there = (ladle.open(at(root, spec), **arguments) for root in (local, url))
    assert_same(there[::-1], here[::-1])
    assert [(one.path.name, one.rows) for one in there.files] == [
        (one.path.name, one.rows) for one in here.files
    ]


CASES = [
    ("plain", {}),
    ("plain/1*.npy", {}),
    (["plain/2.npy", "raw/a.mem", "odd/fortran.npy"], {"mmap": False}),
    ({"x": "pairs/X_*.npy", "y": "pairs/y_?.npy"}, {}),
    ("zips/", {}),
    ("saved", {}),
    ("raw", {"dtype": "float32", "shape": 2}),
]
MORE_CASES = [
    ("plain/**/*.npy", {}),
    ("plain/more [1]", {}),
    ("plain/m*", {}),
    ("raw/*", {}),
    ("odd/records.npy", {}),
    ("zips/stored.npz", {"fields": {"z": "y"}}),
    ("saved/ladle.json", {}),
    ("sav*", {}),
    ("pairs/X*", {"row_per_file": True}),
]


def test_s3_gives_the_rows_that_the_same_local_files_give(tmp_path, bucket):
    write_all_kinds(tmp_path)
    bucket.upload(tmp_path)
    bucket.put("plain/", b"")
    for spec, arguments in CASES:
        opened_alike(tmp_path, bucket.url, spec, **arguments)


@pytest.mark.parametrize(("spec", "arguments"), CASES + MORE_CASES, ids=str)
def test_any_file_system_gives_them_too(tmp_path, memory, spec, arguments):
    write_all_kinds(tmp_path)
    memory[0].put(f"{tmp_path}/", memory[1], recursive=True)
    opened_alike(tmp_path, memory[1], spec, **arguments)


@pytest.mark.parametrize(
    ("spec", "spoil", "error", "words"),
    [
        ("nothing", None, FileNotFoundError, "/nothing"),
        ("plain/*.npz", None, FileNotFoundError, "No object matches"),
        ("pairs", None, ladle.DataError, r"'x': 'memory://\w+/pairs/X_\*.npy'"),
        ("saved", "saved/extra.npy", ladle.DataError, "extra.npy is not part of the dataset"),
        ("raw", "raw/c.mem.conf", ladle.DataError, "c.mem is missing"),
        ("plain", "plain/7.npy", ladle.DataError, "7.npy is cut short"),
    ],
)
def test_faults_are_refused_as_in_local_files(tmp_path, memory, spec, spoil, error, words):
    fs, root = memory
    write_all_kinds(tmp_path)
    fs.put(f"{tmp_path}/", root, recursive=True)
    if spoil:
        fs.pipe(f"{root}/{spoil}", npy_bytes(numbered(4, 2))[:-1])
    with pytest.raises(error, match=words):
        ladle.open(f"{root}/{spec}")


def test_remote_and_local_rows_mix_in_lists_views_and_pickles(tmp_path, memory):
    rows = write_shards(tmp_path, [4, 5, 6], 3)
    url = f"{memory[1]}/2.npy"
    memory[0].put(str(tmp_path / "2.npy"), url)
    listed = ladle.open([f"file://{tmp_path}/1.npy", url, rows[9:]])
    joined = ladle.concat(map(ladle.open, [tmp_path / "1.npy", url, tmp_path / "3.npy"]))
    for dataset in (listed, joined, pickle.loads(pickle.dumps(joined))):
        assert_same(dataset.select([14, 4, 0, 8])[:], {"data": rows[[14, 4, 0, 8]]})
    assert_same(joined.select_files(lambda path: path.name == "2.npy")[:], {"data": rows[4:9]})
    assert (str(path_of(url)), path_of(url).name) == (url, "2.npy")


def test_a_store_without_tags_never_serves_an_older_version(memory):
    fs, url = memory[0], f"{memory[1]}/a.npy"
    fs.pipe(url, npy_bytes(numbered(4)))
    read, unread = ladle.open(url), ladle.open(url)
    assert read[0]["data"] == 1
    fs.pipe(url, npy_bytes(-numbered(4)))
    assert ladle.open(url)[0]["data"] == -1
    with pytest.raises(ladle.DataError, match=r"a\.npy has been rewritten"):
        unread[0]


def test_a_long_listing_is_paged_and_headers_are_read_in_parallel_with_one_request_each(
    bucket, proxy
):
    for number in range(990):
        bucket.put(f"a{number}.txt", b"")
    rows = bucket.put_shards(20, 2)
    bucket.put("z.npy", rows[:1])
    company = threading.Barrier(7)

    def wait_for_company(request):
        if request.span:
            company.wait(60)

    proxy.fault = wait_for_company
    assert len(ladle.open(bucket.url)) == 41
    assert not company.broken
    assert len(proxy.log) == 2 + 21


def test_commands_take_urls(bucket, capsys):
    url = bucket.put("a.npy", numbered(5, 2))
    assert main(["inspect", bucket.url, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["files"][0]["path"] == url
    assert main(["inspect", f"x={bucket.url}/b.npy"]) == 1
    assert "No such object" in capsys.readouterr().err
    bucket.put("b.npy", np.full((1, 2), np.nan, "f4"))
    bucket.put("c.npy", npy_bytes(numbered(5, 2))[:-1])
    assert main(["check", bucket.url]) == 1
    said = capsys.readouterr().out
    assert f"{bucket.url}/b.npy: 2 NaN" in said
    assert f"BAD  {bucket.url}/c.npy is cut short" in said


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("s3://key:se/cr@et@bucket/part-?/day=1/a.npy", "s3://bucket/part-?/day=1/a.npy"),
        ("https://token@host/a.npy?signature", "https://host/a.npy"),
        ("http://host:8080/a@b.npy", "http://host:8080/a@b.npy"),
        ("https://user:pass#word@host/a.npy?signature", "https://host/a.npy"),
        ("sftp://user:pass?wo=rd@host/a.npy", "sftp://host/a.npy"),
        ("http://host:8080?to=a@b", "http://host:8080"),
        ("az://box/a.npy?sv=1&sig=a:b@c", "az://box/a.npy"),
    ],
)
def test_a_url_prints_without_its_login_and_query(text, name):
    assert repr(Url(text)) == name


@pytest.mark.parametrize("password", ["p@ss?word", "p@ss#word", "2024#word"])
def test_a_password_that_hides_the_host_is_refused_and_not_shown(password):
    with pytest.raises(ValueError, match="%3F") as refusal:
        Url(f"https://me:{password}@host/a.npy")
    assert "2024" not in str(refusal.value)
    assert "//" not in str(refusal.value)


def test_fsspec_is_imported_for_urls_alone_and_its_absence_names_the_extra():
    code = """
        import sys, ladle
        assert "fsspec" not in sys.modules
        sys.modules["fsspec"] = None
        ladle.open("memory://a.npy")
    """
    assert "Install ladle[remote]" in run_python(code, check=False).stderr


def test_a_files_path_is_still_its_url(memory):
    fs, root = memory
    fs.pipe({f"{root}/{number}.npy": npy_bytes([number]) for number in range(2)})
    ds = ladle.open(root)
    assert [str(file.path) for file in ds.files] == [f"{root}/0.npy", f"{root}/1.npy"]
    assert ds.select_files(lambda path: str(path) == f"{root}/1.npy")[:]["data"].tolist() == [1]
    assert str(pickle.loads(pickle.dumps(ds.files[0])).path) == f"{root}/0.npy"
