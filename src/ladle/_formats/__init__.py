"""The registry of file formats."""

import importlib

from ladle._errors import DataError
from ladle._formats import raw
from ladle._formats.format import DataFile, Format, Members

_MODULES = ("npy", "npz", "raw", "safetensors")  # tried in this order

FORMATS: list[Format] = [importlib.import_module(f"{__name__}.{name}") for name in _MODULES]
HEADER_SUFFIXES = tuple(suffix for one in FORMATS if one is not raw for suffix in one.SUFFIXES)
SUFFIXES_TEXT = f"{', '.join(HEADER_SUFFIXES[:-1])} or {HEADER_SUFFIXES[-1]}"


def folder_suffixes(with_raw: bool) -> list[tuple[str, ...]]:
    """Which files to list in a folder: those of the first group that it has any of.

    Model weights and metadata are often stored beside NumPy data, and are not more rows.
    """
    numpy = (".npy", ".npz")
    others = tuple(suffix for suffix in HEADER_SUFFIXES if suffix not in numpy)
    return [numpy + raw.SUFFIXES if with_raw else numpy, others]


def find_format(file: DataFile) -> Format:
    if not file.size and (not file.may_be_raw or file.path.lower().endswith(HEADER_SUFFIXES)):
        raise DataError(f"{file.path} is empty (0 bytes). Copy or write it again, or remove it.")
    found = next((one for one in FORMATS if one.sniff(file)), None)
    if found is None and not file.may_be_raw:
        raise DataError(
            f"{file.path} is not a {SUFFIXES_TEXT} file: it has no such header. If it holds raw "
            "values, pass dtype= and shape= (of one row), or describe it in "
            f"{file.path}{raw.SIDECAR}."
        )
    return found or raw


def describe(file: DataFile) -> Members:
    members = find_format(file).describe(file)
    if isinstance(unnamed := members.get(None), list):
        for array in unnamed:
            raw.check_agreement(array, file)
    return members
