"""Functions that take a single batch."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ladle._arguments import checked_int
from ladle._arrays import Batch
from ladle._fields import length_name
from ladle._order.epoch import SEED
from ladle._order.schedule import share

_rng_calls = 0


def rng_calls() -> int:
    """How often `rng` has been called in this process, which shows that a transform is random."""
    return _rng_calls


def rng(batch: Mapping[str, Any], stream: int = 0) -> "np.random.Generator":
    """Return a random generator that is seeded from the batch: reproducible, and new each epoch.

    Give each random transform its own `stream`, so that they draw different numbers.

    >>> batch = ladle.Loader(ladle.open(np.arange(6)), 2)[0]
    >>> ladle.rng(batch).random() == ladle.rng(batch).random()
    True
    """
    global _rng_calls
    _rng_calls += 1
    if SEED not in batch:
        raise ValueError(f"ladle.rng needs a batch from a Loader, with its {SEED!r} key.")
    seeds = batch[SEED]
    seeds = np.asarray(seeds if isinstance(seeds, np.ndarray) else seeds.tolist(), "<i8")
    digest = hashlib.blake2b(seeds.tobytes(), digest_size=16).digest()
    entropy = int.from_bytes(digest, "little")
    sequence = np.random.SeedSequence(entropy, spawn_key=[checked_int("stream", stream, 0)])
    return np.random.Generator(np.random.PCG64(sequence))


def split_batch(batch: Mapping[str, Any], n: int) -> list[Batch]:
    """Split a batch into `n` views of consecutive rows, like np.array_split. Some may be empty.

    `_weight` is unchanged, so the pieces' weighted losses add up to the batch's.

    >>> ladle.split_batch({"x": np.arange(3)}, 2)
    [{'x': array([0, 1])}, {'x': array([2])}]
    """
    n, rows = checked_int("n", n, 1), count_rows(batch)
    return [
        {name: values[first : first + count] for name, values in batch.items()}
        for first, count in (share(rows, n, part) for part in range(n))
    ]


def as_rows(batch: Batch, ragged: Iterable[str] = ()) -> list[Batch]:
    """The `ragged` fields lose their padding."""
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    for name in (name for name in ragged if name in batch and length_name(name) in batch):
        for row in rows:
            row[name] = row[name][: row[length_name(name)]]
    return rows


def rows_of(values: Any) -> int | None:
    """The number of rows, or None for a value that has no rows, such as a scalar."""
    if type(values) is np.ndarray:
        return len(values) if values.ndim else None
    if isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", None) == 0:
        return None
    return len(values) if hasattr(values, "__len__") else None


def count_rows(batch: Mapping[str, Any]) -> int:
    if not isinstance(batch, Mapping):
        raise TypeError(f"A batch is a dict of arrays, not a {type(batch).__name__}.")
    lengths = {name: rows_of(values) for name, values in batch.items()}
    rows = next(iter(lengths.values()), None)
    if rows is None or any(length != rows for length in lengths.values()):
        raise ValueError(f"Every value in a batch needs the same number of rows, not {lengths}.")
    return rows
