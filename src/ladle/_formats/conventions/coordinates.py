"""What xarray's dimensions tell: which variables are fields, and where their values lie."""

import functools
from collections.abc import Mapping

import numpy as np

from ladle._arrays import Array
from ladle._errors import DataError, argument, count_text, fields_text, list_text
from ladle._formats.conventions.time_gaps import history_of_times
from ladle._formats.conventions.tree import Tree, inside, parent_of, texts
from ladle._formats.conventions.values import dtype_of, read_array, shape_of
from ladle._formats.format import Unsupported
from ladle._formats.layouts import Layout, MappedLayout, Member
from ladle._grids import LEVELS, LONGITUDES, Grid, Times
from ladle._history import History
from ladle._promotion import BadValue

_Layouts = Mapping[str, Layout | None]
_SPACE = (*LEVELS, *LONGITUDES, "lat", "latitude", "x", "y")
_MAX_PLACES, _MAX_TIMES = 2**17, 2**24  # that are read on opening
_LAST_TIMES = 16  # that give the usual step


def choose_rows(tree: Tree) -> None:
    """Serves the variables along the dimension that the data begins with.

    Lengths cannot tell, since there may be as many latitudes as times.
    """
    variables = {
        name: dimensions
        for name, dimensions in tree.dimensions.items()
        if dimensions and tree.serves(name) and name in tree.members
    }
    coordinates = _coordinates(tree)
    data = [name for name in variables if name not in coordinates] or list(variables)
    firsts = list(dict.fromkeys(variables[name][0] for name in data))
    if not firsts:
        return
    _refuse_one_time(tree, firsts, data)
    rows, *others = [one for one in firsts if _is_time(tree, one)] or firsts
    static = [name for name in data if variables[name][0] != rows]
    if others or any(rows in variables[name] for name in static):
        raise _unclear(tree, variables, firsts)
    for name, dimensions in variables.items():
        if name in static:
            tree.members[name] = Unsupported(
                f"{tree.place(name)} does not vary with {rows!r}, as the rows do. Open it on its "
                f"own, with {fields_text([name])}."
            )
        elif dimensions[0] != rows:
            tree.only_by_name.add(name)


def _refuse_one_time(tree: Tree, firsts: list[str], data: list[str]) -> None:
    """A map at a single time would give its latitudes as rows."""
    has_one_time = any(not one and _is_time(tree, name) for name, one in tree.dimensions.items())
    is_map = any(len(tree.dimensions[name]) > 1 for name in data)
    if has_one_time and is_map and all(first.lower() in _SPACE for first in firsts):
        raise DataError(
            f"{tree.path} holds a single time, so its rows would run along {firsts[0]!r}. For a "
            f"row per file, pass {argument('row_per_file', True)}. For those rows, name the "
            f"variables with {argument('fields')}."
        )


def add_meanings(tree: Tree, stored: _Layouts) -> None:
    """Gives each variable its grid, and the gaps in its times. `stored` is from before decoding."""
    places = functools.cache(functools.partial(_places, tree))
    times = functools.cache(functools.partial(_times, tree, stored))
    is_one_row = tree.options.row_per_file
    for name, dimensions in tree.dimensions.items():
        member = tree.members.get(name)
        if not (isinstance(member, Member) and dimensions and tree.is_wanted(name)):
            continue
        rows = _coordinate_of(tree, name, dimensions[0])
        if is_one_row and rows == name:
            continue
        within = dimensions if is_one_row else dimensions[1:]
        found = {one: places(_coordinate_of(tree, name, one)) for one in within}
        coordinates = {one: values for one, values in found.items() if values is not None}
        # Decoding has given all times one unit.
        is_time = tree.shape_of(name) is None or dtype_of(member.layouts[0]).kind in "mM"
        units = None if is_time else str(tree.attributes_of(name).get("units", ""))
        span, history = times(None if is_one_row else rows)
        grid = Grid(dimensions, coordinates, units, is_one_row, span)
        meaning = member.meaning._replace(grid=grid, history=history)
        tree.members[name] = member._replace(meaning=meaning)


def _coordinate_of(tree: Tree, variable: str, dimension: str) -> str | None:
    """It is in the variable's group, or the nearest above that has it."""
    group = variable
    while group:
        group = parent_of(group)
        if tree.dimensions.get(inside(group, dimension), ())[:1] == (dimension,):
            return inside(group, dimension)
    return None


def _is_short_vector(layout: Layout | None, limit: int) -> bool:
    shape = None if layout is None else shape_of(layout)
    return shape is not None and len(shape) == 1 and shape[0] <= limit


def _places(tree: Tree, name: str | None) -> Array | None:
    """Numbers or labels. None for times, which files differ in, or if they cannot be read."""
    if name is None or _is_time(tree, name):
        return None
    if not _is_short_vector(tree.layout_of(name), _MAX_PLACES):
        return None
    try:
        values = tree.read(name)
    except (DataError, BadValue):
        return None
    if values.dtype.kind in "OSUT" and name.lower() not in LONGITUDES:
        return np.array(texts(values), str)
    return values.copy() if values.dtype.kind in "iuf" else None


def _times(tree: Tree, stored: _Layouts, name: str | None) -> tuple[Times | None, History | None]:
    """Their span, and their gaps. The stored numbers show the gaps in any calendar."""
    if name is None or not _is_time(tree, name):
        return None, None
    layout, decoded = stored[name], tree.layout_of(name)
    if layout is None or not _is_short_vector(layout, _MAX_TIMES):
        return None, None
    try:
        numbers = read_array(tree.file, name, layout)
        ends = np.concatenate([numbers[:1], numbers[-_LAST_TIMES:]])
        ends = decoded.function(ends) if isinstance(decoded, MappedLayout) else ends[:0]
    except (DataError, BadValue):
        return None, None
    history = history_of_times(numbers) if numbers.dtype.kind in "iuf" else None
    if not len(ends) or ends.dtype.kind != "M":
        return None, history
    steps = np.sort(np.diff(ends[1:]))
    step = steps[len(steps) // 2] if len(steps) else np.timedelta64(0, "ns")
    return Times(ends[0], ends[-1], step), history


def _coordinates(tree: Tree) -> set[str]:
    found = {name for name, one in tree.dimensions.items() if one == (name.rpartition("/")[2],)}
    owners = [(parent_of(name), name) for name in tree.dimensions]
    for group, name in owners + [(group, group) for group in tree.groups]:
        for key in ("coordinates", "bounds", "climatology"):
            listed = str(tree.attributes_of(name).get(key, "")).split()
            found.update(inside(group, one) for one in listed)
    return found


def _is_time(tree: Tree, dimension: str) -> bool:
    units = str(tree.attributes_of(dimension).get("units"))
    return dimension.lower() == "time" or " since " in units


def _unclear(tree: Tree, variables: dict[str, tuple[str, ...]], firsts: list[str]) -> DataError:
    lines = []
    for first in firsts:
        names = [name for name, one in variables.items() if one[0] == first and tree.shape_of(name)]
        if names:
            rows = count_text(tree.required(names[0]).rows, "row")
            lines.append(f"\n  {fields_text(names)} for {rows} along {first!r}")
    return DataError(
        f"{tree.path} has variables along different dimensions, which cannot be fields of the same "
        f"rows. Open one group at a time:{list_text(lines, 12)}"
    )
