"""Prints tables, and keeps the score of targets."""

import os
import platform
from pathlib import Path


def machine() -> str:
    """With the family and the model, since a virtual machine's name for it may be vague."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    said = {key.strip(): value.strip() for key, _, value in lines}
    name = platform.machine()
    if "cpu family" in said:
        name = f"{said['model name']} (family {said['cpu family']}, model {said['model']})"
    return f"{len(os.sched_getaffinity(0))} x {name}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]
    lines = []
    for row in (header, rule, *rows):
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n{markdown(header, rows)}", flush=True)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


class Targets:
    def __init__(self) -> None:
        self._rows: list[list[str]] = []

    def at_least(self, what: str, measured: float, target: float, unit: str = "x") -> None:
        self._add(what, measured, f">= {target:,g}{unit}", measured >= target, unit)

    def under(self, what: str, measured: float, target: float, unit: str = "x") -> None:
        self._add(what, measured, f"< {target:,g}{unit}", measured < target, unit)

    def _add(self, what: str, measured: float, target: str, met: bool, unit: str) -> None:
        self._rows.append([what, figure(measured) + unit, target, "met" if met else "MISSED"])

    def print(self) -> bool:
        """Returns whether all were met."""
        if self._rows:
            table("Targets", ["", "measured", "target", ""], self._rows)
        return all(row[-1] == "met" for row in self._rows)
