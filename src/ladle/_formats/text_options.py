"""Checks the values of the text formats' options, and makes them hashable."""

import codecs
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ladle._arguments import checked_int

_TIME_UNITS = ("D", "s", "ms", "us", "ns")
TO_TABS = "Replace each {!r} by a tab, and save the file as .tsv."


def _delimiter(given: Any) -> str:
    given = "\t" if given == r"\t" else given  # as a shell passes it
    if not isinstance(given, str) or len(given) != 1 or not given.isascii() or given in '"\r\n\0':
        advice = f" {TO_TABS.format(given)}" if given in ("::", "||") else ""
        raise ValueError(
            rf"delimiter must be one ASCII character, such as '\t', not {given!r}.{advice}"
        )
    return given


def double_colons(head: bytes) -> int:
    """How many each whole line has, as in MovieLens. 0 if they differ in that."""
    if b"::" not in head:
        return 0
    lines = [line for line in head.splitlines(keepends=True) if line.endswith((b"\r", b"\n"))]
    counts = [line.count(b"::") for line in lines if line.strip()]
    return counts[0] if len(counts) > 1 and len(set(counts)) == 1 else 0


def _names(given: Any) -> tuple[str, ...]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping | set)
    names = tuple(given) if is_list else ()
    if not names or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"names must be a list with a name for each column, not {given!r:.200}.")
    if len(set(names)) < len(names):
        raise ValueError(f"names must differ from each other, and {given!r:.200} do not.")
    return tuple(map(str, names))


def _encoding(given: Any) -> str | None:
    try:
        "".encode(given)
        name = codecs.lookup(given).name
    except (LookupError, TypeError, UnicodeError):
        raise ValueError(f"encoding must be one such as 'cp1252', not {given!r}.") from None
    return None if name in ("utf-8", "utf-8-sig") else name


def _types(given: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"types must be a dict such as {{'zip': 'str'}}, not {given!r:.200}.")
    return tuple(sorted((name, _type_name(name, kind)) for name, kind in given.items()))


def _type_name(column: str, given: Any) -> str:
    try:
        dtype = np.dtype("str" if str(given) == "string" else given)
    except (TypeError, ValueError):
        dtype = np.dtype("V")
    if dtype.kind in "UO":
        return "object"
    if dtype == np.dtype("datetime64"):
        return "datetime64[us]"
    is_time = dtype.name in [f"datetime64[{unit}]" for unit in _TIME_UNITS]
    if given is None or not (is_time or (dtype.kind in "biuf" and dtype.itemsize <= 8)):
        raise ValueError(
            f"types gives {column!r} the type {given!r}. It must be str, bool, a NumPy integer or "
            f"float, or datetime64 in one of the units {list(_TIME_UNITS)}."
        )
    return dtype.name


CHECKS: dict[str, Callable[[Any], Any]] = {
    "delimiter": _delimiter,
    "names": _names,
    "encoding": _encoding,
    "skip_rows": lambda given: checked_int("skip_rows", given, 0),
    "types": _types,
}
