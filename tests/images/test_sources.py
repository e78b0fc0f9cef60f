import io
import os
import pickle
import re

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import assert_same, column, free_port, write_arrow, write_tar
from PIL import Image
from s3_server import s3_server, set_environment

import ladle
from ladle.transforms import RandomResizedCrop


def encoded(shade, size=(8, 6), kind="PNG"):
    Image.new("L", size, shade).save(stream := io.BytesIO(), kind)
    return stream.getvalue()


def put(root, *names):
    """Each image's shade is the last number in its name, and so is its width less 8."""
    for name in names:
        number = int("".join(filter(str.isdigit, name.rpartition("/")[2].split(".")[0])))
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(number, (8 + number, 6)))
    return [root / name for name in names]


def shades(ds, name="image"):
    return [int(ds[row][name].flat[0]) for row in range(len(ds))]


def test_flat_folders_and_globs_are_sorted_and_lists_are_not(tmp_path):
    paths = put(tmp_path, "10.png", "9.png", "2.jpg")
    (tmp_path / "labels.csv").write_text("name,label")
    flat = ladle.open_images(tmp_path)
    assert (list(flat.fields), flat.classes, shades(flat)) == (["image"], None, [2, 9, 10])
    assert shades(ladle.open_images(tmp_path / "*.png")) == [9, 10]
    assert shades(ladle.open_images(tmp_path.glob("*.png"))) == [9, 10]
    frame = pd.DataFrame({"path": list(map(str, paths)), "label": [1, 0, 1]}, index=[5, 3, 4])
    for given in (paths, frame["path"], np.array(frame["path"], str)):
        assert shades(ladle.open_images(given)) == [10, 9, 2]
    ds = ladle.open({"image": ladle.open_images(frame["path"]), "label": frame["label"]})
    assert (shades(ds), ds["label"].tolist()) == ([10, 9, 2], [1, 0, 1])
    assert [ds[row]["image"].shape for row in range(2)] == [(3, 6, 18), (3, 6, 17)]
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        ladle.open_images([*paths, tmp_path / "gone.png"])
    with pytest.raises(ValueError, match="one subfolder of images per class"):
        ladle.open_images(tmp_path, classes=["a"])


@pytest.mark.full
def test_images_at_a_url_are_those_on_disk(tmp_path, monkeypatch):
    paths = put(tmp_path, "cat/1.png", "cat/12.png", "dog/3.png")
    with s3_server(free_port()) as server:
        set_environment(monkeypatch, server.endpoint)
        server.put("pets")
        for path in paths:
            server.put(f"pets/train/{path.relative_to(tmp_path)}", path.read_bytes())
        remote, local = (ladle.open_images(one) for one in ("s3://pets/train", tmp_path))
        assert remote.classes == ["cat", "dog"]
        options = {"shuffle": True, "transform": RandomResizedCrop(4)}
        for ds in (remote, pickle.loads(pickle.dumps(remote))):
            assert_same(*(next(iter(ladle.Loader(one, 3, **options))) for one in (ds, local)))
        options["shuffle"] = "block"
        assert_same(*(next(iter(ladle.Loader(one, 3, **options))) for one in (remote, local)))
        assert shades(ladle.open_images("s3://pets/train/*/1*.png")) == [1, 12]
        urls = ["s3://pets/train/dog/3.png", "s3://pets/train/cat/1.png"]
        assert shades(ladle.open_images(urls)) == [3, 1]


def test_classes_take_names_with_ids_and_a_label_for_the_rest(tmp_path):
    put(tmp_path, "cat/1.png", "dog/2.png", "fox/3.png", "kitten/4.png")
    ids = {"dog": 7, "cat": 2, "kitten": 2}
    with pytest.raises(ladle.DataError, match=r"'fox'.*unknown="):
        ladle.open_images(tmp_path, classes=ids)
    ds = ladle.open_images(tmp_path, classes=ids, unknown=-1)
    assert (ds["label"].tolist(), ds.classes) == ([2, 7, -1, 2], {2: "cat", 7: "dog"})
    with pytest.raises(ValueError, match="pass that too"):
        ladle.open_images(tmp_path, unknown=-1)


