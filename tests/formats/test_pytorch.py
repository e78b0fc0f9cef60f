import collections
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from making import assert_every_cut_is_refused, assert_same, run_python, write_zip

import ladle
import ladle.torch

DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 float32 float64 bfloat16"
DTYPES += " complex64 complex128 float8_e4m3fn float8_e5m2"


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def call(value, name="a.pt", **options):
        is_zip = request.param == "zip"
        torch.save(value, tmp_path / name, _use_new_zipfile_serialization=is_zip, **options)
        return tmp_path / name

    return call


def test_every_dtype_gives_pytorchs_values(save, cache_dir):
    tensors = {
        name: torch.arange(12).reshape(4, 3).to(getattr(torch, name)) for name in DTYPES.split()
    }
    batch = ladle.torch.Loader(ladle.open(save(tensors, "no suffix")), 4)[0]
    for name, tensor in tensors.items():
        assert batch[name].dtype == tensor.dtype
        assert torch.equal(batch[name].view(torch.uint8), tensor.view(torch.uint8))
    assert not os.listdir(cache_dir)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_containers_name_the_fields(save, protocol):
    x, y = torch.ones(3, 2), torch.arange(3)
    (tagged := y.clone()).note = "an attribute"
    nested = collections.OrderedDict(
        a={"b": torch.nn.Parameter(x), 7: [y, tagged]}, step=3, to=None
    )
    for value, names in [
        (x, ["data"]),
        ((x, y), ["item0", "item1"]),
        (nested | {"loss": torch.tensor(0.5), "none": {}}, ["a/b", "a/7/item0", "a/7/item1"]),
    ]:
        assert list(ladle.open(save(value, pickle_protocol=protocol)).fields) == names


@given(st.data())
def test_views_and_strides_give_pytorchs_values(save, data):
    view = torch.arange(6 * 5 * 8 * 7, dtype=torch.int32).reshape(6, 5, 8, 7)
    view = view.permute(data.draw(st.permutations(range(4))))
    view = view[
        tuple(
            slice(*data.draw(st.tuples(st.integers(0, 3), st.none(), st.integers(1, 4))))
            for _ in range(4)
        )
    ]
    view = view[
        data.draw(st.sampled_from([..., (..., 0), (slice(None), 0), (slice(None), 0, 0, 0)]))
    ]
    if data.draw(st.booleans()):
        view = view[:1].expand(4, *view.shape[1:])
    path = save(view)
    rows = np.random.default_rng(0).integers(0, len(view), 9)
    assert_same(ladle.open(path)[rows], {"data": view.numpy()[rows]})
    assert_same(ladle.open(path, mmap=False).windows(1)[:], {"data": view.numpy()[:, None]})
    assert_same(ladle.open(path, row_per_file=True)[0], {"data": view.numpy()})
    assert np.array_equal(ladle.open(path, row_per_file=True, pad_value=0)[0]["data"], view)


def test_tensors_that_share_a_storage_keep_their_own_values(save):
    table = torch.arange(40.0).reshape(10, 4)
    tensors = {"x": table[:, :3], "y": table[:, 3], "overlapping": table.view(-1).unfold(0, 13, 3)}
    assert_same(ladle.open(save(tensors))[:], {name: one.numpy() for name, one in tensors.items()})


def test_no_pickle_is_run_and_pytorch_is_not_imported(save, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = save({"x": torch.arange(3), "other": Payload()})
    code = "import sys, ladle; print(ladle.open(sys.argv[1])['x'], 'torch' in sys.modules)"
    done = run_python(code, path)
    assert done.stdout == "[0 1 2] False\n"
    assert "'other', is a pickled posix.mkdir" in done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.eye(3).to_sparse(), "not a dense tensor"),
        (np.arange(3), "pickled NumPy"),
        ([1, 2, 3], "Python list of 3 items"),
        ([torch.ones(3)] * 100, "torch.stack"),
        (torch.ones(3, dtype=torch.complex64).conj(), "conjugated"),
        (torch.utils.data.TensorDataset(torch.ones(3)), "TensorDataset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_members_are_left_out_or_refused_by_name(save, value, cause):
    path = save({"x": torch.ones(3), "other": value})
    with pytest.warns(UserWarning, match=rf"a\.pt, member 'other',.*{cause}"):
        assert list(ladle.open(path).fields) == ["x"]
    assert list(ladle.open(path, fields=["x"]).fields) == ["x"]
    with pytest.raises(ladle.DataError, match=cause):
        ladle.open(path, fields=["other"])
    with pytest.raises(ladle.DataError, match=cause):
        ladle.open(save(value))


def test_a_file_cut_anywhere_is_refused(save):
    assert_every_cut_is_refused(save({"x": torch.ones(3, 2)}, "cut.pt"))


def rewritten(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    return write_zip(path, members, compression)


def test_a_tensor_beyond_its_storage_is_refused(tmp_path):
    torch.save(torch.ones(9), path := tmp_path / "a.pt")
    rewritten(path, lambda name, data: data[:-4] if name.endswith("data/0") else data)
    with pytest.raises(ladle.DataError, match=r"a\.pt.*outside its storage"):
        ladle.open(path)
    with pytest.raises(ladle.DataError, match="zipped again"):
        ladle.open(rewritten(path, lambda name, data: data, zipfile.ZIP_DEFLATED))


def test_a_big_endian_file_gives_pytorchs_values(tmp_path):
    torch.save(torch.arange(6).reshape(3, 2), path := tmp_path / "a.pt")
    rewritten(path, lambda name, data: b"big" if name.endswith("byteorder") else data)
    assert (
        ladle.open(path)["data"].tolist() == torch.load(path).tolist() != [[0, 1], [2, 3], [4, 5]]
    )


def test_containers_that_multiply_or_hold_themselves_are_refused_quickly(tmp_path):
    torch.save(torch.ones(1), path := tmp_path / "a.pt")
    loop, doubling = [], [{}]
    loop.append(loop)
    for _ in range(30):
        doubling = [doubling, doubling]
    for value in (loop, doubling):
        data = pickle.dumps(value)
        rewritten(path, lambda name, old, data=data: data if name.endswith(".pkl") else old)
        with pytest.raises(ladle.DataError, match="nested too deeply, or hold too much"):
            ladle.open(path)


@pytest.mark.parametrize("sample", [(torch.ones(3, 2), 7), {"x": torch.ones(3, 2), "y": 0.5}])
def test_a_short_list_of_labelled_samples_is_not_read_along_their_channels(tmp_path, sample):
    torch.save([sample] * 5, tmp_path / "a.pt")
    with pytest.raises(ladle.DataError, match=r"list of 5 items.*torch\.stack"):
        ladle.open(tmp_path / "a.pt")
