import csv
import gzip
import io
import signal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ladle
from ladle._cli import main
from ladle._formats.text import blocks

COLUMNS = {
    "id": [1, 2, 3, 4],
    "price": [0.5, -1e-07, 3.0, 2.25],
    "note": ['a "quoted", word; é', "two\nlines", "NA", "\ufeff padded\t"],
    "ok": [True, False, True, True],
}


def text_of(rows, **options):
    csv.writer(out := io.StringIO(), **{"lineterminator": "\n"} | options).writerows(rows)
    return out.getvalue()


ROWS = [list(COLUMNS), *zip(*COLUMNS.values(), strict=True)]
CLEAN = text_of(ROWS)
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": text_of(ROWS, lineterminator="\r\n"),
    "CR": text_of(ROWS, lineterminator="\r", quoting=csv.QUOTE_NONNUMERIC),
    "no final newline": CLEAN[:-1],
    "blank lines": "\n" + "\n  \r\n".join(text_of([row]) for row in ROWS) + " \n\n",
    "all quoted": text_of(ROWS, quoting=csv.QUOTE_ALL),
    "semicolons": text_of(ROWS, delimiter=";"),
    "tabs": text_of(ROWS, delimiter="\t"),
    "bars": text_of(ROWS, delimiter="|"),
    "Excel's hint": "sep=;\r\n" + text_of(ROWS, delimiter=";"),
    "a spreadsheet's unused rows": CLEAN + ",,,\r\n" * 9,
    "a delimiter at each line's end": text_of([[*row, ""] for row in ROWS]),
}


@pytest.fixture(params=[16, 2**16])
def any_blocks(request, monkeypatch):
    monkeypatch.setattr(blocks, "FIRST_BLOCK_BYTES", request.param)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)


def write(path, contents):
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def columns_of(source, **options):
    ds = ladle.open(source, format_options=options)
    return {name: values.tolist() for name, values in ds[:].items()}


@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved_it_gives_the_same_rows(tmp_path, any_blocks, how):
    path = write(tmp_path / "a.csv", SAVED[how])
    assert repr(columns_of(path)) == repr(COLUMNS)
    assert ladle.open(path)[[3, 1]]["note"].tolist() == [COLUMNS["note"][3], "two\nlines"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop," he said', "plain", 'a 5" disk'],
        ['"never closed', "plain", "more"],
        ['"opens here', "plain", 'and closes here"'],
        ['"All of it"', 'so "these" are text too', '""'],
    ],
)
def test_unescaped_quotes_between_tabs_are_text(tmp_path, any_blocks, texts):
    lines = ["text\tn", *["first\t9"] * 3, *(f"{text}\t{n}" for n, text in enumerate(texts))]
    path = write(tmp_path / "a.tsv.gz", gzip.compress("\n".join(lines).encode()))
    assert columns_of(path) == {"text": ["first"] * 3 + texts, "n": [9, 9, 9, 0, 1, 2]}


