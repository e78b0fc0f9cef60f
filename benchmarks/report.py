"""Prints tables, and collects figures beside their targets."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path


def _cpu_info() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def machine() -> str:
    """With the family and the model, since a virtual machine's name for it may be vague."""
    said, name = _cpu_info(), platform.machine()
    if "cpu family" in said:
        name = f"{said['model name']} (family {said['cpu family']}, model {said['model']})"
    return f"{len(os.sched_getaffinity(0))} x {name}"


def processor() -> str:
    """What ratios depend on: the design and the number of cores, but not the clock rate."""
    said, name = _cpu_info(), platform.machine()
    if "cpu family" in said:
        name = f"{said['vendor_id']} family {said['cpu family']} model {said['model']}"
    elif "CPU part" in said:
        name = f"ARM implementer {said['CPU implementer']} part {said['CPU part']}"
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


@dataclass(frozen=True, kw_only=True)
class Figure:
    what: str
    value: float
    unit: str
    target: float | None
    higher_is_better: bool

    @property
    def is_ratio(self) -> bool:
        """Only these are recorded. Seconds and rates follow the machine's load."""
        return self.unit == "x"

    def cells(self) -> list[str]:
        measured = [self.what, figure(self.value) + self.unit]
        if self.target is None:
            return [*measured, "", ""]
        is_met = self.value >= self.target if self.higher_is_better else self.value < self.target
        target = f"{'>=' if self.higher_is_better else '<'} {self.target:,g}{self.unit}"
        return [*measured, target, "met" if is_met else "missed"]


class Targets:
    """A target is an aim. Missing it is reported, and fails nothing."""

    def __init__(self) -> None:
        self.figures: list[Figure] = []

    def ratio(self, what: str, measured: float) -> None:
        """A ratio of rates that is only held to its record."""
        self._add(what, measured, None, "x", higher_is_better=True)

    def at_least(self, what: str, measured: float, target: float, unit: str = "x") -> None:
        self._add(what, measured, target, unit, higher_is_better=True)

    def under(self, what: str, measured: float, target: float, unit: str = "x") -> None:
        self._add(what, measured, target, unit, higher_is_better=False)

    def _add(
        self, what: str, measured: float, target: float | None, unit: str, *, higher_is_better: bool
    ) -> None:
        self.figures.append(
            Figure(
                what=what,
                value=float(measured),
                unit=unit,
                target=target,
                higher_is_better=higher_is_better,
            )
        )
