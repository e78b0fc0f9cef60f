"""What users have stored must open in every later release. Add files here; never change one."""

import gzip
import json
import pickle
import uuid
from pathlib import Path

import lmdb
import pytest
import torch
from labels.stores import REDIS_KEY

import ladle
from ladle._labels import hash_index, keys
from ladle.torch import SampledSoftmax

GOLDEN = Path(__file__).parent / "golden"
VERSIONS = pytest.mark.parametrize("version", [1, 2])
PICKLED_URL = "redis://127.0.0.1:PORT_/0"
ONE = uuid.UUID("abcdef01-2345-6789-abcd-ef0123456789")
TEXTS = [str(ONE), str(ONE).upper(), ONE.hex, ONE.hex.upper()]
KEYS = ["", "é", b"\0\xff", 0, -128, 2**70, ONE, *TEXTS, *map(str.encode, TEXTS), "long" * 80]
KEYS += [f"class {number}" for number in range(60)]


@pytest.fixture
def same_identity(monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda _: "0123456789abcdef")


def unzipped(name, folder):
    (folder / name).write_bytes(gzip.decompress((GOLDEN / f"{name}.gz").read_bytes()))
    return folder / name


def redis_fields():
    stored = json.loads((GOLDEN / "v1-redis.json").read_text())
    return {bytes.fromhex(name): bytes.fromhex(value) for name, value in stored.items()}


def lmdb_entries(path):
    with lmdb.open(str(path), subdir=False, lock=False) as file, file.begin() as reading:
        return dict(reading.cursor())


def assert_holds_the_keys_and_grows(vocab):
    assert list(map(repr, vocab.decode(range(76)))) == list(map(repr, KEYS))
    assert vocab.encode(KEYS).tolist() == list(range(76))
    assert vocab.add([*KEYS, *range(1, 101)]).tolist() == list(range(176))


@pytest.mark.parametrize("with_index", [False, True])
def test_a_version_1_file_opens(tmp_path, with_index):
    if with_index:
        table = hash_index.HashIndex.load(unzipped("v1.db-index", tmp_path))
        assert (table.find(keys.serialize(KEYS)) == range(76)).sum() > 70
    assert_holds_the_keys_and_grows(ladle.Vocab(unzipped("v1.db", tmp_path)))


def test_a_version_1_index_is_replaced_only_by_a_writer(tmp_path, early_index):
    index, vocab = unzipped("v1.db-index", tmp_path), ladle.Vocab(unzipped("v1.db", tmp_path))
    before = index.read_bytes()
    assert vocab.add(KEYS).tolist() == list(range(76))
    assert index.read_bytes() == before
    vocab.add(["new"])
    table = hash_index.HashIndex.load(index)
    assert table.is_checked
    assert table.find(keys.serialize([*KEYS, "new"])).tolist() == list(range(77))


def test_a_version_1_hash_opens(url, client):
    client.hset(REDIS_KEY, mapping=redis_fields())
    assert_holds_the_keys_and_grows(ladle.Vocab(url))


def test_both_stores_still_write_version_1(tmp_path, url, client, same_identity):
    for location in (tmp_path / "new.db", url):
        ladle.Vocab(location).add(KEYS)
    assert lmdb_entries(tmp_path / "new.db") == lmdb_entries(unzipped("v1.db", tmp_path))
    assert client.hgetall(REDIS_KEY) == redis_fields()


def test_a_version_1_checkpoint_opens_and_resumes():
    saved = torch.load(GOLDEN / "v1-head.pt", weights_only=True)
    head = SampledSoftmax(3, negatives=2)
    head.load_state_dict(saved["before"])
    torch.testing.assert_close(head.state_dict(), saved["before"], rtol=0, atol=0)
    assert head.predict(saved["features"]).tolist() == saved["predicted"].tolist()
    head(saved["features"][:2], [112_378_570, 112_378_575]).backward()
    head.step()
    torch.testing.assert_close(head.state_dict(), saved["after"])


def unpickled(name, url=""):
    """The pickles hold the relative path "v1.db", or a URL whose port is left to fill in."""
    data = (GOLDEN / name).read_bytes()
    return pickle.loads(data.replace(PICKLED_URL.encode(), url.encode()))


@VERSIONS
def test_a_pickle_of_a_file_vocab_opens_and_detects_a_swap(version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = unzipped("v1.db", tmp_path)
    assert_holds_the_keys_and_grows(unpickled(f"v{version}-file.pickle"))
    path.unlink()
    ladle.Vocab(path).add(KEYS)
    with pytest.raises(ladle.DataError, match="not the vocabulary that was opened"):
        len(unpickled(f"v{version}-file.pickle"))


@VERSIONS
def test_a_pickle_of_a_redis_vocab_opens_and_detects_a_swap(version, url, client):
    client.hset(REDIS_KEY, mapping=redis_fields())
    assert_holds_the_keys_and_grows(unpickled(f"v{version}-redis.pickle", url))
    client.flushall()
    ladle.Vocab(url).add(KEYS)
    with pytest.raises(ladle.DataError, match="not the vocabulary that was opened"):
        len(unpickled(f"v{version}-redis.pickle", url))


@VERSIONS
def test_a_pickle_of_an_existing_hash_opens_and_detects_a_change(version, url, client):
    client.hset("names", mapping={"owl": 112_378_570, "fox": 4})
    vocab = unpickled(f"v{version}-redis-hash.pickle", url)
    assert vocab.encode(["owl"]).tolist() == [112_378_570]
    client.hset("names", "fox", 5)
    with pytest.raises(ladle.DataError, match="lost or changed entries"):
        len(unpickled(f"v{version}-redis-hash.pickle", url))


@VERSIONS
@pytest.mark.parametrize("kind", ["file", "redis", "redis-hash"])
def test_pickles_load_without_their_store_and_are_written_as_version_2(version, kind, url):
    expected = (GOLDEN / f"v2-{kind}.pickle").read_bytes()
    written = pickle.dumps(unpickled(f"v{version}-{kind}.pickle", url), protocol=4)
    assert written.replace(url.encode(), PICKLED_URL.encode()) == expected
    assert b"_labels" not in expected


def test_a_pickle_of_a_later_version_asks_for_an_upgrade():
    function, (_, kind, data), _ = unpickled("v2-file.pickle").__reduce__()
    with pytest.raises(ladle.DataError, match=r"format 3.*Upgrade ladle"):
        function(3, kind, data)


def test_a_version_2_checkpoint_opens_and_resumes_without_its_loss_scale():
    saved = torch.load(GOLDEN / "v2-head.pt", weights_only=True)
    (head := SampledSoftmax(3, negatives=2)).load_state_dict(saved["before"])
    torch.testing.assert_close(head.state_dict(), saved["before"], rtol=0, atol=0)
    head(saved["features"][:2], [112_378_570, 112_378_575]).backward()
    head.step()
    torch.testing.assert_close(head.state_dict(), saved["after"])


def test_a_whole_head_pickled_by_the_first_release_opens_and_resumes():
    saved = torch.load(GOLDEN / "v1-head.pt", weights_only=True)
    head = torch.load(GOLDEN / "v1-head-module.pt", weights_only=False)
    torch.testing.assert_close(head.state_dict(), saved["before"], rtol=0, atol=0)
    head(saved["features"][:2], [112_378_570, 112_378_575]).backward()
    head.step()
    torch.testing.assert_close(head.state_dict(), saved["after"])
