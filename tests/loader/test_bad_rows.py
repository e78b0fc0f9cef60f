"""skip_errors and exclude: rows become filler where they are, and nothing else moves."""

import io
import json
import os
import pickle
import random
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import h5py
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import column, counting, write_tar

import ladle
from ladle._cli import main
from ladle.batches import Grouped, PerClass
from ladle.transforms import Normalize, PerImage, RandomFlip, RandomResizedCrop, Views

pytestmark = pytest.mark.filterwarnings("ignore:The row with _index", "ignore:This loop has built")

BAD = [0, 1, 2, 3, 9, 22]  # the first four are a whole batch, if there is no shuffle


def png(row, side=8):
    pixels = np.random.default_rng(row).integers(1, 256, (side, side, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Two folders, which differ only in the files BAD."""
    good, bad = (tmp_path_factory.mktemp(name) for name in ("good", "bad"))
    for row in range(23):
        data = png(row, 8 + row % 3)
        (good / f"{row:02}.png").write_bytes(data)
        (bad / f"{row:02}.png").write_bytes(data[:60] if row in BAD else data)
    return good, bad


class Rows:
    """Row n has n + 1 values. It notes each call in a file, since workers make them."""

    def __init__(self, bad=(), log=None, draws=False):
        self.bad, self.log, self.draws = bad, log, draws

    def __len__(self):
        return 23

    def __getitem__(self, row):
        if self.log:
            with open(self.log, "a") as log:
                log.write(f"{row}\n")
        if row in self.bad:
            raise KeyError(f"no row {row}")
        return {
            "n": row,
            "tokens": np.full(row + 1, row + 1),
            "draw": self.draws and random.random(),
        }


def assert_only_these_are_filler(batches, clean, rows, names):
    """Each is a copy of a good row. Everything else is as without the bad rows."""
    assert [len(one["_index"]) for one in batches] == [len(one["_index"]) for one in clean]
    is_real = column(batches, "_weight") > 0
    assert (is_real == ((column(clean, "_weight") > 0) & ~np.isin(column(clean), rows))).all()
    assert not np.isin(column(batches), rows).any()
    assert (column(batches, "_seed") == column(clean, "_seed")).all()
    for name in ("_index", *names):
        np.testing.assert_array_equal(column(batches, name)[is_real], column(clean, name)[is_real])


def assert_identical(batches, others):
    for one, other in zip(batches, others, strict=True):
        assert list(one) == list(other)
        for name in one:
            np.testing.assert_array_equal(one[name], other[name])


def noisy(batch):
    return batch | {"noise": ladle.rng(batch).random(len(batch["_seed"]))}


def shrink(image):
    return image.resize((random.randint(3, 7), 5)).resize((4, 4))


def stack_corners(rows):
    for row in rows:
        row["image"] += 1  # a row that shared memory with its filler would get this twice
    return {"image": np.stack([row["image"][:, :4, :4] for row in rows])}


IMAGE_CASES = {
    "resized": (6, {}),
    "fused": (None, {"transform": [RandomResizedCrop(5), RandomFlip(), Normalize(0.5, 0.2)]}),
    "own code": (6, {"transform": noisy}),
    "PerImage": (None, {"transform": PerImage(shrink)}),
    "collate_fn": (None, {"collate_fn": stack_corners}),
}


@pytest.mark.parametrize("case", IMAGE_CASES)
@pytest.mark.parametrize("shuffle", [False, True])
def test_damaged_images_become_filler_under_every_executor(photos, case, shuffle):
    size, options = IMAGE_CASES[case]
    good, bad = (ladle.open_images(folder, size) for folder in photos)
    options = options | {"batch_size": 4, "shuffle": shuffle, "last_batch": "pad"}
    clean = list(ladle.Loader(good, workers=0, **options))
    loader = ladle.Loader(bad, workers=0, skip_errors=6, **options)
    with pytest.warns(UserWarning, match=r"png .*\nThis pass has skipped 1 of at most 6 rows"):
        batches = list(loader)
    assert_only_these_are_filler(batches, clean, BAD, [n for n in clean[0] if n[0] != "_"])
    weights = column(batches, "_weight")
    assert (weights[weights > 0] == column(clean, "_weight")[weights > 0]).all()
    assert all(np.ptp(image) > 0 for image in column(batches, "image"))
    in_order = [row for row in column(clean)[column(clean, "_weight") > 0] if row in BAD]
    expected = [(row, photos[1] / f"{row:02}.png") for row in in_order]
    errors = pickle.loads(pickle.dumps(loader.errors))
    assert [(error.index, error.path) for error in errors] == expected
    assert all(type(error) is ladle.DataError and str(error.path) in str(error) for error in errors)
    assert_identical([loader[0], loader[-1]], [batches[0], batches[-1]])
    for executor in (None, "thread", "process") if shuffle else (None,):
        other = ladle.Loader(bad, workers=2, executor=executor, skip_errors=6, **options)
        assert_identical(list(other), batches)
        assert list(map(str, other.errors)) == list(map(str, errors))
    excluding = list(ladle.Loader(bad, workers=0, exclude=BAD, **options))
    assert_only_these_are_filler(excluding, clean, BAD, [n for n in clean[0] if n[0] != "_"])


def test_an_executor_gives_the_same_batches_and_errors(photos):
    ds = ladle.open_images(photos[1], 6)
    options = {"batch_size": 4, "shuffle": True, "skip_errors": 5, "exclude": [9, 10]}
    alone = ladle.Loader(ds, workers=0, **options)
    batches = list(alone)
    for executor in (ThreadPoolExecutor(2), ProcessPoolExecutor(1, get_context("spawn"))):
        with executor:
            loader = ladle.Loader(ds, executor=executor, **options)
            assert_identical(list(loader), batches)
        assert [one.index for one in loader.errors] == [one.index for one in alone.errors]
    assert sorted(one.index for one in alone.errors) == [0, 1, 2, 3, 22]


def test_the_limit_is_per_pass_and_stops_before_the_batch_that_exceeds_it(photos):
    loader, delivered = ladle.Loader(ladle.open_images(photos[1], 6), 4, skip_errors=5), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        with pytest.raises(ladle.DataError, match="after the 5 rows that skip_errors") as caught:
            delivered.extend(loader)
        assert (len(delivered), loader.step) == (5 * (epoch + 1), 5)
        assert [one.index for one in loader.errors] == BAD[:5]
        assert (caught.value.index, caught.value.path.name) == (22, "22.png")
    with pytest.raises(ladle.DataError, match=r"00\.png"):
        list(ladle.Loader(ladle.open_images(photos[1], 6), 4))


def test_a_row_that_comes_often_counts_once(photos):
    ds = ladle.open_images(photos[1], 6).select([9, 10]).weighted([1, 1], 12)
    loader = ladle.Loader(ds, 4, skip_errors=1)
    assert column(list(loader), "_weight").sum() == 1.5
    assert [(one.index, one.path.name) for one in loader.errors] == [(0, "09.png")]


def test_with_no_good_row_at_all_batches_are_zeros(photos):
    ds = ladle.open_images(photos[1], 6).select(BAD)
    batches = list(ladle.Loader(ds, 4, skip_errors=6, transform=RandomResizedCrop(5)))
    assert [one["image"].shape for one in batches] == [(4, 3, 5, 5), (2, 3, 5, 5)]
    assert not column(batches, "image").any()
    assert not column(batches, "_weight").any()
    views = Views({"a": [RandomResizedCrop(5)], "b": [RandomResizedCrop(3)]})
    assert ladle.Loader(ds, 4, skip_errors=6, transform=views)[0]["b"].shape == (4, 3, 3, 3)


def test_the_error_names_the_missing_one_of_a_rows_files(photos, tmp_path):
    for row in range(23):
        (tmp_path / f"{row:02}.png").write_bytes(png(row))
    fields = {"a": ladle.open_images(photos[0], 6), "b": ladle.open_images(tmp_path, 6)}
    ds = ladle.concat(
        [ladle.open({name: np.ones((2, 3, 6, 6), "u1") for name in fields}), ladle.open(fields)]
    )
    clean = list(ladle.Loader(ds, 8))
    (tmp_path / "03.png").unlink()
    loader = ladle.Loader(ds, 8, skip_errors=1)
    assert_only_these_are_filler(list(loader), clean, [5], fields)
    assert [(one.index, one.path) for one in loader.errors] == [(5, tmp_path / "03.png")]


def test_windows_of_encoded_images_and_a_bad_first_row(tmp_path):
    for name, bad in (("good", ()), ("bad", (0, 7))):
        members = {f"{row}.png": b"junk" if row in bad else png(row) for row in range(12)}
        write_tar(tmp_path / f"{name}.tar", members)
    good, bad = (
        ladle.open(tmp_path / f"{name}.tar").decode_images("png").windows(3, stride=2)
        for name in ("good", "bad")
    )
    loader = ladle.Loader(bad, 5, skip_errors=2)
    assert_only_these_are_filler(list(loader), list(ladle.Loader(good, 5)), [0, 3], ["png"])
    assert [(one.index, one.path.name) for one in loader.errors] == [(0, "bad.tar"), (3, "bad.tar")]


@pytest.mark.parametrize(
    ("executor", "draws", "options"),
    [
        (None, True, {}),
        ("thread", False, {"shuffle": True}),
        (None, False, {"collate_fn": lambda rows: {"n": np.array([row.pop("n") for row in rows])}}),
    ],
)
def test_exceptions_of_a_wrapped_dataset(executor, draws, options):
    good, bad = (ladle.wrap(Rows(rows, draws=draws), pad_value=0) for rows in ((), BAD))
    loader = ladle.Loader(bad, 4, executor=executor, skip_errors=6, **options)
    batches, clean = list(loader), list(ladle.Loader(good, 4, workers=0, **options))
    assert_only_these_are_filler(batches, clean, BAD, clean[0].keys() & {"n", "draw"})
    assert (column(batches, "n") == column(batches)).all()
    assert_identical(list(ladle.Loader(bad, 4, workers=0, skip_errors=6, **options)), batches)
    for error in loader.errors:
        assert (error.path, f"KeyError: 'no row {error.index}'" in str(error)) == (None, True)
    with pytest.raises(KeyError, match="no row"):
        list(ladle.Loader(bad, 4, workers=0, **options))


def test_wrap_raises_row_0s_error_if_no_row_works():
    with pytest.raises(KeyError, match="no row 0"):
        ladle.wrap(Rows(range(23)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("leaving", [{"skip_errors": 9}, {"exclude": [20]}])
def test_a_rank_does_not_bucket_without_a_length_that_others_may_have(leaving, workers):
    options = {"bucket_by": "tokens", "rank": 1, "world_size": 2, "workers": workers, **leaving}
    loader = ladle.Loader(ladle.wrap(Rows([20]), ["tokens"], 0), 3, **options)
    with pytest.raises(ladle.DataError, match="bucket_by needs 'tokens_length' of row 20"):
        next(iter(loader))


@pytest.fixture
def on_one_machine(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")


@pytest.mark.parametrize("job_size", ["", "4"])
@pytest.mark.parametrize(
    "order",
    [{"bucket_by": "audio", "batch_size": 1}, {"batches": ladle.batches.Budget("audio", 400)}],
)
def test_a_rank_does_not_plan_around_damage_that_may_be_only_in_its_copy(
    tmp_path, monkeypatch, order, job_size
):
    soundfile = pytest.importorskip("soundfile")
    monkeypatch.setenv("WORLD_SIZE", job_size)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for row in range(6):
        soundfile.write(tmp_path / f"{row}.wav", np.zeros(200 - row), 8000)
    (tmp_path / "2.wav").write_bytes(b"RIFF")
    ds, options = ladle.open_audio(tmp_path, 8000), {"world_size": 2, **order}
    with pytest.raises(ladle.DataError, match=r"of row 2 \(in .*2\.wav.*others may.*exclude="):
        list(ladle.Loader(ds, rank=1, skip_errors=9, **options))
    both = [one for rank in (0, 1) for one in ladle.Loader(ds, rank=rank, exclude=[2], **options)]
    assert sorted(column(both)[column(both, "_weight") > 0]) == [0, 1, 3, 4, 5]


@pytest.mark.usefixtures("on_one_machine")
def test_ranks_bucket_around_a_damaged_file_but_not_around_a_missing_one(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    for row in range(6):
        soundfile.write(tmp_path / f"{row}.wav", np.zeros(200 - row), 8000)
    (tmp_path / "2.wav").write_bytes(b"RIFF")

    def batches(rank):
        options = {"bucket_by": "audio", "skip_errors": 9, "rank": rank, "world_size": 2}
        return list(ladle.Loader(ladle.open_audio(tmp_path, 8000), 1, **options))

    both = batches(0) + batches(1)
    assert sorted(column(both)[column(both, "_weight") > 0]) == [0, 1, 3, 4, 5]
    (tmp_path / "6.wav").symlink_to(tmp_path / "not mounted here")
    with pytest.raises(ladle.DataError, match="bucket_by needs 'audio_length' of row 6"):
        batches(0)


@pytest.mark.parametrize(("world", "bucket_by"), [(1, "tokens"), (2, None)])
def test_lengths_and_tokens_that_cannot_be_read_count_as_none(world, bucket_by):
    ds = ladle.wrap(Rows(BAD), pad_value=0)
    options = {"global_batch_size": 6, "world_size": world, "bucket_by": bucket_by, "workers": 0}
    for leaving in ({"skip_errors": 6}, {"exclude": BAD}):
        ranks = [
            ladle.Loader(ds, rank=rank, weight_by="tokens", **options, **leaving)
            for rank in range(world)
        ]
        steps = list(zip(*ranks, strict=True))
        sums = [column(step, "_weight") @ column(step, "tokens_length") / world for step in steps]
        assert sums == pytest.approx([0 if bucket_by else 1, 1, 1, 1])
        real = [row for step in steps for row in column(step)[column(step, "_weight") > 0]]
        assert real == [row for row in range(23) if row not in BAD]


def test_a_pack_with_a_bad_document_is_skipped():
    good, rows = ladle.wrap(Rows(), ["tokens"], 0).pack(24), Rows()
    bad = ladle.wrap(rows, ["tokens"], 0).pack(24)
    rows.bad = [5]
    (pack,) = [row for row in range(len(good)) if (None, 5) in good.locate(row)]
    loader = ladle.Loader(bad, 4, workers=0, skip_errors=1)
    assert_only_these_are_filler(
        list(loader), list(ladle.Loader(good, 4, workers=0)), [pack], ["tokens"]
    )


def test_a_bug_in_a_transform_is_not_skipped(photos):
    ds = ladle.open_images(photos[1], 6)
    for transform in (lambda batch: 1 / 0, PerImage(lambda image: 1 / 0)):
        with pytest.raises(ZeroDivisionError):
            list(ladle.Loader(ds, 4, workers=0, skip_errors=99, transform=transform))


@pytest.mark.posix
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_file_that_is_overwritten_is_not_skipped(tmp_path, is_wrapped):
    write_tar(path := tmp_path / "a.tar", {f"{row}.png": png(row) for row in range(40)})
    ds = ladle.open(path).decode_images("png")
    loader = ladle.Loader(ladle.wrap(ds) if is_wrapped else ds, 4, workers=0, skip_errors=99)
    next(batches := iter(loader))
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    os.utime(path, (0, 0))
    with pytest.raises(ladle.DataError, match="since the dataset was opened"):
        list(batches)
    assert loader.errors == []


def test_a_folder_that_is_gone_is_not_skipped(photos, tmp_path):
    loader = ladle.Loader(
        ladle.open_images(shutil.copytree(photos[0], tmp_path / "a"), 6), 4, skip_errors=99
    )
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(ladle.DataError, match="has vanished with its folder"):
        list(loader)
    assert loader.errors == []


def damaged_hdf5(folder):
    with h5py.File(path := folder / "a.h5", "w") as file:
        stored = file.create_dataset("n", data=np.arange(40), chunks=(8,), compression="gzip")
        chunk = stored.id.get_chunk_info(2)
    overwrite(path, chunk.byte_offset, chunk.size)
    return [path], {}, range(16, 24)


def damaged_parquet(folder):
    table = pa.table({"n": np.arange(40), "tokens": [[row] * (row % 5) for row in range(40)]})
    pq.write_table(table, path := folder / "a.parquet", 8)
    chunk = pq.read_metadata(path).row_group(3).column(1)
    overwrite(path, chunk.data_page_offset, 12)
    return [path, "--pad-value", "0"], {"pad_value": 0}, range(24, 32)


def damaged_text(folder):
    table = pa.table({"n": np.arange(40), "text": [f"row {row:02}" for row in range(40)]})
    with pa.ipc.new_file(str(path := folder / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    overwrite(path, path.read_bytes().index(b"row 17"), 2)
    return [path], {}, [17]


def overwrite(path, offset, size):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * size)


@pytest.mark.parametrize("shuffle", [False, True, "block"])
@pytest.mark.parametrize("write", [damaged_hdf5, damaged_parquet, damaged_text])
def test_damage_in_a_file_is_skipped_or_excluded_as_check_lists_it(
    tmp_path, capsys, write, shuffle
):
    arguments, options, bad = write(tmp_path)
    assert main(["check", *map(str, arguments), "--json"]) == 1
    listed = json.loads(capsys.readouterr().out)["bad_rows"]
    assert listed == list(bad)
    ds = ladle.open(arguments[0], **options)
    for leaving in ({"exclude": listed}, {"skip_errors": len(bad)}):
        loader = ladle.Loader(ds, 6, shuffle=shuffle, **leaving)
        batches = list(loader)
        assert (column(batches, "n") == column(batches)).all()
        real = column(batches)[column(batches, "_weight") > 0]
        assert sorted([*real, *bad]) == list(range(40))
    assert sorted((one.index, one.path) for one in loader.errors) == [
        (n, arguments[0]) for n in bad
    ]
    with pytest.raises(ladle.DataError, match=arguments[0].name):
        list(ladle.Loader(ds, 6, shuffle=shuffle))


def test_check_lists_the_images_to_exclude(photos, capsys):
    assert main(["check", str(photos[1]), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["bad_rows"] == BAD


def test_excluded_rows_are_never_read(tmp_path):
    ds = ladle.wrap(Rows(log=tmp_path / "log"), pad_value=0)
    (tmp_path / "log").unlink()
    options = {"global_batch_size": 4, "world_size": 3, "last_batch": "pad", "weight_by": "tokens"}
    for rank in range(3):
        list(ladle.Loader(ds, rank=rank, workers=0, exclude=[*BAD, 20], **options))
    assert set(map(int, (tmp_path / "log").read_text().split())) == set(range(23)) - {*BAD, 20}


@pytest.mark.parametrize("seed", range(40))
def test_the_weights_give_the_exact_mean_over_the_rows_that_are_left(seed):
    draw = random.Random(seed)
    lengths = np.random.default_rng(seed).integers(1, 9, 150)
    ds = ladle.open(
        np.arange(1, 151).repeat(lengths), offsets=np.cumsum([0, *lengths]), pad_value=0
    )
    halves = [ds.select(slice(50)), ds.select(slice(50, 150))]
    data = draw.choice([ds, ds, ladle.mix(halves, [2, 1], 131), ds.weighted(lengths, 140)])
    exclude = draw.choice([range(20, 110), draw.sample(range(150), draw.choice([1, 30, 149]))])
    world, accumulate = draw.randint(1, 3), draw.randint(1, 3)
    options = {
        "global_batch_size": draw.choice([1, 2, 7]),
        "shuffle": draw.choice([False, True, "block"]),
        "last_batch": draw.choice(["keep", "pad", "merge", "drop"]),
        "bucket_by": draw.choice([None, None, "data"]),
        "weight_by": draw.choice([None, None, "data"]),
        "workers": draw.choice([0, 2]),
        "accumulate": accumulate,
        "world_size": world,
    }
    ranks = [list(ladle.Loader(data, rank=n, exclude=exclude, **options)) for n in range(world)]
    for rank, batches in enumerate(ranks):
        clean = list(ladle.Loader(data, rank=rank, **options))
        assert_only_these_are_filler(batches, clean, list(exclude), ["data_length"])
    for first in range(0, len(ranks[0]), accumulate):
        window = [batch for batches in ranks for batch in batches[first : first + accumulate]]
        assert all((batch["data"][:, 0] == batch["_index"] + 1).all() for batch in window)
        weights = column(window, "_weight")
        sizes = column(window, "data_length") if options["weight_by"] else np.ones(len(weights))
        total = sizes[weights > 0].sum()
        np.testing.assert_allclose(weights[weights > 0] * total, world * accumulate, rtol=1e-6)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(
    "batches",
    [
        ladle.batches.Budget("tokens", 48),
        ladle.batches.PerClass("n", 2, 2),
        ladle.batches.Grouped("n", 2),
        lambda epoch, rng: [[0, 1], [2, 4, 5], [9], [7, 7, 8, 22]],
    ],
)
def test_batches_of_any_kind_keep_their_shapes(photos, batches, world_size):
    tokens = ladle.wrap(Rows(), ["tokens"], 0).select(slice(None, None, -1))
    good, bad = (
        ladle.open(
            {"image": ladle.open_images(folder, 2), "tokens": tokens, "n": np.arange(23) // 2}
        )
        for folder in photos
    )
    rows = BAD[:-1]  # the last is the shortest
    options = {"batches": batches, "world_size": world_size, "workers": 0, "exclude": [22]}
    sums = 0
    for rank in range(world_size):
        clean = list(ladle.Loader(good, rank=rank, **options))
        skipping = list(ladle.Loader(bad, rank=rank, skip_errors=5, **options))
        excluding = list(ladle.Loader(bad, rank=rank, **options | {"exclude": BAD}))
        for found in (skipping, excluding):
            assert_only_these_are_filler(found, clean, rows, ["image", "n"])
            assert all(one["tokens"].size <= 48 for one in found) or "Budget" not in repr(batches)
        sums += np.array([one["_weight"].sum() for one in excluding]) / world_size
    assert set(sums.round(5)) <= {0, 1}


def test_filler_never_exceeds_a_budget_and_unreadable_lengths_are_planned():
    ds = ladle.wrap(Rows([20]), ["tokens"], 0)
    options = {"batches": ladle.batches.Budget("tokens", 46), "workers": 0}
    for leaving in ({"exclude": [*range(12), 20]}, {"exclude": range(12), "skip_errors": 1}):
        batches = list(ladle.Loader(ds, **options, **leaving))
        assert max(one["tokens"].size for one in batches) <= 46
        assert sorted(column(batches)[column(batches, "_weight") > 0]) == [*range(12, 20), 21, 22]
    with pytest.raises(KeyError, match="no row 20"):
        ladle.Loader(ds, **options, exclude=[3])


@pytest.mark.usefixtures("on_one_machine")
def test_without_a_process_group_ranks_plan_around_damage_but_not_around_a_local_failure(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    for row in range(6):
        soundfile.write(tmp_path / f"{row}.wav", np.zeros(100 + row), 8000)
    (tmp_path / "2.wav").write_bytes(b"RIFF")
    sounds, ranks = ladle.open_audio(tmp_path, 8000), {"rank": 0, "world_size": 2, "workers": 0}
    options = {"batches": ladle.batches.Budget("audio", 400), "skip_errors": 9, **ranks}
    assert list(ladle.Loader(sounds, **options))
    (tmp_path / "6.wav").symlink_to(tmp_path / "not mounted here")
    with pytest.raises(ladle.DataError, match=r"of row 6 .*, which this rank cannot read"):
        list(ladle.Loader(ladle.open_audio(tmp_path, 8000), **options))
    options["batches"] = ladle.batches.Budget("tokens", 46)
    flaky = ladle.wrap(Rows([20]), ["tokens"], 0)
    with pytest.raises(ladle.DataError, match="of row 20, which this rank cannot read"):
        list(ladle.Loader(flaky, **options))
    with pytest.raises(ladle.DataError, match="of row 20, which this rank cannot read"):
        ladle.Loader(flaky, **options)[0]
    assert list(ladle.Loader(flaky, exclude=[20], **options))


def test_exclude_may_change_at_a_resume():
    ds = ladle.open(np.arange(20))
    before = ladle.Loader(ds, 4, shuffle=True, exclude={3})
    clean, first = list(ladle.Loader(ds, 4, shuffle=True)), next(iter(before))
    after = ladle.Loader(ds, 4, shuffle=True, exclude=clean[2]["_index"][:3])
    after.load_state_dict(before.state_dict())
    assert_only_these_are_filler([first], clean[:1], [3], ["data"])
    assert_only_these_are_filler(list(after), clean[1:], clean[2]["_index"][:3], ["data"])


def test_a_few_of_very_many_rows():
    ds = ladle.concat([counting(10**5)] * 1000)
    rows = ladle.Loader(ds, 8, shuffle=True)[5]["_index"]
    exclude = [rows[1], rows[2] ^ 2**20, rows[7]]  # the second shares its low bits with a row
    weights = ladle.Loader(ds, 8, shuffle=True, exclude=exclude)[5]["_weight"]
    assert np.flatnonzero(weights == 0).tolist() == [1, 7]
    batch = ladle.Loader(ds, 2, exclude=range(10**8 - 1))[0]
    assert (batch["_index"].tolist(), batch["_weight"].tolist()) == ([10**8 - 1] * 2, [0, 0])


@pytest.mark.parametrize(
    "given", [[4, 1, 4], {1, 4}, (1, 4), range(1, 5, 3), np.array([4, 1], "u8"), iter([1, 4])]
)
def test_exclude_takes_any_collection_of_integers(given):
    batch = ladle.Loader(ladle.open(np.arange(6)), 6, exclude=given)[0]
    assert batch["_weight"].tolist() == [0.25, 0, 0.25, 0.25, 0, 0.25]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"exclude": [6]}, ValueError, "from 0 to 5, but it has 6"),
        ({"exclude": range(-1, 2)}, ValueError, "but it has -1"),
        ({"exclude": range(6)}, ValueError, "has all 6 rows"),
        ({"exclude": np.arange(6) > 2}, TypeError, "np.flatnonzero"),
        *[({"exclude": one}, TypeError, "flat list") for one in (3, [1.0], "12", [[1]], {1: 2})],
        ({"skip_errors": True}, TypeError, "skip_errors must be an integer"),
        ({"skip_errors": -1}, ValueError, "at least 0"),
    ],
)
def test_wrong_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        ladle.Loader(ladle.open(np.arange(6)), 2, **options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_count_the_excluded_rows_of_a_long_epoch_also_after_a_resume(shuffle):
    ds, excluded = counting(3001), np.random.default_rng(0).choice(3001, 700, replace=False)
    options = {"global_batch_size": 50, "shuffle": shuffle, "accumulate": 3, "workers": 0}
    rows = column(list(ladle.Loader(ds, **options)))
    for rank, first in enumerate([0, 170]):
        loader = ladle.Loader(ds, exclude=excluded, rank=rank, world_size=2, **options)
        loader.load_state_dict(loader.state_dict() | {"rows": first})
        for batch in loader:
            start = (loader.step - 1) // 3 * 150
            left = np.isin(rows[max(start, first) : start + 150], excluded, invert=True).sum()
            assert set(batch["_weight"].tolist()) <= {0, np.float32(6 / left)}
        assert loader.step == 61


@pytest.mark.filterwarnings("error:This loader's states")
@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("harm", [os.remove, lambda path: path.write_bytes(b"no image")])
def test_damage_to_an_excluded_file_costs_no_state(photos, tmp_path, is_named, harm):
    folder = shutil.copytree(photos[0], tmp_path / "photos")

    def new_loader(ds, **options):
        first = ds.select(slice(1, 3))
        data = ladle.mix({"a": first, "b": ds}, {"a": 0, "b": 1}, 23) if is_named else ds
        return ladle.Loader(data, 4, shuffle=True, **options)

    opened = [ladle.open_images(folder, size=4) for _ in range(5)]
    next(iter(before := new_loader(opened.pop())))
    state, row = before.state_dict(), 7 if is_named else 5
    harm(folder / "05.png")
    for other in (None, [row + 1]):
        with pytest.raises((ValueError, FileNotFoundError), match=r"other data|05\.png"):
            new_loader(opened.pop(), exclude=other).load_state_dict(state)
    after = new_loader(opened.pop(), exclude=[row])
    after.load_state_dict(state)
    later = after.state_dict()
    assert len(list(after)) == 5
    new_loader(opened[0], exclude=[row]).load_state_dict(later)
    swapped = opened[0].select([*range(21), 22, 21])
    with pytest.raises(ValueError, match="other data"):
        new_loader(swapped, exclude=[row]).load_state_dict(state)


def test_a_lost_folder_is_not_taken_for_damage_to_excluded_rows(tmp_path):
    paths = [tmp_path / f"{number}.npy" for number in range(3)]
    for number, path in enumerate(paths):
        np.save(path, np.full(4, number))
    first, second, third = (ladle.Loader(ladle.open(paths), 5, exclude=range(4, 8)) for _ in "abc")
    state = first.state_dict()
    paths[1].unlink()
    second.load_state_dict(state)
    assert set(column(list(second), "data")) == {0, 2}
    shutil.rmtree(tmp_path)
    with pytest.raises(ladle.DataError, match="vanished"):
        third.load_state_dict(state)


@pytest.mark.parametrize("batches", [Grouped("label", 2), PerClass("label", 2, 2)])
def test_a_row_without_a_label_becomes_filler_among_classes(tmp_path, batches):
    labels = np.array(["?", "a", "b", "?", "a", "b", "b", "a"], object)
    (vocab := ladle.Vocab(tmp_path / "labels.db")).add(["a", "b"])
    unknown = ladle.open({"label": labels}).encode("label", vocab)
    missing = ladle.open({"label": np.where(labels == "?", None, labels)})
    as_before = ladle.open({"label": np.array([*"aabbabba"])})
    clean = list(ladle.Loader(as_before, batches=batches))
    skipping = ladle.Loader(unknown, batches=batches, skip_errors=2)
    excluding = (ladle.Loader(ds, batches=batches, exclude=[0, 3]) for ds in (unknown, missing))
    for loader in (skipping, *excluding):
        assert_only_these_are_filler(list(loader), clean, [0, 3], [])
    assert sorted(error.index for error in skipping.errors) == [0, 3]
    with pytest.raises(KeyError, match="is not in"):
        ladle.Loader(unknown, batches=batches, exclude=[0])
    with pytest.raises(ValueError, match="Row 3 has the label None"):
        ladle.Loader(missing, batches=batches, exclude=[0], skip_errors=2)
