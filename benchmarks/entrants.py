"""Who is raced, and at which settings. A library is imported only by the process that runs it."""

import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

LIMIT = "memcpy"
WORKER_COUNTS = sorted({0, 2, min(len(os.sched_getaffinity(0)), 8)})


def _call(function: str, *arguments: object, **setting: int) -> Any:
    return pkgutil.resolve_name(f"benchmarks.{function}")(*arguments, **setting)


@dataclass(frozen=True)
class Entrant:
    """Its functions, named "module:function", take a workload, its folder and a scratch folder."""

    epochs: str
    convert: str | None = None
    options: tuple[str, ...] = ()  # each is tried at every worker count
    package: str | None = None
    shuffles_globally: bool = field(default=True, kw_only=True)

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
        return {f"{name}/inline": inline} | {
            f"{name}/{count} {option}": partial(inline, **{option: count})
            for option in self.options
            for count in WORKER_COUNTS[1:]
        }


def _library(module: str, *options: str, shuffles_globally: bool = True) -> Entrant:
    functions = f"rivals.{module}:epochs", f"rivals.{module}:convert"
    return Entrant(*functions, options, module, shuffles_globally=shuffles_globally)


_EXTRACT = "conversion:extract"
ENTRANTS = {
    "ladle": Entrant("loaders:with_ladle", package="ladle"),
    "usual recipe": Entrant("loaders:usual_recipe", _EXTRACT, ("workers",), "torch"),
    "row loop": Entrant("loaders:row_loop", _EXTRACT, package="numpy"),
    "torchdata": _library("torchdata", "threads"),
    "Grain": _library("grain", "threads", "processes"),
    "TensorDict": _library("tensordict", "threads"),
    "mmap-ninja": _library("mmap_ninja", "threads"),
    "HF datasets": _library("datasets", "threads"),
    "LitData": _library("litdata", "workers", shuffles_globally=False),
    LIMIT: Entrant("memcpy:epochs"),
}
