"""Range requests to S3 without botocore's cost for each, which is several times that of HTTP.

botocore builds and signs one request for a whole object. A signature need not cover the Range
header, so that request is then sent with any range, for as long as the signature is fresh.
"""

import collections
import contextlib
import http.client
import os
import ssl
import time
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from ladle._storage.remote.retrying import RETRYABLE_STATUSES, HttpError

_FRESH_SECONDS = 120  # S3 accepts a signature for 15 minutes, and botocore renews keys 10 before
_MAX_SIGNED = 2**14
_MAX_REFUSALS = 3


class Signed(NamedTuple):
    url: str
    headers: dict[str, str]


Sign = Callable[[str], Signed | None]  # None if botocore must send it, as through a proxy


class SignedRequests:
    def __init__(self, verify: bool | str, timeouts: tuple[float, float]) -> None:
        self._verify, self._timeouts = verify, timeouts
        self._signed: dict[str, tuple[float, Signed | None]] = {}
        self._context: ssl.SSLContext | None = None
        self._idle = collections.defaultdict[str, list[http.client.HTTPConnection]](list)
        self.refusals = 0  # in a row, of requests that then worked through botocore
        weakref.finalize(self, _close_all, self._idle)

    @contextlib.contextmanager
    def get(
        self, key: str, byte_range: str, sign: Sign
    ) -> Iterator[http.client.HTTPResponse | None]:
        """None if botocore should try: it follows redirects, renews keys and explains refusals."""
        signed = self._fresh(key, sign) if self.refusals < _MAX_REFUSALS else None
        if signed is None:
            yield None
            return
        url = urlsplit(signed.url)
        origin = f"{url.scheme}://{url.netloc}"
        target = signed.url.removeprefix(origin)
        connection, response = self._send(origin, target, signed.headers | {"Range": byte_range})
        try:
            if response.status >= 500 or response.status in RETRYABLE_STATUSES:
                raise HttpError(response.status, dict(response.headers))
            if response.status in (200, 206):
                self.refusals = 0
                yield response
            else:
                self._signed.pop(key, None)
                yield None
        finally:
            if response.length == 0 and not response.will_close:
                self._idle[origin].append(connection)
            else:
                connection.close()
            response.close()

    def _fresh(self, key: str, sign: Sign) -> Signed | None:
        expiry, signed = self._signed.get(key, (0.0, None))
        if expiry < time.time():
            if len(self._signed) > _MAX_SIGNED:
                self._signed.clear()
            expiry = time.time() + _FRESH_SECONDS
            signed = sign(key)
            self._signed[key] = expiry, signed
        return signed

    def _send(
        self, origin: str, target: str, headers: dict[str, str]
    ) -> tuple[http.client.HTTPConnection, http.client.HTTPResponse]:
        while True:
            try:
                connection, is_new = self._idle[origin].pop(), False
            except IndexError:
                connection, is_new = self._connect(origin), True
            try:
                connection.request("GET", target, headers=headers)
                return connection, connection.getresponse()
            except BaseException as error:
                connection.close()
                # A server closes idle connections, which is no failure.
                if is_new or not isinstance(error, ConnectionError | ssl.SSLError):
                    raise

    def _connect(self, origin: str) -> http.client.HTTPConnection:
        scheme, _, host = origin.partition("://")
        connect_timeout, read_timeout = self._timeouts
        connection = http.client.HTTPConnection(host, timeout=connect_timeout)
        if scheme == "https":
            self._context = self._context or _tls_context(self._verify)
            connection = http.client.HTTPSConnection(
                host, timeout=connect_timeout, context=self._context
            )
        connection.connect()
        connection.sock.settimeout(read_timeout)
        return connection


def _tls_context(verify: bool | str) -> ssl.SSLContext:
    from botocore.httpsession import get_cert_path

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif os.path.isdir(path := get_cert_path(verify)):
        context.load_verify_locations(capath=path)
    else:
        context.load_verify_locations(path)
    return context


def _close_all(idle: dict[str, list[http.client.HTTPConnection]]) -> None:
    for connections in idle.values():
        for connection in connections:
            connection.close()
