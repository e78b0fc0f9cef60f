"""Opens the folder that Dataset.save wrote."""

import dataclasses
import math
import os
from typing import Any

import numpy as np

from ladle import _formats
from ladle._dtypes import as_dtype
from ladle._errors import DataError, argument, count_text
from ladle._formats import manifest
from ladle._formats.format import OpenOptions
from ladle._formats.layouts import (
    BYTE,
    ArrayLayout,
    BitLayout,
    Layout,
    ListLayout,
    NullableLayout,
    StringLayout,
)
from ladle._opening.files import open_data_file
from ladle._opening.listing import FileSystem, read_manifest
from ladle._opening.shards import Shard, parts_of
from ladle._paths import join_path

_INT64 = np.dtype(np.int64)


def saved_shard(system: FileSystem, path: str, options: OpenOptions) -> Shard:
    saved, folder = read_manifest(system, path), os.path.dirname(path)
    if options.row_per_file:
        raise DataError(
            f"{folder} is a saved dataset of many rows. Leave out {argument('row_per_file', True)}."
        )
    fields, pads = {}, {}
    for name, field in saved.fields.items():
        try:
            parts = _layouts(system, folder, field)
            if sum(part.rows for part in parts) != saved.rows:
                raise ValueError
            if field.pad_bytes and isinstance(parts[0], ArrayLayout):
                pad = bytes.fromhex(field.pad_bytes)
                pads[name] = np.frombuffer(pad, parts[0].dtype).reshape(())
        except (ValueError, IndexError):
            raise DataError(
                f"{join_path(folder, field.file)} does not hold the "
                f"{count_text(saved.rows, 'row')} that {path} lists. Copy or save it again."
            ) from None
        fields[name] = parts_of(folder, None, None, parts, options)
    masks = [name for name, field in saved.fields.items() if field.mask]
    return Shard(folder, dict(fields), False, saved.classes, pads, masks)


def _layouts(system: FileSystem, folder: str, field: manifest.SavedField) -> list[Layout]:
    """Raises ValueError if the files do not go together."""

    def arrays(name: str, dtype: Any = None) -> list[ArrayLayout]:
        path = join_path(folder, name)
        if name == manifest.NAME or system.size(path) is None:
            raise DataError(f"{path} is missing from its saved dataset. Copy or save it again.")
        with open_data_file(system, path, OpenOptions(dtype and as_dtype(dtype))) as file:
            found: Any = _formats.describe(file).get(None)
        if not isinstance(found, list) or not all(isinstance(one, ArrayLayout) for one in found):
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
        bounds, pad = flat(field.offsets, _INT64).as_bounds(), np.array(field.pad_value, object)
        if field.pad_bytes is not None:
            data_type = values.dtype if isinstance(values, ArrayLayout) else None
            raw = bytes.fromhex(field.pad_bytes)
            pad = np.frombuffer(raw, data_type).reshape(()) if data_type else np.array(raw, object)
        elif isinstance(values, ArrayLayout):
            raise ValueError
        values = ListLayout(bounds.rows, bounds, values, values.rows, pad=pad)
    if values.rows < 0:
        raise ValueError
    return [values]
