"""How local files are read. The cold tests count bytes, and need a temporary folder on a disk."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from making import column
from PIL import Image

import ladle
from ladle._columns.column import ReadContext
from ladle._media.files import LocalFileBytes
from ladle._native import kernel
from ladle._storage.whole_files import WholeFileReader

COUNT, SIDE = 256, 64
FILE_BYTES = 2**14  # on disk


def put(path, shade, side=SIDE):
    Image.new("RGB", (side, side), (shade,) * 3).save(path)


@pytest.fixture(scope="module")
def bitmaps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cold")
    for number in range(COUNT):
        put(folder / f"{number}.bmp", number)
    return folder


@pytest.fixture
def written(bitmaps):
    """Read once, since code or a listing that has left the page cache would be counted too."""
    list(ladle.Loader(ladle.open_images(bitmaps), 32, shuffle="block"))
    return bitmaps


@pytest.fixture
def few(tmp_path):
    for number in range(8):
        put(tmp_path / f"{number}.bmp", number)
    return tmp_path


def from_disk():
    return int(Path("/proc/self/io").read_text().partition("\nread_bytes:")[2].split()[0])


def drop(folder):
    for path in folder.iterdir():
        with open(path, "rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def shades(images):
    return images[:, 0, 0, 0].tolist()


@pytest.mark.linux
def test_a_batchs_cold_files_are_all_requested_before_the_first_is_read(
    written, either_kernel, monkeypatch
):
    ds, requested, copy = ladle.open_images(written), [], kernel.copy
    monkeypatch.setattr(kernel, "copy", lambda *a: requested.append(from_disk()) or copy(*a))
    drop(written)
    before = from_disk()
    batch = ladle.Loader(ds, 32, shuffle=True)[0]
    assert shades(batch["image"]) == batch["_index"].tolist()
    assert (requested[0] - before) / FILE_BYTES == pytest.approx(32, abs=2)


@pytest.mark.linux
def test_a_cold_window_is_read_from_disk_with_its_first_batch(written):
    ds = ladle.open_images(written)
    options = {"shuffle": "block", "block_size": 4, "window_size": 64, "workers": 0}
    drop(written)
    before = from_disk()
    first = next(batches := iter(ladle.Loader(ds, 4, **options)))
    assert 64 <= (from_disk() - before) / FILE_BYTES <= 128
    rest = [first, *batches]
    assert shades(column(rest, "image")) == column(rest).tolist()
    assert (from_disk() - before) / FILE_BYTES == pytest.approx(COUNT, rel=0.05)


@pytest.mark.linux
def test_windows_are_prefetched_through_views_before_their_files_are_read(written, monkeypatch):
    prefetched, late = set(), []
    prefetch, copy = WholeFileReader.prefetch, WholeFileReader.copy

    def watched_prefetch(reader, ranges):
        prefetched.update(ranges[:, 0].tolist())
        return prefetch(reader, ranges)

    def watched_copy(reader, ranges, out):
        late.append(set(ranges[:, 0].tolist()) - prefetched)
        copy(reader, ranges, out)

    monkeypatch.setattr(WholeFileReader, "prefetch", watched_prefetch)
    monkeypatch.setattr(WholeFileReader, "copy", watched_copy)
    ds = ladle.open({"image": ladle.open_images(written).select(slice(64, None))})
    drop(written)
    list(ladle.Loader(ds, 8, shuffle="block", block_size=4, window_size=64, workers=0))
    assert late
    assert not any(late)
    assert prefetched == set(range(64, COUNT))


def test_no_file_stays_open_or_mapped(written):
    ds = ladle.open_images(written)
    before = len(os.listdir("/proc/self/fd"))
    list(ladle.Loader(ds, 64, shuffle="block"))
    assert len(os.listdir("/proc/self/fd")) <= before
    assert str(written) not in Path("/proc/self/maps").read_text()


def test_a_large_read_holds_only_some_of_its_files_at_once(written, monkeypatch):
    sizes, copy = [], WholeFileReader.copy
    monkeypatch.setattr("ladle._media.files.BYTES_AT_ONCE", 10 * FILE_BYTES)
    monkeypatch.setattr("ladle._media.files._FILES_AT_ONCE", 100)
    monkeypatch.setattr(WholeFileReader, "copy", lambda *a: sizes.append(len(a[2])) or copy(*a))
    assert shades(ladle.open_images(written, 2)[:]["image"]) == list(range(COUNT))
    assert max(sizes) < 11 * FILE_BYTES


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_a_replaced_image_is_returned_in_the_next_epoch(few, either_kernel, shuffle):
    loader = ladle.Loader(ladle.open_images(few, 4), 4, shuffle=shuffle)
    assert sorted(shades(column(loader, "image"))) == list(range(8))
    put(few / "3.bmp", 99, side=20)
    assert sorted(shades(column(loader, "image"))) == [0, 1, 2, 4, 5, 6, 7, 99]


@pytest.mark.parametrize("side", [20, 100])
def test_an_image_that_is_replaced_once_its_size_is_known_is_read_whole(
    few, either_kernel, monkeypatch, side
):
    ds, sizes = ladle.open_images(few, 4), LocalFileBytes.sizes

    def sizes_then_replace(*arguments):
        found = sizes(*arguments)
        put(few / "3.bmp", 99, side)
        return found

    monkeypatch.setattr(LocalFileBytes, "sizes", sizes_then_replace)
    assert shades(ds[:]["image"]) == [0, 1, 2, 99, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "has vanished"),
        (lambda path: path.unlink() or path.mkdir(), "could not be read"),
        (lambda path: path.write_bytes(b""), "cannot be read as an image"),
    ],
)
def test_a_bad_file_fails_at_its_own_step(few, either_kernel, damage, cause):
    batches = iter(ladle.Loader(ladle.open_images(few, 4), 2))
    damage(few / "5.bmp")
    assert [shades(next(batches)["image"]) for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(ladle.DataError, match=rf"5\.bmp {cause}") as raised:
        next(batches)
    assert raised.type is ladle.DataError


def test_the_read_goes_on_past_bad_rows_and_raises_the_first(few):
    ds = ladle.open({"image": ladle.open_images(few, 4).select(slice(1, None))})
    (few / "2.bmp").write_bytes(b"damaged")
    (few / "6.bmp").unlink()
    context = ReadContext(np.array([3, 5, 0, 1]))
    assert shades(ds._columns.by_name["image"].read(context)) == [4, 0, 1, 0]
    assert [failure.slot for failure in context.failures] == [1, 3]
    with pytest.raises(ladle.DataError, match=r"6\.bmp has vanished"):
        context.finish()


def test_the_first_bad_row_is_raised_whichever_field_it_is_in(few, tmp_path_factory):
    others = shutil.copytree(few, tmp_path_factory.mktemp("pairs") / "others")
    ds = ladle.open({"left": ladle.open_images(few), "right": ladle.open_images(others)})
    (few / "6.bmp").unlink()
    (others / "2.bmp").unlink()
    with pytest.raises(ladle.DataError, match=r"others.2\.bmp has vanished"):
        ds[:]


def test_an_inner_context_reports_a_row_by_its_place_in_the_outer_read():
    outer = ReadContext(np.arange(5))
    part = outer.for_rows(np.array([7, 8, 9]), slots=np.array([1, 3, 4]))
    view = part.for_rows(np.array([0, 1]), slots=np.array([2, 0])).for_rows(np.array([5, 6]))
    view.report(0, ladle.DataError("later"))
    view.report(1, ladle.DataError("earlier"))
    assert [failure.slot for failure in outer.failures] == [4, 1]
    with pytest.raises(ladle.DataError, match="earlier"):
        outer.finish()


@pytest.mark.posix  # Windows does not shrink a mapped file
def test_an_error_of_the_storage_is_raised_at_once(few):
    rows = np.stack([np.fromfile(few / f"{number}.bmp", np.uint8) for number in range(8)])
    np.save(few / "bytes.npy", rows)
    ds = ladle.open({"image": few / "bytes.npy"}).decode_images("image")
    os.truncate(few / "bytes.npy", 1000)
    with pytest.raises(ladle.DataError, match="has shrunk"):
        ds._columns.by_name["image"].read(ReadContext(np.arange(8)))
