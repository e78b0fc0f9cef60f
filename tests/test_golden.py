"""Random draws and file names that a release has fixed. Orders and states are pinned in order/."""

import hashlib
import os
import random
import zipfile

import numpy as np
import pytest
from making import counting, numbered, write_shards

import ladle
from ladle._platform import user_id
from ladle.transforms import RandomCrop, RandomFlip, RandomResizedCrop

ROWS = ladle.open(numbered(6, 20, 20, 20))
RAGGED = ladle.open(np.arange(900), offsets=np.cumsum([0, 100, 300, 5, 200, 95, 200]), pad_value=-1)
RESIZED_CROP = RandomResizedCrop(4, nearest=True)
# The first value of each transformed row, which says where it was cropped or whether it flipped.
DRAWS = {
    "flip": (ROWS, [RandomFlip()], [1, 8020, 16001, 24020, 32020, 40020]),
    "two flips": (ROWS, [RandomFlip(), RandomFlip(0.8)], [20, 8001, 16020, 24001, 32001, 40001]),
    "crop of one axis": (ROWS, [RandomCrop((4,))], [17, 8002, 16012, 24013, 32005, 40010]),
    "crop of two axes": (ROWS, [RandomCrop(4)], [109, 8097, 16289, 24175, 32196, 40323]),
    "crop of three axes": (ROWS, [RandomCrop((4, 4, 4))], [6601, 8571, 20633, 28908, 33771, 43937]),
    "two crops": (
        ROWS,
        [RandomCrop(12), RandomCrop((4, 4, 4))],
        [6129, 14054, 21450, 25374, 36170, 40670],
    ),
    "crop within a row's length": (RAGGED, [RandomCrop((8,))], [91, 125, 400, 543, 630, 805]),
    "resized crop": (ROWS, [RESIZED_CROP], [67, 8122, 16084, 24063, 32128, 40047]),
    "two resized crops": (
        ROWS,
        [RandomResizedCrop(16, nearest=True), RESIZED_CROP],
        [89, 8164, 16144, 24129, 32108, 40089],
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_transforms_draws_are_pinned(name):
    dataset, transforms, expected = DRAWS[name]
    batch = ladle.Loader(dataset, 6, seed=7, transform=transforms).batch(0, epoch=3)
    assert batch["data"].reshape(6, -1)[:, 0].tolist() == expected


def test_a_batchs_generator_is_pinned():
    batch = ladle.Loader(counting(9), 3, seed=7).batch(1, epoch=2)
    drawn = ladle.rng(batch, 5).bit_generator.random_raw(2)
    assert drawn.tolist() == [12179027024913053690, 2939011507616426911]


def test_a_wrapped_datasets_seeds_are_pinned():
    class Random(list):
        def __getitem__(self, row):
            return random.getrandbits(30), np.random.randint(2**30)  # noqa: NPY002

    batch = ladle.Loader(ladle.wrap(Random(range(9))), 2, seed=7, workers=0).batch(1, epoch=2)
    assert batch["item0"].tolist() == [398436700, 491174740]
    assert batch["item1"].tolist() == [936523820, 366429732]


def test_sampled_negatives_are_pinned():
    assert ladle.compact([5, 9], 3, 1000)[0].tolist() == [5, 9, 359, 800, 967]
    assert ladle.compact([5, 9], 3, 10**9, seed=1)[0][2:].tolist() == [
        73082621,
        229101076,
        266183229,
    ]


def test_the_caches_file_names_are_pinned(tmp_path, cache_dir):
    values, fortran, archive = np.ones((4, 3)), tmp_path / "a.npy", tmp_path / "b.npz"
    np.save(fortran, np.asfortranarray(values))
    np.savez_compressed(archive, data=values)
    with zipfile.ZipFile(archive) as opened:
        (member,) = opened.infolist()
    start = 30 + sum(np.frombuffer(archive.read_bytes(), "<u2", 2, 26).tolist())

    def name(path, *rest):
        status = path.stat()
        place = (os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ino, 128, 96)
        return hashlib.sha256(ascii((place, *rest)).encode()).hexdigest()[:32] + ".rows"

    ladle.open([fortran, archive])
    folder = cache_dir / f"unpacked-v1-{user_id()}"
    assert {path.name for path in folder.iterdir() if path.suffix != ".lease"} == {
        name(fortran, (4, 3), (fortran.stat().st_ctime_ns,)),
        name(archive, None, (start, member.compress_size, member.CRC)),
        *("fill.lock", "leases.lock", "ledger.lock"),
    }


def test_which_field_says_what_file_a_row_is_in_is_pinned(tmp_path):
    def names(ds):
        return [file.path.stem for file in ds.files]

    write_shards(tmp_path, [4, 2], name="values{}.npy")
    write_shards(tmp_path, [2, 1], name="y{}.npy")
    np.save(tmp_path / "offsets1.npy", [0, 1, 4])
    np.save(tmp_path / "offsets2.npy", [0, 2])
    np.save(tmp_path / "z.npy", [7, 8, 9])
    paths = {name: f"{tmp_path}/{name}*.npy" for name in ("values", "offsets", "z", "y")}
    ds = ladle.open(paths, offsets={"values": "offsets"}, pad_value=0)
    assert names(ds) == ["z", "y1", "y2", "values1", "values2", "offsets1", "offsets2"]
    assert len(ds.select_files(lambda path: path.stem == "y2")) == 1
    both = ladle.concat([ds, ladle.open(paths, offsets={"values": "offsets"}, pad_value=0)])
    assert names(both) == ["y1", "y2", "values1", "values2", "offsets1", "offsets2", "z"]
