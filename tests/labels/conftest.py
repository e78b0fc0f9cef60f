import pytest
import redis
from labels.stores import FileBackend, RedisBackend
from redis_server import redis_server


def pytest_collection_modifyitems(items):
    for item in items:
        if "shared_server" in item.fixturenames:
            item.add_marker(pytest.mark.full)


@pytest.fixture(scope="session")
def shared_server():
    with redis_server() as url:
        yield url


@pytest.fixture
def client(shared_server):
    """A client of the shared server, which is emptied first."""
    with redis.Redis.from_url(shared_server) as client:
        client.flushall()
        yield client


@pytest.fixture
def url(shared_server, client):
    return shared_server


@pytest.fixture(params=["file", pytest.param("redis", marks=pytest.mark.full)])
def store(request, tmp_path):
    if request.param == "file":
        return FileBackend(tmp_path / "labels.db")
    return RedisBackend(request.getfixturevalue("url"), request.getfixturevalue("client"))


@pytest.fixture
def vocab(store):
    return store.open()


@pytest.fixture
def early_index(monkeypatch):
    """Small vocabularies get an index too."""
    monkeypatch.setattr("ladle._labels.embedded._STALE_LABELS", 8)
