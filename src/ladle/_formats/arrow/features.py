"""What a schema says of its columns' meaning: by their types, and by Hugging Face's features."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ladle._errors import DataError
from ladle._formats.arrow.kinds import is_list, is_records, storage_of
from ladle._formats.format import PARSE_ERRORS, Members, Unsupported

_ARRAYS = ("Array2D", "Array3D", "Array4D", "Array5D")  # which are stored as lists of lists
_LISTS = ("List", "LargeList", "Sequence")


def with_meanings(file: str, members: Members, schema: Any) -> Members:
    whole = pa.struct(list(schema))
    found: list[tuple[str, dict[str, Any]]] = list(_by_feature("", _features(schema), whole))
    found += [(path, {"decoding": text}) for path, text in _decodings("", whole)]
    for path, changes in found:
        member = members.get(name := path.removeprefix("/"))
        if member is not None and not isinstance(member, DataError):
            members[name] = member._replace(meaning=member.meaning._replace(**changes))
    for path in _periods("", whole):
        if (name := path.removeprefix("/")) in members:
            members[name] = Unsupported(
                f"{file}, member {name!r}, has pandas periods, which ladle cannot serve. Convert "
                "them with to_timestamp(), or to their ordinals with astype('int64')."
            )
    return members


def _periods(path: str, kind: Any) -> Iterator[str]:
    """Their type has a name of its own only once pandas has registered it."""
    kind = storage_of(kind)
    for child in map(kind.field, range(kind.num_fields)):
        inner = f"{path}/{child.name}" if pa.types.is_struct(kind) else path
        stored = (child.metadata or {}).get(b"ARROW:extension:name")
        if (
            stored == b"pandas.period"
            or getattr(child.type, "extension_name", "") == "pandas.period"
        ):
            yield inner
        elif storage_of(child.type).num_fields:
            yield from _periods(inner, child.type)


def _decodings(path: str, kind: Any) -> Iterator[tuple[str, str]]:
    kind = storage_of(kind)
    if is_records(kind):
        yield path, "a list of structs as Python lists of dicts"
    if pa.types.is_struct(kind):
        for child in kind:
            yield from _decodings(f"{path}/{child.name}", child.type)
    elif is_list(kind) or pa.types.is_dictionary(kind):
        yield from _decodings(path, kind.value_type)
    elif pa.types.is_decimal(kind):
        yield path, f"decimal({kind.precision}, {kind.scale}) as float64"
    elif pa.types.is_timestamp(kind) and kind.tz:
        yield path, f"times in {kind.tz} as UTC"


def _features(schema: Any) -> Any:
    stored = (schema.metadata or {}).get(b"huggingface", b"")
    try:
        return json.loads(stored)["info"]["features"] if stored else None
    except PARSE_ERRORS:  # the values are whole without it
        return None


def _by_feature(path: str, feature: Any, kind: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """As in datasets, a feature is ignored if its column has since been given another type."""
    if isinstance(feature, dict) and feature.get("_type") in _ARRAYS:
        shape = feature.get("shape")
        yield path, {"is_tensor": isinstance(shape, list) and None not in shape}
    # A list adds nothing to a field's name. Before version 4, a list of dicts could be stored as a
    # struct of lists, so the lists of the two trees need not be at the same levels.
    while is_list(kind):
        kind = kind.value_type
    while isinstance(feature, list | dict) and (inner := _listed(feature)) is not None:
        feature = inner
    if not isinstance(feature, dict):
        return
    if pa.types.is_struct(kind):
        for child in kind:
            yield from _by_feature(f"{path}/{child.name}", feature.get(child.name), child.type)
        return
    names = feature.get("names") if feature.get("_type") == "ClassLabel" else None
    if names and isinstance(names, list) and pa.types.is_integer(kind):
        yield path, {"classes": list(map(str, names))}


def _listed(feature: list[Any] | dict[str, Any]) -> Any:
    """The feature of a list's values, or None."""
    if isinstance(feature, list):
        return feature[0] if feature else None
    return feature.get("feature") if feature.get("_type") in _LISTS else None
