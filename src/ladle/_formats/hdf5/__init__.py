"""HDF5, including netCDF 4, MATLAB 7.3 and h5ad files. h5py reads the metadata.

h5py is given streams, not paths, so it takes no file lock and works for URLs. With a stream it
would look for another file's objects in the same stream, so links are followed here instead.
"""

import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from ladle._arrays import Array, DType
from ladle._errors import DataError, argument, needs_extra
from ladle._formats import sparse
from ladle._formats.chunks import decoded_values
from ladle._formats.folders import ListingRules
from ladle._formats.format import (
    MAX_MEMBERS,
    READ_BYTES,
    DataFile,
    Members,
    Unsupported,
    Values,
    checked_shape,
    damaged,
    usable,
)
from ladle._formats.hdf5.chunks import chunked_layout, load_plugins, require_filters
from ladle._formats.layouts import ArrayLayout, ChunkedLayout, Layout, LibraryLayout, Member
from ladle._paths import join_path

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat")
LISTING = ListingRules(SUFFIXES)
UNSUPPORTED = "made of references or variable-length numbers"
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_ERRORS = (OSError, RuntimeError, KeyError, ValueError, OverflowError)  # h5py's, for damage
_MAX_LINKS, _MAX_DEPTH = 16, 64
_SEARCHED_BYTES = 2**12  # for a user block, in a file that is probably raw


def sniff(file: DataFile) -> bool:
    """The signature follows a user block of 0, 512, 1024... bytes."""
    is_likely = not file.may_be_raw or file.path.lower().endswith(SUFFIXES)
    end = file.size if is_likely else min(file.size, _SEARCHED_BYTES + 1)
    places = (2**power for power in range(9, (end - 1).bit_length()))
    if file.head.startswith(_SIGNATURE) or any(file.read(at, 8) == _SIGNATURE for at in places):
        return True
    return file.claims((".h5", ".hdf5", ".h5ad"))


def describe(file: DataFile) -> Members:
    members: Members = {}
    with _opened(file) as root:
        for name, owner, dataset in _datasets(file, root, "", ()):
            if isinstance(dataset, DataError):
                members[name] = dataset
            elif isinstance(dataset, tuple):
                sparse.join_parts(file.path, members, name, f"{name}/", *dataset)
            elif dataset.shape is not None:
                members[name] = _member(owner, name, dataset, file.options.row_per_file)
            if len(members) > MAX_MEMBERS:
                raise DataError(
                    f"{file.path} is over the limit of {MAX_MEMBERS:,} datasets. Each is a field: "
                    "if yours are samples, stack them, or read them through ladle.wrap."
                )
    _refuse_overlaps(file, members)
    return members


def verify(file: DataFile, members: Members) -> Values:
    layouts = {name: member.layouts[0] for name, member in usable(members).items()}
    matrices = {f"{one[0]}/{one[1]}": one for one in sparse.parts_of(members)}
    with _opened(file) as root:
        for name, owner, dataset in _datasets(file, root, "", ()):
            if name in matrices:
                _, part, matrix = matrices[name]
                for values in _values(owner, name, dataset, getattr(matrix, part)):
                    yield from sparse.checked(file.path, *matrices[name], values)
            elif name in layouts and not isinstance(dataset, tuple):
                yield from ((name, one) for one in _values(owner, name, dataset, layouts[name]))


