"""Parses CSV rows with pyarrow, and tells and converts the kinds of cells."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ladle._arrays import DType, Index, starts_of
from ladle._formats.arrow.values import decoded
from ladle._formats.layouts import BYTE, Decoded, Target
from ladle._formats.text import numbers
from ladle._formats.text.blocks import CR
from ladle._formats.text.csv_rows import Dialect
from ladle._formats.text.csv_types import COMMAS, NULLS, CsvField
from ladle._formats.text.tables import ARROW_RUN_BYTES, numbers_in

# What pandas takes for a missing value.
_EMPTY = ["", "NaN", "nan", "-NaN", "-nan"]
_MISSING = ["NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None"]
_MISSING += ["1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"]
NULL_WORDS = _EMPTY + _MISSING
_EXPONENT = r"([eE][+-]?\d+)?"
# A cell is of the first kind that it matches.
_PATTERNS = {
    "zeros": r"0\d+(\.\d*)?|\d{4,}[eE]\d+|\d+[eE]\d{4,}",
    "int": r"[+-]?\d+",
    "float": rf"[+-]?((\d+\.?\d*|\.\d+){_EXPONENT}|(?i:inf|infinity|nan))",
    "bool": "true|True|TRUE|false|False|FALSE",
    "comma": r"[+-]?[1-9]\d{0,2},\d{3}",
    "decimal_comma": rf"[+-]?(\d+|\d{{1,3}}(\.\d{{3}})+),\d+{_EXPONENT}",
    "thousands": r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?",
}
_BLOCK_BYTES, _COLUMN_BYTES = 2**18, 2**12
_MAX_DIGITS = 30
_ZERO, _POINT = b"0."
_PARSED_DIRECTLY = ("int64", "uint64", "float64")


class Reader:
    """For the columns in `types`."""

    def __init__(self, dialect: Dialect, width: int, types: Mapping[int, Any]) -> None:
        self._names = list(map(str, range(width)))
        self._parsing = pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if dialect.has_quoting else False,
            newlines_in_values=True,
        )
        by_name = {str(column): kind for column, kind in types.items()}
        self._converting = pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=by_name,
            null_values=NULL_WORDS,
            include_columns=list(by_name),
        )

    def read(self, text: Any, sizes: Index) -> list[Any]:
        """`text` is a buffer that begins and ends with a line end, and has rows of these sizes."""
        # A block should fit the processor's cache, but no row may span three.
        size = max(_BLOCK_BYTES, _COLUMN_BYTES * len(self._names), int(sizes.max()) + 2)
        # A quoted CRLF between blocks would lose its LF.
        if (np.frombuffer(text, BYTE) == CR).any():
            size = text.size + 1
        options = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=size, column_names=self._names
        )
        with _own_signal_handlers():
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text), options, self._parsing, self._converting
            )
        if table.num_rows != len(sizes):
            raise pa.ArrowInvalid("its rows are not where they seem to be")
        return list(table.combine_chunks().to_batches()[0].columns)


@contextlib.contextmanager
def _own_signal_handlers() -> Iterator[None]:
    """On the main thread, read_csv replaces the program's handlers of SIGINT and SIGTERM.

    It then fails on such a signal, even if the program only takes note of it, or loses the signal.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pa.enable_signal_handlers(False)
    try:
        yield
    finally:
        pa.enable_signal_handlers(True)


def strings(words: Sequence[str]) -> Any:
    """pa.array would import pandas."""
    encoded = [word.encode() for word in words]
    offsets = starts_of([len(one) for one in encoded]).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(words), buffers)


_NULL_LOOKUP = pc.SetLookupOptions(strings(NULL_WORDS))


def _are_null(cells: Any) -> Any:
    return pc.is_in(cells, options=_NULL_LOOKUP)


def first_true(flags: Any) -> int:
    return int(pc.indices_nonzero(flags)[0].as_py())


def matches(cells: Any, kind: str) -> Any:
    return pc.match_substring_regex(cells, f"^[ \t]*({_PATTERNS[kind]})[ \t]*$")


def first_null(cells: Any) -> int:
    return first_true(_are_null(pc.ascii_trim(cells, " \t")))


def kinds_of(cells: Any, known: Set[str] = frozenset()) -> set[str]:
    """See csv_types.py. `known` are those of earlier cells, and some of them may be left out."""
    kinds: set[str] = set()
    # A failing cast is slow, so it is tried only where earlier cells suggest it.
    if known & numbers.KINDS and not known & {"untidy", *COMMAS}:
        if known & NULLS or not np.diff(_offsets(cells)).all():
            cells = _without_nulls(cells, kinds)
        with contextlib.suppress(pa.ArrowInvalid):
            if (found := _plain_number_kinds(cells, "float" in known)) is not None:
                return kinds | found
    trimmed = pc.ascii_trim(cells, " \t")
    if not trimmed.equals(cells) or pc.any(pc.starts_with(cells, "+")).as_py():
        kinds.add("untidy")
    cells = _without_nulls(trimmed, kinds)
    for kind in _PATTERNS:
        if len(cells) and pc.any(is_kind := matches(cells, kind)).as_py():
            kinds |= _integer_kinds(cells.filter(is_kind)) if kind == "int" else {kind}
            cells = cells.filter(pc.invert(is_kind))
    return kinds | {"text"} if len(cells) else kinds


