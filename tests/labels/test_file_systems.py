"""A file vocabulary on shared, full and changing file systems, and with either end of lmdb."""

import errno
import fcntl
import os
import pickle
import shutil
import sys
from pathlib import Path

import lmdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from labels.stores import uuids
from making import run_python

import ladle
from ladle._labels import lmdb_reader


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.db"


def refusing(code):
    def refuse(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    return refuse


@given(st.lists(st.integers(0, 2**32), min_size=1, max_size=3), st.sampled_from([0, 1024]))
def test_the_reader_agrees_with_lmdb(tmp_path_factory, monkeypatch, seeds, kept):
    monkeypatch.setattr(lmdb_reader, "_KEPT_BRANCHES", kept)
    path, stored = tmp_path_factory.mktemp("lmdb") / "a.db", {}
    ladle.Vocab(path)  # so that it has the format of LMDB 0.9
    with lmdb.open(str(path), 2**28, subdir=False, lock=False) as file:
        for random in map(np.random.default_rng, seeds):
            # Few distinct bytes, so that keys also appear inside other keys and values.
            keys = [
                bytes(random.integers(1, 3, random.choice([1, 3, 9, 400]), "u1"))
                for _ in range(150)
            ]
            values = [b"\3\0\1\2\1" * random.choice([0, 1, 30, 2000]) for _ in keys]
            with file.begin(write=True) as writing:
                writing.cursor().putmulti(zip(keys[:100], values, strict=False))
            with file.begin() as reading:
                stored = {key: reading.get(key) for key in [*stored, *keys]}
    with open(path, "rb") as stream:
        reader = lmdb_reader.LmdbReader(stream.fileno(), None)
        assert {key: reader.get(key) for key in stored} == stored


def test_it_works_with_the_locks_of_nfs_and_without_hard_links(path, monkeypatch):
    def flock(descriptor, kind, real=fcntl.flock):
        if kind & fcntl.LOCK_EX and fcntl.fcntl(descriptor, fcntl.F_GETFL) & 3 == os.O_RDONLY:
            refusing(errno.EBADF)()
        real(descriptor, kind)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    assert ladle.Vocab(path).add(["a", "b"]).tolist() == [0, 1]
    assert ladle.Vocab(path).encode(["b"]).tolist() == [1]
    assert sorted(os.listdir(path.parent)) == ["labels.db", "labels.db-gate"]


def test_it_is_read_on_a_read_only_file_system(path, monkeypatch):
    ladle.Vocab(path).add(["a", "b"])

    def open_(name, flags, *rest, real=os.open):
        return refusing(errno.EROFS)() if flags & (3 | os.O_CREAT) else real(name, flags, *rest)

    monkeypatch.setattr(os, "open", open_)
    assert ladle.Vocab(path).decode(ladle.Vocab(path).add(["b"])) == ["b"]


def test_without_locks_it_is_read_but_not_written(path, monkeypatch):
    ladle.Vocab(path).add(["a"])
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))
    assert ladle.Vocab(path).encode(["a"]).tolist() == [0]
    with pytest.raises(OSError, match="has no locks"):
        ladle.Vocab(path).add(["b"])


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_copy_over_the_file_during_a_read_is_an_error(path, monkeypatch, is_finished):
    keys, other, calls = uuids(3000), path.with_name("other.db"), []
    ladle.Vocab(other).add(keys[::-1])
    ladle.Vocab(path).add(keys)
    vocab, original = pickle.loads(pickle.dumps(ladle.Vocab(path))), path.read_bytes()

    def read_at(*arguments):
        if calls.append(0) or len(calls) == 20:
            shutil.copyfile(other, path) if is_finished else os.truncate(path, 0)
        return os.pread(*arguments)

    monkeypatch.setattr(lmdb_reader, "read_at", read_at)
    with pytest.raises(ladle.DataError, match=r"labels\.db was overwritten"):
        vocab.encode(keys)
    path.write_bytes(original)
    assert vocab.encode(keys).tolist() == list(range(3000))


def test_a_real_cp_over_the_files_never_kills_a_reader_or_gives_a_wrong_id(path):
    code = """
        import subprocess, sys, ladle
        path, keys, errors = sys.argv[1], list(range(70_000)), 0
        (vocab := ladle.Vocab(path)).add(keys)
        script = "cp $0 $0.a; cp $0-index $0.b; "
        script += "for n in $(seq 25); do cp $0.a $0; cp $0.b $0-index; done"
        with subprocess.Popen(["sh", "-c", script, path]) as copying:
            while copying.poll() is None:
                try:
                    assert vocab.encode(keys[::7]).tolist() == keys[::7]
                except ladle.DataError:
                    errors += 1
        assert errors and vocab.encode(keys).tolist() == keys
    """
    run_python(code, path)


@pytest.mark.parametrize(("limit", "cause"), [("AS", "ulimit -v"), ("FSIZE", "ulimit -f")])
def test_a_limit_that_stops_a_write_is_named_and_loses_nothing(path, limit, cause):
    code = """
        import resource, sys, ladle
        (vocab := ladle.Vocab(sys.argv[1])).add(["a"])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        most = used + 2**27 if sys.argv[2] == "AS" else 2**17
        resource.setrlimit(getattr(resource, f"RLIMIT_{sys.argv[2]}"), (most, most))
        assert vocab.add(["b"]).tolist() == [1]
        try:
            vocab.add(range(60_000))
        except OSError as error:
            print(error, vocab.decode(range(len(vocab))))
    """
    said = run_python(code, path, limit).stdout
    assert cause in said
    assert said.endswith("['a', 'b']\n")


def test_a_full_disk_is_named(path, monkeypatch):
    vocab = ladle.Vocab(path)

    def fail(*arguments):
        raise lmdb.Error("mdb_txn_commit: Input/output error")  # what a short write gives

    monkeypatch.setattr("ladle._labels.embedded.key_log.append", fail)
    full = shutil.disk_usage(path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(OSError, match=r"disk is full.*labels\.db") as caught:
        vocab.add(["a"])
    assert caught.value.errno == errno.ENOSPC


def test_the_oldest_lmdb_shares_its_files_with_the_newest(path, tmp_path):
    oldest = Path(sys.prefix, "oldest-lmdb")
    assert oldest.is_dir(), "`make test` installs it"
    code = """
        import sys, lmdb, ladle
        assert lmdb.__version__ == "1.7.5"
        for path in sys.argv[1:]:
            assert ladle.Vocab(path).add(range(3000)).tolist() == list(range(3000))
    """
    ladle.Vocab(path).add(range(1000))
    run_python(code, path, tmp_path / "new.db", PYTHONPATH=oldest)
    assert int(lmdb.__version__.split(".")[0]) >= 3
    for one in (path, tmp_path / "new.db"):
        assert ladle.Vocab(one).add(range(4000)).tolist() == list(range(4000))


def test_a_page_of_rubbish_is_a_data_error_or_is_not_needed(path):
    ladle.Vocab(path).add(keys := uuids(1000))
    whole, random, errors = path.read_bytes(), np.random.default_rng(0), 0
    for at in range(0, len(whole), 4096):
        for rubbish in (bytes(4096), random.bytes(4096)):
            path.write_bytes(whole[:at] + rubbish + whole[at + 4096 :])
            try:
                assert ladle.Vocab(path).encode(keys).tolist() == list(range(1000))
            except ladle.DataError:
                errors += 1
    assert errors > 10
