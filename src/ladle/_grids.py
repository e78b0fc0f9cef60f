"""Where a variable's values lie, and in what units, which shards of one field must agree on."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ladle._arrays import Array
from ladle._errors import DataError, list_text

LEVELS = ("level", "lev", "plev", "pressure_level", "model_level", "isobaricinhpa", "hybrid")
LONGITUDES = ("lon", "longitude")


class Times(NamedTuple):
    """Those of one file's rows."""

    first: np.datetime64
    last: np.datetime64
    step: np.timedelta64  # the usual one, or 0 for a single row

    @property
    def is_ascending(self) -> bool:
        """False if a time is missing, too."""
        return bool(self.first <= self.last and self.step >= np.timedelta64(0, "ns"))


class Grid(NamedTuple):
    dimensions: tuple[str, ...]
    coordinates: dict[str, Array]  # of the dimensions within a row that have any
    units: str | None
    is_one_row: bool  # so the coordinates are its own, and can be served beside it
    times: Times | None  # if its rows are times


class GridCheck:
    """Compares each shard with the first.

    The same places in another order are an error. Other places may be meant, as for tiles of a
    map, and other units may only be spelled otherwise, so those are warned of.
    """

    def __init__(self, field: str) -> None:
        self._field = field
        self.grid: Grid | None = None
        self._first: object = None
        self._doubt = ""

    def add(self, shard: object, theirs: Grid) -> None:
        if self.grid is None:
            self.grid, self._first = theirs, shard
            return
        ours = self.grid
        is_transposed = sorted(ours.dimensions) == sorted(theirs.dimensions)
        if is_transposed and ours.dimensions != theirs.dimensions:
            raise DataError(
                f"{shard} has {self._field!r} along {theirs.dimensions}, but {self._first} has it "
                f"along {ours.dimensions}. Write it again after xarray's transpose."
            )
        for name, values in theirs.coordinates.items():
            if name in ours.coordinates and not _are_same(ours.coordinates[name], values):
                self._add_other_coordinates(shard, name, ours.coordinates[name], theirs)
        if ours.units and theirs.units and _plain(ours.units) != _plain(theirs.units):
            self._doubt = self._doubt or (
                f"{shard} has {self._field!r} in {theirs.units!r}, but {self._first} has it in "
                f"{ours.units!r}. ladle converts no units: if these differ, write it again."
            )

    def _add_other_coordinates(self, shard: object, name: str, ours: Array, grid: Grid) -> None:
        theirs = grid.coordinates[name]
        is_reordered = _are_same(_sorted_places(name, ours), _sorted_places(name, theirs))
        is_shifted = name.lower() in LONGITUDES and _are_same(ours % 360, theirs % 360)
        if is_shifted or (grid.is_one_row and not is_reordered):
            return
        found = f"{shard} has {name!r} at {_text(theirs)}, but {self._first} has {_text(ours)}"
        if is_reordered or name.lower() in LEVELS or theirs.dtype.kind == "U":
            raise DataError(
                f"{found}, so their rows do not line up. Write them with the same coordinates in "
                "one order, as xarray's sel does."
            )
        self._doubt = self._doubt or (
            f"{found}. Rows are served as they are stored: unless the files are meant to cover "
            "different places or times, write them on one grid."
        )

    def warn_of_doubt(self) -> None:
        if self._doubt:
            warnings.warn(self._doubt, stacklevel=2)


def warn_of_other_times(grids: Mapping[str, Grid | None]) -> None:
    """For fields side by side. It may be meant, if one is what the other should predict."""
    names = {one.times.first: name for name, one in grids.items() if one and one.times}
    if len(names) > 1:
        (ours, first), (theirs, other), *_ = names.items()
        warnings.warn(
            f"Field {first!r} begins at {ours}, but {other!r} at {theirs}, and rows pair by "
            "position. Open each on its own, select the rows that belong together, and put those "
            "datasets in the dict.",
            stacklevel=2,
        )


def _are_same(one: Array, other: Array) -> bool:
    """One file may have rounded them to float32. Integers, such as ids, must be equal."""
    if one.shape != other.shape:
        return False
    kinds = {one.dtype.kind, other.dtype.kind}
    if "f" in kinds and kinds <= set("iuf"):
        return bool(np.allclose(one, other, rtol=0, atol=_rounding(one, other), equal_nan=True))
    return bool(np.array_equal(one, other))


def _rounding(one: Array, other: Array) -> float:
    """How far the same places may differ."""
    places = np.unique(one[np.isfinite(one)].astype(np.float64))
    of_float32 = 1e-6 * float(np.abs(places).max(initial=0))
    if any(values.dtype.kind == "f" and values.itemsize < 8 for values in (one, other)):
        return of_float32
    with np.errstate(over="ignore"):
        if (one.astype(np.float32) == other).all() or (other.astype(np.float32) == one).all():
            return of_float32  # rounded, and then widened again
    # Far from the origin, as in UTM, that would be metres.
    return min(of_float32, 1e-3 * float(np.diff(places).min(initial=np.inf)))


def _sorted_places(name: str, values: Array) -> Array:
    return np.sort(values % 360 if name.lower() in LONGITUDES else values)


def _plain(units: str) -> str:
    """ECMWF writes "m s**-1" for "m s-1"."""
    return "".join(one for one in units if one not in "*^ ")


def _text(values: Array) -> str:
    return f"[{list_text(map(str, values), 6)}]"
