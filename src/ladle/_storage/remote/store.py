"""An object store accessed through fsspec: listings, and range reads with checks and retries."""

import contextlib
import hashlib
import os
import secrets
import weakref
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from ladle._errors import needs_extra
from ladle._fork import ForkSafeLock
from ladle._platform import register_at_fork
from ladle._storage.reader import changed_error
from ladle._storage.remote.retrying import BadResponse, Changed, Encoded, lacks_credentials, retried
from ladle._storage.remote.urls import Url, without_signature

CONNECTIONS = 32
# The names that file systems use for metadata that changes whenever an object's contents do.
_TAGS = ("ETag", "etag", "generation", "md5Hash", "crc32c", "blob_id", "sha")
_TIMES = ("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "modify", "created")

T = TypeVar("T")
Parts = Generator[bytes, None, None]

# A forked child must not close its parent's connections, as garbage collection would.
_connected: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_inherited: list[Any] = []
register_at_fork(after_in_child=lambda: _inherited.extend(_connected.values()))


class Version(NamedTuple):
    size: int
    tag: str
    time: str = ""  # used only if there is no tag

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Version":
        tag, time = (next((str(info[k]) for k in ks if info.get(k)), "") for ks in (_TAGS, _TIMES))
        return cls(int(info["size"]), tag.strip('"'), "" if tag else time)


class RemoteFile(NamedTuple):
    """One version of an object."""

    store: "Store"
    key: str  # for requests; it may contain a credential
    path: str  # for display
    version: Version
    listing: tuple[str, bool] | None = None  # (prefix, deep) of a short listing that includes it

    def __repr__(self) -> str:
        return self.path

    @property
    def size(self) -> int:
        return self.version.size

    def identity(self) -> str:
        # A timestamp can miss a rewrite, so without a tag, each ladle.open caches its own pieces.
        salt = "" if self.version.tag else self.store.salt
        parts = ascii((self.store.address, without_signature(self.key), *self.version, salt))
        return hashlib.sha256(parts.encode()).hexdigest()[:32]

    def read(self, start: int, stop: int) -> bytes:
        return b"".join(self.store.read(self, start, stop, stop - start))


class Store:
    """Any fsspec file system. It is picklable, and reconnects in each process."""

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self.salt = secrets.token_hex(8)
        self._by_process: dict[int, Any] = {}
        self._lock = ForkSafeLock()
        self.address = self._address(self._file_system(url.name))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_process": {}}

    def key(self, url: Url) -> str:
        return str(self._file_system(url.name)._strip_protocol(url.text)).rstrip("/")

    def version(self, key: str, name: str) -> Version | None:
        """None if there is no such object."""
        try:
            return self._retry(name, self._version, key)
        except FileNotFoundError:
            return None

    def list(self, prefix: str, deep: bool, name: str) -> dict[str, Version]:
        """The objects whose keys start with `prefix`. Unless `deep`, subfolders may be skipped."""
        folder = prefix.rpartition("/")[0]

        def find(fs: Any) -> Any:
            fs.invalidate_cache()
            return fs.find(folder, maxdepth=None if deep else 1, detail=True)

        found, versions = self._retry(name, find), {}
        for key, info in found.items():
            if info["type"] == "file" and key.startswith(prefix):
                # A listing may format times differently from `info`, which later checks use.
                listed = Version.of(info)
                versions[key] = listed if listed.tag else self.version(key, name) or listed
        return versions

    def read(self, file: RemoteFile, start: int, stop: int, size: int) -> Parts:
        """Yield the range in parts of `size` bytes. A retry resumes after the last whole part."""
        parts: Parts | None = None

        def next_part(fs: Any) -> bytes:
            nonlocal parts
            source, parts = parts or self._parts(fs, file, start, stop, size), None
            data = next(source, b"")
            if len(data) != min(size, stop - start):
                source.close()
                raise BadResponse("it sent too few or too many bytes")
            parts = source
            return data

        try:
            while start < stop:
                yield self._retry(file.path, next_part)
                start += size
        except FileNotFoundError:
            raise changed_error(file.path, None) from None
        except Changed:
            raise changed_error(file.path) from None
        finally:
            if parts:
                parts.close()

    def _retry(self, name: str, request: Callable[..., T], *arguments: Any) -> T:
        def attempt() -> T:
            with self._lock:
                if (fs := self._by_process.get(os.getpid())) is None:
                    fs = self._connect()
                    self._by_process[os.getpid()] = _connected[id(fs)] = fs
            try:
                with contextlib.nullcontext() if self._is_thread_safe(fs) else self._lock:
                    return request(fs, *arguments)
            except Exception as error:
                if lacks_credentials(error):  # a client looks for them only when it is created
                    self._by_process.pop(os.getpid(), None)
                raise

        with needs_extra("remote", f"Reading {name}"):
            return retried(name, attempt)

    def _file_system(self, name: str) -> Any:
        return self._retry(name, lambda fs: fs)

    def _settings(self) -> dict[str, Any]:
        # Either of fsspec's caches would show the store as it was at an earlier open.
        return self._options | {"skip_instance_cache": True, "use_listings_cache": False}

    def _connect(self) -> Any:
        import fsspec

        return fsspec.core.url_to_fs(self._url.text, **self._settings())[0]

    def _is_thread_safe(self, fs: Any) -> bool:
        return bool(fs.async_impl)  # synchronous file systems are not known to be thread-safe

    def _address(self, fs: Any) -> str:
        """A string that distinguishes this store from others with the same keys."""
        host = self._url.place.partition("/")[0]
        return f"{self._url.protocol}://{self._url.login}{host} {sorted(self._options.items())}"

    def _version(self, fs: Any, key: str) -> Version | None:
        fs.invalidate_cache(key)  # hf:// keeps its listings, whatever use_listings_cache says
        info = fs.info(key)
        if info.get("contentEncoding") == "gzip":  # which Google Cloud Storage would undo
            raise Encoded
        return Version.of(info) if info["type"] == "file" else None

    def _parts(self, fs: Any, file: RemoteFile, start: int, stop: int, size: int) -> Parts:
        data: bytes = fs.cat_file(file.key, start=start, end=stop)
        if self._version(fs, file.key) != file.version:  # checked last, to cover the whole read
            raise Changed
        if len(data) == stop - start:
            yield from (data[at : at + size] for at in range(0, len(data), size))
