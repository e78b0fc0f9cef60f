"""What describes a dataset's rows: fields, and the names of classes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ladle._errors import DataError
from ladle._types import DType, Shape

# A class's name by its label: a list where the labels are 0, 1, 2..., else a dict.
Classes = list[str] | dict[int, str]


@dataclass(frozen=True)
class Field:
    """The dtype and shape of one row of a field."""

    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"

    @property
    def _is_ragged(self) -> bool:
        return False


def length_name(field: str) -> str:
    return f"{field}_length"


def field_bytes(field: Field) -> int:
    return math.prod(field.shape) * field.dtype.itemsize


def by_label(classes: Classes) -> dict[int, str]:
    return classes if isinstance(classes, dict) else dict(enumerate(classes))


def common_classes(parts: Iterable[tuple[str, Classes | None]]) -> Classes | None:
    """The classes of named parts that are served together, whose labels must mean the same."""
    known = [(part, classes) for part, classes in parts if classes is not None]
    if all(classes == known[0][1] for _, classes in known):
        return known[0][1] if known else None
    names: dict[int, str] = {}
    labels: dict[str, int] = {}
    for part, classes in known:
        for label, name in by_label(classes).items():
            if names.setdefault(label, name) != name or labels.setdefault(name, label) != label:
                raise DataError(
                    f"{part} gives the class {name!r} the label {label}, but what comes before it "
                    "numbers the classes otherwise. Give open_images the same classes= for all."
                )
    return list(names.values()) if all(isinstance(one, list) for _, one in known) else names
