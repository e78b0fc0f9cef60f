"""ladle.open: from the user's paths, URLs and arrays to a dataset."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ladle._arguments import checked_int, wanted_fields
from ladle._columns.column_set import ColumnSet
from ladle._columns.padding import Padding
from ladle._dataset.dataset import Dataset
from ladle._dtypes import as_dtype
from ladle._errors import DataError, argument
from ladle._formats.format import FormatOptions, OpenOptions
from ladle._formats.objects import flattened, is_dataset_dict
from ladle._opening.builder import ColumnBuilder
from ladle._opening.context import FileNumbers
from ladle._opening.earlier_splits import names_of_earlier_splits
from ladle._opening.field_builder import OpenedField
from ladle._opening.image_pairs import paired
from ladle._opening.joining import joined_set
from ladle._opening.manifests import refuse_mismatched, refuse_mismatched_volumes
from ladle._opening.offsets import fields_with_offsets
from ladle._opening.pairing import common_sorting, warn_of_unclear_order
from ladle._opening.shards import Wanted
from ladle._opening.specs import Spec
from ladle._opening.splits import checked_split, refuse_unused_split
from ladle._opening.stacking import Leading


def open(
    source: Spec | Mapping[str, Spec | Dataset],
    *,
    split: str | None = None,
    fields: str | Iterable[str] | Mapping[str, str] | None = None,
    dtype: DTypeLike | None = None,
    shape: int | Sequence[int] | None = None,
    offset: int | None = None,
    row_per_file: bool = False,
    offsets: Spec | Mapping[str, str] | None = None,
    pad_value: Any = None,
    mmap: bool = True,
    format_options: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open data files in place, without loading them. Axis 0 of each array indexes the rows.

    >>> np.save("x.npy", np.zeros((100, 3), np.float32))
    >>> ladle.open({"x": "x.npy", "y": np.arange(100)})[7]
    {'x': array([0., 0., 0.], dtype=float32), 'y': np.int64(7)}

    Args:
        source: A file, a folder, a glob, an array, a table or a Hugging Face dataset; a list of
            those, to concatenate them; or a dict of any of these or of datasets, with one field per
            key. A path may be a URL, such as "s3://a/b", or hold a range, as "{000..127}.tar" does.
            A file's format is told by its contents.
        split: Which split to open, where names mark files as several: its name, or "all".
        fields: The fields to keep, or a dict from new names to those in the files.
        dtype: The dtype of headerless files. A file with a header must agree with it.
        shape: The shape of one row of headerless files; `()` if left out. For variable-length
            rows, leave out their first axis.
        offset: The number of bytes to skip in headerless files. Even 0 says that they are raw.
        row_per_file: Treat each file as one row.
        offsets: For variable-length rows stored end to end: a path or an array with the start of
            each row, and the end of the last. Or a dict from each such field to its offsets' field.
        pad_value: The value that pads a batch of variable-length rows to its longest. A dict gives
            one value per field, which also replaces that field's nulls.
        mmap: False uses read calls, for file systems on which memory mapping is slow.
        format_options: What only some formats take, such as `{"delimiter": ";"}`.
        storage_options: fsspec's options for URLs, such as credentials or an endpoint.

    Raises:
        DataError: A file is empty, cut short, pickled, or disagrees with the others.
        FileNotFoundError: A path does not exist, or a glob matches nothing.
    """
    if not isinstance(mmap, bool):
        raise TypeError(f"mmap must be True or False, not {mmap!r}.")
    wanted = wanted_fields(fields)
    options = checked_options(dtype, shape, row_per_file, offset, split, format_options)
    columns = describe(source, wanted, options, pad_value, offsets, mmap, storage_options).columns
    return Dataset(columns.opened())


class Described(NamedTuple):
    columns: ColumnSet
    fields: dict[str, OpenedField]
    numbers: FileNumbers
    splits: dict[str, int]  # each one's number of files, whichever is chosen


