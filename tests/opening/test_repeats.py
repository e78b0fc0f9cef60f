"""Files whose header has been seen are not parsed again, which must change no result."""

import glob
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import npy_bytes, numbered, unpadded

import ladle
from ladle._formats import npy
from ladle._formats.sidecars import SIDECAR
from ladle._native import _kernel, kernel
from ladle._paths import Paths


def write_alike(folder, count=6):
    rows = numbered(count, 5, 3)
    for number, shard in enumerate(rows):
        np.save(folder / f"{number}.npy", shard)
    return rows


def test_one_header_is_parsed_once(tmp_path, monkeypatch):
    rows, parsed, describe = write_alike(tmp_path), [], npy.describe
    monkeypatch.setattr(npy, "describe", lambda file: parsed.append(file.path) or describe(file))
    ds = ladle.open(tmp_path)
    np.testing.assert_array_equal(ds["data"], rows.reshape(-1, 3))
    assert len(parsed) == 1
    assert len(ds.select_files(lambda path: path.name == "4.npy")) == 5


KINDS = {
    "plain": lambda rows: npy_bytes(rows),
    "fortran": lambda rows: npy_bytes(np.asfortranarray(rows)),
    "big-endian": lambda rows: npy_bytes(rows.astype(">f4")),
    "version 2": lambda rows: npy_bytes(rows, (2, 0)),
    "appended": lambda rows: npy_bytes(rows[:1]) + npy_bytes(rows[1:]),
}


@given(st.lists(st.tuples(st.sampled_from([*KINDS]), st.integers(0, 3)), max_size=14))
def test_any_series_of_files_gives_its_rows(tmp_path_factory, files):
    folder, expected = tmp_path_factory.mktemp("series"), []
    for number, (kind, length) in enumerate([("plain", 2), *files]):
        expected.append(numbered(length, 2) + 100 * number)
        (folder / f"{number}.npy").write_bytes(KINDS[kind](expected[-1]))
    np.testing.assert_array_equal(ladle.open(folder)["data"], np.concatenate(expected))


def test_padded_rows_and_structured_fields_repeat_too(tmp_path):
    rows = [np.arange(length) + 10 * n for n, length in enumerate([2, 0, 2, 3, 0, 3, 2])]
    for number, row in enumerate(rows):
        np.save(tmp_path / f"row{number}.npy", row)
        np.save(tmp_path / f"pair{number}.npy", np.array([(number, -number)], "i4,i8"))
    padded = ladle.open(tmp_path / "row*.npy", row_per_file=True, pad_value=0)
    assert unpadded(padded) == [row.tolist() for row in rows]
    assert ladle.open(tmp_path / "pair*.npy")["f1"].tolist() == [-n for n in range(7)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 150), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes() + b"more"), "after its array"),
        (lambda path: path.with_suffix(f".npy{SIDECAR}").write_text("{"), "not describe"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "*.npy"])
def test_a_bad_file_among_its_like_is_still_refused(tmp_path, damage, message, pattern):
    write_alike(tmp_path)
    damage(tmp_path / "4.npy")
    with pytest.raises(ladle.DataError, match=rf"4\.npy.*{message}"):
        ladle.open(tmp_path / pattern)


def test_a_change_to_a_repeated_file_is_noticed(tmp_path):
    write_alike(tmp_path)
    ds = ladle.open(tmp_path)
    os.utime(tmp_path / "4.npy", (1, 1))
    with pytest.raises(ladle.DataError, match=r"4\.npy has been rewritten"):
        ds[:]


def test_repeats_span_calls_and_either_kernel_gives_the_same(tmp_path, monkeypatch, either_kernel):
    monkeypatch.setattr("ladle._opening.repeats._FILES_PER_CALL", 70)
    rows, parsed, describe = write_alike(tmp_path, 150), [], npy.describe
    monkeypatch.setattr(npy, "describe", lambda file: parsed.append(file.path) or describe(file))
    np.testing.assert_array_equal(ladle.open(tmp_path)["data"], rows.reshape(-1, 3))
    assert len(parsed) == 1


@pytest.mark.posix
def test_only_the_heads_of_regular_files_are_read(tmp_path, either_kernel):
    (short := tmp_path / "short").write_bytes(b"ab")
    (long := tmp_path / "long").write_bytes(b"cdefgh")
    os.mkfifo(tmp_path / "pipe")
    paths = [short, long, tmp_path / "pipe", tmp_path / "absent", tmp_path, ""]
    heads, status = np.zeros((6, 4), np.uint8), np.zeros((6, 4), np.int64)
    assert kernel.read_heads(b"\0".join(map(os.fsencode, paths)), heads, status)
    assert heads.tobytes() == b"ab\0\0cdef" + bytes(16)
    found = long.stat()
    assert status[1].tolist() == [6, found.st_mtime_ns, found.st_ino, found.st_ctime_ns]
    assert status[:, 0].tolist() == [2, 6, -1, -1, -1, -1]


@pytest.mark.parametrize("paths", [b"a", b"a\0b\0c"])
def test_the_kernel_refuses_another_number_of_paths(paths):
    with pytest.raises(ValueError, match="bad buffer sizes"):
        _kernel.read_heads(paths, np.zeros((2, 4), np.uint8), np.zeros((2, 4), np.int64))


@pytest.mark.parametrize("pattern", ["*/*.npy", "**/*.npy", "*/*/1*.npy", "*/.*.npy", "**/b/?.npy"])
def test_a_glob_over_folders_matches_what_pythons_does(tmp_path, pattern):
    names = ["1.npy", "a/2.npy", "a/.3.npy", "a/b/1.npy", ".h/4.npy", "[c]/5.npy", "[c]/b/10.npy"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, np.arange(2))
    expected = sorted(
        tmp_path / one for one in glob.glob(pattern, root_dir=tmp_path, recursive=True)
    )
    assert sorted(one.path for one in ladle.open(tmp_path / pattern).files) == expected


@given(st.lists(st.text("ab/é", max_size=6), max_size=9))
def test_paths_behave_like_a_list(monkeypatch, names):
    monkeypatch.setattr("ladle._paths._PART", 4)
    paths = Paths(names)
    assert list(paths) == paths[:] == names
    assert [one for part in paths.joined(0, len(names)) for one in part.split(b"\0")] == [
        *map(os.fsencode, names)
    ]
