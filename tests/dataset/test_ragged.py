import pickle

import numpy as np
import pytest
from making import column, numbered

import ladle
from ladle._native import kernel
from ladle.transforms import Cast, Prepend

LENGTHS = [3, 0, 7, 1, 4, 4, 12, 2]


def rows_of(lengths=LENGTHS, *shape, dtype="int32"):
    return np.split(numbered(sum(lengths), *shape, dtype=dtype), np.cumsum(lengths)[:-1])


def write_rows(folder, rows, change=lambda row: row):
    folder.mkdir(exist_ok=True)
    for number, row in enumerate(rows):
        np.save(folder / f"{number}.npy", change(row))
    return folder


def assert_padded(batch, rows, pad=0, name="data"):
    width = max(map(len, rows))
    expected = np.full((len(rows), width, *rows[0].shape[1:]), pad, rows[0].dtype)
    for padded, row in zip(expected, rows, strict=True):
        padded[: len(row)] = row
    np.testing.assert_array_equal(batch[name], expected, strict=True)
    np.testing.assert_array_equal(
        batch[f"{name}_length"], np.array(list(map(len, rows))), strict=True
    )


def assert_serves(ds, rows, pad=0, name="data", **options):
    batches = list(ladle.Loader(ds, 3, **{"shuffle": True} | options))
    assert sorted(column(batches)) == list(range(len(rows)))
    for batch in batches:
        assert_padded(batch, [rows[row] for row in batch["_index"]], pad, name)


@pytest.mark.parametrize(
    "change",
    [
        lambda row: row,
        np.asfortranarray,
        lambda row: row.astype(">i4") if len(row) % 2 else row,
        lambda row: row if len(row) else [],
    ],
    ids=["plain", "fortran", "big-endian", "empty list"],
)
@pytest.mark.parametrize("mmap", [True, False])
def test_each_batch_is_padded_to_its_own_longest_row(tmp_path, either_kernel, change, mmap):
    rows = rows_of(LENGTHS, 2)
    ds = ladle.open(
        write_rows(tmp_path / "a", rows, change), row_per_file=True, pad_value=-1, mmap=mmap
    )
    assert (len(ds), ds.fields["data"].shape) == (8, (None, 2))
    assert [file.rows for file in ds.files] == [1] * 8
    assert_serves(ds, rows, -1)


def test_single_rows_have_their_own_length_and_views_and_workers_agree(tmp_path):
    rows = rows_of()
    ds = ladle.open(write_rows(tmp_path / "a", rows), row_per_file=True, pad_value=0)
    assert [row["data"].tolist() for row in ds] == [row.tolist() for row in rows]
    assert (ds[1]["data"].shape, ds[2]["data"].shape, ds[:0]["data"].shape) == ((0,), (7,), (0, 0))
    assert "data: int32 (None,) padded with 0" in repr(ds)
    long = ds.filter(lambda batch: batch["data_length"] > 3, fields=["data_length"])
    assert_serves(long, [row for row in rows if len(row) > 3])
    assert_serves(ds.select_files(lambda path: path.stem < "4"), rows[:4])
    assert_serves(pickle.loads(pickle.dumps(ds)), rows, executor="process")
    assert_serves(ds, rows, shuffle="block", block_size=2, window_size=4)
    assert_serves(ds, rows, bucket_by="data")
    other = ladle.open(np.arange(20, dtype="i4"), offsets=np.array([0, 19, 20]), pad_value=0)
    assert_serves(ladle.concat([ds, other]), [*rows, *np.split(np.arange(20, dtype="i4"), [19])])


def test_archives_pad_each_member_with_its_own_value(tmp_path):
    rows = rows_of()
    for number, row in enumerate(rows):
        save = np.savez_compressed if number % 2 else np.savez
        save(tmp_path / f"{number}.npz", x=row, tags=row[:2], box=np.ones(4), y=number)
    ds = ladle.open(tmp_path, row_per_file=True, pad_value={"x": 0, "tags": -100})
    assert list(ds.fields) == ["x", "x_length", "tags", "tags_length", "box", "y"]
    assert_serves(ds, rows, name="x")
    assert_serves(ds, [row[:2] for row in rows], -100, "tags")
    assert ds[:]["y"].tolist() == list(range(8))


