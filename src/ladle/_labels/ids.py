"""Checks on the class ids that users pass."""

from typing import Any

import numpy as np

from ladle._arrays import Index


def id_array(ids: Any) -> Index:
    given = np.asarray(ids)
    if not given.size:
        return np.empty(given.shape, np.int64)
    if given.dtype.kind == "f":
        raise TypeError(
            f"Class ids must be integers, not {given.dtype}. Floats merge large ids (float32 "
            "cannot tell 16,777,217 from 16,777,216), so keep ids as int64 from where they are "
            "read."
        )
    if given.dtype.kind not in "iu":
        raise TypeError(
            f"Class ids must be integers that fit in int64, not {given.dtype}. A ladle.Vocab "
            "gives ids to names and to larger numbers."
        )
    if given.dtype.kind == "u" and int(given.max()) >= 2**63:
        raise ValueError(
            f"The class id {given.max()} does not fit in int64. A ladle.Vocab gives ids to larger "
            "numbers."
        )
    return given.astype(np.int64, copy=False)


def check_not_negative(ids: Index) -> None:
    if ids.size and (least := int(ids.min())) < 0:
        raise ValueError(
            f"Class ids must not be negative, but one is {least}. If it marks an unknown or "
            "ignored label, leave those rows out first."
        )
