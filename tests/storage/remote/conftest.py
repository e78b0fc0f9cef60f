import itertools

import pytest
from making import free_port, npy_bytes, numbered
from s3_server import Proxy, s3_server, set_environment

from ladle._storage.remote import retrying

_numbers = itertools.count()


@pytest.fixture(scope="session")
def server():
    with s3_server(free_port()) as running:
        yield running


@pytest.fixture
def proxy(server, monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_PAUSE", 0.001)
    with Proxy(server) as running:
        set_environment(monkeypatch, running.endpoint)
        yield running


class Bucket:
    def __init__(self, server):
        self._server, self.name = server, f"bucket-{next(_numbers)}"
        self.url = f"s3://{self.name}"
        server.put(self.name)

    def put(self, key, data):
        self._server.put(f"{self.name}/{key}", data if isinstance(data, bytes) else npy_bytes(data))
        return f"{self.url}/{key}"

    def delete(self, key):
        self._server.delete(f"{self.name}/{key}")

    def upload(self, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(str(path.relative_to(folder)), path.read_bytes())

    def put_shards(self, count, rows, width=251):
        """Returns all their rows, whose length divides no piece."""
        values = numbered(count * rows, width, dtype="int32")
        for number in range(count):
            self.put(f"{number}.npy", values[number * rows :][:rows])
        return values


@pytest.fixture
def bucket(server, proxy):
    return Bucket(server)
