"""Keeps a Redis URL's passwords out of pickles, where they are left empty, and finds them again."""

import os
import re
from multiprocessing.reduction import ForkingPickler
from typing import Any
from urllib.parse import quote

from ladle._secrets import is_for_workers

VARIABLE = "REDISCLI_AUTH"  # as for redis-cli
_IN_LOGIN = re.compile(r"^(\w+://[^:/?#]*:)[^/?#]*(@)")
_IN_QUERY = re.compile(r"([?&]password=)[^&#]*()")
_OF_KEY_FILE = re.compile(r"([?&]ssl_password=)[^&#]*()")

_accepted: dict[str, str] = {}  # the URLs that this process has logged in with, by their pickles'


def _with_password(url: str, password: str) -> str:
    for pattern in (_IN_LOGIN, _IN_QUERY):
        url = pattern.sub(lambda found: found[1] + quote(password, safe="") + found[2], url)
    return url


def _emptied(url: str) -> str:
    return _OF_KEY_FILE.sub(r"\1", _with_password(url, ""))


def is_left_out(url: str) -> bool:
    has_place = any(pattern.search(url) for pattern in (_IN_LOGIN, _IN_QUERY, _OF_KEY_FILE))
    return has_place and _emptied(url) == url


def remember(url: str) -> None:
    if _emptied(url) != url:
        _accepted[_emptied(url)] = url


def completed(url: str) -> str:
    if not is_left_out(url):
        return url
    return _accepted.get(url) or _with_password(url, os.environ.get(VARIABLE, ""))


class _UrlWithPassword(str):
    """Unpickles as a plain string, so a Vocab's pickle names no class of this module."""

    def __deepcopy__(self, memo: object) -> str:
        return str(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.reduce_with_password() if is_for_workers() else (str, (_emptied(str(self)),))

    def reduce_with_password(self) -> tuple[Any, ...]:
        return str, (str(self),)


ForkingPickler.register(_UrlWithPassword, _UrlWithPassword.reduce_with_password)


def for_pickle(url: str) -> str:
    url = completed(url)
    return url if _emptied(url) == url else _UrlWithPassword(url)
