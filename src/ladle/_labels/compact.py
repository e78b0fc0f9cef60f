"""Checks on class ids, and their conversion to dense targets with sampled negatives."""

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
    """Return sorted `classes` and dense `targets`, such that `classes[targets] == ids`.

    >>> ladle.compact([900, 4, 900])
    (array([  4, 900]), array([1, 0, 1]))

    Args:
        ids: Non-negative integer class ids, of any shape.
        negatives: Number of classes to add that are not in `ids`, sampled uniformly without
            replacement. If fewer exist, all of them are added.
        num_classes: Negatives are sampled from `range(num_classes)`.
        seed: Seed for the negatives, such as the step number. By default, a hash of `ids`.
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
        raise ValueError("negatives needs num_classes to sample from, such as vocab.id_limit.")
    return classes, np.asarray(np.searchsorted(classes, given), np.int64)


def draw_negatives(taken: Index, count: int, limit: int, *seeds: int) -> Index:
    """Sample up to `count` distinct numbers below `limit` that are not in the sorted `taken`."""
    free = limit - len(taken)
    drawn = np.arange(min(count, free), dtype=np.int64)
    if 0 < count < free:
        permute(drawn, free, derive_key(Purpose.SAMPLE, *seeds))
    # There are taken[i] - i free numbers below taken[i], so this gives the n-th free number.
    return drawn + np.searchsorted(taken - np.arange(len(taken)), drawn, "right")


def id_array(ids: Any) -> Index:
    given = np.asarray(ids)
    if not given.size:
        return np.empty(given.shape, np.int64)
    if given.dtype.kind == "f":
        raise TypeError(
            f"Class ids must be integers, not {given.dtype}. Floats round large ids (in float32, "
            "16,777,217 becomes 16,777,216), so read ids as int64 and keep them so."
        )
    if given.dtype.kind not in "iu":
        raise TypeError(
            f"Class ids must be integers that fit in int64, not {given.dtype}. Use a ladle.Vocab "
            "to map names or larger numbers to ids."
        )
    if given.dtype.kind == "u" and int(given.max()) >= 2**63:
        raise ValueError(
            f"The class id {given.max()} does not fit in int64. Use a ladle.Vocab to map larger "
            "numbers to ids."
        )
    return given.astype(np.int64, copy=False)


def check_not_negative(ids: Index) -> None:
    if ids.size and (least := int(ids.min())) < 0:
        raise ValueError(
            f"Class ids must not be negative, but one is {least}. If it marks an unknown or "
            "ignored label, leave those rows out first."
        )


compact.__module__ = "ladle"