def test_labels_are_encoded_by_their_class_names(tmp_path):
    put(tmp_path / "photos", "cat/1.png", "dog/2.png", "fox/3.png")
    (vocab := ladle.Vocab(tmp_path / "labels.db")).add(["owl", "dog", "cat", 0])
    ds = ladle.open_images(tmp_path / "photos", 4)
    ds.save(tmp_path / "saved")
    for one in (ds, ladle.open(tmp_path / "saved")):
        ids = one.encode("label", vocab, unknown=-1)
        assert ids["label"].tolist() == column(ladle.Loader(ids, 2), "label").tolist() == [2, 1, -1]
    with pytest.raises(KeyError, match="fox"):
        ds.encode("label", vocab)[:]


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["train/1.png", "val/2.png", "extra/3.png"], "split='train'"),
        (["images/1.png"], r"open_images\('.*images'\)"),
    ],
)
def test_folders_that_are_no_classes_get_a_warning_with_the_right_call(tmp_path, names, advice):
    put(tmp_path, *names)
    with pytest.warns(UserWarning, match=advice):
        classes = ladle.open_images(tmp_path).classes
    assert len(ladle.open_images(tmp_path, classes=classes)) == len(names)


@pytest.mark.parametrize(
    ("names", "rows"),
    [(["images/1.png", "masks/1.png"], 1), (["1.png", "2.png", "thumbnails/1.png"], 2)],
)
def test_folders_that_cannot_be_classes_are_refused_with_a_call_that_works(tmp_path, names, rows):
    put(tmp_path / "run [1]", *names)
    with pytest.raises(ladle.DataError, match="look like classes") as caught:
        ladle.open_images(tmp_path / "run [1]")
    assert len(eval(re.search(r"ladle\.open.*", str(caught.value))[0])) == rows


def test_no_image_that_pillow_reads_is_skipped_in_silence(tmp_path):
    for name, kind in {
        "1.jpf": "JPEG2000",
        "2.tga": "TGA",
        "3.pcx": "PCX",
        "4.apng": "PNG",
    }.items():
        (tmp_path / name).write_bytes(encoded(int(name[0]), kind=kind))
    assert shades(ladle.open_images(tmp_path)) == [1, 2, 3, 4]
    (tmp_path / "5.download").write_bytes(encoded(5))
    with pytest.warns(UserWarning, match=r"5\.download is a PNG image"):
        ladle.open_images(tmp_path)
    assert shades(ladle.open_images([tmp_path / "5.download"])) == [5]


def pairs(images, masks):
    masks = ladle.open_images(masks, mode="mask")
    return ladle.open({"image": ladle.open_images(images), "mask": masks})


def test_images_and_masks_pair_by_name(tmp_path):
    paths = put(tmp_path / "images", "b1.jpg", "a2.jpg", "a10.jpg")
    put(tmp_path / "masks", "b1.png", "a2.png", "a10.png")
    put(tmp_path / "suffixed", "b1_mask.png", "a2_mask.png", "a10_mask.png")
    for masks in ("masks", "suffixed"):
        for images, order in ((tmp_path / "images", [2, 10, 1]), (paths, [1, 2, 10])):
            ds = pairs(images, tmp_path / masks)
            assert shades(ds) == shades(ds, "mask") == order
    with pytest.raises(ladle.DataError, match=r"b1\.jpg .* would be paired with .*a10\.png"):
        pairs(paths, sorted(map(str, (tmp_path / "masks").iterdir())))


@pytest.mark.parametrize(
    ("masks", "lonely"),
    [
        (["1.png", "3.png"], "images/2.jpg"),
        (["1.png", "3.png", "4.png"], "images/2.jpg"),
        (["1.png", "2.png", "3.png", "4.png"], "masks/4.png"),
        (["1.png"], "images/2.jpg"),
    ],
)
def test_a_missing_partner_is_named(tmp_path, masks, lonely):
    put(tmp_path / "images", "1.jpg", "2.jpg", "3.jpg")
    put(tmp_path / "masks", *masks)
    with pytest.raises(
        ladle.DataError, match=f"{re.escape(os.path.normpath(lonely))} .* no partner"
    ):
        pairs(tmp_path / "images", tmp_path / "masks")


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        rows = file.create_dataset("png", len(values), h5py.vlen_dtype(np.uint8))
        for row, value in enumerate(values):
            rows[row] = np.frombuffer(value, np.uint8)


