"""A real redis-server of one's own, on loopback."""

import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

DURABLE = ("--appendonly", "yes", "--appendfsync", "always", "--save", "")


class RedisProcess:
    """Keeps its port and its folder when it is killed and started again."""

    def __init__(self, folder, options):
        if shutil.which("redis-server") is None:
            raise RuntimeError("redis-server is not on PATH: run `make redis`.")
        self.folder, self._options = Path(folder), options
        # Bound but not listening: the server can share the port, and nothing else is given it.
        self._claim = socket.socket()
        self._claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._claim.bind(("127.0.0.1", 0))
        self.port = self._claim.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        log = self.folder / "log"
        log.write_text("")
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(self.folder)]
        self.process = subprocess.Popen(["redis-server", *place, "--logfile", log, *self._options])
        deadline = time.monotonic() + 30
        while "Ready to accept connections" not in log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.005)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        self._claim.close()


@contextmanager
def redis_process(*options):
    """A running server with Redis's default settings, but for these options."""
    with tempfile.TemporaryDirectory(prefix="ladle-redis-") as folder:
        server = RedisProcess(folder, options)
        try:
            server.start()
            yield server
        finally:
            server.close()


@contextmanager
def redis_server():
    """The URL of an empty server, with settings that ladle does not warn about."""
    with redis_process(*DURABLE) as server:
        yield server.url
