"""Sends a spawned worker the global variables that the user's functions read.

The worker imports each module afresh, so it would not see what has been assigned since, such as
the arguments that a script parses under `if __name__ == "__main__":`.
"""

import contextlib
import io
import pickle
import types
from typing import Any

from ladle._user_code import references

_MAX_BYTES = 2**20  # a larger value is data, which the worker's own import has loaded too
_DEFINITIONS = (types.ModuleType, types.FunctionType, type)

# By a function's module and the variable's name: the pickled value.
Globals = dict[tuple[str, str], bytes]


def collect(root: object) -> Globals:
    found: Globals = {}
    for function in references.find(root, references.is_users_function):
        variables = function.__globals__
        for name in set(references.names_used(function.__code__)) & variables.keys():
            is_definition = issubclass(type(variables[name]), _DEFINITIONS)
            if not is_definition and (pickled := _pickled(variables[name])):
                found[_module_of(function), name] = pickled
    return found


def assign(root: object, values: Globals) -> None:
    """Equal values are left alone, since one such as `object()` may be compared by identity."""
    functions = references.find(root, references.is_users_function)
    modules = {_module_of(function): function.__globals__ for function in functions}
    for (module, name), pickled in values.items():
        variables = modules.get(module, {})
        if name not in variables or _pickled(variables[name]) != pickled:
            variables[name] = pickle.loads(pickled)


def _pickled(value: object) -> bytes | None:
    """None if it is large, or is something like a file or a lock, of which a worker has its own."""
    with contextlib.suppress(Exception):
        _SmallPickler(file := _SmallFile()).dump(value)
        return file.getvalue()
    return None


def _module_of(function: types.FunctionType) -> str:
    name = str(function.__globals__.get("__name__"))
    return "__main__" if name == "__mp_main__" else name


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() > _MAX_BYTES:
            raise OverflowError
        return super().write(data)


class _SmallPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if getattr(value, "nbytes", 0) > _MAX_BYTES:  # before a memmap is read whole
            raise OverflowError
        return NotImplemented
