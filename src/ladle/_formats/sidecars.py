"""Sidecars: NAME.conf gives the dtype and shape of the file NAME, whatever its format."""

import json
import os
from typing import IO, Any

import numpy as np

from ladle._dtypes import ML_FLOATS, as_dtype
from ladle._errors import DataError
from ladle._formats.folders import Files, Folder, ListingRules, Rank
from ladle._formats.format import PARSE_ERRORS, checked_shape
from ladle._formats.layouts import ArrayLayout

SIDECAR = ".conf"
_MAX_SIDECAR_BYTES = 2**20


def _list_described_files(folder: Folder) -> None:
    """Files with a sidecar. Similar ones that lack either half are included, for open to refuse."""
    named = {name.removesuffix(SIDECAR) for name in folder.files if name.endswith(SIDECAR)}
    if not named:
        return
    described = named.intersection(folder.files)
    suffixes = tuple({os.path.splitext(name)[1] for name in described} - {""})
    similar = (name for name in folder.files if name.endswith(suffixes))
    folder.data = list(described.union(folder.data, similar))
    missing = named.difference(described, folder.subfolders)
    folder.required = [name for name in missing if name.endswith(suffixes)]


LISTING = ListingRules(rank=Rank.NUMPY, visit=_list_described_files, optional_suffixes=(SIDECAR,))


def has_sidecar(system: Files, path: str) -> bool:
    return system.size(path + SIDECAR) is not None


def parse_sidecar(stream: IO[bytes], name: str) -> tuple[ArrayLayout, int | None]:
    """The array, and its offset if the sidecar states one."""
    text = stream.read(_MAX_SIDECAR_BYTES + 1)
    try:
        if len(text) > _MAX_SIDECAR_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        return _sidecar_layout(keys := json.loads(text)), keys.get("offset")
    except PARSE_ERRORS as error:
        raise DataError(
            f"{name} does not describe an array: {str(error)[:200]}. It should be JSON such as "
            '{"shape": [1000, 64], "dtype": "float32"}.'
        ) from None


def _sidecar_layout(keys: Any) -> ArrayLayout:
    if not isinstance(keys, dict) or not keys.get("dtype") or "shape" not in keys:
        raise ValueError('"shape" or "dtype" is missing')
    name = keys["dtype"]
    dtype = as_dtype(name) if str(name) in ML_FLOATS else np.lib.format.descr_to_dtype(name)
    if dtype.hasobject or not dtype.itemsize:
        raise ValueError(f"dtype {dtype} has no fixed size")
    shape = [keys["shape"]] if isinstance(keys["shape"], int) else keys["shape"]
    # np.memmap has these two arguments as well, and ignoring either would serve wrong rows.
    offset, order = keys.get("offset", 0), keys.get("order", "C")
    if type(offset) is not int or offset < 0 or order not in ("C", "F"):
        raise ValueError('"offset" must be a number of bytes, and "order" either "C" or "F"')
    return ArrayLayout(dtype.base, checked_shape(shape, dtype), offset, order == "F")
