"""A view's rows, told apart by the file that they lie in."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ladle._dataset.rowmaps import Listed, RowMap, Runs, locate, pieces, starts_of
from ladle._dataset.source import File, Partition, Source, file_count
from ladle._permutation import Purpose, derive_key, permute
from ladle._storage.remote.urls import path_of
from ladle._types import Array, Index


class Stretches(NamedTuple):
    """The view's rows in order, as stretches: lengths[i] of them are in paths[files[i]]."""

    paths: list[str]
    files: Index
    lengths: Index

    @classmethod
    def of(cls, rows: RowMap, partition: Partition) -> "Stretches":
        numbers = {path: number for number, path in enumerate(dict.fromkeys(partition.paths))}
        file_of = np.array([numbers[path] for path in partition.paths], np.int64)
        if isinstance(rows, Runs):
            firsts, lengths = rows.cut(partition.starts)
            return cls(list(numbers), file_of[locate(partition.starts, firsts)], lengths)
        files, sizes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for index in pieces(len(rows)):
            found = file_of[locate(partition.starts, rows(index))]
            begins = np.flatnonzero(np.diff(found, prepend=-1))
            files.append(found[begins])
            sizes.append(np.diff(begins, append=len(found)))
        return cls(list(numbers), np.concatenate(files), np.concatenate(sizes))

    def rows_per_file(self) -> Index:
        rows = np.zeros(len(self.paths), np.int64)
        np.add.at(rows, self.files, self.lengths)
        return rows

    def take(self, which: Array) -> Runs:
        """The view's rows in these stretches."""
        return Runs(starts_of(self.lengths)[:-1][which], self.lengths[which])

    def in_files(self, files: Iterable[int]) -> Runs:
        return self.take(np.isin(self.files, list(files)))


def leading_stretches(rows: RowMap, source: Source, purpose: str) -> Stretches:
    """Of fields that lie side by side, the one with the most files says which file a row is in."""
    partition = max(source.partitions(), key=file_count)
    stretches = Stretches.of(rows, partition)
    if "" in stretches.paths and stretches.rows_per_file()[stretches.paths.index("")]:
        raise ValueError(f"{purpose} needs rows that lie in files, and some of these are in none.")
    return stretches


def list_files(rows: RowMap, source: Source) -> list[File]:
    whole = isinstance(rows, Runs) and len(rows.firsts) == 1 and len(rows) == len(source)
    counts: dict[str, int] = {}
    previous = None
    for partition in source.partitions():
        # The fields of an archive share their files, which saves going over the rows again.
        if previous and partition.paths == previous.paths:
            continue
        previous = partition
        stretches = Stretches.of(rows, partition)
        for path, count in zip(stretches.paths, stretches.rows_per_file().tolist(), strict=True):
            if path and (count or whole):
                counts[path] = max(counts.get(path, 0), count)
    return [File(path_of(path), count) for path, count in counts.items()]


def sample(stretches: Stretches, most: int, seed: int) -> Listed:
    counts = stretches.rows_per_file()
    grouped = stretches.take(np.argsort(stretches.files, kind="stable"))
    chosen = [np.empty(0, np.int64)]
    for file, (first, count) in enumerate(zip(starts_of(counts), counts.tolist(), strict=False)):
        picks = np.arange(min(most, count), dtype=np.int64)
        if most < count:
            permute(picks, count, derive_key(Purpose.SAMPLE, seed, file))
        chosen.append(first + picks)
    return Listed(np.sort(grouped(np.concatenate(chosen))))
