"""Runs the benchmark's parts, and exits with 1 if a target is missed."""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from benchmarks.report import Targets, machine
from ladle._native import KERNEL_NAME

PARTS = ("throughput", "scale", "vision", "labels")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument(
        "--dir",
        type=Path,
        default=Path("/dev/shm"),
        help="where about 8 GB of data goes meanwhile; a tmpfs keeps it warm (%(default)s)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    print(f"{machine()}, Python {sys.version.split()[0]}, {KERNEL_NAME} kernel")
    targets = Targets()
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory(prefix="ladle-bench-", dir=arguments.dir) as root:
            importlib.import_module(f"benchmarks.{part}").run(Path(root), targets)
    return 0 if targets.print() else 1


if __name__ == "__main__":
    sys.exit(main())
