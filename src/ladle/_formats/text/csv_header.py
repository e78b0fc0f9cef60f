"""What a CSV file's first lines say: its delimiter, and whether the first of them is its header."""

import codecs
import re
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from ladle._arrays import Index
from ladle._errors import DataError, argument, count_text, list_text
from ladle._formats.format import FormatOptions
from ladle._formats.text import csv_parsing, numbers
from ladle._formats.text.blocks import BadText, Block, Text
from ladle._formats.text.contents import with_compression
from ladle._formats.text.csv_rows import Dialect, RowFinder
from ladle._formats.text.csv_types import COMMAS
from ladle._formats.text_options import TO_TABS, double_colons

_TAB_SUFFIXES = with_compression(".tsv")
_DELIMITERS = ",;\t|"
_SAMPLE_BYTES, _SAMPLE_ROWS = 2**18, 100
_ENOUGH_ROWS, _ENOUGH_SORTED = 4, 10
_VALUES = numbers.KINDS | COMMAS | {"zeros", "bool"}
# What values look like, and names do not.
_FORMS = (
    r"^\d{1,4}[-/.]\d\d?[-/.]\d{1,4}($|[ T])",  # a date
    r"^\w+://|^[\w.+-]+@[\w-]+\.|\.(?:jpe?g|png|wav|flac|mp3|mp4|npy)$",  # an address or a file
    r"^/\S|^\d+[:.]+\d+[:.]+\d",  # a path, a time of day or an IP address
    r"^[0-9a-fA-F-]{8,}$",  # a hash or a UUID
    r"^[A-Z]*\d[0-9A-Z]{5,}$|^[\w-]*\d[A-Za-z]+\d[\w-]*$",  # another id
)
# The same, except in a survey.
_SENTENCES = (
    r"\S.*[.!]$",  # a statement
    r"\S +\S.*\?$",  # a question
    r"^(?:\S+\s+){7}[^?]+$",  # eight words or more, which ask nothing
)


def delimiter_of(text: Text, options: FormatOptions) -> str:
    """The one with which the first rows have as many fields as the header, and more than one."""
    usual = "\t" if text.path.lower().endswith(_TAB_SUFFIXES) else ","
    data, is_last = text.peek(_SAMPLE_BYTES)
    counts = {one: _field_counts(data, is_last, one) for one in _DELIMITERS if one.encode() in data}
    counts = {one: found for one, found in counts.items() if len(found)}
    widths = {one: len(options.names or ()) or int(found[0]) for one, found in counts.items()}
    fitting = [one for one in counts if widths[one] > 1 and (counts[one] == widths[one]).all()]
    if usual == "\t" and usual in fitting:
        return usual
    if (colons := double_colons(data)) and (
        not options.names or (len(options.names) == colons + 1 and not fitting)
    ):
        raise DataError(
            f"{text.path} is delimited by '::', and ladle takes only one character. "
            f"{TO_TABS.format('::')} If they are part of its values, pass "
            f"{argument('format_options', {'delimiter': (fitting or [usual])[0]})}."
        )
    if len(fitting) > 1:
        raise DataError(
            f"{text.path} could be delimited by {' or by '.join(map(repr, fitting))}. Say which, "
            f"as in {argument('format_options', {'delimiter': fitting[1]})}."
        )
    if fitting:
        return fitting[0]
    # Some row is wrong, and the scan will name it. A title has no delimiter, so later rows tell.
    is_single = len(options.names or ()) == 1
    scores = {one: _score(found) for one, found in counts.items() if not is_single}
    if usual == "\t":  # one column of text, which may well have commas
        scores = {one: score for one, score in scores.items() if one == usual or widths[one] > 1}
    best = max(scores, key=lambda one: (scores[one], one == usual), default=usual)
    return best if any(scores.get(best, ())) else usual


