"""An object store accessed through fsspec: listings, and range reads with checks and retries."""

import contextlib
import hashlib
import os
import re
import secrets
import weakref
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from ladle._errors import needs_extra
from ladle._fork import ForkSafeLock
from ladle._platform import register_at_fork
from ladle._secrets import Secret
from ladle._storage.reader import changed_error
from ladle._storage.remote.options import public_options
from ladle._storage.remote.retrying import (
    BadResponse,
    Changed,
    Encoded,
    Refused,
    lacks_credentials,
    retried,
)
from ladle._storage.remote.urls import Url, without_signature

CONNECTIONS = 32
# The names that file systems use for metadata that changes whenever an object's contents do.
_TAGS = ("ETag", "etag", "generation", "md5Hash", "crc32c", "blob_id", "sha")
_TIMES = ("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "modify", "created")
_PLACEHOLDER = re.compile("\0[0-9a-f]+\0")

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
        tag = _first_value(info, _TAGS)
        time = "" if tag else _first_value(info, _TIMES)
        return cls(int(info["size"]), tag.strip('"'), time)


def _first_value(info: Mapping[str, Any], names: tuple[str, ...]) -> str:
    return next((str(info[name]) for name in names if info.get(name)), "")


class RemoteFile(NamedTuple):
    """One version of an object."""

    store: "Store"
    safe_key: str  # see Store.file
    path: str  # for display
    version: Version
    safe_listing: tuple[str, bool] | None = None

    def __repr__(self) -> str:
        return self.path

    @property
    def key(self) -> str:
        """For requests. It may contain a credential."""
        return self.store.revealed(self.safe_key)

    @property
    def listing(self) -> tuple[str, bool] | None:
        """The prefix of a short listing that includes it, and whether that is deep."""
        if self.safe_listing is None:
            return None
        prefix, deep = self.safe_listing
        return self.store.revealed(prefix), deep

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
    """Any fsspec file system. It is picklable, and reconnects in each process.

    A pickle has its credentials only if it is for workers. Without them it uses the environment's.
    """

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self.salt = secrets.token_hex(8)
        self._by_process: dict[int, Any] = {}
        self._lock = ForkSafeLock()
        self._url_parts: dict[str, str] = {}  # logins and queries, by their placeholders
        self._left_out: list[str] = []  # what the pickle that it came from lacked
        self._may_connect = True
        self._secret: Secret[dict[str, Any]] = Secret({})  # until the address is known
        self.address = self._address(self._file_system(url.name))
        self._secret = Secret({name: vars(self)[name] for name in self._without_secrets()})

    def __getstate__(self) -> dict[str, Any]:
        public = {} if self._secret.value is None else self._without_secrets()
        return vars(self) | public | {"_by_process": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_secret" in state:
            vars(self).update(self._secret.value or {})
        else:  # an earlier release pickled everything
            self._url_parts, self._left_out, self._may_connect = {}, [], True
            self._secret = Secret({name: vars(self)[name] for name in self._without_secrets()})

    def _without_secrets(self) -> dict[str, Any]:
        """The attributes that differ for a store that was unpickled without its secrets."""
        url = self._public_url()
        options, credentials, unknown = public_options(self._options)
        left_out = [f"storage_options[{name!r}]" for name in credentials + unknown]
        if self._url_parts or url.text != self._url.text:
            left_out.append("URL's login or query")
        return {
            "_url": url,
            "_options": options,
            "address": self._public_address(url, options),
            "_url_parts": {},
            "_left_out": left_out,
            "_may_connect": not unknown or self._has_fixed_host(),
        }

    def _public_url(self) -> Url:
        """Keeps a user name, since in abfs://container@account it says where the data is."""
        url = self._url
        user = url.login.partition(":")[0].removesuffix("@")
        is_name = user and url.protocol in ("abfs", "abfss", "az", "ftp", "sftp", "smb", "ssh")
        return Url(f"{url.protocol}://{user}@{url.place}" if is_name else url.name)

    def _public_address(self, url: Url, options: Mapping[str, Any]) -> str:
        return _address_of(url, options)

    def _has_fixed_host(self) -> bool:
        """Whether it would reach the same host without the options that ladle does not know."""
        return False

    def file(
        self,
        url: Url,
        key: str,
        path: str,
        version: Version,
        listing: tuple[str, bool] | None = None,
    ) -> RemoteFile:
        """In its key, placeholders stand for the URL's login and query, which the store keeps."""
        if listing is not None:
            prefix, deep = listing
            listing = self._hidden(prefix, url), deep
        return RemoteFile(self, self._hidden(key, url), path, version, listing)

    def _hidden(self, key: str, url: Url) -> str:
        for part in (url.query, url.login):
            if part and part in key:
                placeholder = f"\0{secrets.token_hex(8)}\0"
                self._url_parts[placeholder] = part
                key = key.replace(part, placeholder)
        return key

    def revealed(self, key: str) -> str:
        if "\0" not in key:
            return key
        return _PLACEHOLDER.sub(lambda found: self._url_parts.get(found[0], ""), key)

    def lacks_part_of(self, file: RemoteFile) -> bool:
        """If so, its key may name another object, since a query can select one."""
        return self._secret.value is None and "\0" in file.safe_key

    def lacks_secrets_error(self, name: str) -> PermissionError:
        return PermissionError(
            f"{name} cannot be read: the dataset was unpickled, and pickles hold no credentials. "
            f"This one lacks its {', '.join(self._left_out)}. Open the data again in this process"
            + (", or put the credentials in its environment." if self._may_connect else ".")
        )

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

        versions = {}
        for key, info in self._retry(name, find).items():
            if info["type"] == "file" and key.startswith(prefix):
                # A listing may format times differently from `info`, which later checks use.
                version = Version.of(info)
                if not version.tag:
                    version = self.version(key, name) or version
                versions[key] = version
        return versions

    def read(self, file: RemoteFile, start: int, stop: int, size: int) -> Parts:
        """Yield the range in parts of `size` bytes. A retry resumes after the last whole part."""
        parts: Parts | None = None
        if self.lacks_part_of(file) and not file.version.tag:  # which would tell them apart
            raise self.lacks_secrets_error(file.path)

        def next_part(fs: Any) -> bytes:
            nonlocal parts
            source = parts or self._parts(fs, file, start, stop, size)
            parts = None  # so that a retry makes a new request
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
            raise self.change_error(file, is_gone=True) from None
        except Changed:
            raise self.change_error(file, is_gone=False) from None
        finally:
            if parts:
                parts.close()

    def change_error(self, file: RemoteFile, is_gone: bool) -> Exception:
        # Some stores answer a request that lacks credentials as if there were no such object.
        if self.lacks_part_of(file) or (is_gone and self._left_out):
            return self.lacks_secrets_error(file.path)
        return changed_error(file.path, None) if is_gone else changed_error(file.path)

    def _retry(self, name: str, request: Callable[..., T], *arguments: Any) -> T:
        if not self._may_connect:
            raise self.lacks_secrets_error(name)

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

        try:
            with needs_extra("remote", f"Reading {name}"):
                return retried(name, attempt)
        except (PermissionError, Refused):
            if not self._left_out:
                raise
        raise self.lacks_secrets_error(name)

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
        return _address_of(self._url, self._options)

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


def _address_of(url: Url, options: Mapping[str, Any]) -> str:
    host = url.place.partition("/")[0]
    return f"{url.protocol}://{url.login}{host} {sorted(options.items())}"
