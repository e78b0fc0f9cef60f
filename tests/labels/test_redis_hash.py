import pickle
import uuid

import pytest
from labels.stores import uuids

import ladle

TABLE = {key: 112_378_570 - 3 * number for number, key in enumerate(uuids(6000))}
KEYS = list(TABLE)


@pytest.fixture
def existing(url, client):
    client.hset("uuid_to_index", mapping=TABLE)
    return ladle.Vocab.from_redis_hash(url, "uuid_to_index")


def test_it_works_with_reading_rights_alone(url, client, existing):
    rights = {"categories": ["+@read", "+@connection"], "keys": ["*"]}
    client.acl_setuser("reader", enabled=True, passwords=["+word"], **rights)
    vocab = ladle.Vocab.from_redis_hash(url.replace("//", "//reader:word@"), "uuid_to_index")
    vocab = pickle.loads(pickle.dumps(vocab))
    assert vocab.encode(KEYS).tolist() == list(TABLE.values())
    assert vocab.decode([TABLE[key] for key in KEYS[::-500]]) == KEYS[::-500]
    assert (len(vocab), vocab.id_limit) == (6000, 112_378_571)


def test_opening_and_looking_up_do_not_load_it(url, client, existing):
    client.config_resetstat()
    ladle.Vocab.from_redis_hash(url, "uuid_to_index").encode(KEYS[:5])
    assert client.info("stats")["total_net_output_bytes"] < 5000


def test_keys_are_looked_up_by_their_text(client, existing):
    client.hset("uuid_to_index", mapping={"12": 0, b"\xff": 1})
    keys = [uuid.UUID(KEYS[0]), KEYS[0].encode(), 12, b"\xff", "other"]
    assert existing.encode(keys, unknown=-1).tolist() == [112_378_570, 112_378_570, 0, 1, -1]
    assert existing.decode([0, 1]) == ["12", b"\xff"]
    with pytest.raises(KeyError, match="'other' is not in the hash 'uuid_to_index'"):
        existing.encode(keys)
    with pytest.raises(KeyError, match="No key has the id 5 "):
        existing.decode([5])


def test_it_is_read_only(existing):
    with pytest.raises(TypeError, match="read-only"):
        existing.add(["new"])
    assert len(existing) == 6000


def test_id_limit_follows_growth_and_scans_only_then(client, existing):
    assert existing.id_limit == 112_378_571
    client.hset("uuid_to_index", "new", 2**40)
    assert existing.id_limit == 2**40 + 1
    client.config_resetstat()
    assert existing.id_limit == 2**40 + 1
    assert "cmdstat_hscan" not in client.info("commandstats")


@pytest.mark.parametrize("value", ["cat", "1.5", "-1", "", "1_0", str(2**63)])
def test_a_value_that_is_no_id_is_named(client, existing, value):
    client.hset("uuid_to_index", "odd", value)
    with pytest.raises(ladle.DataError, match=f"gives 'odd' the value '{value}'"):
        existing.encode(["odd"], unknown=0)


@pytest.mark.parametrize("fault", ["wiped", "shrunk", "swapped"])
def test_a_hash_that_lost_or_changed_entries_is_an_error(client, existing, fault):
    if fault == "wiped":
        client.flushall()
    elif fault == "shrunk":
        client.hdel("uuid_to_index", KEYS[-1])
    else:
        client.hset("uuid_to_index", mapping={key: number for number, key in enumerate(KEYS)})
    with pytest.raises(ladle.DataError, match="lost or changed"):
        existing.encode(KEYS[:1], unknown=0)
    with pytest.raises(ladle.DataError, match="lost or changed"):
        existing.decode([0])


@pytest.mark.parametrize("change", ["renumbered", "replaced"])
def test_a_key_never_gets_a_second_id(client, existing, change):
    client.hset("uuid_to_index", "owl", 1)  # so it is not among those sampled on opening
    assert existing.encode(["owl", "fox"], unknown=-1).tolist() == [1, -1]
    client.hset("uuid_to_index", "fox", 2)
    assert existing.encode(["fox", "owl"]).tolist() == [2, 1]
    if change == "renumbered":
        client.hset("uuid_to_index", "owl", 3)
        with pytest.raises(ladle.DataError, match="'owl' had the id 1, and now has 3"):
            existing.decode([3])
    else:
        client.pipeline().hdel("uuid_to_index", "owl").hset("uuid_to_index", "eel", 1).execute()
    with pytest.raises(ladle.DataError, match=r"'owl' had the id 1, and now has (3|none)"):
        existing.encode(["fox", "owl"], unknown=-1)


def test_a_missing_hash_or_another_type_is_refused(url, client):
    client.rpush("list", "a")
    for name, cause in (("missing", "does not exist"), ("list", "not a hash")):
        with pytest.raises(ladle.DataError, match=f"'{name}' at .*{cause}"):
            ladle.Vocab.from_redis_hash(url, name)
