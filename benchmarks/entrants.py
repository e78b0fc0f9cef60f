"""Who is raced, and at which settings. A library is imported only by the process that runs it."""

import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks.rows import READERS

LIMIT = "memcpy"
WORKER_COUNTS = sorted({0, 2, min(len(os.sched_getaffinity(0)), 8)})


def _call(function: str, *arguments: object, **setting: object) -> Any:
    return pkgutil.resolve_name(f"benchmarks.{function}")(*arguments, **setting)


@dataclass(frozen=True)
class Entrant:
    """Its functions, named "module:function", take a workload, its folder and a scratch folder."""

    epochs: str
    convert: str | None = None
    options: tuple[str, ...] = ()  # each is tried at every worker count
    package: str | None = None
    shuffles_globally: bool = field(default=True, kw_only=True)
    needs_reader: bool = field(default=False, kw_only=True)  # each is tried with every option

    @property
    def module(self) -> str:
        return f"benchmarks.{self.epochs.partition(':')[0]}"

    @property
    def conversion(self) -> Callable | None:
        return partial(_call, self.convert) if self.convert else None

    def builds(self, name: str) -> dict[str, Callable]:
        build = partial(_call, self.epochs)
        if not self.options:
            return {name: build}
        inline = partial(build, **dict.fromkeys(self.options, 0))
        builds = {f"{name}/inline": inline} | {
            f"{name}/{count} {option}": partial(inline, **{option: count})
            for option in self.options
            for count in WORKER_COUNTS[1:]
        }
        if not self.needs_reader:
            return builds
        return {
            f"{setting}, {reader}": partial(one, reader=reader)
            for setting, one in builds.items()
            for reader in READERS
        }


def _library(module: str, *options: str, **traits: bool) -> Entrant:
    functions = f"rivals.{module}:epochs", f"rivals.{module}:convert"
    return Entrant(*functions, options, module, **traits)


_EXTRACT = "conversion:extract"
ENTRANTS = {
    "ladle": Entrant("loaders:with_ladle", package="ladle"),
    "usual recipe": Entrant("loaders:usual_recipe", _EXTRACT, ("workers",), "torch"),
    "row loop": Entrant("loaders:row_loop", _EXTRACT, package="numpy"),
    "torchdata": _library("torchdata", "threads", needs_reader=True),
    "Grain": _library("grain", "threads", "processes", needs_reader=True),
    "TensorDict": _library("tensordict", "threads"),
    "mmap-ninja": _library("mmap_ninja", "threads"),
    "HF datasets": _library("datasets", "threads"),
    "LitData": _library("litdata", "workers", shuffles_globally=False),
    LIMIT: Entrant("memcpy:epochs"),
}
# The fastest rival that converts the data, and the loop that a user would write.
DEFAULT_ENTRANTS = ("ladle", "TensorDict", "row loop")
