"""Sorts an array's places into groups, so that Python runs once a group and not once a row."""

from collections.abc import Iterator

import numpy as np

from ladle._arrays import Index


def groups(labels: Index) -> Iterator[tuple[int, Index]]:
    """Each label that occurs, with the places where it does."""
    if len(labels):
        places = np.argsort(labels, kind="stable")
        for slots in np.split(places, np.flatnonzero(np.diff(labels[places])) + 1):
            yield int(labels[slots[0]]), slots
