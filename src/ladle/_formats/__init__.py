"""The registry of file formats."""

import importlib

from ladle._errors import DataError, argument
from ladle._formats import foreign, gzipped, idx, megatron, npy, raw, tar
from ladle._formats.format import DataFile, Format, Members

# Tried in this order.
_MODULES = (
    "npy",
    "zarr",
    "pytorch",
    "npz",
    "safetensors",
    "megatron",
    "llmc",
    "idx",
    "tar",
    "arrow.ipc",
    "arrow.parquet",
    "hdf5",  # its signature need not be at the start, so it may belong to another format's values
)

FORMATS: list[Format] = [importlib.import_module(f"{__name__}.{name}") for name in _MODULES]
HEADER_SUFFIXES = tuple(suffix for one in FORMATS for suffix in one.SUFFIXES)
NUMPY_SUFFIXES = (".npy", ".npz")


def folder_suffixes(with_raw: bool) -> list[tuple[str, ...]]:
    """Which files to list in a folder: those of the first group that it has any of.

    Model weights and metadata are often stored beside NumPy data, and are not more rows.
    """
    others = tuple(suffix for suffix in HEADER_SUFFIXES if suffix not in NUMPY_SUFFIXES)
    first = [NUMPY_SUFFIXES + raw.SUFFIXES] if with_raw else [NUMPY_SUFFIXES, raw.SUFFIXES]
    return [*first, others, foreign.SUFFIXES]  # the last, so that they are refused by name


def find_format(file: DataFile) -> Format:
    if file.options.offset is not None:
        return raw
    if npy.sniff(file):
        return npy
    if not file.size and (not file.may_be_raw or file.path.lower().endswith(NUMPY_SUFFIXES)):
        raise DataError(f"{file.path} is empty (0 bytes). Copy or write it again, or remove it.")
    foreign.refuse_by_signature(file)
    if gzipped.is_gzipped(file) and not (idx.sniff(file) or tar.sniff(file)):
        upload = ", and upload it without Content-Encoding: gzip" * ("://" in file.path)
        foreign.refuse(
            file, "gzipped, but neither a tar nor an idx file", f"Decompress it{upload}."
        )
    if found := next((one for one in FORMATS if one.sniff(file)), None):
        return found
    foreign.refuse_by_guess(file)
    if not file.may_be_raw:
        megatron.refuse_tokens(file)
        raise DataError(
            f"{file.path} is not a .npy file, and has no other header that ladle knows. If it "
            f"holds raw values, pass {argument('dtype')} and {argument('shape')} (of one row), or "
            f"describe it in {file.path}{raw.SIDECAR}."
        )
    megatron.refuse_other_dtype(file)
    return raw


def describe(file: DataFile) -> Members:
    members = find_format(file).describe(file)
    return (
        raw.with_options(members, file)
        if file.may_be_raw or file.options.row_shape is not None
        else members
    )
