"""Resizes one image of (height, width, bands)."""

import importlib.util
import threading
from typing import Any

import numpy as np

from ladle._arrays import Array
from ladle._errors import needs_extra

with needs_extra("images", "Resizing images"):
    from PIL import Image

# It is several times faster than Pillow, but has no wheels for ARM on Linux or Windows.
library: Any = None
if importlib.util.find_spec("cykooz_resizer"):
    library = importlib.import_module("cykooz_resizer")

Box = tuple[float, float, float, float]  # top, left, height, width

_TYPES = {np.dtype(np.uint8): "U8", np.dtype(np.uint16): "U16", np.dtype(np.float32): "F32"}
_thread = threading.local()


def nearest(values: Array, size: tuple[int, int]) -> Array:
    """Takes the pixel under each centre, as Pillow does, so that it lines up with `bilinear`."""
    for axis, side in enumerate(size):
        centres = (2 * np.arange(side) + 1) * values.shape[axis] // (2 * side)
        values = values.take(centres, axis)
    return values


def bilinear(values: Array, size: tuple[int, int], box: Box | None = None) -> Array:
    """Antialiased. The two libraries agree to within 1/255."""
    height, width, bands = values.shape
    dtype = values.dtype
    if (height, width) == size and box is None:
        return values
    if dtype not in _TYPES or (dtype == np.uint16 and not library):
        resized = bilinear(values.astype(np.float32), size, box)
        return (resized.round() if dtype.kind in "biu" else resized).astype(dtype)
    if not library:
        return _with_pillow(values, size, box or (0, 0, height, width))
    if bands > 4:
        parts = (bilinear(values[..., at : at + 4], size, box) for at in range(0, bands, 4))
        return np.concatenate(list(parts), axis=2)
    kind = library.PixelType[f"{_TYPES[dtype]}x{bands}" if bands > 1 else _TYPES[dtype]]
    source = library.ImageData(width, height, kind, values.tobytes())
    target = library.ImageData(size[1], size[0], kind)
    crop = library.CropBox(box[1], box[0], box[3], box[2]) if box else None
    if not hasattr(_thread, "resizer"):
        _thread.resizer = library.Resizer()  # it keeps its working memory
    method = library.ResizeAlg.convolution(library.FilterType.bilinear)
    _thread.resizer.resize(source, target, library.ResizeOptions(method, False, crop))
    return np.frombuffer(target.get_buffer(), dtype).reshape(*size, bands)


def _with_pillow(values: Array, size: tuple[int, int], box: Box) -> Array:
    """Band by band unless it is RGB, since Pillow would take a fourth band for alpha."""
    top, left, height, width = box
    corners = left, top, min(left + width, values.shape[1]), min(top + height, values.shape[0])
    is_rgb = values.dtype == np.uint8 and values.shape[2] == 3
    images = map(Image.fromarray, [values] if is_rgb else np.moveaxis(values, 2, 0))
    resized = (one.resize(size[::-1], Image.Resampling.BILINEAR, corners) for one in images)
    return np.dstack(list(map(np.asarray, resized)))
