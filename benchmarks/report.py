"""Prints tables, and keeps the score of targets."""

import platform
from pathlib import Path


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{len(models)} x {models[0]}" if models else platform.machine()


def table(title: str, header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}")
    for row in (header, ["-" * width for width in widths], *rows):
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        print(f"| {' | '.join(cells)} |", flush=True)


class Targets:
    def __init__(self) -> None:
        self._rows: list[list[str]] = []

    def at_least(self, what: str, measured: float, target: float, unit: str = "x") -> None:
        self._add(what, measured, f">= {target:,g}{unit}", measured >= target, unit)

    def under(self, what: str, measured: float, target: float, unit: str = "x") -> None:
        self._add(what, measured, f"< {target:,g}{unit}", measured < target, unit)

    def _add(self, what: str, measured: float, target: str, met: bool, unit: str) -> None:
        figure = f"{measured:,.0f}" if measured >= 1000 else f"{measured:.3g}"
        self._rows.append([what, figure + unit, target, "met" if met else "MISSED"])

    def print(self) -> bool:
        """Returns whether all were met."""
        table("Targets", ["", "measured", "target", ""], self._rows)
        return all(row[-1] == "met" for row in self._rows)
