"""The columns of an image folder."""

import numpy as np

from ladle._arrays import Array, Index
from ladle._columns.column import Boundaries, Column, ReadContext, Traits
from ladle._columns.fields import Field
from ladle._errors import DataError
from ladle._images.decoding import Size, decode
from ladle._images.paths import Paths
from ladle._native import locate


class ImageColumn(Column):
    traits = Traits(is_slow=True)  # each read reopens its files, so changes need no check

    def __init__(self, paths: Paths, size: Size | None) -> None:
        self._paths, self._size, self.length = paths, size, len(paths)
        self.field = Field(np.dtype(np.uint8), (3, *size) if size else decode(paths[0], None).shape)

    def read(self, context: ReadContext) -> Array:
        images = context.empty(self.field)
        for image, row in zip(images, context.index.tolist(), strict=True):
            pixels = decode(self._paths[row], self._size)
            if pixels.shape != image.shape:
                raise DataError(
                    f"{self._paths[row]} has height and width {pixels.shape[1:]}, but "
                    f"{self._paths[0]} has {image.shape[1:]}. Pass size= to open_images."
                )
            image[:] = pixels
        return images

    def boundaries(self) -> list[Boundaries]:
        return [Boundaries(self._paths, np.arange(self.length + 1), is_distinct=True)]


class LabelColumn(Column):
    """The rows from starts[c] up to starts[c + 1] have the label labels[c]."""

    field, traits = Field(np.dtype(np.int64), ()), Traits()

    def __init__(self, starts: Index, labels: Index) -> None:
        self._starts, self._labels, self.length = starts, labels, int(starts[-1])

    def read(self, context: ReadContext) -> Array:
        return self._labels[locate(self._starts, context.index)]
