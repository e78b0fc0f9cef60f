"""DataError, and the wording that error messages share."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_names_flags = False  # not a context variable, since files are also opened on other threads


class DataError(Exception):
    """Something is wrong with the data. The message names the file, the cause and the fix.

    >>> ladle.open({"x": np.ones(3), "y": np.ones(4)})
    Traceback (most recent call last):
    ladle.DataError: Field 'x' has 3 rows ...
    """

    __module__ = "ladle"


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} PB"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def list_text(items: Iterable[str], limit: int = 8) -> str:
    listed = list(items)
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


@contextmanager
def naming_flags() -> Iterator[None]:
    """Messages in this context name the command line's flags instead of Python's arguments."""
    global _names_flags
    before, _names_flags = _names_flags, True
    try:
        yield
    finally:
        _names_flags = before


def argument(name: str, value: object = None) -> str:
    """An argument of ladle.open, as the user would write it."""
    if not _names_flags:
        return f"{name}={'' if value is None else repr(value)}"
    flag = f"--{name.replace('_', '-')}"
    if value is None or value is True:
        return flag
    return f"{flag} {shlex.quote(','.join(value) if isinstance(value, list) else str(value))}"


def source_text(source: str | dict[str, str]) -> str:
    """How the user would open this source."""
    if not _names_flags:
        return f"ladle.open({source!r})"
    return shlex.join([source] if isinstance(source, str) else map("=".join, source.items()))


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the imports of an extra, so that a missing one says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}, which is not installed. Install ladle[{extra}]: in "
            f'its checkout, run pip install ".[{extra}]".',
            name=error.name,
        ) from None
