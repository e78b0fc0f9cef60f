"""moto's S3 server on loopback, behind a proxy that keeps a log and injects faults."""

import contextlib
import functools
import hashlib
import hmac
import http.client
import os
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock
from urllib.parse import quote

KEY, SECRET = "dummy-key-id", "dummy-secret-7f3a"
# moto serves an unsigned request as a stranger's.
_SIGNED = {"Authorization": f"AWS4-HMAC-SHA256 Credential={KEY}/20200101/us-east-1/s3/aws4_request"}


def environment(endpoint):
    """With this, a client has no cause to look anywhere else for keys or a server."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


def set_environment(monkeypatch, endpoint):
    for name, value in environment(endpoint).items():
        monkeypatch.setenv(name, value)


class Server(NamedTuple):
    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    def ask(self, method, target, body=None, headers=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, target, body, _SIGNED | (headers or {}))
            answer = connection.getresponse()
            return answer.status, dict(answer.getheaders()), answer.read()

    def put(self, path, body=b""):
        binary = {"Content-Type": "application/octet-stream"}
        assert self.ask("PUT", quote(f"/{path}"), body, binary)[0] == 200

    def delete(self, path):
        assert self.ask("DELETE", quote(f"/{path}"))[0] == 204


@contextlib.contextmanager
def s3_server(port):
    # Told which service it is, moto does not load the others.
    code = (
        "from moto.moto_server.werkzeug_app import create_backend_app as app; import werkzeug; "
        f"werkzeug.run_simple('127.0.0.1', {port}, app('s3'), threaded=True)"
    )
    with running([sys.executable, "-c", code], port) as server, _descriptions_parsed_once():
        yield server


def _descriptions_parsed_once():
    """Each new client would parse the same description of S3, which outlasts most tests."""
    from botocore.loaders import JSONFileLoader

    return mock.patch.object(
        JSONFileLoader, "load_file", staticmethod(functools.cache(JSONFileLoader().load_file))
    )


@contextlib.contextmanager
def running(command, port):
    server = Server(port)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    settings = os.environ | environment(server.endpoint)
    with subprocess.Popen(command, env=settings, **quiet) as process:
        try:
            while not _answers(server):
                assert process.poll() is None, "no S3 server: install requirements-dev.txt"
                time.sleep(0.05)
            yield server
        finally:
            process.kill()


def is_signed_correctly(method, target, headers):
    """Signature Version 4, from its specification. Any key id has the one secret."""
    pattern = r"AWS4-HMAC-SHA256 Credential=[^/]+/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    scope, names, signature = re.fullmatch(pattern, headers["Authorization"]).groups()
    path, _, query = target.partition("?")
    parameters = sorted(one.partition("=")[::2] for one in query.split("&") if one)
    lines = [method, path, "&".join(map("=".join, parameters))]
    lines += [f"{name}:{headers[name]}" for name in names.split(";")]
    request = "\n".join([*lines, "", names, headers["X-Amz-Content-SHA256"]])
    digest, key = hashlib.sha256(request.encode()).hexdigest(), f"AWS4{SECRET}".encode()
    for part in [
        *scope.split("/"),
        f"AWS4-HMAC-SHA256\n{headers['X-Amz-Date']}\n{scope}\n{digest}",
    ]:
        key = hmac.digest(key, part.encode(), "sha256")
    must_be_signed = {name.lower() for name in headers if name.lower().startswith("x-amz-")}
    return key.hex() == signature and must_be_signed | {"host"} <= set(names.split(";"))


def _answers(server):
    with contextlib.suppress(ConnectionError):
        return server.ask("GET", "/")


class Request(NamedTuple):
    method: str
    target: str
    span: range | None
    headers: dict


class Proxy(ThreadingHTTPServer):
    """Checks S3's signatures, which moto does not.

    `fault` is called with each request. It may wait, and may return the name of a fault, an HTTP
    status, or a status with headers.
    """

    request_queue_size = 256

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind, self.endpoint = behind, Server(self.server_port).endpoint
        self.log = []
        self.fault = lambda request: None
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, address)

    def downloaded(self):
        return sum(len(request.span) for request in self.log if request.span)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        headers, span = dict(self.headers), None
        if "Range" in headers:
            first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
            span = range(first, last + 1)
        self.server.log.append(
            request := Request(self.command, self.path, span, dict(self.headers))
        )
        fault = self.server.fault(request)
        if self.headers.get("Authorization", "").startswith("AWS4"):
            fault = fault if is_signed_correctly(self.command, self.path, self.headers) else 403
        if isinstance(fault, int | tuple):  # as real servers do, it quotes the request
            status, more = fault if isinstance(fault, tuple) else (fault, {})
            body = f"<Error><Code>Refused</Code><Message>{self.headers}</Message></Error>"
            return self._send(status, {"Content-Length": len(body), **more}, body.encode())
        if fault == "shifted":
            headers["Range"] = f"bytes={first + 1}-{last + 1}"
        if fault == "whole":
            del headers["Range"]
        status, headers, body = self.server.behind.ask(self.command, self.path, None, headers)
        if fault == "short":
            headers["Content-Length"] = len(body) // 2
        if fault in ("short", "truncated", "reset", "stall"):
            body = body[: len(body) // 2]
        self._send(status, headers, body)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
        if fault == "stall":
            self.server.closing.wait()

    do_HEAD = do_GET

    def _send(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
