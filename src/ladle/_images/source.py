"""The source for image files."""

import numpy as np

from ladle._arrays import Array, Batch, Index, PathFilter
from ladle._columns.column import Boundaries, ReadContext, Traits
from ladle._columns.fields import Classes, Field
from ladle._columns.fused_ops import apply_all_ops
from ladle._errors import DataError
from ladle._images.decoding import Size, decode
from ladle._images.paths import Paths
from ladle._rowmaps import locate


class ImageSource:
    """The images from starts[f] up to starts[f + 1] are of the class labels[f]."""

    def __init__(
        self, paths: Paths, starts: Index, labels: Index, classes: Classes, size: Size | None
    ) -> None:
        self._paths, self._starts, self._labels, self._size = paths, starts, labels, size
        shape = (3, *size) if size else decode(paths[0], None).shape
        self.fields = {"image": Field(np.dtype(np.uint8), shape), "label": Field(labels.dtype, ())}
        self.traits = Traits(is_slow=True, classes=classes)

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, index: Index, reading: ReadContext) -> Batch:
        batch = {}
        for name in reading.names:
            if name == "label":
                batch[name] = self._labels[locate(self._starts, index)]
                continue
            field = self.fields[name]
            images = batch[name] = reading.allocate((len(index), *field.shape), field.dtype)
            for image, row in zip(images, index.tolist(), strict=True):
                image[:] = self._pixels(self._paths[row])
        return apply_all_ops(batch, reading.field_ops, reading.allocate)

    def _pixels(self, path: str) -> Array:
        pixels, shape = decode(path, self._size), self.fields["image"].shape
        if pixels.shape != shape:
            raise DataError(
                f"{path} has the height and width {pixels.shape[1:]}, but {self._paths[0]} has "
                f"{shape[1:]}. Pass size= to open_images."
            )
        return pixels

    def boundaries(self) -> list[Boundaries]:
        return [Boundaries(self._paths, np.arange(len(self) + 1, dtype=np.int64), is_distinct=True)]

    def check(self, also: PathFilter | None = None) -> None:
        """Each read opens its files afresh, so there is nothing to go stale."""
