"""Puts shards together as columns: one after another, and side by side."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ladle._arguments import field_names
from ladle._arrays import Array
from ladle._columns.fields import Classes, common_classes
from ladle._dataset.columns import Column
from ladle._errors import DataError, list_text
from ladle._formats.raw import OpenOptions
from ladle._opening.listing import Listings, list_files
from ladle._opening.pairing import FieldFiles, FileGroups, distinct, refuse_misaligned
from ladle._opening.remote import Listed, Stores
from ladle._opening.shards import Shard, pick, read_shard
from ladle._opening.specs import is_item, items_of, spec_text
from ladle._opening.stacking import Holders, Stack
from ladle._storage.remote.urls import Url

Wanted = dict[str, str]  # each new name, with the name in the data
_MANY_FIELDS, _KEPT_FIELDS = 16, 2**18


class ColumnBuilder:
    """One call to open. `pads` says which fields, by their new names, may be of unequal rows."""

    def __init__(
        self,
        open_options: OpenOptions,
        storage_options: Mapping[str, Any] | None = None,
        pads: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.open_options, self._pads, self._stores = open_options, pads, Stores(storage_options)
        self.holders = Holders()
        self.classes: Classes | None = None
        self.unequal: set[str] = set()  # fields whose column has a segment for each row
        self.sides: list[FieldFiles] = []  # of every call to `columns`
        # Many fields may name one archive, whose directory is as long as there are fields.
        self._archives: dict[tuple[object, ...], Shard] = {}
        self._listings: Listings = {}

    def columns(
        self, source: Any, wanted: Wanted | None, are_offsets: bool = False
    ) -> dict[str, Column]:
        if isinstance(source, Mapping):
            return self._side_by_side(source, wanted, are_offsets)
        stack = self._stacked(source, lambda shard: wanted, True, are_offsets)
        self.classes = common_classes(stack.classes)
        columns = stack.columns(spec_text(source))
        self.sides.append(FieldFiles(next(iter(columns)), stack.shard_rows, not is_item(source)))
        return columns

    def field_names(self, source: Any) -> list[str]:
        """Going by the first file."""
        if isinstance(source, Mapping):
            return list(field_names(source))
        ((_, _, shards),) = self._listed(items_of(source)[:1], split_structured=True)
        return list(next(iter(shards)).fields)

    def _listed(self, items: list[str | Url | Array], split_structured: bool) -> Iterator[Listed]:
        urls = [item for item in items if isinstance(item, Url)]
        remote = self._stores.read(urls, self.open_options, split_structured)
        for item in items:
            yield remote[item] if isinstance(item, Url) else self._local(item, split_structured)

    def _local(self, item: str | Array, split_structured: bool) -> Listed:
        if isinstance(item, np.ndarray):
            return Listed(None, [], [read_shard(item, self.open_options, split_structured)])
        paths = list_files(item, self.open_options.dtype is not None, self._listings)
        folder = item if os.path.isdir(os.path.expanduser(item)) else None
        return Listed(folder, paths, (self._shard(path, split_structured) for path in paths))

    def _shard(self, path: str, split_structured: bool) -> Shard:
        key = path, self.open_options, split_structured
        shard = self._archives.get(key) or read_shard(path, self.open_options, split_structured)
        if (
            len(shard.fields) > _MANY_FIELDS
            and len(self._archives) * len(shard.fields) < _KEPT_FIELDS
        ):
            self._archives[key] = shard
        return shard

    def _stacked(
        self,
        spec: Any,
        choose: Callable[[Shard], Wanted | None],
        split_structured: bool,
        are_offsets: bool,
    ) -> Stack:
        stack = Stack(self.holders, self.open_options, self._pads, are_offsets)
        for folder, paths, shards in self._listed(items_of(spec), split_structured):
            all_bare = True
            for shard in shards:
                all_bare = all_bare and shard.is_bare
                picked = pick(shard, choose(shard))
                try:
                    stack.add(shard, picked)
                except DataError as error:
                    advice = FileGroups(folder or "", paths).advice() if paths and all_bare else ""
                    raise DataError(f"{error}{advice}") from None
            if folder and all_bare:
                FileGroups(folder, paths).refuse_mixture(dict(stack.shard_rows[-len(paths) :]))
        self.unequal.update(stack.unequal)
        return stack

    def _side_by_side(
        self, specs: Mapping[str, Any], wanted: Wanted | None, are_offsets: bool
    ) -> dict[str, Column]:
        if wanted is None or not self.sides:  # with offsets, there is a call for each field
            field_names(specs)
        columns: dict[str, Column] = {}
        sides: list[FieldFiles] = []
        for new_name, name in (wanted or {name: name for name in specs}).items():
            if name not in specs:
                raise ValueError(f"fields= names {name!r}, but the dict has only {list(specs)}.")
            choose = functools.partial(only_field, field=name, new_name=new_name)
            stack = self._stacked(specs[name], choose, False, are_offsets)
            columns.update(stack.columns(spec_text(specs[name])))
            sides.append(FieldFiles(name, stack.shard_rows, is_listed=not is_item(specs[name])))
        for one, other in itertools.combinations(distinct(sides), 2):
            refuse_misaligned(one, other)
        self.sides += sides
        return columns


def only_field(shard: Shard, field: str, new_name: str | None = None) -> Wanted:
    if field in shard.fields:
        return {new_name or field: field}
    if len(shard.fields) == 1:
        return {new_name or field: next(iter(shard.fields))}
    raise DataError(
        f"{shard.name} has the fields {list_text(map(repr, shard.fields))}, so it is unclear "
        f"which of them is {field!r}. Use one of their names as the dict's key, and rename it "
        "with fields= if need be."
    )
