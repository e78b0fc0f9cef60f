"""UTF-8 text, with a row for each line that is not blank. The cache keeps the lines' bounds."""

import codecs
import os
import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from ladle._arrays import Array
from ladle._errors import DataError, source_text
from ladle._formats import gzipped
from ladle._formats.folders import Candidates, ListingRules, Rank
from ladle._formats.format import DataFile, Members, Values
from ladle._formats.layouts import BYTE, ArrayLayout, Member, StringLayout
from ladle._formats.sidecars import has_sidecar
from ladle._paths import join_path

SUFFIXES = (".txt", ".txt.gz")
_FIELD = "text"
_BLOCK_BYTES, _MAX_LINE_BYTES = 2**20, 2**24
_INT64 = np.dtype("<i8")
_LF, _CR = b"\n\r"

# What str.strip removes. U+3000 is the last.
_SPACES = [chr(code).encode() for code in range(0x3001) if chr(code).isspace()]
_IS_NOT_SPACE = bytes(bytes([byte]) not in _SPACES for byte in range(256))
_FIRST_LEAD_BYTE = 0xC2  # of characters that have several bytes

# The names of files that are about the data.
_NOTE = re.compile(
    r"(?i:readme|licen[cs]e|requirements)(\..*)?"
    r"|(?i:readme)[-_].*"
    r"|(LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGELOG|CITATION|(MD5|SHA\d+)SUMS)([-.].*)?"
    r"|(?i:.*\.(md|rst|cff|yaml|yml|toml|ini|log|md5|sha\d+|py|sh|ipynb))"
    r"|(?i:.*(info|meta|config).*\.json|thumbs\.db|makefile)"
)


def _select_data(found: Candidates) -> None:
    """Text beside files of an unknown kind, such as videos, is probably their labels or notes."""
    texts = {path for path in found.paths if path.lower().endswith(SUFFIXES)}
    notes = {path for path in texts if _is_note(path) and not has_sidecar(found.system, path)}
    if found.rank is not Rank.TEXT:  # a glob has named them
        if notes != found.paths:
            found.paths.difference_update(notes)
        return
    texts -= notes
    unknown = [path for path in found.paths - texts if not _is_note(path)] if texts else []
    found.paths.clear()
    if not unknown:
        found.paths.update(texts)
    elif len(texts) > len(unknown):
        suffix = os.path.splitext(min(texts))[1]
        pattern = join_path(os.path.dirname(min(texts)), f"*{suffix}")
        raise DataError(
            f"{found.source} has text files, but also others that may be its data, such as "
            f"{min(unknown)}. Name the files with a glob, such as {source_text(pattern)}"
        )


def _is_note(path: str) -> bool:
    return _NOTE.fullmatch(os.path.basename(path)) is not None


LISTING = ListingRules(SUFFIXES, Rank.TEXT, select=_select_data)


def sniff(file: DataFile) -> bool:
    return file.claims(SUFFIXES)


def describe(file: DataFile) -> Members:
    with file.opener.derived(line_index_v1) as index, gzipped.contents(file) as data:
        rows = index.size // (2 * _INT64.itemsize)
        bounds = ArrayLayout(_INT64, (rows, 2), index.start, source=index.source)
        lines = StringLayout(rows, bounds, data.as_bytes(), is_text=True, total=data.size)
    return {_FIELD: Member([lines])}


def verify(file: DataFile, members: Members) -> Values:
    """Text has no numbers to count. Each empty part only reports progress."""
    for _ in _checked_blocks(file.stream, file.path):
        yield _FIELD, np.empty(0, object)


def line_index_v1(stream: IO[bytes], path: str, out: IO[bytes]) -> None:
    """Writes where each row begins and ends."""
    for offset, block in _checked_blocks(stream, path):
        data = np.frombuffer(block, BYTE)
        # CRLF counts as two line ends here, and the empty line between them is blank.
        ends = np.flatnonzero((data == _LF) | (data == _CR))
        begins = np.append(0, ends[:-1] + 1)
        has_text = np.logical_or.reduceat(_is_not_space(block), begins)
        bounds = np.column_stack([begins[has_text], ends[has_text]]) + offset
        out.write(bounds.astype(_INT64).tobytes())


def _is_not_space(block: bytes) -> Array:
    """For each byte."""
    flags = np.frombuffer(block.translate(_IS_NOT_SPACE), bool).copy()
    if block.isascii():
        return flags
    leads = np.flatnonzero(np.frombuffer(block, BYTE) >= _FIRST_LEAD_BYTE)
    next_four = np.ndarray(len(block), "<u4", block + bytes(3), strides=(1,))[leads]
    for size in (2, 3):
        spaces = [int.from_bytes(one, "little") for one in _SPACES if len(one) == size]
        firsts = leads[np.isin(next_four & (256**size - 1), spaces)]
        flags[firsts[:, None] + np.arange(size)] = False
    return flags


def _checked_blocks(stream: IO[bytes], path: str) -> Iterator[tuple[int, bytes]]:
    """Blocks of whole lines, each with its offset in the text. A block ends with a line end."""
    with gzipped.plain_stream(stream, path) as plain:
        head = plain.read(len(codecs.BOM_UTF8))
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise DataError(
                f"{path} is UTF-16 or UTF-32 text, and ladle reads only UTF-8. Save it as UTF-8."
            )
        rest = head.removeprefix(codecs.BOM_UTF8)
        offset, line = len(head) - len(rest), 1
        while more := plain.read(_BLOCK_BYTES):
            rest += more
            _refuse_long_line(rest, path, line)
            # A final CR waits for the next block, which may begin with its LF.
            if size := max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1:
                block, rest = rest[:size], rest[size:]
                _check_encoding(block, path, line)
                yield offset, block
                offset, line = offset + size, line + _count_lines(block)
        _check_encoding(rest, path, line)
        yield offset, rest + b"\n"


def _count_lines(block: bytes) -> int:
    if b"\r" not in block:
        return block.count(b"\n")
    return block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")


def _refuse_long_line(text: bytes, path: str, line: int) -> None:
    """Only the first line can be longer than a block."""
    limit = _MAX_LINE_BYTES + 1
    if len(text) >= limit and all(text.find(end, 0, limit) < 0 for end in (_LF, _CR)):
        _refuse_zero_bytes(text, path, line)
        raise DataError(
            f"{path}, line {line:,}, is over the limit of 16 MiB. Each line is one row, so break "
            "the text into shorter lines."
        )


def _check_encoding(block: bytes, path: str, line: int) -> None:
    _refuse_zero_bytes(block, path, line)
    try:
        block.decode()
    except UnicodeDecodeError as error:
        line += _count_lines(block[: error.start])
        raise DataError(
            f"{path} is not UTF-8 text: line {line:,} has the byte {block[error.start]:#x} "
            f"({error.reason}). If it is in another encoding, such as Latin-1 or Windows-1252, "
            "save it as UTF-8."
        ) from None


def _refuse_zero_bytes(block: bytes, path: str, line: int) -> None:
    """They are valid UTF-8, so UTF-16 without a byte-order mark would pass for it."""
    if (at := block.find(b"\0")) >= 0:
        raise DataError(
            f"{path} is not UTF-8 text: line {line + _count_lines(block[:at]):,} has a zero byte, "
            "as UTF-16, binary and partly written files do. Save it as UTF-8, without zero bytes."
        )
