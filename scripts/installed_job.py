"""ladle's main job, as a user of an installed copy would run it. Needs no extras.

Its argument is the kernel that must be in use: native or numpy.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from importlib import metadata, resources
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

with warnings.catch_warnings(record=True) as on_import:
    warnings.simplefilter("always")
    import ladle

SHARD_ROWS = (159, 1, 73, 110)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def check_installation(kernel: str) -> None:
    assert Path(sysconfig.get_path("platlib")) in Path(ladle.__file__).parents, ladle.__file__
    for name in ("py.typed", "_labels/redis_store.lua"):
        assert resources.files("ladle").joinpath(name).is_file(), f"{name} is not installed"
    said = [str(warning.message) for warning in on_import]
    compiled = ladle._native.kernel.__file__.endswith(".so")
    if kernel == "native":
        assert compiled, said
        assert not said, said
    else:
        assert not compiled, "a kernel was compiled"
        assert len(said) == 1, said
        assert "NumPy fallback" in said[0], said


def check_epoch(folder: Path) -> None:
    images = np.random.default_rng(0).integers(0, 256, (sum(SHARD_ROWS), 3, 8, 8), np.uint8)
    for number, shard in enumerate(np.split(images, np.cumsum(SHARD_ROWS)[:-1])):
        np.save(folder / f"{number}.npy", shard)

    def new_loader() -> ladle.Loader:
        transform = ladle.transforms.Normalize(MEAN, STD)
        return ladle.Loader(ladle.open(folder), 32, shuffle=True, seed=7, transform=transform)

    loader, batches, states = new_loader(), [], []
    for batch in loader:
        batches.append(batch)
        states.append(json.dumps(loader.state_dict()))
    order = np.concatenate([batch["_index"] for batch in batches])
    assert_array_equal(np.sort(order), np.arange(len(images)))
    assert (np.diff(order) < 0).any(), "the rows are not shuffled"
    expected = (images[order] / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
    assert_allclose(np.concatenate([batch["data"] for batch in batches]), expected, atol=1e-5)

    resumed = new_loader()
    resumed.load_state_dict(json.loads(states[3]))
    for got, batch in zip(resumed, batches[4:], strict=True):
        for name, values in batch.items():
            assert_array_equal(got[name], values)


def check_command(folder: Path, kernel: str) -> None:
    def output(*arguments: str) -> str:
        command = Path(sysconfig.get_path("scripts"), "ladle")
        quiet = {"PYTHONWARNINGS": "ignore:ladle's C kernel"}
        return subprocess.check_output([command, *arguments, folder], text=True, env=quiet)

    assert json.loads(output("inspect", "--json"))["rows"] == sum(SHARD_ROWS)
    assert f"kernel: {kernel}" in output("bench", "--seconds=0.05")
    output("check")


def check_vocab(path: Path) -> None:
    assert_array_equal(ladle.Vocab(path).add(["owl", "fox", "owl"]), [0, 1, 0])
    vocab = ladle.Vocab(path)
    assert vocab.decode([1, 0]) == ["fox", "owl"]
    dataset = ladle.open({"label": np.array(["fox", "fox", "owl"])}).encode("label", vocab)
    assert_array_equal(dataset[:]["label"], [1, 1, 0])


def main(kernel: str) -> None:
    warnings.simplefilter("error")
    check_installation(kernel)
    with tempfile.TemporaryDirectory() as shards, tempfile.TemporaryDirectory() as labels:
        check_epoch(Path(shards))
        check_command(Path(shards), kernel)
        check_vocab(Path(labels, "labels.db"))
    tools = {"pip", "setuptools"}
    found = sorted(
        f"{one.name} {one.version}" for one in metadata.distributions() if one.name not in tools
    )
    print(f"{kernel} kernel; {', '.join(found)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
