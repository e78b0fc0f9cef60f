"""Runs the benchmark's parts, and exits with 1 if a target is missed."""

import argparse
import importlib
import re
import sys
import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path

from benchmarks.entrants import ENTRANTS
from benchmarks.report import Targets, machine
from benchmarks.workloads import WORKLOAD_NAMES
from ladle._native import KERNEL_NAME

PARTS = (
    "throughput",
    "copying",
    "formats",
    "compressed",
    "format_rivals",
    "scale",
    "million_files",
    "vision",
    "user_code",
    "images",
    "labels",
    "labels_sharded",
    "sequences",
    "packing",
    "sorted_classes",
    "cold",
    "remote",
)


def names_among(known: Collection[str], text: str) -> list[str]:
    """In any letter case, and with or without hyphens and spaces."""
    by_letters = {re.sub(r"\W", "", name).lower(): name for name in known}
    try:
        return [by_letters[re.sub(r"\W", "", name).lower()] for name in text.split(",")]
    except KeyError as error:
        raise argparse.ArgumentTypeError(f"{error} is not one of {', '.join(known)}") from None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument(
        "--dir",
        type=Path,
        default=Path("/dev/shm"),
        help="where up to 12 GB of data goes meanwhile; a tmpfs keeps it warm (%(default)s)",
    )
    parser.add_argument(
        "--disk",
        type=Path,
        default=Path("build"),
        help="a real disk, for the data of the parts cold and million_files (%(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/benchmarks"),
        help="where the throughput and format_rivals parts save their results (%(default)s)",
    )
    group = parser.add_argument_group("for the throughput part")
    for name, known in {"workloads": WORKLOAD_NAMES, "entrants": ENTRANTS}.items():
        group.add_argument(
            f"--{name}",
            type=partial(names_among, known),
            default=tuple(known),
            metavar="A,B",
            help=f"only these of {', '.join(known)}",
        )
    arguments = parser.parse_args()
    options = {"throughput": ("workloads", "entrants", "out"), "format_rivals": ("out",)}
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    print(f"{machine()}, Python {sys.version.split()[0]}, {KERNEL_NAME} kernel")
    targets = Targets()
    for part in arguments.parts or PARTS:
        parent = (arguments.disk if part in ("cold", "million_files") else arguments.dir).resolve()
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="ladle-bench-", dir=parent) as root:
            run = importlib.import_module(f"benchmarks.{part}").run
            run(Path(root), targets, **{one: vars(arguments)[one] for one in options.get(part, ())})
    return 0 if targets.print() else 1


if __name__ == "__main__":
    sys.exit(main())
