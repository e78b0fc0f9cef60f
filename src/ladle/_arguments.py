"""Checks on the arguments that users pass."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ladle._arrays import Array, DType
from ladle._dtypes import kind_of

_MAX_SIDE = 2**24


def checked_int(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    return number


def checked_seed(value: Any) -> int:
    seed = checked_int("seed", value)
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed must fit in 64 bits, and {seed} does not.")
    return seed


def unknown_id(value: Any) -> int | None:
    """Check an `unknown=` argument, which is the id for keys that are not in a vocabulary."""
    if value is None:
        return None
    number = checked_int("unknown", value)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"unknown must fit in int64, and {number} does not.")
    return number


def constant_for(name: str, value: Any, field: str, dtype: DType) -> Array:
    """Convert `value` to a scalar of the field's dtype. Only floats may be rounded."""
    given = np.asarray(value)
    with np.errstate(all="ignore"), contextlib.suppress(TypeError, ValueError, OverflowError):
        if not given.ndim and dtype.hasobject:
            return np.array(given.item(), object)
        if not given.ndim and kind_of(dtype) not in "biufc":
            is_zero = given.dtype.kind in "biufc" and not given
            constant = np.zeros((), dtype) if is_zero else given.astype(dtype)
            if is_zero or dtype.kind not in "SU" or constant == given.astype(dtype.kind):
                return constant
        elif not given.ndim and kind_of(given.dtype) in "biuf":
            constant = given.astype(dtype)
            rounded = kind_of(dtype) in "fc" and np.isfinite(constant) == np.isfinite(given)
            if rounded or constant.item() == given.item():
                return constant
    raise ValueError(f"{name} must be one {dtype} for the field {field!r}, and {value!r} is not.")


def checked_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}.")


def field_names(value: Any) -> tuple[str, ...]:
    names = tuple(value) if np.iterable(value) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"Field names must be strings, not {value!r}.")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"Expected one or more field names without duplicates, not {value!r}.")
    return names


def checked_sides(name: str, value: Any, minimum: int, count: int) -> tuple[int, ...]:
    given = list(value) if np.iterable(value) and not isinstance(value, str) else [value] * count
    if len(given) != count:
        each = "(height, width)" if count == 2 else "one per cropped axis"
        raise ValueError(f"{name} must be one number or {each}, not {value!r}.")
    sides = tuple(checked_int(name, side, minimum) for side in given)
    if max(sides) > _MAX_SIDE:
        raise ValueError(f"{name} must be at most {_MAX_SIDE:,}, not {value!r}.")
    return sides


def height_and_width(name: str, value: Any, minimum: int) -> tuple[int, int]:
    height, width = checked_sides(name, value, minimum, 2)
    return height, width


def wanted_fields(fields: Any) -> dict[str, str] | None:
    """Convert a `fields=` argument to a dict of {new name: name in the data}."""
    if fields is None:
        return None
    if not isinstance(fields, Mapping):
        return {name: name for name in field_names(fields)}
    return {new: field_names([fields[new]])[0] for new in field_names(fields)}
