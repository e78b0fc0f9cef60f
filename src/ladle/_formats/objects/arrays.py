"""The layouts of NumPy, h5py and Zarr arrays."""

import contextlib
import functools
import math
import mmap
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from ladle._arrays import Array, is_masked
from ladle._errors import DataError
from ladle._formats import hdf5
from ladle._formats.format import Unsupported
from ladle._formats.layouts import ArrayLayout, Layout, LibraryLayout
from ladle._platform import is_mapped

_OBJECT = np.dtype(object)

# From a local file's path and status to its `source`, for layouts.
SourceOf = Callable[[str, os.stat_result], Any]


def numpy_layout(array: Array, source_of: SourceOf) -> Layout:
    if array.dtype.kind in "OT" and array.ndim and are_strings(objects := array.astype(object)):
        return lazy_layout(objects, _OBJECT)
    if array.dtype.hasobject or not array.ndim or is_masked(array):
        raise DataError(
            f"An array passed to ladle.open is {array.dtype} {array.shape}, and has no rows of "
            "plain values: it is 0-d, masked or made of objects. Convert it, with np.stack, "
            ".filled() or .astype(str) for example."
        )
    return _mapped_layout(array, source_of) or ArrayLayout.in_memory(array)


def rows_overlap(array: Array) -> bool:
    """Whether steps along a row reach values of another row, as in a sliding_window_view."""
    if array.ndim < 2 or not array.size or not (row_stride := abs(array.strides[0])):
        return False
    return any(
        math.lcm(row_stride, stride) < min(len(array) * row_stride, size * abs(stride))
        for size, stride in zip(array.shape[1:], array.strides[1:], strict=True)
        if stride
    )


def are_strings(objects: Array) -> bool:
    kinds = set(map(type, objects.flat)) - {type(None)}
    return bool(kinds) and any(all(issubclass(k, one) for k in kinds) for one in (str, bytes))


def _mapped_layout(array: Array, source_of: SourceOf) -> ArrayLayout | None:
    """A read-only np.memmap is read from its file, so that a pickle need not copy it."""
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
            return ArrayLayout(array.dtype, array.shape, offset, source=source_of(path, status))
    return None


@contextlib.contextmanager
def _itself(array: Any, stream: IO[bytes]) -> Iterator[Any]:
    yield array


def lazy_layout(array: Any, dtype: Any) -> LibraryLayout:
    base = _OBJECT if dtype.kind == "T" else hdf5.plain_dtype(dtype.base)
    return LibraryLayout(base, (*array.shape, *dtype.shape), functools.partial(_itself, array))


def h5py_layout(dataset: Any, source_of: SourceOf) -> Layout:
    """If its file is open only for reading, it is read from that file, and can be pickled."""
    file, source = dataset.file, None
    if not hdf5.can_serve(dataset):
        raise Unsupported.member(file.filename, dataset.name, hdf5.UNSUPPORTED)
    if file.mode == "r" and file.driver == "sec2" and not file.swmr_mode:
        with contextlib.suppress(OSError):
            status = os.stat(path := os.path.abspath(file.filename))
            if os.path.samestat(status, os.fstat(file.id.get_vfd_handle())):
                source = source_of(path, status)
    if source is None:
        return lazy_layout(hdf5.with_text(dataset), dataset.dtype)
    if file.get(dataset.name) != dataset:  # its name is that of a link in another file
        dataset = file[dataset.ref]
    return hdf5.dataset_layout(source.path, dataset, source, by_chunk=True)