def describe(
    source: Any,
    wanted: Wanted | None,
    open_options: OpenOptions,
    pad_value: Any = None,
    offsets: Any = None,
    mmap: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Described:
    """Reads only headers, indexes and offsets."""
    if open_options.row_per_file and offsets is not None:
        raise ValueError(
            f"Variable-length rows need either {argument('row_per_file', True)} or "
            f"{argument('offsets')}, not both."
        )
    padding, source = Padding(pad_value), flattened(source)
    source = [source] if is_dataset_dict(source) else source  # its keys are splits, and no fields

    def manifest(path: str) -> Dataset:
        return _manifest(path, open_options, storage_options)

    if isinstance(source, Mapping):
        source = paired(source)
        refuse_mismatched(source, manifest)
    named = {*(source if isinstance(source, Mapping) else (wanted or {}).values())}
    filled: list[str] = list(pad_value) if isinstance(pad_value, Mapping) else []
    open_options = open_options._replace(
        padded=pad_value is not None,
        has_offsets=offsets is not None,
        named=frozenset(named),
        filled=frozenset((wanted or {}).get(name, name) for name in filled),
    )

    def build(
        split: str | None, padding: Padding, leading: Leading
    ) -> tuple[ColumnBuilder, dict[str, OpenedField]]:
        options = open_options._replace(split=split)
        builder = ColumnBuilder(options, storage_options, mmap, padding, leading)
        if offsets is None:
            return builder, builder.fields(source, wanted)
        return builder, fields_with_offsets(builder, source, wanted, offsets)

    split = open_options.split
    builder, fields = build(split, padding, {})
    if leading := names_of_earlier_splits(
        split, builder.splits, fields, lambda other: build(other, Padding(pad_value), {})[1]
    ):
        builder, fields = build(split, padding, leading)
    refuse_unused_split(open_options.split, builder.splits)
    if isinstance(source, Mapping) and offsets is None:
        by_key = {(wanted or {}).get(name, name): one.column for name, one in fields.items()}
        refuse_mismatched_volumes(source, by_key, manifest)
    for error in builder.left_out.values():
        message = f"{error} It is left out, which {argument('fields')} does without this warning."
        warnings.warn(message, stacklevel=3)
    padding.refuse_unused(list(fields), open_options.row_per_file or offsets is not None)
    warn_of_unclear_order(builder.field_files)
    sorting = common_sorting(builder.field_files)
    readings = {}
    if not (isinstance(source, Mapping) or builder.has_objects or offsets is not None):
        readings = _readings(fields, wanted or {}, open_options, pad_value)
    columns = joined_set(fields, builder.classes, builder.datasets, sorting, readings)
    return Described(columns, fields, builder.numbers, builder.splits)


def _manifest(path: str, given: OpenOptions, storage_options: Mapping[str, Any] | None) -> Dataset:
    """All its fields, except those that would need a pad value or have another fault."""
    options = OpenOptions(format=given.format)

    def opened(wanted: Wanted | None) -> Dataset:
        return Dataset(describe(path, wanted, options, storage_options=storage_options).columns)

    def usable(names: list[str]) -> list[str]:
        with contextlib.suppress(DataError):
            opened(wanted_fields(names))
            return names
        half = len(names) // 2
        return usable(names[:half]) + usable(names[half:]) if half else []

    try:
        return opened(None)
    except DataError:
        builder = ColumnBuilder(options, storage_options, mmap=True, padding=Padding(None))
        if not (names := usable(builder.field_names(path))):
            raise
    return opened(wanted_fields(names))


def _readings(
    names: Iterable[str], wanted: Wanted, options: OpenOptions, pad_value: Any
) -> dict[str, str]:
    shared = ascii((options.dtype, options.row_shape, options.row_per_file, options.offset))
    shared += ascii(options.format)
    pads = pad_value if isinstance(pad_value, Mapping) else {}  # which also replace nulls
    return {name: f"{wanted.get(name, name)!a} {pads.get(name)!a} {shared}" for name in names}


def checked_options(
    dtype: Any,
    shape: Any,
    row_per_file: Any,
    offset: Any,
    split: Any = None,
    format_options: Any = None,
) -> OpenOptions:
    split = checked_split(split)
    if not isinstance(row_per_file, bool):
        raise TypeError(f"row_per_file must be True or False, not {row_per_file!r}.")
    if shape is not None:
        sizes = shape if np.iterable(shape) else [shape]
        shape = tuple(checked_int("Each size in shape (of one row)", size, 1) for size in sizes)
    if dtype is not None:
        dtype = as_dtype(dtype)
        if dtype.hasobject or not dtype.itemsize or not math.prod(dtype.shape):
            raise ValueError(f"dtype must have a fixed size and no objects, and {dtype} does not.")
        if dtype.shape:
            dtype, shape = dtype.base, (*(shape or ()), *dtype.shape)
    offset = None if offset is None else checked_int("offset", offset, 0)
    per_format = FormatOptions.checked(format_options)
    return OpenOptions(dtype, shape, row_per_file, offset=offset, split=split, format=per_format)
