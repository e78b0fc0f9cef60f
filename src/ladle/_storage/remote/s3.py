"""S3, with s3fs's options but through botocore's own client.

s3fs checks neither the version nor the range that it gets, and its one event loop makes a first
epoch a third longer.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ladle._storage.remote.retrying import Changed, check_range
from ladle._storage.remote.store import CONNECTIONS, Parts, RemoteFile, Store, Version
from ladle._storage.remote.urls import Url


class _Client:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        import botocore.config
        import botocore.session
        import s3fs

        fs = s3fs.S3FileSystem(**settings)  # only to apply fsspec's config; it does not connect
        # botocore's retries would multiply ladle's attempts.
        config = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        config |= {"connect_timeout": fs.connect_timeout, "read_timeout": fs.read_timeout}
        config |= fs.config_kwargs | ({"signature_version": botocore.UNSIGNED} if fs.anon else {})
        config.pop("connector_args", None)  # which are for aiohttp
        options = {
            "aws_access_key_id": fs.key,
            "aws_secret_access_key": fs.secret,
            "aws_session_token": fs.token,
            "endpoint_url": fs.endpoint_url,
        }
        given = {name: value for name, value in options.items() if value is not None}
        self._client = botocore.session.Session(**fs.kwargs).create_client(
            "s3",
            config=botocore.config.Config(**config),
            **{"use_ssl": fs.use_ssl} | fs.client_kwargs | given,
        )
        self._extra_arguments = fs.s3_additional_kwargs | fs.req_kw
        self.address = str(self._client.meta.endpoint_url)

    def call(self, method: str, **arguments: Any) -> Any:
        meta = self._client.meta
        accepted = meta.service_model.operation_model(
            meta.method_to_api_mapping[method]
        ).input_shape
        extra = {
            name: value for name, value in self._extra_arguments.items() if name in accepted.members
        }
        return getattr(self._client, method)(**extra | arguments)


class S3Store(Store):
    def key(self, url: Url) -> str:
        if url.query:
            raise ValueError(
                f"{url} was given with a query, which s3:// URLs do not support. For a signed "
                "URL or one version of an object, give its https:// URL."
            )
        return url.place.rstrip("/")

    def list(self, prefix: str, deep: bool, name: str) -> dict[str, Version]:
        # Page by page, so that a failed request does not restart a long listing.
        bucket, slash, start = prefix.partition("/")
        if not slash:
            raise ValueError(f"{name} has no bucket, or a wildcard in it. Name one bucket.")
        query = {"Bucket": bucket, "Prefix": start} | ({} if deep else {"Delimiter": "/"})
        found = {}
        while True:
            page = self._retry(name, lambda fs: fs.call("list_objects_v2", **query))
            for one in page.get("Contents", ()):
                found[f"{bucket}/{one['Key']}"] = Version.of(one | {"size": one["Size"]})
            if not page.get("IsTruncated"):
                return found
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _connect(self) -> Any:
        settings = self._settings()
        if self._url.login:
            key, _, secret = self._url.login.removesuffix("@").partition(":")
            settings |= {"key": unquote(key), "secret": unquote(secret)}
        return _Client(settings)

    def _is_thread_safe(self, fs: Any) -> bool:
        return True

    def _address(self, fs: Any) -> str:
        return str(fs.address)

    def _version(self, fs: Any, key: str) -> Version | None:
        bucket, _, name = key.partition("/")
        if not name:
            return None
        reply = fs.call("head_object", Bucket=bucket, Key=name)
        return Version.of(reply | {"size": reply["ContentLength"]})

    def _parts(self, fs: Any, file: RemoteFile, start: int, stop: int, size: int) -> Parts:
        bucket, _, key = file.key.partition("/")
        reply = fs.call("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}")
        try:
            if Version.of(reply | {"size": file.size}).tag != file.version.tag:
                raise Changed
            headers = reply.get("ContentRange"), reply.get("ContentLength")
            check_range(*headers, range(start, stop), file.size)
            for at in range(start, stop, size):
                yield reply["Body"].read(min(size, stop - at))
        finally:
            reply["Body"].close()
