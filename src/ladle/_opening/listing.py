"""From a path, a folder or a glob to data files in natural order."""

import bisect
import errno
import fnmatch
import glob
import os
import re
import warnings
from collections.abc import Collection, Iterator

from ladle._errors import DataError
from ladle._formats import manifest, raw

_ARRAY_SUFFIXES = (".npy", ".npz")
_NUMBER = re.compile(r"0*([0-9]+)")
WILDCARD = re.compile(r"[*?\[]")


Listings = dict[str, list[str]]  # the sorted names in each folder


def list_files(path: str, with_raw: bool, listings: Listings | None = None) -> list[str]:
    """Absolute paths. A saved dataset is listed as its manifest.

    `listings` is filled and used by globs, so that thousands of them list their folder once.
    """
    if not path:
        raise FileNotFoundError(errno.ENOENT, "ladle.open was given an empty path", path)
    path = absolute(os.path.expanduser(path))
    suffixes = data_suffixes(with_raw)
    if os.path.isdir(path):
        found = list(walk(path, suffixes))
    elif os.path.lexists(path) or not WILDCARD.search(path):
        os.stat(path)
        return [path]
    else:
        found = list(dict.fromkeys(_matches(path, suffixes, {} if listings is None else listings)))
    if not found:
        raise no_data_files(path)
    return sorted(found, key=natural_key)


def data_suffixes(with_raw: bool) -> tuple[str, ...]:
    return _ARRAY_SUFFIXES + raw.SUFFIXES if with_raw else _ARRAY_SUFFIXES


def no_data_files(path: str) -> DataError:
    return DataError(
        f"{path} has no data files: no .npy or .npz, and nothing with a {raw.SIDECAR} sidecar. "
        f"For headerless {', '.join(raw.SUFFIXES)} files, pass dtype= and shape=."
    )


def natural_key(path: str) -> str:
    """1, 2, 10, folder by folder, whatever the letter case or the locale."""
    # A number becomes its length and its digits, behind a mark that sorts before any letter.
    spelled = _NUMBER.sub(lambda number: f"\2{len(number[1]):03}{number[1]}", path.lower())
    return f"{spelled.replace(os.sep, chr(1))}\0{path}"


def absolute(path: str) -> str:
    # abspath would drop "link/..", which is not where the system goes.
    if os.pardir in path.split(os.sep):
        above, _, below = f"{path}{os.sep}".rpartition(os.pardir + os.sep)
        path = os.path.join(os.path.realpath(above + os.pardir), below)
    return os.path.abspath(path)


def walk(
    top: str,
    suffixes: tuple[str, ...],
    arrays: bool = True,
    seen: dict[tuple[int, int], str] | None = None,
) -> Iterator[str]:
    """Files with these suffixes and, with `arrays`, saved datasets and files with a sidecar."""
    seen = {} if seen is None else seen
    # Real folders go before links to folders, so that one reached twice has its real name.
    folders, links, files = [top], [], set()
    linked_folders: list[str] = []
    while folders or linked_folders:
        folder = (folders or linked_folders).pop()
        status = os.stat(folder)
        if seen.setdefault((status.st_dev, status.st_ino), folder) != folder:
            continue
        entries = visible_entries(folder)
        if arrays and manifest.NAME in entries:
            yield _saved_dataset(entries, suffixes)
            continue
        described = described_files(entries) if arrays else set()
        yield from (os.path.join(folder, name) for name in described - entries.keys())
        for name, entry in entries.items():
            if entry.is_dir():
                (linked_folders if entry.is_symlink() else folders).append(entry.path)
            elif name.lower().endswith(suffixes) or name in described:
                if entry.is_symlink():
                    links.append(entry.path)
                else:
                    files.add(entry.path)
                    yield entry.path
    for link in links:
        folder, name = os.path.split(os.path.realpath(link))
        status = os.stat(folder if os.path.exists(link) else link)
        target = os.path.join(seen.get((status.st_dev, status.st_ino), ""), name)
        if target not in files:
            yield link
            continue
        warnings.warn(
            f"{link} is a link to {target}, so its rows are served once, not twice. To repeat "
            "them, name both in a list.",
            stacklevel=2,
        )


def described_files(names: Collection[str]) -> set[str]:
    """Files with a sidecar. Their like that lack either half are included, for open to refuse."""
    sidecars = {name.removesuffix(raw.SIDECAR) for name in names if name.endswith(raw.SIDECAR)}
    described = {name for name in sidecars if name in names}
    kinds = tuple({os.path.splitext(name)[1] for name in described} - {""})
    return described | {name for name in (*sidecars, *names) if name.endswith(kinds)}


def visible_entries(folder: str) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name, reverse=True)
    except PermissionError:
        raise DataError(
            f"{folder} cannot be listed: permission denied. Give this user access, or leave the "
            "folder out with a glob."
        ) from None
    return {one.name: one for one in entries if one.name[0] != "." and one.name != "lost+found"}


def _saved_dataset(entries: dict[str, os.DirEntry[str]], suffixes: tuple[str, ...]) -> str:
    path = entries[manifest.NAME].path
    listed = set(manifest.read(path).files.values())
    for name, entry in entries.items():
        if name not in listed and (entry.is_dir() or name.lower().endswith(suffixes)):
            raise not_saved(entry.path, path)
    return path


def not_saved(stray: str, manifest_path: str) -> DataError:
    return DataError(
        f"{stray} is not part of the dataset saved in its folder, so its rows would be left out. "
        f"Move it elsewhere, or open {manifest_path} for the saved dataset alone."
    )


def with_any_case(pattern: str) -> tuple[str, bool]:
    """A glob whose suffix matches in any letter case, and whether it names one."""
    stem, suffix = os.path.splitext(pattern)
    if not suffix or WILDCARD.search(suffix):
        return pattern, False
    return stem + re.sub(
        "[a-zA-Z]", lambda one: f"[{one[0].lower()}{one[0].upper()}]", suffix
    ), True


def _glob(pattern: str, root: str, listings: Listings) -> list[str]:
    if os.sep in pattern or "**" in pattern:
        return glob.glob(pattern, root_dir=root, recursive=True)
    if root not in listings:
        listings[root] = sorted(os.listdir(root))
    names, prefix = listings[root], WILDCARD.split(pattern, 1)[0]
    first = bisect.bisect_left(names, prefix)
    end = bisect.bisect_right(names, prefix, first, key=lambda name: name[: len(prefix)])
    return [name for name in fnmatch.filter(names[first:end], pattern) if prefix or name[0] != "."]


def _matches(pattern: str, suffixes: tuple[str, ...], listings: Listings) -> Iterator[str]:
    # The folders that exist are taken as they are spelled, brackets and all.
    root = os.path.dirname(pattern)
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    below, names_a_suffix = with_any_case(pattern[len(root) :].lstrip(os.sep))
    matches = _glob(below, root, listings)
    if not matches:
        raise FileNotFoundError(errno.ENOENT, "No file matches", pattern)
    seen: dict[tuple[int, int], str] = {}
    files = []
    saved: set[str] = set()
    for match in sorted(matches):
        path = os.path.normpath(os.path.join(root, match))
        if os.path.isdir(path):
            found = list(walk(path, suffixes, seen=seen))
            saved.update(os.path.dirname(one) for one in found if is_manifest(one))
            yield from found
        elif (
            names_a_suffix or path.lower().endswith(suffixes) or os.path.exists(path + raw.SIDECAR)
        ):
            files.append(path)
    yield from (path for path in files if os.path.dirname(path) not in saved)


def is_manifest(path: str) -> bool:
    return os.path.basename(path) == manifest.NAME