def test_variable_length_files_join_an_array_of_labels(tmp_path):
    rows, labels = rows_of(), np.eye(8)
    source = {"x": write_rows(tmp_path / "a", rows), "y": labels}
    ds = ladle.open(source, row_per_file=True, pad_value=0, fields={"tokens": "x", "y": "y"})
    assert_serves(ds, rows, name="tokens")
    np.testing.assert_array_equal(ds[:]["y"], labels)


def test_without_pad_value_the_error_names_two_files_and_the_option(tmp_path):
    with pytest.raises(
        ladle.DataError, match=r"1\.npy has .*\(5,\).*0\.npy has .*\(3,\).*pad_value="
    ):
        ladle.open(write_rows(tmp_path / "a", rows_of([3, 5])), row_per_file=True)


def test_only_the_first_axis_may_differ(tmp_path):
    folder = write_rows(tmp_path / "a", [np.ones((8, 3)), np.ones((8, 5))])
    with pytest.raises(ladle.DataError, match=r"1\.npy .*\(None, 5\).*first axis"):
        ladle.open(folder, row_per_file=True, pad_value=0)
    with pytest.raises(ladle.DataError, match=r"1\.npy has no sequence"):
        ladle.open(write_rows(folder, [np.ones(3), 1.0]), row_per_file=True, pad_value=0)


@pytest.mark.parametrize("offset_type", ["i8", "u4", ">i4"])
def test_flat_values_and_offsets(tmp_path, either_kernel, offset_type):
    rows = rows_of(dtype="uint16")
    np.concatenate(rows).tofile(tmp_path / "tokens.bin")
    np.save(tmp_path / "offsets.npy", np.cumsum([0, *LENGTHS]).astype(offset_type))
    ds = ladle.open(
        tmp_path / "tokens.bin", dtype="u2", offsets=tmp_path / "offsets.npy", pad_value=9
    )
    assert [(file.path.name, file.rows) for file in ds.files] == [
        ("tokens.bin", 8),
        ("offsets.npy", 8),
    ]
    assert_serves(ds, rows, 9, shuffle="block", block_size=2, window_size=4)


def test_each_archive_has_offsets_of_its_own(tmp_path):
    rows = rows_of()
    for name, some in {"a": slice(0, 5), "b": slice(5, 8)}.items():
        starts, labels = np.cumsum([0, *LENGTHS[some]]), np.arange(8)[some]
        np.savez(tmp_path / name, values=np.concatenate(rows[some]), starts=starts, label=labels)
    ds = ladle.open(tmp_path, offsets={"values": "starts"}, pad_value=0)
    assert list(ds.fields) == ["values", "values_length", "label"]
    assert_serves(ds, rows, name="values")
    assert ds[:]["label"].tolist() == list(range(8))
    renamed = ladle.open(tmp_path, fields={"x": "values"}, offsets={"x": "starts"}, pad_value=0)
    assert_serves(renamed, rows, name="x")


@pytest.mark.parametrize(
    ("offsets", "said"),
    [
        ([3, 10], "run from 3 to 10"),
        ([0, 3], "has 10 values"),
        ([0.0, 10.0], "plain array of integers"),
        ([[0, 3], [3, 10]], "plain array of integers"),
    ],
)
def test_offsets_that_do_not_fit_their_values_are_refused(tmp_path, offsets, said):
    np.save(tmp_path / "o.npy", offsets)
    with pytest.raises(ladle.DataError, match=rf"o\.npy.*{said}"):
        ladle.open(np.arange(10), offsets=tmp_path / "o.npy", pad_value=0)


