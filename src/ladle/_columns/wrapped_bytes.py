"""Identifies the rows of a wrapped dataset by what can be seen without running any of its code."""

import hashlib
import sys
from typing import Any

import numpy as np

from ladle._arrays import Index, groups, starts_of
from ladle._columns.stored_bytes import joined, number_bytes, value_bytes_of
from ladle._native import locate

_MAX_VALUES = 256  # of a row, since an array's rows may be large


def wrapped_bytes(dataset: Any, index: Index) -> list[bytes]:
    """For `Column.stored_bytes`. A dataset of an unknown kind gives only its row numbers."""
    attributes = _attributes(dataset)
    if _is(dataset, "torch.utils.data", "Subset"):
        if (indices := _integers(attributes.get("indices"))) is not None:
            return _selected(attributes.get("dataset"), indices, index)
    elif _is(dataset, "torch.utils.data", "ConcatDataset"):
        if (ends := _integers(attributes.get("cumulative_sizes"))) is not None:
            return _concatenated(attributes["datasets"], ends, index)
    elif _is(dataset, "torch.utils.data", "TensorDataset"):
        each = [wrapped_bytes(tensor, index) for tensor in attributes.get("tensors", ())]
        if each:
            return [joined(row) for row in zip(*each, strict=True)]
    elif _is(dataset, "datasets", "Dataset"):
        # Its fingerprint changes with its files' paths, so only its selection of rows is used.
        if (table := attributes.get("_indices")) is not None:
            return _selected(None, table.column(0).to_numpy().astype(np.int64), index)
    elif _is_builtin_sequence(dataset):
        return [number_bytes(row) + _item_bytes(dataset[row]) for row in index.tolist()]
    return [number_bytes(row) for row in index.tolist()]


def _attributes(dataset: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(dataset, "__dict__"))
    except AttributeError:
        return {}


def _is(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.Tensor and value.layout == torch.strided


def _is_builtin_sequence(value: Any) -> bool:
    """A subclass may have its own __getitem__."""
    return type(value) in (list, tuple, range, np.ndarray, np.memmap) or _is_tensor(value)


def _integers(values: Any) -> Index | None:
    if not _is_builtin_sequence(values):
        return None
    array = np.asarray(values.cpu() if _is_tensor(values) else values)
    return array.astype(np.int64) if array.dtype.kind in "iu" and array.ndim == 1 else None


def _selected(dataset: Any, indices: Index, index: Index) -> list[bytes]:
    digest = hashlib.sha256(indices.astype("<i8").tobytes()).digest()
    if len(index) and index.max() >= len(indices):  # a subclass has a length of its own
        return [digest] * len(index)
    return [digest + one for one in wrapped_bytes(dataset, indices[index])]


def _concatenated(parts: list[Any], ends: Index, index: Index) -> list[bytes]:
    starts = starts_of(np.diff(ends, prepend=0))
    found, index = np.empty(len(index), object), index % starts[-1]
    for part, slots in groups(locate(starts, index)):
        own = wrapped_bytes(parts[part], index[slots] - starts[part])
        found[slots] = np.fromiter(
            (number_bytes(*starts[part : part + 2]) + o for o in own), object
        )
    return list(found)


def _item_bytes(item: Any) -> bytes:
    """Strings are left out if they may be paths, which change when the data moves."""
    if type(item) is dict:
        item = list(item.values())
    if type(item) in (list, tuple):
        return joined([_item_bytes(one) for one in item[:_MAX_VALUES]])
    if _is_tensor(item):
        step = item.numel() // _MAX_VALUES + 1
        return repr(item.detach().reshape(-1)[::step].tolist()).encode()
    if type(item) in (np.ndarray, np.memmap) or isinstance(item, np.generic):
        values = np.asarray(item)
        values = values.flat[:: values.size // _MAX_VALUES + 1]
        is_text = values.dtype.hasobject or values.dtype.kind in "SU"
        return _item_bytes(values.tolist()) if is_text else value_bytes_of(values)
    if type(item) is str and ("/" in item or "\\" in item or "." in item[-6:-1]):
        return b""
    return value_bytes_of(item) if type(item) in (str, bytes, int, float, bool) else b""
