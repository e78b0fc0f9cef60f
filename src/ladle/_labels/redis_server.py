"""Requests to one Redis server, with brief retries and errors that never show the password."""

import os
import re
import time
import weakref
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from ladle._errors import DataError, needs_extra
from ladle._labels import passwords

with needs_extra("redis", "A vocabulary in Redis"):
    import redis

_TIMEOUT_SECONDS = 4
_RETRY_SECONDS = 2
_BAD_URL = (
    "The Redis URL cannot be read. Write it as redis://user:password@host:port/db (or rediss://, "
    "valkey://, valkeys:// or unix://), with any of / ? # @ in the password percent-encoded."
)
_RIGHTS = (
    "Give the user ~ladle:vocab:* +evalsha +script|load +exists +hget +hmget +hlen +hset +select, "
    "or for an existing hash, its key and +hmget +hlen +hscan +select."
)


class Server:
    """Connects at the first call, and again after a fork."""

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            parts = urlsplit(url)
            # With an @ after the host, part of the password would be shown as the host.
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError
            if parts.scheme != "unix" and not re.fullmatch(r"/?\d*/?", parts.path):
                raise ValueError
            pool = _pool(url)
            options = pool.connection_kwargs
            pool.connection_class(**options)  # refuses unknown options now, without connecting
        except (ValueError, TypeError):
            raise ValueError(_BAD_URL) from None
        self._clients: dict[int, redis.Redis] = {}  # per process: a fork can copy a held lock
        weakref.finalize(self, _disconnect, self._clients)
        host = f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.where = f"{parts.scheme}://{options.get('path', host)}/{options.get('db', 0)}"

    def call(self, request: Callable[[Any], Any], subject: str) -> Any:
        """Return request(client). It must be safe to repeat, since a reply can be lost."""
        client = self._clients.get(os.getpid())
        is_new = client is None
        if client is None:
            client = redis.Redis(connection_pool=_pool(passwords.completed(self.url)))
            client = self._clients.setdefault(os.getpid(), client)
        deadline, pause = time.monotonic() + _RETRY_SECONDS, 0.01
        while True:
            try:
                reply = request(client)
                if is_new:
                    passwords.remember(self.url)
                return reply
            except redis.AuthenticationError:
                if passwords.is_left_out(self.url):
                    self._clients.pop(os.getpid(), None)  # so the next call looks for it again
                    raise ConnectionError(
                        f"Redis at {self.where} refused the login: this Vocab was unpickled, and "
                        "pickles hold no password. Open any Vocab with that server's full URL in "
                        f"this process first, or set {passwords.VARIABLE} to the password."
                    ) from None
                raise ConnectionError(
                    f"Redis at {self.where} refused the login. Check the user and the password in "
                    "the URL."
                ) from None
            except (redis.ConnectionError, redis.TimeoutError, redis.InvalidResponse) as error:
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"Redis at {self.where} cannot be reached: {str(error).rstrip('.')}. Check "
                        "that it is running, and the URL. The call is safe to repeat."
                    ) from None
            except redis.RedisError as error:
                if "WRONGTYPE" in str(error):
                    raise DataError(
                        f"{subject} is not a hash, and was not modified. Check the name."
                    ) from None
                if _is_denied(error):
                    raise PermissionError(
                        f"{subject} could not be used. Redis says: {error}. {_RIGHTS}"
                    ) from None
                is_replica = _is_from_replica(error)
                if is_replica:  # after a failover, a new connection reaches the new primary
                    client.connection_pool.disconnect(inuse_connections=False)
                if not is_replica or time.monotonic() > deadline:
                    raise OSError(f"{subject} could not be used. Redis says: {error}") from None
            time.sleep(pause)
            pause = min(pause * 2, 0.25)

    def read_hash(self, key: str | bytes, fields: list[bytes], subject: str) -> Any:
        """Return the fields' values and the hash's length, in one round trip."""
        return self.call(
            lambda client: client.pipeline(False).hmget(key, fields).hlen(key).execute(), subject
        )

    def durability_risks(self) -> list[str]:
        """List the settings that can lose acknowledged writes, each with its fix."""
        settings = self.call(_settings, self.where)
        if settings is None:
            return [
                "it does not show its settings, so check that it has appendonly yes, appendfsync "
                "always and maxmemory-policy noeviction"
            ]
        risks = []
        if settings.get("appendonly") != "yes":
            risks.append("a crash loses recent labels (set appendonly yes and appendfsync always)")
        elif settings.get("appendfsync") != "always":
            risks.append("a crash can lose the last seconds' labels (set appendfsync always)")
        if settings.get("no-appendfsync-on-rewrite") == "yes":
            risks.append("a crash during a save loses labels (set no-appendfsync-on-rewrite no)")
        if (policy := settings.get("maxmemory-policy", "")).startswith("allkeys"):
            risks.append(f"{policy} can evict it (set maxmemory-policy noeviction)")
        return risks


def _is_denied(error: Exception) -> bool:
    says_so = re.search("NOPERM|ACL|can't run this command", str(error)) is not None
    return says_so or isinstance(error, redis.exceptions.NoPermissionError)


def _is_from_replica(error: Exception) -> bool:
    says_so = re.search("READONLY|MASTERDOWN", str(error)) is not None
    return says_so or isinstance(error, redis.ReadOnlyError)


def _pool(url: str) -> redis.ConnectionPool:
    pool = redis.ConnectionPool.from_url(
        re.sub("^valkey", "redis", url),
        protocol=2,
        socket_timeout=_TIMEOUT_SECONDS,
        socket_connect_timeout=_TIMEOUT_SECONDS,
    )
    pool.connection_kwargs["decode_responses"] = False
    return pool


def _disconnect(clients: dict[int, redis.Redis]) -> None:
    if os.getpid() in clients:
        clients[os.getpid()].connection_pool.disconnect()


def _settings(client: Any) -> dict[str, str] | None:
    try:
        return {**client.config_get("*append*"), **client.config_get("maxmemory-policy")}
    except redis.ResponseError:  # hosted servers turn CONFIG off
        return None
