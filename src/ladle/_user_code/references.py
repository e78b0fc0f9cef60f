"""Walks the objects that the user's code can reach: attributes, closures and global variables."""

import contextlib
import gc
import itertools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_MAX_OBJECTS = 200_000
_SAMPLE = 64  # the rest of a longer container is searched only if this many entries have a match
_MAX_ATTRIBUTES = 1024  # a dict up to this size is searched whole
_PLAIN = frozenset([int, float, complex, bool, str, bytes, range, type(None)])
_CONTAINERS = (list, tuple, dict, set, frozenset)
_LIBRARY_FOLDERS = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
# Their classes have many methods, and those use no generator but the global ones.
_SKIPPED_PACKAGES = sys.stdlib_module_names | {"datasets", "numpy", "pandas", "torch"}


def find(root: object, matches: Callable[[Any], bool]) -> list[Any]:
    """The reachable objects that match, in an order that is the same in every process.

    It follows all global variables that the user's functions name. Of an installed library's, it
    looks only at those that match or are functions of the same module.
    """
    search = _Search(matches)
    search.visit([root])
    return search.found


def names_used(code: types.CodeType) -> list[str]:
    """The global variables and attributes that a function and its inner functions name."""
    inner = (one for one in code.co_consts if isinstance(one, types.CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(map(names_used, inner))]


def is_users_function(value: Any) -> bool:
    if type(value) is not types.FunctionType or _package(value) == "ladle":
        return False
    return not is_library_code(value.__code__)


def is_library_code(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARY_FOLDERS)


class _Search:
    def __init__(self, matches: Callable[[Any], bool]) -> None:
        self._matches = matches
        self._seen: dict[int, object] = {}  # holds each, so that its id is not reused
        self.found: list[Any] = []

    def visit(self, values: Iterable[object]) -> None:
        waiting = list(values)
        for value in waiting:  # which grows
            if type(value) in _PLAIN or id(value) in self._seen:
                continue
            if len(self._seen) == _MAX_OBJECTS:
                return
            self._seen[id(value)] = value
            if self._matches(value):
                self.found.append(value)
            waiting += self._referents(value)

    def _referents(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind in _CONTAINERS:
            return self._entries(value)
        if kind is types.FunctionType:
            return self._variables(value)
        if issubclass(kind, type):
            classes = itertools.filterfalse(_is_skipped, value.__mro__)
            return [member for one in classes for member in vars(one).values()]
        if issubclass(kind, types.ModuleType | types.FrameType):
            return ()
        # Python creates this dict on demand, and the order must not depend on whether it has.
        with contextlib.suppress(Exception):
            object.__getattribute__(value, "__dict__")
        referents = gc.get_referents(value)
        attributes = [one for one in referents if type(one) is dict][:_SAMPLE]
        return [kind, *attributes, *self._entries(referents)]

    def _entries(self, container: Any) -> Iterable[object]:
        is_dict = type(container) is dict
        entries = container.values() if is_dict else container
        if len(entries) <= (_MAX_ATTRIBUTES if is_dict else _SAMPLE):
            return list(entries)
        before = len(self.found)
        self.visit(itertools.islice(entries, _SAMPLE))
        return list(entries) if len(self.found) > before else ()

    def _variables(self, function: types.FunctionType) -> Iterator[object]:
        for cell in function.__closure__ or ():
            yield from gc.get_referents(cell)
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        if _is_skipped(function):
            return
        names, is_users = names_used(function.__code__), is_users_function(function)
        for value in map(function.__globals__.get, names):
            if is_users and type(value) is types.ModuleType:
                yield from map(vars(value).get, names)
            elif is_users or self._matches(value) or _shares_module(value, function):
                yield value


def _shares_module(value: object, function: types.FunctionType) -> bool:
    return type(value) is types.FunctionType and value.__globals__ is function.__globals__


def _is_skipped(class_or_function: Any) -> bool:
    if (package := _package(class_or_function)) not in _SKIPPED_PACKAGES:
        return package == "ladle"
    # Users call their own packages "datasets" too.
    path = getattr(sys.modules.get(package), "__file__", None)
    return path is None or path.startswith(_LIBRARY_FOLDERS)


def _package(class_or_function: Any) -> str:
    return str(class_or_function.__module__).partition(".")[0]
