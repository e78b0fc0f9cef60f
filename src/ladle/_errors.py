"""The one exception of ladle's own, and the wording that its messages share."""

from collections.abc import Iterable


class DataError(Exception):
    """Something is wrong with the data. The message names the file, the cause and the fix."""

    __module__ = "ladle"


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} PB"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def list_text(items: Iterable[str], most: int = 8) -> str:
    listed = list(items)
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more
