"""The Python literals that .npy headers are written in.

ast.literal_eval rejects Python 2's long integers and sizes such as np.int64(2), and a damaged
header can make it use hundreds of megabytes or overflow the C stack.
"""

import ast
import re
from collections.abc import Iterator
from typing import Any

_TOKEN = re.compile(r"""[ub]?(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")|-?\w[\w.]*|\S""")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_WORDS = {"True": True, "False": False, "np.True_": True, "np.False_": False}
# open_memmap writes the repr of whatever it is given. Each of these stands for its one argument.
_WRAPPER = re.compile(r"np\.(u?int(8|16|32|64|c|p)|u?long(long)?|str_)|torch\.Size|array|tensor")
_MAX_DEPTH = 64


def parse(text: str) -> Any:
    """Raises ValueError or SyntaxError for anything but strings, integers, bools and containers."""
    tokens = (match[0] for match in _TOKEN.finditer(text))
    value = _value(next(tokens, ""), tokens, 0)
    if extra := next(tokens, ""):
        raise ValueError(f"{extra!r} follows its end")
    return value


def _value(token: str, tokens: Iterator[str], depth: int) -> Any:
    if token in _CLOSERS:
        return _container(token, tokens, depth + 1)
    if token in _WORDS:
        return _WORDS[token]
    if _WRAPPER.fullmatch(token) and next(tokens, "") == "(":
        (argument,) = _container("(", tokens, depth + 1)
        return argument
    if token.endswith(("'", '"')) and len(token) > 1:
        return ast.literal_eval(token) if "\\" in token or token[0] in "ub" else token[1:-1]
    return int(token.removesuffix("L"))


def _container(opener: str, tokens: Iterator[str], depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    items, separator = [], ","
    while separator == "," and (token := next(tokens, "")) != _CLOSERS[opener]:
        item = _value(token, tokens, depth)
        if opener == "{":
            if next(tokens, "") != ":":
                raise ValueError("a colon is missing")
            item = item, _value(next(tokens, ""), tokens, depth)
        items.append(item)
        separator = next(tokens, "")
    if separator not in (",", _CLOSERS[opener]):
        raise ValueError("a comma or a bracket is missing")
    return {"{": dict, "(": tuple, "[": list}[opener](items)
