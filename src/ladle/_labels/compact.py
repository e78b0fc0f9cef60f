"""Dense targets for a batch's class ids, with sampled negatives beside them."""

import zlib
from typing import Any

import numpy as np

from ladle._arguments import checked_int, checked_seed
from ladle._arrays import Index
from ladle._permutation import MAX_ROWS, Purpose, derive_key, permute

_MAX_NEGATIVES = 10**8


def compact(
    ids: Any, negatives: int = 0, num_classes: int | None = None, seed: int | None = None
) -> tuple[Index, Index]:
    """Sorted `classes`, and `targets` that number them, so that `classes[targets] == ids`.

    Args:
        ids: Class ids of any shape: integers from 0 up.
        negatives: How many classes to add that are not among `ids`, drawn uniformly without
            replacement. If there are fewer, all are added.
        num_classes: Negatives come from `range(num_classes)`.
        seed: Picks the negatives; pass the step. By default it is made from `ids`.
    """
    given = id_array(ids)
    check_not_negative(given)
    negatives = checked_int("negatives", negatives, 0)
    seed = zlib.crc32(given.astype("<i8").tobytes()) if seed is None else checked_seed(seed)
    classes = np.unique(given)
    if num_classes is not None:
        num_classes = checked_int("num_classes", num_classes, 0)
        if num_classes > MAX_ROWS:
            raise ValueError(f"num_classes must be at most 2**62, not {num_classes:,}.")
        if classes.size and int(classes[-1]) >= num_classes:
            raise ValueError(
                f"The class id {classes[-1]:,} is not below num_classes={num_classes:,}. Pass "
                "one more than the largest id, such as vocab.id_limit."
            )
        if min(negatives, num_classes) > _MAX_NEGATIVES:
            raise ValueError(f"negatives must be at most {_MAX_NEGATIVES:,}, not {negatives:,}.")
        drawn = draw_negatives(classes, negatives, num_classes, seed)
        classes = np.sort(np.concatenate([classes, drawn]))
    elif negatives:
        raise ValueError("negatives needs num_classes, to draw from: pass vocab.id_limit.")
    return classes, np.asarray(np.searchsorted(classes, given), np.int64)


def draw_negatives(taken: Index, count: int, limit: int, *seeds: int) -> Index:
    """Up to `count` different numbers below `limit`, none of them in the sorted `taken`."""
    free = limit - len(taken)
    places = np.arange(min(count, free), dtype=np.int64)
    if 0 < count < free:
        permute(places, free, derive_key(Purpose.SAMPLE, *seeds))
    # taken[i] has taken[i] - i free numbers below it, which says how many each place must skip.
    return places + np.searchsorted(taken - np.arange(len(taken)), places, "right")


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


compact.__module__ = "ladle"