def _values(file: DataFile, name: str, dataset: Any, layout: Layout) -> Iterator[Array]:
    if isinstance(layout, ChunkedLayout):
        yield from decoded_values(file, name, layout)
        return
    with _library_layout(file.path, dataset).open(file.stream) as array:
        rows = len(dataset) if dataset.shape else 0
        step = max(READ_BYTES * rows // max(dataset.nbytes, 1), 1)
        parts = (slice(first, first + step) for first in range(0, rows, step))
        yield from (np.asarray(array[part]) for part in (parts if rows else [()]))


def _h5py_file(stream: IO[bytes]) -> Any:
    """The caller must keep the stream alive.

    HDF5's reference to it is hidden from the garbage collector. A strong one could close a cycle
    through an error's traceback, and HDF5 crashes if it holds a stream after Python has ended.
    """
    import h5py

    return h5py.File(weakref.proxy(stream), "r")


@contextlib.contextmanager
def _opened(file: DataFile) -> Iterator[Any]:
    with needs_extra("hdf5", f"Reading {file.path}"):
        import h5py  # noqa: F401
    try:
        with _h5py_file(file.stream) as root:
            yield root
    except _ERRORS as error:
        raise damaged(file.path, "HDF5", error) from None


def _datasets(
    file: DataFile, group: Any, prefix: str, above: tuple[Any, ...]
) -> Iterator[tuple[str, DataFile, Any]]:
    """Each dataset with its name and its file, which is open meanwhile.

    In its place there may be a DataError or, after a sparse matrix's parts, its format and shape.
    """
    import h5py

    if len(above) > _MAX_DEPTH:
        raise ValueError("its groups are nested too deeply")
    if (identity := (file.path, h5py.h5o.get_info(group.id).addr)) in above:  # a loop of links
        return
    above += (identity,)
    for key in group:
        name = prefix + (key if isinstance(key, str) else key.decode("latin-1"))
        with contextlib.ExitStack() as stack:
            try:
                owner, found = _follow(file, group, [key], stack)
            except DataError as error:
                yield name, file, type(error)(f"{file.path}, member {name!r}: {error}")
                continue
            if isinstance(found, h5py.Dataset):
                yield name, owner, found
            elif isinstance(found, h5py.Group) and name != "#refs#":  # MATLAB's cells
                yield from _datasets(owner, found, f"{name}/", above)
                if "indptr" in found and (matrix := sparse.group_format(found.attrs)):
                    yield name, owner, matrix


def _follow(
    file: DataFile, node: Any, keys: list[Any], stack: contextlib.ExitStack
) -> tuple[DataFile, Any]:
    import h5py

    links = 0
    while keys:
        key = keys.pop(0)
        link = node.get(key, getlink=True) if isinstance(node, h5py.Group) else None
        if isinstance(link, h5py.HardLink):
            node = node[key]
            continue
        if link is None or (links := links + 1) > _MAX_LINKS:
            raise Unsupported(f"its link leads to nothing in {file.path}. Remove the link.")
        keys = [part for part in link.path.split("/") if part not in ("", ".")] + keys
        if isinstance(link, h5py.ExternalLink):
            file = stack.enter_context(file.opener.sibling(_beside(file.path, link.filename)))
            node = stack.enter_context(_opened(file))
        elif link.path.startswith("/"):
            node = node.file
    return file, node


def _beside(path: str, name: str) -> str:
    """Where HDF5 looks for a file that `path` names. Absolute names go stale when data moves."""
    if os.path.isabs(name) and ("://" in path or not os.path.exists(name)):
        name = os.path.basename(name)
    return path if name == "." else join_path(os.path.dirname(path), os.path.normpath(name))


def _member(file: DataFile, name: str, dataset: Any, is_row: bool) -> Member | DataError:
    place = f"{file.path}, member {name!r},"
    try:
        if not can_serve(dataset):
            return Unsupported.member(file.path, name, UNSUPPORTED)
        layout = dataset_layout(file.path, dataset, file.source, by_chunk=not is_row)
    except DataError as error:
        return error
    except TypeError as error:
        return Unsupported.member(file.path, name, f"of a type that NumPy lacks ({error!s:.80})")
    if isinstance(layout, ArrayLayout) and layout.offset + layout.nbytes > file.size:
        raise ValueError(f"{name!r} reaches past its end")
    if dataset.external:
        return DataError(
            f"{place} keeps its values in the raw file {dataset.external[0][0]}. Open that, with "
            f"{argument('dtype')}, {argument('shape')} and {argument('offset')}."
        )
    return Member([layout])


def can_serve(dataset: Any) -> bool:
    """Whether ladle can serve the dataset's type."""
    import h5py

    dtype = dataset.dtype
    return bool(not dtype.hasobject or h5py.check_string_dtype(dtype) or _holds_bytes(dataset))


def dataset_layout(path: str, dataset: Any, source: Any, by_chunk: bool) -> Layout:
    import h5py

    dtype, identifier = dataset.dtype, dataset.id
    # HDF5 converts other types, such as strings that are padded with spaces, as it reads.
    is_plain = not dtype.hasobject and identifier.get_type() == h5py.h5t.py_create(dtype, True)
    if is_plain and (offset := identifier.get_offset()) is not None:
        shape = checked_shape(dataset.shape, dtype)
        array = ArrayLayout(plain_dtype(dtype.base), shape, offset, source=source)
        if identifier.get_storage_size() == array.nbytes and not dataset.external:
            return array
    library = _library_layout(path, dataset)._replace(source=source)
    if by_chunk and dataset.chunks and not dataset.is_virtual:
        return chunked_layout(_place(path, dataset), dataset, library, is_plain)
    require_filters(_place(path, dataset), dataset)
    return library


def _place(path: str, dataset: Any) -> str:
    return f"{path}, member {dataset.name[1:]!r},"


def plain_dtype(dtype: DType) -> DType:
    """Without h5py's metadata, which np.save would warn of."""
    return np.dtype(dtype.str) if dtype.metadata else dtype


def with_text(dataset: Any) -> Any:
    """The dataset, with variable-length UTF-8 read as str, and variable-length uint8 as bytes."""
    import h5py

    if _holds_bytes(dataset):
        return _AsBytes(dataset)
    return dataset.asstr() if h5py.check_vlen_dtype(dataset.dtype) is str else dataset


def _holds_bytes(dataset: Any) -> bool:
    """Encoded images are stored this way, since HDF5's strings cannot have zeros in them."""
    import h5py

    element = h5py.check_vlen_dtype(dataset.dtype)
    return isinstance(element, np.dtype) and element == np.uint8 and len(dataset.shape) == 1


class _AsBytes:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, key: Any) -> Array:
        # h5py stacks rows that happen to be equally long, and iterating gives them either way.
        return np.array([row.tobytes() for row in self._dataset[key]], object)


