"""Objects as sources: NumPy, PyTorch, pandas, Arrow, h5py and Zarr."""

import contextlib
import functools
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from ladle._arrays import Array
from ladle._columns.strided import RowFormat
from ladle._dtypes import tensor_as_array
from ladle._errors import DataError, needs_extra
from ladle._formats import HEADER_SUFFIXES, NUMPY_SUFFIXES, hdf5, raw, sparse
from ladle._formats.format import DEFAULT_FIELD, Members, OpenOptions, Unsupported
from ladle._formats.layouts import ArrayLayout, Layout, LibraryLayout, Member
from ladle._opening.segments import IN_MEMORY, Segment
from ladle._opening.shards import Shard, ShardField, shard_of
from ladle._platform import is_mapped
from ladle._storage.local import LocalFile

_OBJECT = np.dtype(object)
_FRAME = "The DataFrame or Series"


def _packages(value: Any) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}


def is_object(value: Any) -> bool:
    """Whether it holds rows itself. Iterating over it would not give paths or shards."""
    if isinstance(value, np.ndarray):
        return True
    if isinstance(value, str | Sequence):
        return False
    return not is_series_of_paths(value) and (
        hasattr(value, "shape") or bool(_packages(value) & {"pyarrow", "h5py", "zarr"})
    )


def is_series_of_paths(value: Any) -> bool:
    if "pandas" not in _packages(value) or getattr(value, "ndim", 0) != 1 or not len(value):
        return False
    if not isinstance(first := next(iter(value)), str):
        return isinstance(first, os.PathLike)
    return (
        first.lower().endswith(NUMPY_SUFFIXES + raw.SUFFIXES)
        or (first.lower().endswith(HEADER_SUFFIXES) and os.path.isfile(first))  # not "example.pt"
        or os.path.exists(first + raw.SIDECAR)
        or (os.path.dirname(first) != "" and os.path.isdir(first))
    )


def zarr_path(value: Any) -> str | None:
    """The folder of a Zarr array that is on a local disk, and open only for reading."""
    root = (
        getattr(getattr(value, "store", None), "root", None) if "zarr" in _packages(value) else None
    )
    return (
        os.path.join(root, value.path)
        if isinstance(root, os.PathLike) and value.read_only
        else None
    )


def _is_group(value: Any) -> bool:
    return bool(_packages(value) & {"h5py", "zarr"}) and hasattr(value, "create_group")


def flattened(source: Any) -> Any:
    """An h5py or Zarr group as a dict of its arrays, by path. Anything else is unchanged."""
    if not _is_group(source):
        return source
    if sparse.group_format(source.attrs):
        return [source]  # which is refused if its field is wanted
    found: dict[str, Any] = {}
    for key in sorted(source):
        if isinstance(inner := flattened(source[key]), dict):
            found |= {f"{key}/{name}": array for name, array in inner.items()}
        elif getattr(inner, "shape", None) or isinstance(inner, list):
            found[key] = inner
    return found


def object_shard(value: Any) -> Shard:
    packages = _packages(value)
    if "torch" in packages:
        value = tensor_as_array(value)
    if isinstance(value, np.ndarray):
        return _array_shard(value)
    members: Members
    named: list[tuple[Any, Any]]
    if "pandas" in packages:
        named = [(str(k), one) for k, one in value.items()] if value.ndim == 2 else [(None, value)]
        members = _joined(_pandas_series(*one) for one in named)
    elif "polars" in packages:
        is_frame = hasattr(value, "columns")
        named = [(one.name, one) for one in value] if is_frame else [(DEFAULT_FIELD, value)]
        members = _joined(_polars_series(*one) for one in named)
    elif "pyarrow" in packages:
        members = _table(None, value)
    elif packages & {"h5py", "zarr"} and getattr(value, "shape", None):
        is_dataset = "h5py" in packages and hasattr(value, "file")  # not a view, as from astype
        layout = _h5py_layout(value) if is_dataset else _lazy(value, value.dtype)
        members = {DEFAULT_FIELD: Member([layout])}
    else:
        advice = "Use np.asarray, or ladle.wrap"
        if "datasets" in packages:
            advice = "Open the folder that its save_to_disk writes"
        elif "scipy" in packages:
            advice = "Open the file that scipy.sparse.save_npz writes, or use .toarray()"
        elif _is_group(value) and sparse.group_format(value.attrs):
            advice = "It is a sparse matrix, so open its file by path, and name it in fields="
        elif _is_group(value):
            advice = "In a list or a dict, pass one of its arrays"
        raise TypeError(f"ladle.open cannot take rows from this {type(value).__name__}. {advice}.")
    return shard_of(IN_MEMORY, None, members, OpenOptions())


