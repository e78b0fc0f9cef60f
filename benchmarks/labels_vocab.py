"""Vocab's memory and look-up rate, beside a Python dict and a plain Redis hash."""

import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import ladle
from benchmarks.effort import choose, sized
from benchmarks.processes import in_fresh_process
from benchmarks.report import Targets, table
from benchmarks.usage import private_bytes
from tests.redis_server import redis_process

LABELS = sized(choose(10**6, 10**7))
LOOK_UPS = sized(choose(300, 1000))  # batches
BATCH = 1024
# Hash tables double just after 1,048,576 labels, so both sides of that are measured.
REDIS_SIZES = choose([600_000], [600_000, 10**6, 1_100_000, 3 * 10**6, 6 * 10**6, 10**7])
PLAIN_HASH = "uuid_to_index"

LookUp = Callable[[list[str]], object]


def uuids(ids: np.ndarray) -> list[str]:
    """A random-looking UUID for each id, as new strings, the way that a data file gives them."""
    words = np.stack([2 * ids, 2 * ids + 1], axis=1).astype(np.uint64) + np.uint64(1)
    for _ in range(3):
        words *= np.uint64(0x9E3779B97F4A7C15)
        words ^= words >> np.uint64(29)
    digits = words.tobytes().hex(" ", 16).split()
    return [f"{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:]}" for h in digits]


def _id_batches(start: int, stop: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(first, min(first + size, stop)) for first in range(start, stop, size))


def _grow(vocab: ladle.Vocab, labels: int) -> None:
    for ids in _id_batches(len(vocab), labels, 2**17):
        np.testing.assert_array_equal(vocab.add(uuids(ids)), ids)


def look_up_rates(
    look_ups: dict[str, LookUp], labels: int, rounds: int, keys_of: Callable = uuids
) -> dict[str, float]:
    """Median keys per second. The look-ups alternate, on fresh random keys, and are checked."""
    random = np.random.default_rng(0)
    seconds: dict[str, list[float]] = {name: [] for name in look_ups}
    for _ in range(rounds):
        for name, look_up in look_ups.items():
            ids = random.integers(labels, size=BATCH)
            keys = keys_of(ids)
            began = time.perf_counter()
            found = look_up(keys)
            seconds[name].append(time.perf_counter() - began)
            np.testing.assert_array_equal(np.asarray(found).astype(np.int64), ids)
    return {name: BATCH / statistics.median(times) for name, times in seconds.items()}


def _open_and_use(path: Path) -> tuple[float, float]:
    """Seconds to open and to look up one key, and the whole process's megabytes after use."""
    first = uuids(np.arange(1))
    began = time.perf_counter()
    vocab = ladle.Vocab(path)
    vocab.encode(first)
    seconds = time.perf_counter() - began
    look_up_rates({"Vocab": vocab.encode}, LABELS, LOOK_UPS)
    ids = np.random.default_rng(1).integers(LABELS, size=BATCH)
    if vocab.decode(ids) != uuids(ids):
        raise AssertionError("decode gave other keys")
    return seconds, private_bytes(os.getpid()) / 1e6


def _beside_a_dict(path: Path) -> tuple[dict[str, dict[str, float]], float]:
    held: dict[str, int] = {}
    for ids in _id_batches(0, LABELS, 2**17):
        held.update(zip(uuids(ids), ids.tolist(), strict=True))
    look_ups = {
        "Vocab": ladle.Vocab(path).encode,
        "dict": lambda keys: [held[key] for key in keys],
    }
    megabytes = private_bytes(os.getpid()) / 1e6
    # A dict's best case is the very objects that it holds: hashed already, and equal by identity.
    own = np.array(list(held), object)
    cases = {"new strings": uuids, "the dict's own strings": lambda ids: own[ids].tolist()}
    return {
        case: look_up_rates(look_ups, LABELS, LOOK_UPS, keys) for case, keys in cases.items()
    }, megabytes


def embedded(root: Path, targets: Targets) -> None:
    path = root / "labels.db"
    began = time.perf_counter()
    _grow(ladle.Vocab(path), LABELS)
    adding = LABELS / (time.perf_counter() - began)
    seconds, megabytes = in_fresh_process(_open_and_use, path)
    rates, dict_megabytes = in_fresh_process(_beside_a_dict, path)
    on_disk = sum(file.stat().st_size for file in root.glob("labels.db*")) / 1e6
    rows = [
        [f"look-ups/s, {case}", *(f"{rate:,.0f}" for rate in pair.values())]
        for case, pair in rates.items()
    ]
    rows.append(["private MB", f"{megabytes:,.0f}", f"{dict_megabytes:,.0f}"])
    title = f"{LABELS:,} UUIDs in {on_disk:,.0f} MB of files, added at {adding:,.0f}/s"
    table(title, ["", "Vocab", "dict"], rows)
    targets.under(f"embedded vocabulary: private memory, {LABELS:,} labels", megabytes, 100, " MB")
    targets.under("embedded vocabulary: open, and a first look-up", seconds, 0.1, " s")
    for case, pair in rates.items():
        what = f"embedded vocabulary: rate against a dict, {case}"
        targets.at_least(what, pair["Vocab"] / pair["dict"], 0.5)


def on_redis(targets: Targets) -> None:
    import redis

    rows, sizes, speeds = [], [], []
    # Default settings but for snapshots, whose background process would compete for the cores.
    with (
        redis_process("--save", "") as server,
        redis_process("--save", "") as other,
        redis.Redis.from_url(server.url) as client,
        redis.Redis.from_url(other.url) as plain,
    ):
        empty = [one.info("memory")["used_memory"] for one in (client, plain)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Redis at .* can lose")
            vocab = ladle.Vocab(server.url)
        look_ups = {"Vocab": vocab.encode, "HMGET": lambda keys: plain.hmget(PLAIN_HASH, keys)}
        for labels in map(sized, REDIS_SIZES):
            for ids in _id_batches(len(vocab), labels, 10_000):
                plain.hset(PLAIN_HASH, mapping=dict(zip(uuids(ids), ids.tolist(), strict=True)))
            _grow(vocab, labels)
            ours, theirs = (
                (one.info("memory")["used_memory"] - before) / labels
                for one, before in zip((client, plain), empty, strict=True)
            )
            rates = look_up_rates(look_ups, labels, sized(200))
            sizes.append(ours)
            speeds.append(rates["Vocab"] / rates["HMGET"])
            figures = [f"{rate:,.0f}" for rate in rates.values()]
            rows.append([f"{labels:,}", f"{ours:.1f}", f"{theirs:.1f}", *figures])
    header = ["labels", "Vocab, bytes", "plain hash, bytes", "Vocab, look-ups/s", "HMGET"]
    table("UUIDs in Redis: bytes per label (a plain hash cannot decode)", header, rows)
    targets.under("Redis vocabulary: a UUID, both ways, worst size", max(sizes), 55, " bytes")
    what = "Redis vocabulary: rate over HMGET's, worst size"
    targets.at_least(what, min(speeds), 0.5)


def run(root: Path, targets: Targets) -> None:
    embedded(root, targets)
    on_redis(targets)
