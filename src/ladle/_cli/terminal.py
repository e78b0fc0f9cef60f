"""Prints text that holds names from users' files."""

from collections.abc import Sequence
from typing import TextIO


def echo(text: str = "", file: TextIO | None = None) -> None:
    """Control characters in a name are escaped."""
    print("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text), file=file)


def echo_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        echo("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
