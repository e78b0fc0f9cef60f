"""A progress bar on standard error, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], object]


@contextmanager
def progress(label: str, total: int, unit: str = "B") -> Iterator[Advance]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return

    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # or tqdm starts a thread that outlives the bar

    with Bar(desc=label, total=total, unit=unit, unit_scale=True, leave=False) as bar:
        yield bar.update
