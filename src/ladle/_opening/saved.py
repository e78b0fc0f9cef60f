"""Opens the folder that Dataset.save wrote."""

import dataclasses
import math
import os
from typing import Any

import numpy as np

from ladle import _formats
from ladle._arrays import Array
from ladle._dtypes import as_dtype
from ladle._errors import DataError, argument, count_text
from ladle._formats import manifest
from ladle._formats.format import OpenOptions, usable
from ladle._formats.layouts import (
    BYTE,
    ArrayLayout,
    BitLayout,
    Layout,
    ListLayout,
    Meaning,
    Member,
    NullableLayout,
    StringLayout,
)
from ladle._opening.files import open_data_file
from ladle._opening.listing import FileSystem, read_manifest
from ladle._opening.shards import Shard, ShardField, field_of
from ladle._paths import join_path

_INT64 = np.dtype(np.int64)


def saved_shard(system: FileSystem, path: str, options: OpenOptions) -> Shard:
    saved, folder = read_manifest(system, path), os.path.dirname(path)
    if options.row_per_file:
        raise DataError(
            f"{folder} is a saved dataset of many rows. Leave out {argument('row_per_file', True)}."
        )
    fields: dict[str, ShardField | DataError] = {}
    for name, field in saved.fields.items():
        try:
            parts = _layouts(system, folder, field)
            if sum(part.rows for part in parts) != saved.rows:
                raise ValueError
            pad = _pad(field, parts[0])
        except (ValueError, LookupError):
            raise DataError(
                f"{join_path(folder, field.file)} does not hold the "
                f"{count_text(saved.rows, 'row')} that {path} lists. Copy or save it again."
            ) from None
        # The manifest does not say which field the classes are for, if none is named "label".
        classes = saved.classes if name == "label" or "label" not in saved.fields else None
        member = Member(parts, Meaning(classes, pad, is_mask=bool(field.mask)))
        fields[name] = field_of(folder, None, None, member, options)
    return Shard(folder, fields, is_unnamed=False)


def _pad(field: manifest.SavedField, layout: Layout) -> Array | None:
    """Raises ValueError if it does not fit the values."""
    is_ragged = bool(field.offsets)
    values = layout.values if is_ragged and isinstance(layout, ListLayout) else layout
    if isinstance(values, ArrayLayout):
        if not (is_ragged or field.pad_bytes):
            return None
        return np.frombuffer(bytes.fromhex(field.pad_bytes or ""), values.dtype).reshape(())
    if not is_ragged:
        return None
    pad = field.pad_value if field.pad_bytes is None else bytes.fromhex(field.pad_bytes)
    return np.array(pad, object)


def _layouts(system: FileSystem, folder: str, field: manifest.SavedField) -> list[Layout]:
    """Raises ValueError if the files do not go together."""

    def arrays(name: str, dtype: Any = None) -> list[ArrayLayout]:
        path = join_path(folder, name)
        if name == manifest.NAME or system.size(path) is None:
            raise DataError(f"{path} is missing from its saved dataset. Copy or save it again.")
        with open_data_file(system, path, OpenOptions(dtype and as_dtype(dtype))) as file:
            layouts = usable(_formats.describe(file))[None].layouts
        found = [one for one in layouts if isinstance(one, ArrayLayout)]
        if len(found) < len(layouts):
            raise ValueError
        return [dataclasses.replace(one, source=file.source) for one in found]

    def flat(name: str, dtype: Any) -> ArrayLayout:
        (array,) = arrays(name)
        if array.dtype.newbyteorder("=") != dtype or len(array.shape) != 1:
            raise ValueError
        return array

    if not (field.strings or field.offsets):
        return [*arrays(field.file, field.dtype)]
    values: Layout
    if field.strings and field.string_offsets:
        data, bounds = flat(field.file, BYTE), flat(field.string_offsets, _INT64).as_bounds()
        values = StringLayout(bounds.rows, bounds, data, field.strings == "text", data.rows)
        if field.valid:
            if (bits := flat(field.valid, BYTE)).rows * 8 < bounds.rows:
                raise ValueError
            values = NullableLayout(bounds.rows, values, BitLayout(bounds.rows, bits))
        values = ListLayout.fixed(values, bounds.rows // math.prod(field.shape), field.shape)
    else:
        (values,) = arrays(field.file, field.dtype)
    if field.offsets:
        bounds = flat(field.offsets, _INT64).as_bounds()
        values = ListLayout(bounds.rows, bounds, values, values.rows)
    if values.rows < 0:
        raise ValueError
    return [values]