WRITERS = {
    "a.tar": lambda path, values: write_tar(path, {f"{n}.png": v for n, v in enumerate(values)}),
    "a.arrow": lambda path, values: write_arrow(path, {"png": values}),
    "a.parquet": lambda path, values: pq.write_table(pa.table({"png": values}), path, 2),
    "a.h5": write_hdf5,
    "a.npz": lambda path, values: np.savez(path, png=np.array(values)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_bytes_from_any_format_decode_as_files_do(tmp_path, name):
    paths = put(tmp_path / "files", *(f"{number}.png" for number in (5, 1, 30, 2, 9)))
    WRITERS[name](tmp_path / name, [path.read_bytes() for path in paths])
    stored = ladle.open(tmp_path / name, fields={"image": "png"})
    assert_same(stored.decode_images("image", 4, "L")[:], ladle.open_images(paths, 4, mode="L")[:])
    assert shades(stored.select([4, 2]).decode_images("image")) == [9, 30]
    for shuffle in (False, True, "block"):
        loader = ladle.Loader(
            stored.decode_images("image"), 2, shuffle=shuffle, transform=RandomResizedCrop(4)
        )
        batches = list(loader)
        assert (
            column(batches, "image")[:, 0, 0, 0] == np.take([5, 1, 30, 2, 9], column(batches))
        ).all()


def test_bytes_that_are_no_image_are_named_by_file_and_row(tmp_path):
    write_arrow(tmp_path / "a.arrow", {"png": [encoded(1), b"rubbish", None], "n": [1, 2, 3]})
    ds = ladle.open(tmp_path / "a.arrow")
    for row, cause in ((1, "no known format"), (2, "a null")):
        with pytest.raises(ladle.DataError, match=rf"a\.arrow, row {row} of field 'png'.*{cause}"):
            ds.decode_images("png")[row]
    with pytest.raises(TypeError, match="needs a field of bytes"):
        ds.decode_images("n")
    with pytest.raises(ValueError, match="mode must be one of"):
        ds.decode_images("png", mode="BGR")


def test_concatenations_and_views_of_images_pair_by_name_too(tmp_path):
    names = ["train/1", "val/2", "extra/3"]
    put(tmp_path / "images", *(f"{name}.jpg" for name in names))
    put(tmp_path / "masks", *(f"{name}.png" for name in names))
    masks = ladle.open_images(tmp_path / "masks", mode="mask", split="all")
    parts = [ladle.open_images(tmp_path / "images" / name.split("/")[0]) for name in names]
    joined = ladle.open({"image": ladle.concat(parts).select([1, 2, 0]), "y": np.arange(3)})
    for images, order in ((ladle.concat(parts), [1, 2, 3]), (joined, [2, 3, 1])):
        ds = ladle.open({"image": images, "mask": masks})
        assert shades(ds) == shades(ds, "mask") == order


def test_folders_still_pair_by_name_after_a_pickle(tmp_path):
    put(tmp_path / "images", "1.png", "2.png")
    put(tmp_path / "masks", "3.png", "4.png")
    folders = {name: ladle.open_images(tmp_path / name) for name in ("images", "masks")}
    with pytest.raises(ladle.DataError, match="no partner"):
        ladle.open(pickle.loads(pickle.dumps(folders)))


def test_lists_pair_by_position_only_if_their_names_are_unrelated(tmp_path):
    images = put(tmp_path / "images", "1.png", "2.png", "3.png")
    shifted = put(tmp_path / "masks", "2.png", "3.png", "4.png")
    with pytest.raises(ladle.DataError, match=r"1\.png .* no partner"):
        pairs(images, shifted)
    views = {n: ladle.open_images(tmp_path / n).select([0, 1]) for n in ("images", "masks")}
    with pytest.raises(ladle.DataError, match=r"1\.png .* no partner"):
        ladle.open(views)
    assert shades(pairs(images, put(tmp_path, "a7.png", "b5.png", "c9.png")), "mask") == [7, 5, 9]
    assert shades(pairs(images, images[::-1]), "mask") == [3, 2, 1]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_iterating_and_collating_keep_each_images_size(tmp_path, executor):
    put(tmp_path, "a/1.png", "a/2.png", "b/3.png")
    ds = ladle.open_images(tmp_path)
    (collated,) = ladle.Loader(ds, 3, collate_fn=list, executor=executor)
    for rows in (list(ds), collated):
        assert [(row["image"].shape[2], row["label"]) for row in rows] == [(9, 0), (10, 0), (11, 1)]


def test_bytes_of_a_fixed_width_keep_the_zeros_that_they_end_in():
    stored = np.array([encoded(7, kind="BMP"), encoded(0, kind="BMP")])
    assert shades(ladle.open({"image": stored}).decode_images("image")) == [7, 0]


@pytest.mark.posix
def test_broken_links_are_all_named_if_they_are_images(tmp_path):
    put(tmp_path, "a/1.png")
    (tmp_path / "a/notes.txt").symlink_to("gone")
    assert len(ladle.open_images(tmp_path)) == 1
    for name in ("a/2.png", "a/3.JPG"):
        (tmp_path / name).symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"broken, as are .*3\.JPG: .*2\.png"):
        ladle.open_images(tmp_path)


def test_saved_labels_keep_their_classes_in_a_dict(tmp_path):
    put(tmp_path, "one/cat/1.png", "one/dog/1.png", "two/dog/1.png", "two/fox/1.png")
    for name in ("one", "two"):
        ladle.open_images(tmp_path / name).save(tmp_path / "saved" / name)
    assert ladle.open({"label": tmp_path / "saved/one"}).classes == ["cat", "dog"]
    with pytest.raises(ladle.DataError, match="numbers the classes otherwise"):
        ladle.open({"label": tmp_path / "saved"})


def numbered_pairs(root):
    put(root / "images", *(f"{number}.jpg" for number in range(12)))
    put(root / "masks", *(f"{number}.png" for number in range(12)))
    return (sorted(map(str, (root / name).iterdir())) for name in ("images", "masks"))


def test_images_are_never_reordered_away_from_their_labels(tmp_path):
    images, masks = numbered_pairs(tmp_path)
    fields = {
        "image": ladle.open_images(tmp_path / "images"),
        "mask": ladle.open_images(masks, mode="mask"),
    }
    assert shades(ladle.open(fields)) == shades(ladle.open(fields), "mask")
    for labels in (np.arange(12), ladle.open(np.arange(12))):
        with pytest.raises(ladle.DataError, match=r"10\.png .*2\.jpg .*'label' pairs by position"):
            ladle.open(fields | {"label": labels})
    labels = [int(os.path.basename(path)[:-4]) for path in images]
    for source in (masks, tmp_path / "masks"):
        fields = {"mask": ladle.open_images(source, mode="mask"), "label": np.array(labels)}
        ds = ladle.open(fields | {"image": ladle.open_images(images)})
        assert shades(ds) == shades(ds, "mask") == ds["label"].tolist() == labels


def test_labels_beside_a_folder_that_sorted_would_order_otherwise_get_a_warning(tmp_path):
    numbered_pairs(tmp_path)
    for source in (tmp_path / "images", tmp_path / "images/*", (tmp_path / "images").iterdir()):
        with pytest.warns(UserWarning, match=r"'y' pairs by position.*9\.jpg comes before .*10\."):
            ladle.open({"x": ladle.open_images(source), "y": np.arange(12)})
    images = ladle.open_images(tmp_path / f"images/{number}.jpg" for number in (2, 1))
    with pytest.warns(UserWarning, match="not in that of the iterator"):
        ladle.open({"x": images, "y": np.array([2, 1])})
    listed = [file.path for file in ladle.open_images(tmp_path / "images").files]
    assert shades(ladle.open({"image": ladle.open_images(listed), "y": np.arange(12)})) == [
        *range(12)
    ]


def test_images_and_one_array_per_file_must_have_the_same_names(tmp_path):
    images, _ = numbered_pairs(tmp_path)
    for number in range(12):
        np.save(tmp_path / f"{number}.npy", number)
    fields = {"image": ladle.open_images(tmp_path / "images"), "y": tmp_path / "*.npy"}
    assert shades(ds := ladle.open(fields, row_per_file=True)) == ds["y"].tolist()
    with pytest.raises(ladle.DataError, match=r"10\.jpg .*2\.npy .*names do not match"):
        ladle.open(fields | {"image": ladle.open_images(images)}, row_per_file=True)
