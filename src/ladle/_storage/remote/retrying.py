"""Retries requests, and reports failures without the client library's own message.

Those messages quote URLs and headers, which may contain credentials. So errors raised here state
only the kind of failure, and have no chained cause.
"""

import errno
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

ATTEMPTS = 8
FIRST_PAUSE = 0.1  # seconds, doubling up to the longest
_LONGEST_PAUSE = 5.0
_RETRYABLE_STATUSES = (408, 429)
_jitter = random.SystemRandom()  # the global generator is the user's

T = TypeVar("T")


class BadResponse(Exception):
    """The response does not match the request. The message is ladle's own, so it can be shown."""


class Changed(Exception):
    """The object is no longer the version that was opened."""


def check_range(content_range: str | None, length: int | None, span: range, size: int) -> None:
    """Raises unless a response's headers describe the range that was requested."""
    if content_range is None and len(span) < size:
        raise BadResponse("the server ignores requests for ranges")
    if content_range not in (None, f"bytes {span[0]}-{span[-1]}/{size}"):
        raise BadResponse("it sent the wrong range of bytes")
    if length not in (None, len(span)):
        raise BadResponse("it sent too few or too many bytes")


def retried(name: str, request: Callable[[], T]) -> T:
    for attempt in range(ATTEMPTS):
        if attempt:
            time.sleep(min(FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE) * _jitter.uniform(0.25, 0.75))
        try:
            return request()
        except Exception as error:
            cause, fatal = _diagnose(name, error)
        if fatal:
            raise fatal
    raise OSError(
        f"{name} could not be read in {ATTEMPTS} attempts ({cause}). Check the network, and the "
        "store's address in storage_options."
    )


def _diagnose(name: str, error: Exception) -> tuple[str, Exception | None]:
    """Return a short cause and, if retrying cannot help, the exception to raise."""
    status, code = _http_status(error)
    kind = type(error).__name__
    cause = f"HTTP {status} {code}".strip() if status else kind
    if isinstance(error, BadResponse):
        return str(error), None
    if isinstance(error, Changed) or status in (412, 416):
        return cause, Changed()
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return cause, FileNotFoundError(errno.ENOENT, "No such object or bucket", name)
    if isinstance(error, ImportError):  # fsspec's error names the package that a protocol needs
        missing = error.__cause__ if isinstance(error.__cause__, ImportError) else error
        if missing.name in ("fsspec", "s3fs", "botocore", "aiohttp"):
            return cause, ModuleNotFoundError(name=missing.name)
        return cause, ImportError(f"{name} needs {missing.name}. Install it with pip.")
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in kind:
        return cause, PermissionError(
            f"{name} cannot be read: access was refused ({cause}). Check the credentials in "
            "storage_options or the environment."
        )
    if option := re.search(r"unexpected keyword argument ('\w+')", str(error)):
        return cause, TypeError(f"storage_options has {option[1]}, which {name} does not take.")
    if str(error).startswith("Protocol not known"):
        return cause, ValueError(f"{name} has a protocol that fsspec does not know. Correct it.")
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return cause, OSError(
            f"{name} cannot be read: the server's certificate is not trusted. Set AWS_CA_BUNDLE "
            "(for S3) or SSL_CERT_FILE to the path of its CA certificate."
        )
    is_refusal = 0 < status < 500 and status not in _RETRYABLE_STATUSES and code != "RequestTimeout"
    is_misuse = isinstance(error, TypeError | ValueError | NotImplementedError)
    if is_refusal or is_misuse or kind in ("ParamValidationError", "ProfileNotFound"):
        message = f"{name} could not be read ({cause}). Check the URL and storage_options."
        return cause, OSError(message)
    return cause, None


def _http_status(error: Exception) -> tuple[int, str]:
    """The HTTP status and S3's error code, if any. s3fs keeps botocore's error as the cause."""
    for one in (error, error.__cause__):
        if isinstance(response := getattr(one, "response", None), dict):
            code = str(response.get("Error", {}).get("Code"))
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return int(status), code if code.isalpha() else ""
        if isinstance(status := getattr(one, "status", None), int):
            return status, ""
    return 0, ""
