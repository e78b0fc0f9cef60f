"""Loader state as JSON primitives. A stored format: see docs/formats.md."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ladle._order.schedule import Position

_VERSION = 1


class Fingerprint(NamedTuple):
    """All that the order depends on, but for the epoch."""

    length: int
    seed: int
    shuffle: bool


def encode(fingerprint: Fingerprint, epoch: int, position: Position) -> dict[str, Any]:
    return {"version": _VERSION, "epoch": epoch, **position._asdict(), **fingerprint._asdict()}


def decode(state: Any, fingerprint: Fingerprint) -> tuple[int, Position]:
    if not isinstance(state, Mapping):
        raise TypeError(f"A loader's state is a dict, not a {type(state).__name__}.")
    if "version" in state and state["version"] != _VERSION:
        raise ValueError(
            f"This state has format version {state['version']!r}, and this ladle reads version "
            f"{_VERSION}. Upgrade ladle."
        )
    if missing := [key for key in encode(fingerprint, 0, Position()) if key not in state]:
        raise ValueError(f"This is not a state from Loader.state_dict(): it lacks {missing}.")
    for name, ours in fingerprint._asdict().items():
        if state[name] != ours:
            raise ValueError(
                f"This state was saved with {name} {state[name]!r}, but this loader has {name} "
                f"{ours!r}, so resuming would repeat some rows and skip others. Use the same "
                f"{'data' if name == 'length' else name}, or start a new epoch with set_epoch."
            )
    epoch, rows, window_rows = numbers = state["epoch"], state["rows"], state["window_rows"]
    if any(type(number) is not int or number < 0 for number in numbers) or not (
        window_rows <= rows <= fingerprint.length
    ):
        raise ValueError(
            f"This state is damaged: epoch {epoch!r}, rows {rows!r} and window_rows "
            f"{window_rows!r} are no place in {fingerprint.length:,} rows."
        )
    return epoch, Position(rows, window_rows)
