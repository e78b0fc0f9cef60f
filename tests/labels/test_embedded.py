import os
import pickle
import threading
import time

import lmdb
import numpy as np
import pytest
from labels.stores import uuids

import ladle
from ladle._labels import hash_index, keys
from ladle._platform import lock_file, unlock_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.db"


@pytest.fixture
def index(tmp_path, early_index):
    return tmp_path / "labels.db-index"


def edit(path, change):
    with lmdb.open(str(path), subdir=False, lock=False) as file, file.begin(write=True) as writing:
        change(writing)


@pytest.mark.parametrize("content", [b"", b"notes", bytes(10**5), b"\x93NUMPY" * 10**4], ids=len)
def test_another_kind_of_file_is_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(ladle.DataError, match=r"labels\.db is not a ladle vocabulary"):
        ladle.Vocab(path)
    assert path.read_bytes() == content
    assert os.listdir(path.parent) == ["labels.db"]


def test_someone_elses_lmdb_file_is_left_alone(path):
    edit(path, lambda writing: writing.put(b"image", b"pixels"))
    before = path.read_bytes()
    with pytest.raises(ladle.DataError, match="not a ladle vocabulary"):
        ladle.Vocab(path)
    assert path.read_bytes() == before


def test_wrong_locations_are_refused(path):
    getattr(os, "mkfifo", os.mkdir)(path)
    for location in (path, path.parent):
        with pytest.raises(ladle.DataError, match="not a ladle vocabulary"):
            ladle.Vocab(location)
    with pytest.raises(FileNotFoundError, match=r"missing.+labels\.db"):
        ladle.Vocab(path.parent / "missing" / "labels.db")
    with pytest.raises(ValueError, match="name is for Redis"):
        ladle.Vocab(path, name="faces")


@pytest.mark.parametrize(("size", "cause"), [(0, "is gone"), (20_000, "cut short")])
def test_a_file_that_shrinks_is_an_error_and_not_a_crash(path, size, cause):
    (vocab := ladle.Vocab(path)).add(uuids(3000))
    os.truncate(path, size)
    with pytest.raises(ladle.DataError, match=cause):
        vocab.encode(uuids(3000))
    with pytest.raises(ladle.DataError):
        ladle.Vocab(path)


def test_a_backup_copied_over_the_open_file_is_a_rollback(path):
    vocab = ladle.Vocab(path)
    backup = path.read_bytes()
    vocab.add(["a"])
    path.write_bytes(backup)
    with pytest.raises(ladle.DataError, match="rolled back"):
        vocab.add(["b"])


def test_a_removed_entry_is_an_error(path):
    ladle.Vocab(path).add(["a", "b"])
    edit(path, lambda writing: writing.delete(b"\x01a"))
    with pytest.raises(ladle.DataError, match="is damaged"):
        ladle.Vocab(path)


def test_a_later_format_asks_for_an_upgrade(path):
    edit(path, lambda writing: writing.put(b"\x00head", b"ladle-vocab 2 anything"))
    with pytest.raises(ladle.DataError, match=r"format 2.*Upgrade"):
        ladle.Vocab(path)


def test_a_full_vocabulary_refuses_and_keeps_what_it_has(path, monkeypatch):
    monkeypatch.setattr("ladle._labels.key_log.MAX_LABELS", 2)
    (vocab := ladle.Vocab(path)).add(["a"])
    with pytest.raises(ValueError, match="more than 2 labels"):
        vocab.add(["b", "c"])
    assert vocab.add(["c", "a"]).tolist() == [1, 0]


def test_a_relative_path_survives_a_change_of_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    (vocab := ladle.Vocab("labels.db")).add(["a"])
    monkeypatch.chdir("/")
    assert pickle.loads(pickle.dumps(vocab)).decode([0]) == ["a"]


def test_reading_writes_nothing(path):
    ladle.Vocab(path).add(["a"])
    os.unlink(f"{path}-gate")
    before = path.read_bytes()
    vocab = ladle.Vocab(path)
    assert vocab.decode(vocab.add(["a"])) == ["a"]
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, ["labels.db"])


def test_a_waiting_writer_keeps_new_readers_out(path):
    (vocab := ladle.Vocab(path)).add(["a"])
    writer = threading.Thread(target=vocab.add, args=[["b"]])
    with open(path) as reader, open(f"{path}-gate") as priority:
        lock_file(reader.fileno(), shared=True)
        writer.start()
        blocked, deadline = 0, time.monotonic() + 30
        while blocked < 5 and time.monotonic() < deadline:
            time.sleep(0.01)
            try:
                lock_file(priority.fileno(), wait=False)
                unlock_file(priority.fileno())
            except BlockingIOError:
                blocked += 1
    writer.join()
    assert (blocked, len(vocab)) == (5, 2)


@pytest.mark.parametrize(
    "batch",
    [uuids(5000), list(range(5000)), [f"a/long/prefix/that/all/share/{n}" for n in range(5000)]],
    ids=["uuids", "integers", "paths"],
)
def test_the_index_answers_for_all_keys_after_many_rebuilds(path, index, batch):
    vocab = ladle.Vocab(path)
    for start in range(0, 5000, 500):
        vocab.add(batch[start : start + 500])
    assert vocab.encode(batch).tolist() == list(range(5000))
    found = hash_index.HashIndex.load(index).find(keys.serialize(batch))
    assert found.tolist() == list(range(5000))
    assert sum(map(len, hash_index.HashIndex.load(index).entries())) == 5000


def test_the_index_tells_apart_keys_that_differ_in_trailing_zeros(path, index):
    batch = [b"k" + bytes(zeros) for zeros in range(0, 30, 2)]
    ladle.Vocab(path).add(batch)
    longer = keys.serialize([key + b"\0" for key in batch])
    assert set(hash_index.HashIndex.load(index).find(longer)) == {-1}


def test_the_index_of_another_history_is_ignored(path, index):
    (vocab := ladle.Vocab(path)).add(range(10))
    backup = path.read_bytes()
    vocab.add(range(10, 100))
    stale = index.read_bytes()
    path.write_bytes(backup)
    (vocab := ladle.Vocab(path)).add(range(99, 9, -1))
    index.write_bytes(stale)
    np.testing.assert_array_equal(vocab.encode(range(99, 9, -1)), range(10, 100))


@pytest.mark.parametrize("size", [None, 0, 30, 17_000])
def test_a_lost_or_short_index_is_done_without_and_written_again(path, index, size):
    (vocab := ladle.Vocab(path)).add(range(500))
    vocab.encode([0])
    whole = index.stat().st_size
    index.unlink() if size is None else os.truncate(index, size)
    assert vocab.encode(range(500)).tolist() == list(range(500))
    vocab.add([])
    assert index.stat().st_size == whole


def test_a_file_at_the_path_of_the_index_is_left_alone(path, index):
    index.write_text("my notes")
    with pytest.warns(UserWarning, match="in the way") as caught:
        assert ladle.Vocab(path).add(range(50)).tolist() == list(range(50))
    assert (index.read_text(), caught[0].filename) == ("my notes", __file__)


def test_one_writer_at_a_time_rebuilds_the_index(path, index):
    with hash_index.atomic_write(str(index)):
        ladle.Vocab(path).add(range(50))
        assert not index.exists()
    assert sorted(os.listdir(path.parent)) == ["labels.db", "labels.db-gate", "labels.db-index"]
