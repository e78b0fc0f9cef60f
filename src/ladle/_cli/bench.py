"""Measure rows a second on your own data, in shuffled epochs."""

import argparse
import itertools
import time

from ladle._cli.target import add_target, positive_integer, target_of
from ladle._cli.terminal import say
from ladle._errors import count_text, size_text
from ladle._loader.loader import Loader
from ladle._native import KERNEL_NAME
from ladle._order.epoch import INDEX
from ladle._storage.tuning import chosen_methods

_KERNELS = {"native": "native (C)", "numpy": "numpy (the slow twin of the C kernel)"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument("--batch-size", type=positive_integer, default=256, help="(%(default)s)")
    parser.add_argument("--workers", type=int, help="threads; one a processor, up to 8")
    parser.add_argument("--seconds", type=float, default=3, help="how long to run (%(default)s)")


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.seconds < float("inf"):
        raise ValueError(f"--seconds must be above 0, not {arguments.seconds}.")
    began = time.perf_counter()
    dataset = target_of(arguments).open()
    opened = time.perf_counter()
    loader = Loader(
        dataset, arguments.batch_size, shuffle=True, world_size=1, workers=arguments.workers
    )
    rows, first_batch, elapsed = 0, 0.0, 0.0
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        rows += len(batch[INDEX])
        elapsed = time.perf_counter() - opened
        first_batch = first_batch or elapsed
        if elapsed > arguments.seconds:
            break
    say(repr(dataset))
    say(f"kernel: {_KERNELS[KERNEL_NAME]}, {count_text(loader._staffing.workers, 'worker')}")
    say(f"copy method: {'; '.join(chosen_methods())}")
    say(f"opened in {opened - began:.3f} s, first batch after {first_batch:.3f} s")
    say(
        f"{rows / elapsed:,.0f} rows/s, {size_text(rows * dataset._row_bytes() / elapsed)}/s, in "
        f"batches of {arguments.batch_size:,} over {rows / len(dataset):,.2f} epochs"
    )
    return 0