def _array_shard(array: Array) -> Shard:
    if array.dtype.kind in "OT" and array.ndim and _are_strings(objects := array.astype(object)):
        return shard_of(IN_MEMORY, None, {None: Member([_lazy(objects, _OBJECT)])}, OpenOptions())
    if array.dtype.hasobject or not array.ndim or np.ma.is_masked(array):
        raise DataError(
            f"An array passed to ladle.open is {array.dtype} {array.shape}, and has no rows of "
            "plain values: it is 0-d, masked or made of objects. Convert it, with np.stack, "
            ".filled() or .astype(str) for example."
        )
    row_format = RowFormat(array.dtype, array.shape[1:])
    storage, offset = _mapped_file(array) or (ArrayLayout.in_memory(array).source, 0)
    segment = Segment(storage, offset, row_format.nbytes, len(array), row_format)
    return Shard(IN_MEMORY, {DEFAULT_FIELD: ShardField([segment])}, True)


def _are_strings(objects: Array) -> bool:
    kinds = set(map(type, objects.flat)) - {type(None)}
    return bool(kinds) and any(all(issubclass(k, one) for k in kinds) for one in (str, bytes))


def _mapped_file(array: Array) -> tuple[LocalFile, int] | None:
    """The file and offset of a read-only np.memmap, so that a pickle need not copy it."""
    root = array.base if isinstance(array.base, np.memmap) else array
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
        return None
    if root.mode != "r" or not array.flags.c_contiguous or not array.nbytes:
        return None
    path, offset = str(root.filename), root.offset + array.ctypes.data - root.ctypes.data
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        status = os.fstat(stream.fileno())
        # By now the name may belong to another file. Only the system knows which one is mapped.
        if is_mapped(array.ctypes.data, status) and offset + array.nbytes <= status.st_size:
            return LocalFile.of(path, status), offset
    return None


@contextlib.contextmanager
def _itself(array: Any, stream: IO[bytes]) -> Iterator[Any]:
    yield array


def _lazy(array: Any, dtype: Any) -> LibraryLayout:
    base = _OBJECT if dtype.kind == "T" else hdf5.plain_dtype(dtype.base)
    return LibraryLayout(base, (*array.shape, *dtype.shape), functools.partial(_itself, array))


def _h5py_layout(dataset: Any) -> Layout:
    """If its file is open only for reading, it is read from that file, and can be pickled."""
    file, source = dataset.file, None
    if not hdf5.can_serve(dataset):
        raise Unsupported.member(file.filename, dataset.name, hdf5.UNSUPPORTED)
    if file.mode == "r" and file.driver == "sec2" and not file.swmr_mode:
        with contextlib.suppress(OSError):
            status = os.stat(path := os.path.abspath(file.filename))
            if os.path.samestat(status, os.fstat(file.id.get_vfd_handle())):
                source = LocalFile.of(path, status)
    if source is None:
        return _lazy(hdf5.with_text(dataset), dataset.dtype)
    if file.get(dataset.name) != dataset:  # its name is that of a link in another file
        dataset = file[dataset.ref]
    return hdf5.dataset_layout(source.path, dataset, source, by_chunk=True)


def _joined(columns: Iterable[Members]) -> Members:
    members: Members = {}
    for name, found in (one for column in columns for one in column.items()):
        if name in members:
            raise DataError(
                f"A DataFrame passed to ladle.open has two columns named {name!r}. Rename one."
            )
        members[name] = found
    return members


def _polars_series(name: str, series: Any) -> Members:
    with needs_extra("arrow", "A Polars source"):
        import pyarrow as pa
    if not series.dtype.is_object():  # of which Arrow would get the addresses
        with contextlib.suppress(pa.ArrowInvalid):
            return _table(name, series.to_arrow())
    return {name: Unsupported.member(_FRAME, name, f"of the dtype {series.dtype!s:.60}")}


def _pandas_series(name: str | None, series: Any) -> Members:
    if isinstance(series.dtype, np.dtype) and not series.dtype.hasobject:
        return {name: Member([ArrayLayout.in_memory(series.to_numpy())])}
    objects = np.array(series.to_numpy(object))
    objects[np.asarray(series.isna())] = None
    if _are_strings(objects):
        return {name: Member([_lazy(objects, _OBJECT)])}
    if len(objects) and isinstance(objects[0], np.ndarray):  # pyarrow takes only flat ones
        if any(map(np.ma.is_masked, objects)):  # np.stack would serve the hidden values
            return {name: Unsupported.member(_FRAME, name, "made of masked arrays")}
        with contextlib.suppress(ValueError):
            if not (stacked := np.stack(list(objects))).dtype.hasobject:
                return {name: Member([ArrayLayout.in_memory(stacked)])}
    with needs_extra("arrow", f"A pandas column of {series.dtype}"):
        import pyarrow as pa
    try:
        return _table(name, pa.array(series, from_pandas=True))
    except (pa.ArrowException, OverflowError):
        what = "made of mixed objects" if series.dtype == object else f"of the dtype {series.dtype}"
        return {name: Unsupported.member(_FRAME, name, what)}


def _table(name: str | None, value: Any) -> Members:
    import pyarrow as pa

    from ladle._formats.arrow.layouts import Memory, members_of

    is_column = isinstance(value, pa.Array | pa.ChunkedArray)
    table = pa.table({name or DEFAULT_FIELD: value} if is_column else value)
    batches = table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
    return members_of("The table passed to ladle.open", batches, Memory())
