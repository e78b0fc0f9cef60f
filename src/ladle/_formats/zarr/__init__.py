"""Zarr 2 and 3: a folder, which is found by its metadata file. zarr-python parses the metadata."""

import json
import os
import warnings
from collections.abc import Iterator
from typing import Any

from ladle._errors import DataError, needs_extra
from ladle._formats import sparse
from ladle._formats.chunks import decoded_values
from ladle._formats.folders import Folder, ListingRules
from ladle._formats.format import (
    MAX_MEMBERS,
    PARSE_ERRORS,
    DataFile,
    Members,
    Unsupported,
    Values,
    damaged,
    usable,
)
from ladle._formats.layouts import ChunkedLayout, Member
from ladle._formats.npy import WARNING_FILTERS
from ladle._paths import join_path

METADATA = ("zarr.json", ".zarray", ".zgroup")
ATTRIBUTES = ".zattrs"
_MAX_METADATA_BYTES = 2**26
_MAX_DEPTH = 64


def _claim_store(folder: Folder) -> None:
    if names := [name for name in METADATA if name in folder.entries.files]:
        folder.claim([max(names)])  # version 3, in a store that has both


def _skip_chunks(folder: Folder) -> None:
    if any(name in folder.entries.files for name in METADATA):
        folder.subfolders = []


LISTING = ListingRules(
    visit=_claim_store,
    protect=_skip_chunks,
    index_names=METADATA,
    folder_suffixes=(".zarr",),
    hidden_names=(*METADATA, ATTRIBUTES),
)


def sniff(file: DataFile) -> bool:
    return os.path.basename(file.path) in METADATA


def describe(file: DataFile) -> Members:
    with needs_extra("zarr", f"Reading {os.path.dirname(file.path)}"):
        import ladle._formats.zarr.chunks  # noqa: F401

    members: Members = {}
    _add_node(file, "", os.path.basename(file.path), members)
    return members


def verify(file: DataFile, members: Members) -> Values:
    for name, member in usable(members).items():
        if isinstance(layout := member.layouts[0], ChunkedLayout):
            yield from ((name, values) for values in decoded_values(file, name, layout))
    for name, part, matrix in sparse.parts_of(members):
        for values in decoded_values(file, name, getattr(matrix, part)):
            yield from sparse.checked(file.path, name, part, matrix, values)


def _read_json(file: DataFile, name: str) -> dict[str, Any]:
    with file.opener.sibling(path := join_path(os.path.dirname(file.path), name)) as metadata:
        try:
            if metadata.size > _MAX_METADATA_BYTES:
                raise ValueError("it is over the limit of 64 MiB")
            return {**json.loads(metadata.read(0, metadata.size))}
        except PARSE_ERRORS as error:
            raise damaged(path, "Zarr metadata", error) from None


def _add_node(file: DataFile, prefix: str, metadata_name: str, members: Members) -> None:
    """`prefix` is the path of an array or group within the store, with a final slash."""
    root, keys = os.path.dirname(file.path), _read_json(file, prefix + metadata_name)
    name = prefix[:-1] or None
    if metadata_name == ".zarray" or keys.get("node_type") == "array":
        if keys.get("shape") != [] or name is None:
            members[name] = _member(file, prefix, keys)
        return
    if len(members) > MAX_MEMBERS or prefix.count("/") > _MAX_DEPTH:
        raise DataError(
            f"{root} is over the limit of {MAX_MEMBERS:,} arrays, or of {_MAX_DEPTH} nested "
            "groups. Open one of the folders inside it."
        )
    for child, its_metadata in _children(file, join_path(root, prefix)):
        _add_node(file, f"{prefix}{child}/", its_metadata, members)
    attributes = keys.get("attributes")
    if metadata_name == ".zgroup" and file.opener.size(join_path(root, prefix, ATTRIBUTES)):
        attributes = _read_json(file, prefix + ATTRIBUTES)
    if isinstance(attributes, dict) and (matrix := sparse.group_format(attributes)):
        sparse.join_parts(root, members, name or "data", prefix, *matrix)


def _children(file: DataFile, folder: str) -> Iterator[tuple[str, str]]:
    for child in file.opener.subfolders(folder.rstrip("/" + os.sep)):
        for name in METADATA:
            if file.opener.size(join_path(folder, child, name)) is not None:
                yield child, name
                break


def _member(file: DataFile, prefix: str, keys: dict[str, Any]) -> Member | DataError:
    from ladle._formats.zarr.chunks import array_layout

    root, name = os.path.dirname(file.path), prefix[:-1] or None
    place = root if name is None else f"{root}, member {name!r},"
    if "pickle" in json.dumps([keys.get(one) for one in ("filters", "compressor", "codecs")]):
        return Unsupported.member(root, name, "made of pickles")
    if keys.get("shape") == []:
        return Unsupported.member(root, name, "a single value (a 0-d array)")
    try:
        with WARNING_FILTERS, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of types and codecs that have no specification yet
            return Member(
                [array_layout(place, prefix, keys, file.opener.files_under(root, prefix))]
            )
    except DataError as error:
        return error
    except (*PARSE_ERRORS, AttributeError, ArithmeticError) as error:
        return Unsupported(
            f"{place} has metadata that zarr cannot read: {error!s:.200}. Upgrade zarr, install "
            "the codec that it lacks, or write the array again."
        )
