"""The two kinds of store, with ways to wipe, back up and restore each."""

import random
import uuid

import ladle

REDIS_KEY = "ladle:vocab:default"


def uuids(count, seed=0):
    source = random.Random(seed)
    return [str(uuid.UUID(int=source.getrandbits(128))) for _ in range(count)]


class FileBackend:
    def __init__(self, path):
        self.path, self.location = path, str(path)

    def open(self):
        return ladle.Vocab(self.path)

    def wipe(self):
        self.path.unlink(missing_ok=True)

    def back_up(self):
        return self.path.read_bytes()

    def restore(self, backup):
        self.wipe()
        self.path.write_bytes(backup)


class RedisBackend:
    def __init__(self, url, client):
        self.location, self._client = url, client

    def open(self):
        return ladle.Vocab(self.location)

    def wipe(self):
        self._client.flushall()

    def back_up(self):
        return self._client.dump(REDIS_KEY)

    def restore(self, backup):
        self._client.restore(REDIS_KEY, 0, backup, replace=True)