@given(
    st.lists(st.tuples(*[st.text('a",\n\r\t; ', max_size=4)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;"),
    st.integers(4, 40),
)
def test_any_text_that_python_writes(tmp_path_factory, monkeypatch, rows, delimiter, size):
    monkeypatch.setattr(blocks, "FIRST_BLOCK_BYTES", size)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    rows = [("x", "y"), ("word", "word"), *rows, ("", "last")]
    text = text_of(rows, delimiter=delimiter, lineterminator="\r\n")
    found = columns_of(write(tmp_path_factory.mktemp("any") / "a.csv", text))
    assert found == {name: [one or None for one in own] for name, *own in zip(*rows, strict=True)}


def test_long_rows_with_quoted_line_ends_are_read_in_any_order(tmp_path):
    for name, end in {"lf.csv": "\n", "crlf.csv": "\r\n"}.items():
        texts = [f"{n}{end * size}." for n, size in enumerate([1, 150_000, 300_000, 2, 99_999])]
        ds = ladle.open(write(tmp_path / name, text_of([("n", "text"), *enumerate(texts)])))
        assert ds[::-1]["text"].tolist() == texts[::-1]


@pytest.mark.filterwarnings("ignore:The 'float_precision'")  # older pandas rounds without it
def test_values_are_those_of_pandas(tmp_path, any_blocks):
    text = ",a,a,,spaced,plus,holes,words,none,day,big\n" + "".join(
        f"{n},{n / 7},1e{n},x{n}, {n} ,+{n},{['', 'NA', 3][n % 3]},{['', 'b'][n % 2]},,"
        f"2024-01-0{n + 1},{2**63 + n}\n"
        for n in range(6)
    )
    theirs = pd.read_csv(path := write(tmp_path / "a.csv", text), float_precision="round_trip")
    ours = pd.DataFrame(ladle.open(path)[:])
    pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


@pytest.mark.parametrize(
    ("usual", "last", "expected"),
    [
        ("1", "0.5", [1.0, 0.5]),
        ("0.5", "-2", [0.5, -2.0]),
        ("1", "", [1.0, np.nan]),
        ("0.5", "N/A", [0.5, np.nan]),
        ("0.5", "-inf", [0.5, -np.inf]),
        ("1", str(2**53 + 1), [1, 2**53 + 1]),
        ("1", str(2**64), ["1", str(2**64)]),
        ("0.5", str(2**53 + 1), ["0.5", str(2**53 + 1)]),
        ("1", "007", ["1", "007"]),
        ("0.5", "003.1", ["0.5", "003.1"]),
        ("1", "0x1F", ["1", "0x1F"]),
        ("0.5", "nan(1)", ["0.5", "nan(1)"]),
        ("1.50", "many", ["1.50", "many"]),
        ("NA", "null", ["NA", "null"]),
        ("None", "US", ["None", "US"]),
        ("", "word", [None, "word"]),
        ("true", "FALSE", [True, False]),
        ("true", "", [True, None]),
        ("true", "1", ["true", "1"]),
        ("1", '"1,2,3"', ["1", "1,2,3"]),
    ],
)
def test_the_last_line_or_shard_counts_for_the_type(tmp_path, monkeypatch, usual, last, expected):
    monkeypatch.setattr(blocks, "FIRST_BLOCK_BYTES", 32)
    first = "y,z,x\n" + f"1,{usual},{usual}\n" * 12
    whole = write(tmp_path / "whole.csv", first + f"1,{usual},{last}\n")
    reordered = write(tmp_path / "b.csv", f"x;y;z\n{last};1;{usual}")
    for source in (whole, [write(tmp_path / "a.csv", first), reordered]):
        assert repr(columns_of(source)["x"][-2:]) == repr(expected)


def test_integers_with_holes_stay_integers_if_they_are_filled_or_large(tmp_path):
    path = write(tmp_path / "a.csv", f"n,id\n1,{2**53 + 1}\n,\n")
    with pytest.raises(ladle.DataError, match=r"line 3, has a null .*'id'.*pad_value={'id': -1}"):
        ladle.open(path)
    ds = ladle.open(path, fields={"m": "n", "id": "id"}, pad_value={"m": -100, "id": -1})
    assert repr([ds["m"].tolist(), ds["id"].tolist()]) == repr([[1, -100], [2**53 + 1, -1]])


@pytest.mark.parametrize(
    ("contents", "cause", "options"),
    [
        ("1,a\n2,b\n", r"line 1, seems to be no header.*'names'", {"names": ["x", "y"]}),
        ("Sales\n\nx,y\n1,a\n2,b\n", r"line 1, .*a title.*'skip_rows': 2", {"skip_rows": 2}),
        ("Sales, 2024\nx;y\n1;a\n2;b\n", r"line 1, .*a title.*'skip_rows': 1", {"skip_rows": 1}),
        ("Sales,\n,\nx,y\n1,a\n2,b\n", r"line 1, .*a title.*'skip_rows': 2", {"skip_rows": 2}),
        ("x,y\n1,a\n2,b\n".encode("utf-16"), "'encoding': 'utf-16'", {"encoding": "utf-16"}),
        ("x,y\n1,a\n2,b".encode("utf-16-le"), "'utf-16-le'", {"encoding": "utf-16-le"}),
        (
            "é\nx,y\n1,a\n2,b\n".encode("cp1252"),
            "line 1 has the byte 0xe9.*'encoding': 'cp1252'",
            {"encoding": "cp1252", "skip_rows": 1},
        ),
        (
            "x;y\n1;a\n2,0;b\n",
            r"line 3, has '2,0' .*decimal comma.*{'types': {'x': 'float64'}}",
            {"types": {"x": "float64"}},
        ),
    ],
    ids=[
        "no header",
        "title",
        "comma in title",
        "padded title",
        "UTF-16",
        "no mark",
        "1252",
        "2,0",
    ],
)
def test_what_is_ambiguous_names_the_option_that_reads_it(tmp_path, contents, cause, options):
    with pytest.raises(ladle.DataError, match=rf"a\.csv.*{cause}"):
        ladle.open(path := write(tmp_path / "a.csv", contents))
    assert columns_of(path, **options) == {"x": [1, 2], "y": ["a", "b"]}


def test_a_header_that_looks_like_data_is_confirmed_by_skip_rows(tmp_path):
    with pytest.raises(ladle.DataError, match=r"line 1, .*a title.*{'skip_rows': 1}"):
        ladle.open(write(tmp_path / "b.csv", "Sales, 2024\nx,y\n1,a\n2,b\n3,c\n"))
    for text in ("land,1990\nPeru,5\n", "ham,Hello\nspam,Win\nham,Bye\n"):
        with pytest.raises(ladle.DataError, match=r"seems to be no header.*{'skip_rows': 0}"):
            ladle.open(path := write(tmp_path / "a.csv", text))
        assert list(columns_of(path, skip_rows=0)) == text.split("\n")[0].split(",")
    pd.DataFrame(np.eye(3, dtype=int)).to_csv(path, index=False)
    assert columns_of(path)["2"] == [0, 0, 1]


@pytest.mark.parametrize(
    "row",
    [
        lambda n: f"{n * 2654435761 % 2**32:08x},x",
        lambda n: f"user_{n},item_{7 * n}",
        lambda n: f"A{n * 2654435761:013X},B{n * 40503977:09X}",
        lambda n: f"/m/{chr(96 + n)},{chr(96 + n)}",
        lambda n: f"10.0.0.{n},12:{n:02}:00",
        lambda n: f"Go{'o' * n}.\tVa{'a' * n} !",
        lambda n: f"{n}:{n * n}:4.5",
        lambda n: f"{'x' * n},{'y' * (n % 11 + 1)}",
    ],
)
def test_text_without_a_header_does_not_lose_its_first_row(tmp_path, row):
    rows = "".join(f"{row(n)}\n" for n in range(1, 27))
    with pytest.raises(ladle.DataError, match="line 1, seems to be no header"):
        ladle.open(write(tmp_path / "a.csv", rows))
    header = "id1\tid2" if "\t" in rows else "id1,id2" if "," in rows else "sha256"
    assert len(ladle.open(write(tmp_path / "b.csv", f"{header}\n{rows}"))) == 26


def test_a_name_among_the_words_below_it_is_a_header_beside_other_categories(tmp_path):
    rows = "".join(f"{'token' if n < 2 else 'w' * n},{'NV'[n % 2]}\n" for n in range(99))
    assert len(ladle.open(write(tmp_path / "a.csv", "token,tag\n" + rows))) == 99


def test_a_shard_of_one_row_without_the_header_is_not_taken_for_empty(tmp_path):
    for name, text in {"0": "a,b\n1,2\n", "1": "b,a\n", "2": '""\n'}.items():
        write(tmp_path / f"{name}.csv", text)
    assert len(ladle.open(tmp_path)) == 1
    write(tmp_path / "3.csv", "3,4\n")
    with pytest.raises(ladle.DataError, match=r"3\.csv has only the line '3'"):
        ladle.open(tmp_path)


def test_hexadecimal_ids_are_not_taken_for_exponents(tmp_path):
    path = write(tmp_path / "a.csv", "a,b,c\n10000000,1e881234,1e16\n12345e67,7,25e300\n")
    assert columns_of(path) == {
        "a": ["10000000", "12345e67"],
        "b": ["1e881234", "7"],
        "c": [1e16, 25e300],
    }


@pytest.mark.parametrize(
    ("unit", "cell", "value", "finer"),
    [
        ("D", "2024-02-29T00:00:00.000000", "2024-02-29", "2024-02-29T00:00:01.000000"),
        ("s", "2024-02-29T01:00:10.000000+0100", "2024-02-29T00:00:10", "2024-02-29T00:00:00.1Z"),
        ("ms", "2024-02-29T00:00:00.010000", "2024-02-29T00:00:00.01", "2024-02-29T00:00:00.0001"),
    ],
)
def test_times_may_end_in_zeros_that_their_unit_lacks(tmp_path, unit, cell, value, finer):
    options = {"types": {"t": f"datetime64[{unit}]"}}
    ds = ladle.open(write(tmp_path / "a.csv", f"t\n{cell}\n"), format_options=options)
    assert ds["t"][0] == np.datetime64(value)
    with pytest.raises(ladle.DataError, match=r"line 3, .*cannot be read as datetime64"):
        ladle.open(write(tmp_path / "b.csv", f"t\n{cell}\n{finer}\n"), format_options=options)


def test_the_command_line_takes_plain_names_and_text_for_nulls(tmp_path, capsys):
    write(tmp_path / "day_0.tsv", "1\tab\n")
    (tmp_path / "day_1.tsv.gz").write_bytes(gzip.compress(b"0\t\n"))
    data = [str(tmp_path), "--format-options", "names=y,ad", "--pad-value", "ad=none"]
    assert main(["inspect", *data]) == 0
    assert capsys.readouterr().out.count("from the cache (compressed)") == 2
    assert main(["save", *data, "-o", str(tmp_path / "out")]) == 0
    assert ladle.open(tmp_path / "out")["ad"].tolist() == ["ab", "none"]


def test_names_do_not_turn_a_header_into_a_row(tmp_path):
    path = write(tmp_path / "a.csv", "a,b\n1,x\n2,y\n3,z\n")
    for names in (["a", "b"], ["n", "word"]):
        with pytest.raises(ladle.DataError, match=r"line 1, seems to be a header.*'skip_rows': 1"):
            columns_of(path, names=names)
        assert columns_of(path, names=names, skip_rows=1)[names[0]] == [1, 2, 3]


def test_a_bad_line_among_unescaped_quotes_is_the_one_that_is_named(tmp_path):
    with pytest.raises(ladle.DataError, match="line 4, has 1 field"):
        ladle.open(write(tmp_path / "a.tsv", 'text\tn\n"Stop," he said\t1\nb\t2\nc\n'))


def test_a_delimiter_settles_an_unclear_file_or_one_with_another_name(tmp_path):
    with pytest.raises(ladle.DataError, match=r"by ',' or by ';'.*'delimiter'"):
        ladle.open(path := write(tmp_path / "a.csv", "a, b;c\nx, y;z\n"))
    expected = {"a, b": ["x, y"], "c": ["z"]}
    assert columns_of(path, delimiter=";") == expected
    assert columns_of(path.rename(tmp_path / "a.txt"), delimiter=";") == expected
    with pytest.raises(ladle.DataError, match="does not take the option skip_rows"):
        columns_of(tmp_path / "a.txt", skip_rows=1)


def test_one_column_has_no_blank_rows_and_keeps_its_other_delimiters(tmp_path):
    assert columns_of(write(tmp_path / "a.csv", 'x\na; b\n\n""\nc\n')) == {"x": ["a; b", None, "c"]}
    assert columns_of(write(tmp_path / "a.tsv", "x\na, b\nc, d\n")) == {"x": ["a, b", "c, d"]}


def test_types_can_be_given(tmp_path, any_blocks):
    cells = {
        "str": ["1", "2.50", ["1", "2.50"]],
        "int16": ["007", "2.0", [7, 2]],
        "int64": ["1,234", "1,234,567", [1234, 1234567]],
        "float32": ["0.1", "NA", [0.1, np.nan]],
        "float64": ["1,234", "1.234,5", [1.234, 1234.5]],
        "float": ["1,234", "1,234.5", [1234, 1234.5]],
        "bool": ["1", "false", [True, False]],
        "datetime64[D]": ["2024-02-29", "", ["2024-02-29", "NaT"]],
        "datetime64[s]": ["2024-01-01 01:00:00+01:00", "NA", ["2024-01-01T00", "NaT"]],
    }
    rows = [list(cells), *list(zip(*cells.values(), strict=True))[:2]]
    path = write(tmp_path / "a.csv", text_of(rows))
    found = ladle.open(path, format_options={"types": {name: name for name in cells}})[:]
    for name, (*_, values) in cells.items():
        expected = np.array(values, object if name == "str" else name)
        np.testing.assert_array_equal(found[name], expected, strict=True)


@pytest.mark.parametrize(
    ("line", "types", "cause"),
    [
        ("1", {}, "has 1 field, but the header has 2"),
        ("1,a,b", {}, "has 3 fields, but the header has 2.*in quotes"),
        ('1,"a', {}, "opens a quote that is never closed"),
        ('1,"say \\"hi\\""', {}, "has a quoted value that goes on after its quotes"),
        ("x,y", {}, "repeats the header"),
        ("\ufeffx,y", {}, "repeats the header"),
        ("1,caf\udce9", {}, "has the byte 0xe9"),
        ("1,\0", {}, "has a zero byte"),
        ("300,a", {"x": "uint8"}, "has '300' in column 'x', which cannot be read as uint8"),
        ("1.5,a", {"x": int}, "has '1.5' in column 'x'"),
        ("0x1,a", {"x": int}, "has '0x1' in column 'x'"),
        ("1e99,a", {"x": np.float32}, "has '1e99' in column 'x'"),
        ("NA,a", {"x": int}, "has a null or no value in field 'x'"),
    ],
    ids=ascii,
)
def test_a_bad_line_is_refused_with_its_number(tmp_path, any_blocks, line, types, cause):
    text = "x,y\r\n\n" + '1,"a\nb"\n' * 3 + line + "\n2,c\n"
    path = write(tmp_path / "a.csv", text.encode(errors="surrogateescape"))
    with pytest.raises(ladle.DataError, match=rf"a\.csv.* line 9,? {cause}"):
        columns_of(path, types=types)


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "::"},
        {"names": "abc"},
        {"names": ["a", "a"]},
        {"encoding": "base64"},
        {"skip_rows": -1},
        {"types": {"x": "complex64"}},
        {"types": ["int"]},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        columns_of(write(tmp_path / "a.csv", CLEAN), **options)


def test_shards_must_have_the_same_columns_and_types_must_name_them(tmp_path):
    write(tmp_path / "a.csv", "x,y\n1,2\n")
    write(tmp_path / "b.csv", "x,y\n")
    write(tmp_path / "c.csv", "x,z\n3,4\n")
    with pytest.raises(ladle.DataError, match=r"c\.csv has the fields \['x', 'z'\]"):
        ladle.open(tmp_path)
    assert ladle.open(tmp_path, fields="x")["x"].tolist() == [1, 3]
    with pytest.raises(ladle.DataError, match="has no column 'w'"):
        columns_of(tmp_path, types={"w": int})


def test_the_command_line_takes_the_options_that_its_messages_give(tmp_path, capsys):
    path = str(write(tmp_path / "a.csv", "1,5;2\n3;\n"))
    options = ["--format-options", "{'names': ['x', 'y']}"]
    assert main(["inspect", path, *options, "--format-options", "delimiter=;"]) == 1
    assert """--format-options '{"types": {"x": "float64"}}'""" in "".join(capsys.readouterr())
    more = ["--format-options", "delimiter=;,types={'x': 'float32'}"]
    assert main(["check", path, *options, *more]) == 0


COUNTRIES = ["Albania", "Algeria", "Benin", "Chad", "Chile", "Egypt", "Fiji", "Ghana", "India"]
COUNTRIES += ["Japan", "Kenya", "Peru"]


@pytest.mark.parametrize(
    ("rows", "headers"),
    [
        (COUNTRIES, ["Country", "abbreviation", "Area", "ABBR"]),
        ([f"{one},{one[::-1]}" for one in COUNTRIES], ["Country,Reversed", "area,key"]),
        (["ann,bob", "bob,cy", "cy,ann", "di,ed"], ["source,target"]),
    ],
)
def test_plain_words_that_are_sorted_or_linked_do_not_lose_their_first_row(tmp_path, rows, headers):
    with pytest.raises(ladle.DataError, match="line 1, seems to be no header"):
        ladle.open(write(tmp_path / "a.csv", "\n".join(rows)))
    for number, header in enumerate(headers):
        path = write(tmp_path / f"{number}.csv", "\n".join([header, *rows]))
        assert len(ladle.open(path)) == len(rows)


@pytest.mark.parametrize("header", ["item", "id", "item_"])
def test_a_name_that_begins_as_all_its_sorted_values_do_is_a_header(tmp_path, header):
    rows = [f"item_{one}" for one in COUNTRIES]
    assert columns_of(write(tmp_path / "a.csv", "\n".join([header, *rows]))) == {header: rows}


def test_double_colons_are_refused_as_a_delimiter_but_not_in_values(tmp_path):
    rows = "1::Up (2009)::Family|Comedy\n2::Heat (1995)::Action|Crime\n"
    for name, text, options in [
        ("a.dat", rows, {}),
        ("a.dat", rows, {"delimiter": "::"}),
        ("a.csv", rows, {}),
        ("a.csv", rows, {"names": ["id", "title", "genres"]}),
        ("b.csv", "id::title::genres\n" + rows, {}),
    ]:
        with pytest.raises((ladle.DataError, ValueError), match="Replace each '::' by a tab"):
            columns_of(write(tmp_path / name, text), **options)
    rows, expected = "std::map,1\nstd::set,2\n", {"name": ["std::map", "std::set"], "n": [1, 2]}
    assert columns_of(write(tmp_path / "c.csv", "name,n\n" + rows)) == expected
    assert columns_of(write(tmp_path / "d.csv", rows), names=["name", "n"]) == expected


def test_a_signal_that_the_program_handles_does_not_end_a_read(tmp_path, monkeypatch):
    ds, noted = ladle.open(write(tmp_path / "a.csv", "x\n" + "1\n" * 9)), []
    read_csv = pyarrow.csv.read_csv

    def interrupted(*arguments):
        with pa.lib.SignalStopHandler():  # as read_csv does while it parses
            signal.raise_signal(signal.SIGTERM)
            assert noted
        return read_csv(*arguments)

    monkeypatch.setattr(pyarrow.csv, "read_csv", interrupted)
    before = signal.signal(signal.SIGTERM, lambda *_: noted.append(True))
    try:
        assert ds[:]["x"].sum() == 9
    finally:
        signal.signal(signal.SIGTERM, before)
    assert noted == [True]