def _library_layout(path: str, dataset: Any) -> LibraryLayout:
    sources = sorted({one for one, _ in _virtual_sources(path, dataset, set())})
    opener = functools.partial(_open_dataset, dataset.name, [path, *sources] if sources else [])
    shape = checked_shape(dataset.shape, dataset.dtype)
    return LibraryLayout(plain_dtype(dataset.dtype.base), shape, opener)


def _virtual_sources(path: str, dataset: Any, seen: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Adds the file and name of each source to `seen`, and those of sources that are virtual too.

    Raises DataError for one that is missing, in place of which HDF5 would serve the fill value.
    """
    if not dataset.is_virtual:
        return seen
    if "://" in path:
        raise DataError(
            f"{_place(path, dataset)} is a virtual dataset, which cannot be read from a URL. Open "
            "the files that hold its values."
        )
    for source in dataset.virtual_sources():
        other, name = _beside(path, source.file_name), source.dset_name
        if (other, name) in seen:
            continue
        seen.add((other, name))
        try:
            with open(other, "rb") as stream, _h5py_file(stream) as root:
                _virtual_sources(other, root[name], seen)
        except (*_ERRORS, AttributeError) as error:
            raise DataError(
                f"{_place(path, dataset)} is a virtual dataset, and its source {name!r} in {other} "
                f"cannot be opened: {error!s:.200}. Copy or write that file again."
            ) from None
    return seen


@contextlib.contextmanager
def _open_dataset(name: str, virtual_paths: list[str], stream: IO[bytes]) -> Iterator[Any]:
    import h5py

    for path in virtual_paths:
        os.stat(path)  # raises if it has vanished
    if virtual_paths:  # its sources may have filters
        with contextlib.suppress(ImportError):
            import hdf5plugin  # noqa: F401
    with h5py.File(virtual_paths[0], "r") if virtual_paths else _h5py_file(stream) as root:
        load_plugins(dataset := root[name])  # in a worker process, they are not loaded yet
        yield with_text(dataset)


def _refuse_overlaps(file: DataFile, members: Members) -> None:
    arrays = [member.layouts[0] for member in usable(members).values()]
    own = [one for one in arrays if isinstance(one, ArrayLayout) and one.source is file.source]
    extents = sorted({(one.offset, one.offset + one.nbytes) for one in own})  # links repeat them
    if any(first < end for (_, end), (first, _) in itertools.pairwise(extents)):
        raise damaged(file.path, "HDF5", "two of its datasets overlap")