@pytest.mark.parametrize("middle", [[7, 4], [4, 11], [-1, 4]])
def test_offsets_that_fall_or_overrun_serve_no_row(tmp_path, middle):
    np.save(tmp_path / "o.npy", [0, *middle, 10])
    ds = ladle.open(np.arange(10), offsets=tmp_path / "o.npy", pad_value=0)
    with pytest.raises(ladle.DataError, match=r"o\.npy gives its row 1 the values"):
        ds[1]


def test_fields_beside_offsets_need_as_many_rows():
    source = {"x": np.arange(10), "at": np.array([0, 3, 10]), "y": np.arange(3)}
    with pytest.raises(ladle.DataError, match=r"'y' has 3 rows.*'x' has 2"):
        ladle.open(source, offsets={"x": "at"}, pad_value=0)


def test_what_makes_no_sense_for_variable_length_rows_is_refused(tmp_path):
    folder = write_rows(tmp_path / "a", rows_of(dtype="uint16"))
    for pad in (-1, 0.5, 2**16, "0", [0], {"other": 0}):
        with pytest.raises((ValueError, ladle.DataError), match="pad_value"):
            ladle.open(folder, row_per_file=True, pad_value=pad)
    with pytest.raises(ValueError, match="row_per_file=True or offsets="):
        ladle.open(folder, pad_value=0)
    with pytest.raises(ValueError, match="pass pad_value="):
        ladle.open(np.arange(3), offsets=np.array([0, 3]))
    ds = ladle.open(folder, row_per_file=True, pad_value=0)
    with pytest.raises(ladle.DataError, match="padded with 1"):
        ladle.concat([ds, ladle.open(folder, row_per_file=True, pad_value=1)])
    with pytest.raises(ValueError, match="cannot form windows"):
        ds.windows(2)


def test_built_in_transforms_work_on_the_padded_batch(tmp_path):
    rows = rows_of(dtype="uint16")
    ds = ladle.open(write_rows(tmp_path / "a", rows), row_per_file=True, pad_value=0)
    assert_serves(
        ds, [np.r_[7, row].astype("i8") for row in rows], transform=[Cast("i8"), Prepend(7)]
    )


@pytest.mark.posix
def test_a_file_that_shrinks_serves_no_row(tmp_path):
    ds = ladle.open(write_rows(tmp_path / "a", rows_of([5000] * 9)), row_per_file=True, pad_value=0)
    ds[:]
    with open(tmp_path / "a/4.npy", "r+b") as stream:
        stream.truncate(200)
    with pytest.raises(ladle.DataError, match=r"4\.npy has shrunk"):
        ds[4]


@pytest.mark.parametrize("odd", ["at", "y"])
def test_files_that_go_with_flat_values_must_have_matching_names(tmp_path, odd):
    """Shards are often cut to one size, so their sizes cannot show that one is missing."""
    for name, values in {"x": np.arange(10), "at": [0, 3, 10], "y": [0, 1]}.items():
        for number in (1, 3 if name == odd else 2):
            np.save(tmp_path / f"{name}_{number}.npy", values)
    source = {name: tmp_path / f"{name}_*.npy" for name in ("x", "at", "y")}
    said = rf"x_2\.npy .* paired with .*{odd}_3\.npy"
    with pytest.raises(ladle.DataError, match=said):
        ladle.open(source, offsets={"x": "at"}, pad_value=0)
    if odd == "at":
        with pytest.raises(ladle.DataError, match=said):
            ladle.open(source["x"], offsets=source["at"], pad_value=0)


def test_offsets_take_paths_from_an_iterator(tmp_path):
    for number in (10, 2):
        np.savez(tmp_path / f"{number}.npz", x=[number] * 3, tags=[1, 2, 3], at=[0, 1, 3])
    offsets = {"x": "at", "tags": "at"}
    side_by_side = {name: tmp_path.glob("*.npz") for name in ("x", "tags", "at")}
    for source in (tmp_path.glob("*.npz"), side_by_side):
        ds = ladle.open(source, offsets=offsets, pad_value=0)
        assert [row["x"].tolist() for row in ds] == [[2], [2, 2], [10], [10, 10]]


