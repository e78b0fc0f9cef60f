"""CSR matrices, against SciPy."""

import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from making import assert_same, column, unpadded

import ladle
from ladle._cli import main

MATRIX = scipy.sparse.random_array((200, 90), density=0.03, format="csr", dtype="f4", rng=0)


def write_group(path, matrix, kind="csr_matrix", **changes):
    """As AnnData lays it out."""
    is_zarr = path.suffix == ".zarr"
    root = (
        zarr.open_group(path, zarr_format=2 + ("3" in path.name))
        if is_zarr
        else h5py.File(path, "w")
    )
    group = root.create_group("layers/X")
    group.attrs.update({"encoding-type": kind, "shape": list(matrix.shape)})
    for name in ("indptr", "indices", "data"):
        values = changes.get(name, getattr(matrix, name))
        if is_zarr:
            group.create_array(name, data=values, chunks=(16,))
        else:
            group.create_dataset(
                name, data=values, compression="gzip" if "gzip" in path.name else None
            )
    root["label"] = np.arange(matrix.shape[0])
    if not is_zarr:
        root.close()
    return path


@pytest.mark.parametrize("name", ["a.h5ad", "gzip.h5ad", "v2.zarr", "v3.zarr"])
@pytest.mark.parametrize("shuffle", [False, "block", True])
def test_a_group_gives_dense_rows(tmp_path, name, shuffle):
    ds = ladle.open(path := write_group(tmp_path / name, MATRIX))
    assert sorted(ds.fields) == ["label", "layers/X"]
    batches = list(ladle.Loader(ds, 32, shuffle=shuffle))
    assert sorted(column(batches, "label")) == list(range(200))
    assert np.array_equal(column(batches, "layers/X"), MATRIX.toarray()[column(batches)])
    assert main(["check", str(path)]) == 0


@pytest.mark.parametrize("compressed", [False, True])
def test_npz_files_give_dense_rows_and_add_up_duplicates(tmp_path, compressed):
    odd = scipy.sparse.csr_matrix((np.ones(4, "f4"), [5, 2, 5, 89], [0, 0, 3, 4]), (3, 90))
    nothing = scipy.sparse.csr_array((2, 90), dtype="f4")
    for number, matrix in enumerate([MATRIX, odd, nothing]):
        scipy.sparse.save_npz(tmp_path / f"{number}.npz", matrix, compressed)
    expected = scipy.sparse.vstack([MATRIX, odd, nothing]).toarray()
    assert_same(ladle.open(tmp_path)[::-1], {"data": expected[::-1]})
    assert_same(ladle.open({"x": tmp_path})[:], {"x": expected})


def test_an_npz_files_own_members_can_still_be_named(tmp_path):
    scipy.sparse.save_npz(path := tmp_path / "a.npz", MATRIX)
    parts = ladle.open(path, fields=["indices", "data"])[:]
    assert_same(parts, {"indices": MATRIX.indices, "data": MATRIX.data})
    lists = ladle.open(path, fields=["data"], offsets={"data": "indptr"}, pad_value=0)
    assert unpadded(lists) == [row.data.tolist() for row in scipy.sparse.csr_matrix(MATRIX)]


def test_other_sparse_formats_are_refused_by_name(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.coo_array(np.eye(2)))
    with pytest.raises(ladle.DataError, match=r"COO format.*tocsr"):
        ladle.open(tmp_path / "a.npz")
    with pytest.warns(UserWarning, match="CSC format"):
        ladle.open(write_group(tmp_path / "a.h5ad", MATRIX.tocsc(), "csc_matrix"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"indptr": MATRIX.indptr[:-1]}, "do not fit together"),
        ({"data": MATRIX.data[1:]}, "do not fit together"),
        ({"indices": MATRIX.indices + 1}, "in column 90"),
        ({"indices": MATRIX.indices - 1}, "in column -1"),
        ({"indptr": MATRIX.indptr * 2}, "must stay within the values"),
    ],
)
def test_a_damaged_matrix_is_refused(tmp_path, change, words):
    path = write_group(tmp_path / "gzip.h5ad", MATRIX, **change)
    with pytest.raises(ladle.DataError, match=rf"gzip\.h5ad.*{words}"):
        ladle.open(path)[:]
    assert main(["check", str(path)]) == 1


def test_sparse_objects_are_refused_with_a_way_that_works(tmp_path):
    matrix = scipy.sparse.csr_array(np.eye(3))
    with pytest.raises(TypeError, match="save_npz"):
        ladle.open(matrix)
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        file.create_group("X").attrs.update({"encoding-type": "csr_matrix", "shape": (3, 3)})
        file.update({f"X/{n}": getattr(matrix, n) for n in ("data", "indices", "indptr")}, y=[4, 5])
    with h5py.File(path) as file:
        for source in (file, file["X"]):
            with pytest.raises(TypeError, match="open its file by path"):
                ladle.open(source)
        assert ladle.open(file, fields="y")["y"].tolist() == [4, 5]
    assert np.array_equal(ladle.open(path, fields="X")["X"], np.eye(3))


def test_a_sparse_vector_is_not_called_damaged(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(np.array([1, 0, 2])))
    with pytest.raises(ladle.DataError, match="only one axis"):
        ladle.open(tmp_path / "a.npz")
