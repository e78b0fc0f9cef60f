"""Keeps a Collector's outputs on disk, and puts all ranks' in order as a saved dataset.

Ranks need share no disk. Each sends its outputs to the others a few megabytes at a time, and the
first of those that see one folder sorts them there.
"""

import contextlib
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import ladle
from ladle._arrays import Array, Index
from ladle._dataset.field_writers import without_padding
from ladle._dataset.saving import file_stems
from ladle._dtypes import is_ml_float
from ladle._fields import Field, length_name
from ladle._formats import npy
from ladle._formats.saved import manifest
from ladle.torch._disk_sort import Record, Sorter, Spool
from ladle.torch._ranks import RankGroup

NOTHING_ADDED = "There is nothing to gather: call add(batch, outputs) for each batch."
OTHER_NAMES = "Every batch must add outputs with the same names."


def refuse_repeats(ascending: Array) -> None:
    if len(repeated := ascending[1:][ascending[1:] == ascending[:-1]]):
        raise ValueError(
            f"Row {int(repeated[0])} was added twice. Gather after each pass, and check that the "
            "loader splits the rows over the same ranks that gather them: if it has a group=, "
            "give the Collector the same."
        )


class _Summary(NamedTuple):
    """What the other ranks need to know of one's outputs."""

    fields: dict[str, Field]  # of a row or, if it has lengths, of one of its values
    ragged: set[str]
    marker: str  # a folder that it has made, which shows who shares its disk


class CollectedFiles:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._spool = Spool(folder)
        self._own = _Summary({}, set(), f".ladle-gathering-{uuid.uuid4().hex}")

    def add(self, rows: Index, outputs: Mapping[str, Array]) -> None:
        """An output is variable-length if another has its lengths."""
        lengths = {n: outputs[length_name(n)] for n in outputs if length_name(n) in outputs}
        values = {n: one for n, one in outputs.items() if n not in map(length_name, lengths)}
        for name, own in lengths.items():
            _check_lengths(name, values[name], own)
            values[name] = without_padding(values[name], own)
        fields = {name: Field(one.dtype, one.shape[1:]) for name, one in values.items()}
        if not len(rows):
            return
        if not self._spool.bounds.nbytes:
            self._own.fields.update(fields)
            self._own.ragged.update(lengths)
        _check_alike(self._own, fields, set(lengths))
        lengths = {name: own.astype(np.int64) for name, own in lengths.items()}
        self._spool.add(Record(rows, values, lengths))

    def gather(self, ranks: RankGroup) -> ladle.Dataset:
        """Call it once. If one rank cannot write, all raise, and none is left waiting."""
        stage, errors = os.path.join(self.folder, self._own.marker), list[Exception]()
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, stage, ignore_errors=True)
            stack.callback(self._spool.close)
            with _noting(errors):
                os.makedirs(os.path.join(stage, "files"))
            each, bounds = zip(*ranks.all_gather((self._own, self._spool.bounds)), strict=True)
            seen = (os.path.isdir(os.path.join(self.folder, one.marker)) for one in each)
            writer = next((rank for rank, is_seen in enumerate(seen) if is_seen), ranks.rank)
            common = _common([one for one, own in zip(each, bounds, strict=True) if own.nbytes])
            sorter = stack.enter_context(contextlib.closing(Sorter(self.folder, bounds)))
            for record in ranks.exchange(self._spool.drain(), Record.nbytes):
                if writer == ranks.rank and not errors:
                    with _noting(errors):
                        sorter.add(record)
            name = ""
            if writer == ranks.rank and not errors:
                with _noting(errors):
                    files = _OrderedFiles(os.path.join(stage, "files"), common)
                    for record in sorter.drain():
                        files.write(record)
                    name = files.finish(self.folder)
            names, writers, failures = zip(*ranks.all_gather((name, writer, errors)), strict=True)
        for rank, failed in enumerate(failures):
            if failed and isinstance(failed[0], ValueError):
                raise failed[0]
            if failed:
                raise OSError(f"Rank {rank} could not write the gathered outputs: {failed[0]}")
        while not names[writer]:  # a network disk may show one rank what another cannot see yet
            writer = writers[writer]
        return ladle.open([os.path.join(self.folder, names[writer])])