def test_a_scan_does_not_pad_many_short_rows_to_one_long_one():
    lengths = np.r_[[2] * 700, 2**17, [1] * 300]
    ds = ladle.open(np.ones(lengths.sum(), "u2"), offsets=np.r_[0, lengths.cumsum()], pad_value=0)
    sizes = []

    def has_two_values(batch):
        sizes.append(batch["data"].nbytes)
        return batch["data"].sum(axis=1) == 2

    assert len(ds.filter(has_two_values, fields=["data"])) == 700
    assert max(sizes) <= 2**25
    assert [len(row["data"]) for row in ds] == lengths.tolist()


def test_shape_describes_headerless_rows_without_their_first_axis(tmp_path):
    rows = rows_of(LENGTHS, 2)
    for number, row in enumerate(rows):
        row.tofile(tmp_path / f"{number}.bin")
    np.save(tmp_path / "9.npy", rows[0])
    ds = ladle.open(tmp_path, dtype="i4", shape=2, row_per_file=True, pad_value=0)
    assert_serves(ds, [*rows, rows[0]])


@pytest.mark.parametrize("layout", ["beside", "archive", "concat"])
@pytest.mark.parametrize("dtypes", [("i4", "i8"), ("u8", "i4"), ("u1", ">u4")])
def test_shards_may_differ_in_the_width_of_their_offsets(tmp_path, layout, dtypes):
    rows = rows_of()
    for number, (some, dtype) in enumerate(zip((rows[:3], rows[3:]), dtypes, strict=True)):
        values, offsets = np.concatenate(some), np.cumsum([0, *map(len, some)]).astype(dtype)
        np.save(tmp_path / f"v{number}.npy", values)
        np.save(tmp_path / f"o{number}.npy", offsets)
        np.savez(tmp_path / f"{number}.npz", data=values, starts=offsets)
    options = {"offsets": {"data": "starts"}, "pad_value": 0}
    if layout == "beside":
        ds = ladle.open(f"{tmp_path}/v*.npy", offsets=f"{tmp_path}/o*.npy", pad_value=0)
    elif layout == "archive":
        ds = ladle.open(f"{tmp_path}/*.npz", **options)
    else:
        ds = ladle.concat([ladle.open(tmp_path / f"{n}.npz", **options) for n in range(2)])
    assert_padded(ds[::-1], rows[::-1])


@pytest.mark.parametrize("is_encoded", [False, True])
def test_a_read_of_many_concatenated_datasets_is_one_copy(tmp_path, monkeypatch, is_encoded):
    rows, parts = rows_of(LENGTHS * 10), []
    vocab = ladle.Vocab(tmp_path / "labels.db")
    vocab.add(np.arange(len(rows)))
    for first in range(0, len(rows), 4):
        some, labels = rows[first : first + 4], np.arange(first, first + 4)
        if first % 8:
            offsets = np.cumsum([0, *map(len, some)])
            fields = {"data": np.concatenate(some), "starts": offsets, "y": labels}
            part = ladle.open(fields, offsets={"data": "starts"}, pad_value=0)
        else:
            folder = write_rows(tmp_path / str(first), some)
            part = ladle.open({"data": folder, "y": labels}, row_per_file=True, pad_value=0)
        parts.append(part.encode("y", vocab) if is_encoded else part)
    ds, copies, copy = pickle.loads(pickle.dumps(ladle.concat(parts))), [], kernel.copy
    monkeypatch.setattr(kernel, "copy", lambda *a: copies.append(a) or copy(*a))
    batch = ladle.Loader(ds, len(rows), shuffle=True)[0]
    assert_padded(batch, [rows[row] for row in batch["_index"]])
    assert batch["y"].tolist() == batch["_index"].tolist()
    assert len(copies) == 1
    assert len(ds.files) == len(rows) // 2