def _without_nulls(cells: Any, kinds: set[str]) -> Any:
    is_null = _are_null(cells)
    if not pc.any(is_null).as_py():
        return cells
    words = pc.unique(cells.filter(is_null)).to_pylist()
    kinds.update("empty" if word in _EMPTY else "missing" for word in words)
    return cells.filter(pc.invert(is_null))


def _offsets(cells: Any) -> Index:
    return np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)


def _plain_number_kinds(cells: Any, has_floats: bool) -> set[str] | None:
    """None if a closer look is needed."""
    if not len(cells):
        return set()
    dtype = "float64" if has_floats else "int64"
    values = numbers_in(cells.cast(dtype), dtype)
    offsets, data = _offsets(cells), np.frombuffer(cells.buffers()[2], BYTE)
    firsts = offsets[:-1][(data.take(offsets[:-1]) == _ZERO) & (np.diff(offsets) > 1)]
    if (data.take(firsts + 1) != _POINT).any():  # as in 007 and 0x1F
        return None
    if not has_floats:
        return numbers.integer_kinds(int(values.min()), int(values.max()))
    is_large = np.abs(values) >= numbers.EXACT_LIMIT
    if is_large.any() and pc.any(matches(cells.filter(pa.array(is_large)), "int")).as_py():
        return None
    return None if np.isnan(values).any() else {"float"}  # pyarrow also takes nan(1) for NaN


def _integer_kinds(cells: Any) -> set[str]:
    try:
        low, high = pc.min_max(pc.ascii_ltrim(cells, "+").cast(pa.int64())).as_py().values()
    except pa.ArrowInvalid:
        values = [int(one[:_MAX_DIGITS]) for one in cells.to_pylist()]
        low, high = min(values), max(values)
    return numbers.integer_kinds(low, high)


def converted(cells: Any, field: CsvField) -> Any:
    """From text to the field's dtype. Raises ValueError if a cell is not of that type."""
    dtype = field.dtype
    if field.spelling != "plain":
        cells = pc.ascii_trim(cells, " \t")
    if pc.any(are_null := _are_null(cells)).as_py():
        cells = pc.if_else(are_null, pa.nulls(len(cells), pa.string()), cells)
    if field.spelling in ("thousands", "decimal_comma"):
        cells = pc.replace_substring(cells, "," if field.spelling == "thousands" else ".", "")
        cells = pc.replace_substring(cells, ",", ".")
    if dtype.kind == "M":
        return _times(cells, dtype)
    if dtype.kind in "iu" and field.spelling != "plain":
        cells = pc.replace_substring_regex(cells, r"^\+|\.0*$", "")
    if dtype.kind != "f":
        return cells.cast(pa.from_numpy_dtype(dtype))
    wide = cells.cast(pa.float64())
    sizes = np.abs(numbers_in(wide.drop_null(), "f8"))
    if ((sizes > float(np.finfo(dtype).max)) & (sizes < np.inf)).any():
        raise ValueError("it is out of range")
    return wide.cast(pa.from_numpy_dtype(dtype))


def _times(cells: Any, dtype: DType) -> Any:
    unit, _ = np.datetime_data(dtype)
    # pyarrow refuses more digits than the unit has, even the zeros that polars writes.
    cells = pc.replace_substring_regex(cells, r"(?:\.0+|(\.\d*[1-9])0+)($|[Z+-])", r"\1\2")
    if unit == "D":
        return pc.replace_substring_regex(cells, "[ T]00:00:00$", "").cast(pa.date32())
    has_zone = pc.any(pc.match_substring_regex(cells, r":\d\d.*(Z|[+-]\d\d(:?\d\d)?)$")).as_py()
    return cells.cast(pa.timestamp(unit, "UTC" if has_zone else None))


class Parser:
    """For these fields."""

    run_bytes = ARROW_RUN_BYTES

    def __init__(self, dialect: Dialect, width: int, fields: Sequence[CsvField]) -> None:
        types = {
            one.column: pa.from_numpy_dtype(one.dtype) if _is_direct(one) else pa.string()
            for one in fields
        }
        self._reader = Reader(dialect, width, types)
        self._places = {one: place for place, one in enumerate(fields)}
        self._converted = [one for one in fields if not (one.dtype.hasobject or _is_direct(one))]

    def parse(self, text: Any, places: Index) -> "_Columns":
        arrays = self._reader.read(text, np.diff(places))
        for field in self._converted:
            arrays[self._places[field]] = converted(arrays[self._places[field]], field)
        return _Columns(arrays, self._places)


def _is_direct(field: CsvField) -> bool:
    return field.spelling == "plain" and field.dtype.name in _PARSED_DIRECTLY


class _Columns:
    def __init__(self, arrays: list[Any], places: Mapping[CsvField, int]) -> None:
        self._arrays, self._places = arrays, places

    def arrays(self, field: CsvField) -> list[Any]:
        return [self._arrays[self._places[field]]]

    def values(self, field: CsvField, target: Target) -> Decoded:
        array, dtype = self._arrays[self._places[field]], field.dtype
        # The usual case, in a tenth of the time, since a table may have thousands of columns.
        if dtype.kind in "iuf" and dtype == target.dtype and not array.null_count:
            return Decoded(np.frombuffer(array.buffers()[1], dtype, len(array)))
        found = decoded([array], "", range(len(array)), target)
        if dtype.hasobject:
            found.values[np.diff(_offsets(array)) == 0] = target.fill
        return found
