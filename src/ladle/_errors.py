"""DataError, and the wording that error messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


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
