"""HTTP, through fsspec's session. Its own reads take a whole file for the range that was asked."""

from typing import Any

from ladle._errors import DataError
from ladle._storage.remote.retrying import BadAnswer, Changed
from ladle._storage.remote.store import RemoteFile, Store, Version, check_range
from ladle._storage.remote.urls import Url

_CONNECT_SECONDS, _SILENT_SECONDS = 5, 15  # as s3fs has them


class WebStore(Store):
    def key(self, url: Url) -> str:
        return url.text

    def list(self, prefix: str, deep: bool, name: str) -> dict[str, Version]:
        raise DataError(
            f"{name} cannot be listed: HTTP has no folders. Give a list of files' URLs."
        )

    def _settings(self) -> dict[str, Any]:
        import aiohttp

        patience = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)
        settings = super()._settings()
        settings["client_kwargs"] = {"timeout": patience} | (settings.get("client_kwargs") or {})
        # Quoting a signed URL afresh would break its signature.
        return {"encoded": "%" in self._url.query} | settings

    def _version(self, fs: Any, key: str) -> Version:
        from fsspec.asyn import sync

        version: Version = sync(fs.loop, _probe, fs, key)
        return version

    def _range(self, fs: Any, file: RemoteFile, start: int, stop: int) -> bytes:
        from fsspec.asyn import sync

        data: bytes = sync(fs.loop, _get, fs, file, start, stop)
        return data


async def _request(fs: Any, url: str, start: int, stop: int) -> Any:
    ours = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    settings = fs.kwargs | {"headers": {**fs.kwargs.get("headers", {}), **ours}}
    return await (await fs.set_session()).get(fs.encode_url(url), **settings)


def _version_in(answer: Any) -> Version:
    answer.raise_for_status()
    headers = answer.headers
    size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
    if not size.isdigit():
        raise BadAnswer("it does not say how long the file is")
    return Version.of({key: headers.get(key) for key in ("ETag", "Last-Modified")} | {"size": size})


async def _probe(fs: Any, url: str) -> Version:
    """Asks for one byte, since a signed URL allows no HEAD."""
    async with await _request(fs, url, 0, 1) as answer:
        return Version(0, "") if answer.status == 416 else _version_in(answer)


async def _get(fs: Any, file: RemoteFile, start: int, stop: int) -> bytes:
    async with await _request(fs, file.key, start, stop) as answer:
        if _version_in(answer) != file.version:
            raise Changed
        if answer.status == 200 and stop - start < file.size:
            raise BadAnswer("the server ignores requests for ranges: download the file instead")
        check_range(answer.headers.get("Content-Range"), file, start, stop)
        data: bytes = await answer.read()
        return data
