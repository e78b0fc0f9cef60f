"""A proxy on loopback that delays each GET and HEAD, and costs little besides."""

import contextlib
import fcntl
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator

_PIPE_BYTES = 2**20


@contextlib.contextmanager
def delayed(port: int, seconds: float) -> Iterator[int]:
    """Yields the proxy's port."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_serve, args=(listener, port, seconds), daemon=True)
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket, port: int, seconds: float) -> None:
    while True:
        client, _ = listener.accept()
        threading.Thread(target=_relay, args=(client, port, seconds)).start()


def _relay(client: socket.socket, port: int, seconds: float) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=_splice, args=(server, client))
        answers.start()
        with contextlib.suppress(OSError):
            while request := client.recv(2**16):
                if request.startswith((b"GET ", b"HEAD ")):
                    time.sleep(seconds)
                server.sendall(request)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
        answers.join()


def _splice(server: socket.socket, client: socket.socket) -> None:
    out, into = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    with contextlib.suppress(OSError):
        while left := os.splice(server.fileno(), into, _PIPE_BYTES):
            while left:
                left -= os.splice(out, client.fileno(), left)
        client.shutdown(socket.SHUT_WR)
    os.close(out)
    os.close(into)
