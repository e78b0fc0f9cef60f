"""bfloat16 and float8, with PyTorch as the oracle."""

import numpy as np
import pytest
import torch
from making import run_python
from safetensors.torch import save_file

import ladle
import ladle.torch
from ladle._cli import main
from ladle.transforms import Cast, Normalize, Prepend, RandomFlip, TrimPadding

VALUES = torch.linspace(-3, 3, 24).reshape(4, 2, 3)


@pytest.fixture(params=["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def name(request):
    return request.param


@pytest.fixture
def tensor(name):
    return VALUES.to(getattr(torch, name))


def served(ds, **options):
    (batch,) = ladle.torch.Loader(ds, len(ds), **options)
    return batch[next(iter(ds.fields))]


def assert_equal(got, expected):
    assert got.dtype == expected.dtype
    assert torch.equal(got.float(), expected.float())


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_they_go_from_files_to_tensors_and_back(tmp_path, name, tensor, executor):
    save_file({"x": tensor}, tmp_path / "a.safetensors")
    ds = ladle.open(tmp_path / "a.safetensors")
    np.save(tmp_path / "a.npy", ds["x"])
    ds["x"].tofile(tmp_path / "a.bin")
    ds.save(tmp_path / "saved")
    others = [ladle.open(tmp_path / file, dtype=name, shape=(2, 3)) for file in ("a.npy", "a.bin")]
    for one in (ds, ladle.open(tmp_path / "saved"), *others):
        assert_equal(served(one, executor=executor), tensor)


def test_they_can_be_wrapped(tensor):
    assert_equal(served(ladle.wrap([{"x": row} for row in tensor])), tensor)


def test_casts_round_as_pytorch_does(name, tensor):
    for dtype in (name, tensor.dtype):
        assert_equal(served(ladle.open(VALUES), transform=Cast(dtype)), tensor)
    assert_equal(served(ladle.open(tensor), transform=Cast("float32")), tensor.float())
    steps = [Normalize(0, 2), Cast(name), RandomFlip(1)]
    assert_equal(served(ladle.open(VALUES * 2), transform=steps), VALUES.flip(-1).to(tensor.dtype))
    rounded = torch.arange(200, 204).to(tensor.dtype).float() / 2
    assert_equal(
        served(
            ladle.open(np.arange(200, 204, dtype="u1")), transform=[Cast(name), Normalize(0, 2)]
        ),
        rounded,
    )


def test_they_can_be_padded(tensor):
    ds = ladle.open(tensor[:, 0, 0], offsets=np.array([0, 1, 4]), pad_value=0.5)
    got = served(ds, transform=[Prepend(2.0), TrimPadding(0.5)])
    assert got[0].float().tolist() == [2, -3, 0.5, 0.5]


def test_check_counts_their_nans(tmp_path, capsys):
    save_file({"x": torch.tensor([1, torch.nan]).bfloat16()}, path := tmp_path / "a.safetensors")
    assert main(["check", str(path)]) == 0
    assert "1 NaN" in capsys.readouterr().out


def test_importing_ladle_imports_no_format_library():
    code = "import sys, ladle; print(*sys.modules)"
    libraries = {"ml_dtypes", "h5py", "pyarrow", "torch", "pandas"}
    assert not libraries & set(run_python(code).stdout.split())