def _score(counts: Index) -> tuple[bool, bool]:
    later = counts[len(counts) // 2 :]
    return bool(len(later) > 1 and later[0] > 1 and (later == later[0]).all()), bool(counts[0] > 1)


def _field_counts(data: bytes, is_last: bool, delimiter: str) -> Index:
    """Of the first rows. With tabs, quotes may be ordinary characters."""
    counts = np.empty(0, np.int64)
    for has_quoting in (True, False):
        dialect = Dialect(delimiter, has_quoting)
        try:
            begins, ends, _ = RowFinder(dialect)(data, is_last)
        except BadText as bad:
            if delimiter == "\t":
                continue
            begins, ends, _ = RowFinder(dialect)(data[: bad.at], False)
        counts = dialect.field_counts(data, begins[:_SAMPLE_ROWS], ends[:_SAMPLE_ROWS])
        if delimiter != "\t" or len(set(counts.tolist())) == 1:
            break
    return counts


class Header(NamedTuple):
    row: Block
    names: Sequence[str]

    def refuse_title(self, body: Block, counts: Index) -> None:
        """`counts` are those of the first rows' fields, and some differ from the header's."""
        others = np.flatnonzero(counts != counts[-1])
        first = int(others[-1]) + 1 if len(others) else 0
        if counts[-1] > len(self.names) and first <= len(counts) // 2:
            what = (
                f"has {count_text(len(self.names), 'field')}, but later lines have {counts[-1]:,}"
            )
            other = "If it is the header, give the right delimiter or names in that argument."
            raise self._title_error(what, body.line_of(first), other)

    def _title_error(self, what: str, header_line: int, other: str) -> DataError:
        return self.row.error(
            int(self.row.begins[0]),
            f"{what}. If it is a title, and line {header_line:,} is the header, pass "
            f"{argument('format_options', {'skip_rows': header_line - 1})}. {other}",
        )

    def refuse_data(self, body: Block, columns: Sequence[Any], kinds: Sequence[Set[str]]) -> None:
        """If it looks like a title or like the rows below it."""
        line = self.row.line_of(0)
        confirm = (
            f"If it is the header, pass {argument('format_options', {'skip_rows': line - 1})}."
        )
        used = [number for number, found in enumerate(kinds) if found - {"empty"}]
        if not any(self.names[1:]) and max(used, default=0) > 0:  # as a spreadsheet pads a title
            is_full = np.all([pc.not_equal(columns[number], "") for number in used], axis=0)
            below = body.line_of(int(is_full.argmax()))
            raise self._title_error("names no column but the first", below, confirm)
        if _begins_with_names(columns, kinds):
            what = "is followed by a line of words above numbers"
            raise self._title_error(what, body.line_of(0), confirm)
        if (number := self._data_column(columns, kinds)) is not None:
            names = [f"c{one}" for one in range(min(len(self.names), 3))]
            more = f" with all {len(self.names):,} names" if len(self.names) > len(names) else ""
            raise self.row.error(
                int(self.row.begins[0]),
                f"seems to be no header: its {self.names[number]!r:.40} is like the values below "
                f"it. Name the columns, as in {argument('format_options', {'names': names})}"
                f"{more}. {confirm}",
            )

    def _data_column(self, columns: Sequence[Any], kinds: Sequence[Set[str]]) -> int | None:
        """One whose name is like its values, unless another shows that they are names."""
        named = [name for name in self.names if name]
        if named == list(map(str, range(len(named)))) and (
            len(named) > 2 or not self.names[0] or all("float" in one for one in kinds)
        ):
            return None  # pandas numbers columns that have no names
        typed = [n for n, found in enumerate(kinds) if _are_values(found)]
        names = csv_parsing.strings([self.names[number] for number in typed])
        own = csv_parsing.kinds_of(names)
        if "text" in own:
            return None
        if own & _VALUES:
            return next(n for n in typed if self.names[n].strip() not in csv_parsing.NULL_WORDS)
        texts = [n for n, name in enumerate(self.names) if name and "text" in kinds[n]]
        common = next((n for n in texts if _is_among(self.names[n], columns[n])), None)
        if common is not None:
            return common
        if (number := self._column_in_one_form(columns, texts)) is not None:
            return number
        if any(_is_outside_categories(self.names[n], columns[n]) for n in texts):
            return None
        if len(texts) == len(columns) > 1 and _are_all_cells(self.names, columns):
            return 0
        tests = _recurs, _begins_sorted
        return next((n for n in texts for test in tests if test(self.names[n], columns[n])), None)

    def _column_in_one_form(self, columns: Sequence[Any], texts: Sequence[int]) -> int | None:
        """Unless a name lacks a form that the values below it have, as in a survey's questions."""
        names = csv_parsing.strings([self.names[number] for number in texts])
        is_survey = any(_is_survey_question(self.names[n], columns[n]) for n in texts)
        forms = _FORMS if is_survey else _FORMS + _SENTENCES
        has_form = np.array([pc.match_substring_regex(names, one).to_pylist() for one in forms])
        if not has_form.any():
            return None
        shares = np.array([[_share(columns[n], form) for n in texts] for form in forms])
        is_alike = (has_form & (shares > 0.5)).any(axis=0)
        if not is_alike.any() or (~has_form & (shares > 0.9) & ~is_alike).any():
            return None
        return texts[int(is_alike.argmax())]

    def refuse_repeats(self, block: Block) -> None:
        """Files that were joined with their headers, which would make every column text."""
        header = self.row.data[self.row.begins[0] : self.row.ends[0]]
        if len(self.names) < 2:
            return
        marked = codecs.BOM_UTF8 + header  # as Excel begins each file
        sizes = block.ends - block.begins
        rows = (sizes == len(header)) | (sizes == len(marked))
        for begin, end in zip(block.begins[rows].tolist(), block.ends[rows].tolist(), strict=True):
            if block.data[begin:end] in (header, marked):
                raise block.error(
                    begin,
                    f"repeats the header ({list_text(self.names, 3)}), as if files had been "
                    "joined. Remove such lines, or open the files as a list. If it is a real row, "
                    "skip the header with the option skip_rows, and give the option names.",
                )


def refuse_header(
    body: Block, names: Sequence[str], columns: Sequence[Any], kinds: Sequence[Set[str]]
) -> None:
    """In a file for which the user has given names, and so has said that it has none."""
    if [cells[0].as_py() for cells in columns] == list(names) or _begins_with_names(columns, kinds):
        line = body.line_of(0)
        raise body.error(
            int(body.begins[0]),
            "seems to be a header, which the option names would make a row. To skip it, add "
            f"{argument('format_options', {'skip_rows': line})}. If it is a row, give {line - 1}.",
        )


def _are_values(kinds: Set[str]) -> bool:
    return "text" not in kinds and bool(kinds & _VALUES)


def _begins_with_names(columns: Sequence[Any], kinds: Sequence[Set[str]]) -> bool:
    """Whether all columns are text, and one only because of its first cell."""
    if len(columns) < 2 or len(columns[0]) < _ENOUGH_ROWS or any(map(_are_values, kinds)):
        return False
    texts = (cells for cells, found in zip(columns, kinds, strict=True) if found & _VALUES)
    return any(_are_values(csv_parsing.kinds_of(cells[1:])) for cells in texts)


def _share(cells: Any, form: str) -> float:
    return float(pc.mean(pc.match_substring_regex(cells[:_SAMPLE_ROWS], form)).as_py() or 0)


def _is_survey_question(name: str, cells: Any) -> bool:
    """Whether it is a sentence above answers that recur, and of which none is a sentence."""
    sentence = "|".join(_SENTENCES)
    if not _share(csv_parsing.strings([name]), sentence):
        return False
    answers = cells.filter(pc.utf8_length(cells).cast("bool"))
    distinct = pc.unique(answers)
    has_sentences = pc.any(pc.match_substring_regex(distinct, sentence)).as_py()
    return 2 * len(distinct) <= len(answers) and not has_sentences


def _is_among(name: str, cells: Any) -> bool:
    """Whether a column of text has its name as a common value."""
    return _count(name, cells) * 20 > len(cells)


def _recurs(name: str, cells: Any) -> bool:
    """Whether a column has its name as a value again and again, or as u1 is above u2 and u3."""
    if not re.search("[0-9]", name):
        return _count(name, cells) > 1
    parts = re.split("[0-9]+", name)
    return _share(cells, "^" + r"\d+".join(map(_literal, parts)) + "$") > 0.5


def _are_all_cells(names: Sequence[str], columns: Sequence[Any]) -> bool:
    """Whether each is also a value in some column, as in a list of edges or of triples."""
    return not set(names).difference(*(cells.to_pylist() for cells in columns))


def _begins_sorted(name: str, cells: Any) -> bool:
    """Whether they are in order, and the name comes just before the first and is written alike."""
    first = cells[0].as_py()
    if not name[0].isalpha() or first[:1] != name[0] or first.isupper() != name.isupper():
        return False
    words = [one.casefold() for one in (name, *cells.to_pylist())]
    if len(set(words)) <= _ENOUGH_SORTED or words != sorted(words) or first.startswith(name):
        return False
    # What all the values begin with may well be in their name too.
    return _shared_letters(words[0], words[1]) > _shared_letters(words[1], words[-1])


def _shared_letters(one: str, other: str) -> int:
    """At their start."""
    size = min(len(one), len(other))
    return next((at for at in range(size) if one[at] != other[at]), size)


def _literal(text: str) -> str:
    """A pattern for pyarrow, which does not take all of re.escape's."""
    return "".join(rf"\x{{{ord(one):x}}}" for one in text)


def _is_outside_categories(name: str, cells: Any) -> bool:
    """Whether a column repeats a few values, and its name is not one of them."""
    return pc.count_distinct(cells).as_py() * 20 < len(cells) and not _count(name, cells)


def _count(name: str, cells: Any) -> int:
    return int(pc.sum(pc.equal(cells, csv_parsing.strings([name])[0])).as_py())
