"""Tells which storage_options may be in a pickle: only those that are known not to be secret."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ladle._storage.remote.urls import Url, is_url

_PUBLIC = re.compile(
    r"endpoint(_url)?|host(name)?|port|region(_name)?|profile|project|account_(name|host)|verify"
    r"|signature_version|addressing_style|mode|default_(cache_type|location)|revision|repo_type"
    r"|requester_pays|RequestPayer|ExpectedBucketOwner|ACL"
)
_CREDENTIAL = re.compile(
    r"key|secret|token|pass(w|phrase)|credential|auth|cookie|header|user|(client|tenant)_id", re.I
)
_NESTED = re.compile(r"\w+_kwargs|s3|retries")
_LOGIN_METHODS = ("anon", "cache", "cloud", "google_default")  # which gcsfs takes as its token


class PublicOptions(NamedTuple):
    options: dict[str, Any]
    credentials: list[str]  # the names of those that were left out
    unknown: list[str]  # also left out, though they may say where the store is


def public_options(options: Mapping[str, Any]) -> PublicOptions:
    found = PublicOptions({}, [], [])
    for name, value in options.items():
        if _NESTED.fullmatch(name) and isinstance(value, Mapping):
            inner = public_options(value)
            found.options[name] = inner.options
            found.credentials.extend(inner.credentials)
            found.unknown.extend(inner.unknown)
        elif _is_public(name, value):
            found.options[name] = value
        elif _CREDENTIAL.search(name):
            found.credentials.append(name)
        else:
            found.unknown.append(name)
    return found


def _is_public(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return True
    if isinstance(value, int | float):
        return not _CREDENTIAL.search(name)
    if not isinstance(value, str):
        return False
    if name == "token":
        return value in _LOGIN_METHODS
    return bool(_PUBLIC.fullmatch(name)) and "@" not in value and "?" not in value


def public_address(address: str) -> str:
    """Without a login or a query."""
    return Url(address).name if is_url(address) else ""