@contextlib.contextmanager
def _noting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        errors.append(error)


def _check_lengths(name: str, values: Array, lengths: Array) -> None:
    is_valid = values.ndim > 1 and lengths.ndim == 1 and lengths.dtype.kind in "iu"
    if not (is_valid and ((lengths >= 0) & (lengths <= values.shape[1])).all()):
        raise ValueError(
            f"{length_name(name)!r} is taken for the lengths of the padded output {name!r}, which "
            f"has the shape {values.shape}. It must have one integer per row, from 0 up to the "
            "size of that second axis. If it is something else, rename it."
        )


def _check_alike(first: _Summary, fields: dict[str, Field], ragged: set[str]) -> None:
    if (first.fields.keys(), first.ragged) != (fields.keys(), ragged):
        raise ValueError(OTHER_NAMES)
    for name, field in fields.items():
        if field != first.fields[name]:
            raise ValueError(
                f"The output {name!r} is {first.fields[name]} in one batch, and {field} in "
                "another. Give it one dtype and shape or, if its rows differ in length, add their "
                f"lengths as the output {length_name(name)!r}."
            )


def _common(each: Sequence[_Summary]) -> _Summary:
    if not each:
        raise ValueError(NOTHING_ADDED)
    for one in each:
        _check_alike(each[0], one.fields, one.ragged)
    return each[0]


class _GrowingFile:
    """An .npy file. It is not mapped, since those pages would count as the process's memory."""

    def __init__(self, path: str, field: Field) -> None:
        self.name, self.length = os.path.basename(path), 0
        self._path, self._field = path, field
        self._header_bytes = len(npy.header(field.dtype, (2**63, *field.shape)))
        with open(path, "xb") as file:
            file.write(bytes(self._header_bytes))

    def append(self, values: Array) -> None:
        with open(self._path, "ab") as file:
            file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        self.length += len(values)

    def finish(self) -> None:
        shape = (self.length, *self._field.shape)
        with open(self._path, "r+b") as file:
            file.write(npy.header(self._field.dtype, shape, self._header_bytes))
            file.flush()
            os.fsync(file.fileno())


class _OrderedFiles:
    """A saved dataset, which is given its rows in order."""

    def __init__(self, folder: str, outputs: _Summary) -> None:
        self._folder, self._fields, self._length = folder, outputs.fields, 0
        stems = {n: os.path.join(folder, stem) for n, stem in file_stems(self._fields).items()}
        self._values = {n: _GrowingFile(f"{stems[n]}.npy", one) for n, one in self._fields.items()}
        offset = Field(np.dtype(np.int64), ())
        self._offsets = {n: _GrowingFile(f"{stems[n]}.offsets.npy", offset) for n in outputs.ragged}
        for file in self._offsets.values():
            file.append(np.zeros(1, np.int64))

    def write(self, record: Record) -> None:
        refuse_repeats(record.rows)
        for name, lengths in record.lengths.items():
            self._offsets[name].append(self._values[name].length + lengths.cumsum())
        for name, values in record.values.items():
            self._values[name].append(values)
        self._length += len(record.rows)

    def finish(self, parent: str) -> str:
        """Moves the dataset into a new, numbered folder in `parent`, and returns that name."""
        saved = {name: self._finished(name, field) for name, field in self._fields.items()}
        manifest.write(self._folder, manifest.Manifest(self._length, saved, None))
        earlier = [int(name) for name in os.listdir(parent) if name.isdecimal()]
        numbers = itertools.count(max(earlier, default=-1) + 1)
        while True:
            target = os.path.join(parent, str(next(numbers)))
            try:
                os.rename(self._folder, target)
                return os.path.basename(target)
            except OSError:
                if not os.path.exists(target):  # otherwise another group of ranks has just taken it
                    raise

    def _finished(self, name: str, field: Field) -> manifest.SavedField:
        self._values[name].finish()
        dtype = field.dtype.name if is_ml_float(field.dtype) else None
        saved = manifest.SavedField(self._values[name].name, dtype)
        if (offsets := self._offsets.get(name)) is None:
            return saved
        offsets.finish()
        return saved._replace(offsets=offsets.name, pad_bytes=bytes(field.dtype.itemsize).hex())
