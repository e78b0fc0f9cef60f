"""Operations on names that may be local paths or URLs."""

import os
import posixpath
from collections.abc import Sequence


def join_path(folder: str, *names: str) -> str:
    """Slashes in the names become the system's separators, unless the folder is a URL."""
    if "://" in folder:
        return posixpath.join(folder, *map(with_slashes, names))
    return os.path.join(folder, *(name.replace("/", os.sep) for name in names))


def common_folder(paths: Sequence[str]) -> str:
    """With its final separator. os.path.commonpath would break a URL."""
    prefix = os.path.commonprefix([min(paths), max(paths)])  # noqa: RUF071
    return prefix[: with_slashes(prefix).rfind("/") + 1]


def with_slashes(path: str) -> str:
    return path.replace(os.sep, "/")
