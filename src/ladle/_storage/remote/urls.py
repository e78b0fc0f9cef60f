"""Parses URLs, separating their credentials from the part that is safe to show."""

import re
from pathlib import Path

from ladle._paths import with_slashes

_START = re.compile(r"(?:\w+::)*[a-zA-Z][\w+.-]+://")
# A password may hold "/", "?", "#" and "@", but "host:8080/a@b" has a port and no password.
_PASSWORD = re.compile(r"(?:[^/:@\[?#]*:(?!\d+[/?#])[^@]*@)?")
_LOGIN = re.compile(rf"{_PASSWORD.pattern}(?:[^/]*@)?")
_WEB_QUERY = re.compile(r"[?#].*", re.S)
_QUERY = re.compile(r"\?[\w.%-]+=.*", re.S)  # except in HTTP URLs, "?" is also a wildcard
# The query parameters of S3's, Google's, CloudFront's and Azure's signed URLs.
_SIGNATURE = re.compile(
    r"(x-amz-|x-goog-)[\w-]+|awsaccesskeyid|googleaccessid|key-pair-id|policy|signature|expires"
    r"|token|sig|s[eiprstv]|sip|spr|srt|sk(oid|tid|[estv])",
    re.I,
)
WEB = ("http", "https")


def is_url(text: str) -> bool:
    return "://" in text and _START.match(text) is not None


def without_signature(url: str) -> str:
    """The same for every signing of one URL. Other parameters may select the object."""
    place, _, query = url.partition("?")
    kept = [one for one in query.split("&") if not _SIGNATURE.fullmatch(one.partition("=")[0])]
    return f"{place}?{'&'.join(kept)}".removesuffix("?")


class Url:
    """`text` is the full URL. `name`, which is used for display, omits the login and query."""

    def __init__(self, text: str) -> None:
        scheme, _, rest = text.partition("://")
        if "::" in scheme or re.search(r"::\w+://", rest):
            raise ValueError(
                "ladle.open does not take URLs chained with '::'. Give the store's own URL: ladle "
                "has a cache of its own."
            )
        self.protocol = scheme.lower()
        self.text = f"{self.protocol}://{rest}"
        query_pattern = _WEB_QUERY if self.protocol in WEB else _QUERY
        query = query_pattern.search(_PASSWORD.sub("", rest, count=1))
        self.query = query[0] if query else ""
        rest = rest.removesuffix(self.query)
        login = _LOGIN.match(rest)
        self.login = login[0] if login else ""
        self.place = rest.removeprefix(self.login)
        if "/" not in self.place and re.search("@.*/", self.query):  # the real host comes later
            raise ValueError(
                "This URL seems to have '?' or '#' in its password, so its host is unknown. Write "
                "those as %3F and %23, and any '@' before the host's as %40."
            )
        self.name = f"{self.protocol}://{self.place}"

    def __repr__(self) -> str:
        return self.name


class _UrlPath(type(Path())):  # type: ignore[misc]  # Path itself has no subclasses before 3.12
    """A Path would print s3://bucket as s3:/bucket."""

    def __str__(self) -> str:
        return re.sub(r"^([\w+.-]+:)/", r"\1//", with_slashes(super().__str__()))


def path_of(name: str) -> Path:
    """A file's name as a Path, which still prints as a URL if it is one."""
    return _UrlPath(name) if is_url(name) else Path(name)
