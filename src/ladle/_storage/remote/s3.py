"""S3, through s3fs's client. Its own reads check neither the version nor the range they get."""

from typing import Any
from urllib.parse import unquote

from ladle._storage.remote.answers import body_parts, check_range
from ladle._storage.remote.retrying import Changed
from ladle._storage.remote.store import CONNECTIONS, Parts, RemoteFile, Store, Version
from ladle._storage.remote.urls import Url


class S3Store(Store):
    def key(self, url: Url) -> str:
        if url.query:
            raise ValueError(
                f"{url} was given with a query, which an s3:// URL cannot have here. For a signed "
                "URL or one version of an object, give its https:// URL."
            )
        return url.place.rstrip("/")

    def list(self, prefix: str, deep: bool, name: str) -> dict[str, Version]:
        # Page by page, so that a failed request does not start a long listing again.
        bucket, slash, start = prefix.partition("/")
        if not slash:
            raise ValueError(f"{name} has no bucket, or a wildcard in it. Name one bucket.")
        asked = {"Bucket": bucket, "Prefix": start} | ({} if deep else {"Delimiter": "/"})
        found = {}
        while True:
            page = self._ask(name, lambda fs: _call(fs, "list_objects_v2", **asked))
            for one in page.get("Contents", ()):
                found[f"{bucket}/{one['Key']}"] = Version.of(one | {"size": one["Size"]})
            if not page.get("IsTruncated"):
                return found
            asked["ContinuationToken"] = page["NextContinuationToken"]

    def _connect(self) -> Any:
        import s3fs

        settings = self._settings()
        if self._url.login:
            key, _, secret = self._url.login.removesuffix("@").partition(":")
            settings |= {"key": unquote(key), "secret": unquote(secret)}
        # botocore and s3fs each retry, which would multiply ladle's attempts.
        config = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        settings["config_kwargs"] = config | (settings.get("config_kwargs") or {})
        fs = s3fs.S3FileSystem(**settings)
        fs.retries = 1
        fs.connect()
        return fs

    def _address(self, fs: Any) -> str:
        return str(fs.s3.meta.endpoint_url)

    def _version(self, fs: Any, key: str) -> Version | None:
        bucket, _, inside = key.partition("/")
        if not inside:
            return None
        answer = _call(fs, "head_object", Bucket=bucket, Key=inside)
        return Version.of(answer | {"size": answer["ContentLength"]})

    def _parts(self, fs: Any, file: RemoteFile, start: int, stop: int, size: int) -> Parts:
        bucket, _, key = file.key.partition("/")
        answer = _call(fs, "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}")
        try:
            if Version.of(answer | {"size": file.size}).tag != file.version.tag:
                raise Changed
            said = answer.get("ContentRange"), answer.get("ContentLength")
            check_range(*said, file, range(start, stop))
            yield from body_parts(fs.loop, answer["Body"].read, stop - start, size)
        finally:
            fs.loop.call_soon_threadsafe(answer["Body"].close)


def _call(fs: Any, method: str, **arguments: Any) -> Any:
    # Older releases of s3fs leave it to the caller to pass on requester_pays.
    return fs.call_s3(method, **fs.req_kw, **arguments)
