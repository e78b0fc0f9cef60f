"""NIfTI files, against nibabel."""

import gzip
import json
import pickle
import struct

import nibabel as nib
import numpy as np
import pytest
from making import assert_same, free_port
from s3_server import Proxy, s3_server, set_environment

import ladle
from ladle._cli import main
from ladle._formats import nifti
from ladle._native import fallback, kernel
from ladle._storage import cache
from ladle.transforms import Cast, ChannelsFirst, Normalize, RandomCrop, RandomFlip, Views

SHAPES = [(20, 18, 17), (17, 25, 19), (33, 17, 21), (18, 18, 18)]
BOTH = ["image", "mask"]
LPS = np.diag([-1.0, -1, 1, 1])


def write(path, values, affine=None, *, version=1, order="<", scale=None, extension=b""):
    kind = nib.Nifti1Header if version == 1 else nib.Nifti2Header
    header = kind(endianness=order)
    header.set_data_dtype(values.dtype)
    header.set_data_shape(values.shape)
    header.set_sform(np.eye(4) if affine is None else affine, 1)
    header["scl_slope"], header["scl_inter"] = scale or (1, 0)
    if extension:
        header.extensions.append(nib.nifti1.Nifti1Extension("comment", extension))
    path.parent.mkdir(parents=True, exist_ok=True)
    with nib.openers.Opener(str(path), "wb") as file:
        header.write_to(file)
        file.write(bytes(header.get_data_offset() - file.tell()))
        file.write(values.astype(values.dtype.newbyteorder(order)).tobytes("F"))
    return path


def numbered(shape, dtype="i4"):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def of_nibabel(path):
    values = np.asanyarray(nib.load(path, mmap=False).dataobj)
    return values.astype(values.dtype.newbyteorder("="))


def assert_equal(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert ours.tobytes() == theirs.tobytes()


@pytest.fixture
def task(tmp_path):
    """As nnU-Net lays it out. Each mask is its image, modulo 7."""
    for number, shape in enumerate(SHAPES):
        gz = ".gz" * (number % 2)
        write(tmp_path / f"imagesTr/case_{number}_0000.nii{gz}", numbered(shape))
        write(tmp_path / f"labelsTr/case_{number}.nii.gz", (numbered(shape) % 7).astype("u1"))
    (tmp_path / "dataset.json").write_text("{}")
    return tmp_path


def pairs(task):
    return ladle.open({"image": task / "imagesTr", "mask": task / "labelsTr"})


def patches(ds, *transforms, length=12, **options):
    sample = ds.weighted(np.ones(len(ds)), length)
    loader = ladle.Loader(sample, length, transform=list(transforms), **options)
    loader.set_epoch(0)
    return next(iter(loader))


@pytest.mark.parametrize(
    "dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8", "c8"]
)
def test_every_dtype_version_and_byte_order_gives_nibabels_values(tmp_path, dtype):
    values = numbered((19, 5, 7), dtype)
    for number, (version, order) in enumerate([(1, "<"), (1, ">"), (2, "<"), (2, ">")]):
        name = f"{number}.nii" + ".gz" * (number % 3 == 0)
        path = write(tmp_path / name, values, version=version, order=order, extension=b"x" * number)
        assert_equal(ladle.open(path)[0]["data"], of_nibabel(path))
    assert_equal(ladle.open(tmp_path)["data"], np.stack([values] * 4))


@pytest.mark.parametrize("shape", [(9,), (40, 3), (5, 1, 4), (17, 6, 5, 3), (4, 5, 6, 1, 3)])
def test_any_number_of_axes_keeps_its_order(tmp_path, shape, either_kernel):
    path = write(tmp_path / "a.nii", numbered(shape, "i2"))
    assert_equal(ladle.open(path, row_per_file=True)[0]["data"], of_nibabel(path))


def test_colours_are_records_as_in_nibabel(tmp_path):
    values = numbered((4, 5, 6, 3), "u1").view([(name, "u1") for name in "RGB"])[..., 0]
    path = write(tmp_path / "a.nii", values)
    assert_equal(ladle.open(path)[0]["data"], of_nibabel(path))


@pytest.mark.parametrize("dtype", ["i2", "f4"])
@pytest.mark.parametrize("scale", [(0.1, -3.3), (1, 5), (2, 0), (0, 9), (np.nan, np.nan)])
def test_scaling_is_nibabels(tmp_path, dtype, scale):
    path = write(tmp_path / "a.nii.gz", numbered((6, 5, 4), dtype), scale=scale)
    assert_equal(ladle.open(path)[0]["data"], of_nibabel(path))


def test_mixed_files_share_a_dtype_that_changes_no_value(tmp_path):
    paths = [
        write(tmp_path / "brain.nii", numbered((6, 5, 4), "i2")),
        write(tmp_path / "ct.nii", numbered((6, 5, 4), "f4") / 3),
        write(tmp_path / "pet.nii", numbered((6, 5, 4), "u1"), scale=(0.3, 1)),
    ]
    assert ladle.open(paths[:2]).fields["data"].dtype == np.float32
    assert_equal(ladle.open(tmp_path)["data"], np.stack(list(map(of_nibabel, paths))))
    large = write(tmp_path / "large.nii", np.full((6, 5, 4), 2**60 + 1))
    with pytest.raises(ladle.DataError, match=r"large.nii has the value 1152921504606846977"):
        ladle.open([large, paths[1]])[0]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8, 16])
def test_the_kernel_transposes_as_numpy_does(size):
    rng, slots = np.random.default_rng(0), np.array([2, 0])
    for height, width in [(1, 1), (16, 16), (17, 35), (300, 19), (3, 40)]:
        values = rng.integers(256, size=2 * height * width * size, dtype="u1")
        ours, theirs = np.zeros((2, 3 * height * width * size), "u1")
        kernel.transpose(values, height, width, size, ours, slots)
        fallback.transpose(values, height, width, size, theirs, slots)
        assert_equal(ours, theirs)


@pytest.mark.parametrize("padding", [0, (3, 0, 9)])
def test_crops_are_those_of_the_whole_volumes(task, padding, either_kernel):
    fill = {"image": -1, "mask": 255}
    steps = [
        RandomCrop((16, 9, 17), padding, BOTH, fill=fill),
        RandomFlip(field=BOTH, channels_last=False),
    ]
    steps += [Cast("float32", field="image"), Normalize(2.0, 4.0, field="image")]
    batch = patches(ds := pairs(task), *steps)
    for at, row in enumerate(batch["_index"].tolist()):
        whole = {name: values[None] for name, values in ds[row].items()}
        assert whole["image"].shape[1:] == SHAPES[row]
        whole["_seed"] = batch["_seed"][at : at + 1].copy()
        for step in steps:
            whole = step(whole)
        for name in BOTH:
            assert_equal(batch[name][at], whole[name][0])
    image = batch["image"] * 4 + 2
    assert (np.where(image < 0, 255, image % 7) == batch["mask"]).all()
    assert (batch["mask"] == 255).any() == bool(padding)
    assert len({one.tobytes() for one in image}) > len(ds) * 2


def test_a_fourth_axis_is_kept_whole_and_follows_its_mask(tmp_path):
    for number, shape in enumerate(SHAPES):
        write(tmp_path / f"{number}/flair.nii", numbered(shape)[..., None] * np.int32([1, 2, 3]))
        write(tmp_path / f"{number}/seg.nii.gz", numbered(shape))
    ds = ladle.open({"image": tmp_path / "*/flair.nii", "mask": tmp_path / "*/seg.nii.gz"})
    batch = patches(ds, RandomCrop((8, 9, 10), field=BOTH), RandomFlip(field=BOTH))
    assert_equal(batch["image"], batch["mask"][..., None] * np.int32([1, 2, 3]))
    with pytest.raises(ValueError, match="has volumes"):
        patches(ds, RandomCrop((8, 9, 10), field=BOTH), ChannelsFirst("image"))
    with pytest.raises(ValueError, match="line up"):
        patches(ds, RandomCrop((8, 9, 10), field="image"), RandomCrop((8, 9, 10), field="mask"))


def test_volumes_of_several_shapes_need_a_crop(task):
    ds = pairs(task)
    for transform in (None, RandomCrop(8, field=BOTH), RandomFlip(field=BOTH)):
        with pytest.raises(ladle.DataError, match=r"differ in shape.*RandomCrop"):
            ladle.Loader(ds, 2, transform=transform, skip_errors=9)
    with pytest.raises(ladle.DataError, match=r"case_1_0000.nii.gz has the shape \(17, 25, 19\)"):
        ds[:]
    with pytest.raises(ladle.DataError, match=r"case_1_0000.nii.gz .* too small"):
        list(ladle.Loader(ds, 4, transform=RandomCrop((18, 8, 8), field=BOTH)))
    (rows,) = ladle.Loader(ds, 4, collate_fn=list)
    assert [row["mask"].shape for row in rows] == [row["image"].shape for row in ds] == SHAPES


def test_masks_are_found_by_name(tmp_path):
    for value, name in enumerate(["a", "a_b", "a_z"]):  # the suffix changes their order
        write(tmp_path / f"images/{name}.nii", np.full((4, 4, 4), value, "i2"))
        write(tmp_path / f"masks/{name}_seg.nii.gz", np.full((4, 4, 4), value, "u1"))
    folders = {"mask": tmp_path / "masks", "image": tmp_path / "images"}
    for specs in (folders, {name: ladle.open(one) for name, one in folders.items()}):
        ds = ladle.open(specs)
        assert ds["image"][:, 0, 0, 0].tolist() == ds["mask"][:, 0, 0, 0].tolist() == [0, 1, 2]
        assert {path.name for path, _ in ds.locate(0)} == {"a.nii", "a_seg.nii.gz"}
    with pytest.raises(ladle.DataError, match="both volumes and masks"):
        ladle.open(tmp_path)
    (tmp_path / "masks/a_b_seg.nii.gz").unlink()
    with pytest.raises(ladle.DataError, match=r"a_b.nii \(field 'image'\) has no partner"):
        ladle.open(folders)


def test_a_mask_must_have_its_volumes_shape_and_orientation(task):
    mask = task / "labelsTr/case_2.nii.gz"
    write(mask, np.zeros((33, 21, 17), "u1"))
    with pytest.raises(ladle.DataError, match=r"case_2.nii.gz has the shape .*case_2_0000"):
        pairs(task)
    write(mask, np.zeros(SHAPES[2], "u1"), LPS)
    with pytest.raises(ladle.DataError, match=r"case_2.nii.gz has the orientation LPS.* has RAS"):
        pairs(task)
    (task / "labelsTr").rename(task / "t2")  # which is refused only if they share a crop
    ds = ladle.open({"t1": task / "imagesTr", "t2": task / "t2"})
    with pytest.raises(ladle.DataError, match="orientation LPS"):
        patches(ds, RandomCrop((4, 4, 4), field=["t1", "t2"]))


def test_a_qform_says_what_the_same_sform_does(tmp_path):
    affine = np.eye(4)
    affine[:3, :3] = nib.eulerangles.euler2mat(0.3, 2, -1) * [0.5, 2, -3]
    image = write(tmp_path / "a.nii", numbered((4, 5, 6)), affine)
    mask = nib.Nifti1Image(numbered((4, 5, 6)), None)
    mask.set_qform(affine, 1)
    nib.save(mask, tmp_path / "a_seg.nii")
    assert len(ladle.open({"image": image, "mask": tmp_path / "a_seg.nii"})) == 1
    data = bytearray((tmp_path / "a_seg.nii").read_bytes())
    data[254], data[280:328] = 99, np.eye(4, dtype="<f4")[:3].tobytes()  # an sform of no known code
    (tmp_path / "odd_seg.nii").write_bytes(data)
    np.testing.assert_allclose(nib.load(tmp_path / "odd_seg.nii").affine, affine, atol=1e-5)
    assert len(ladle.open({"image": image, "mask": tmp_path / "odd_seg.nii"})) == 1
    mask.set_qform(affine * [1, 1, -1, 1], 1)
    nib.save(mask, tmp_path / "a_seg.nii")
    with pytest.raises(ladle.DataError, match="180 degrees"):
        ladle.open({"image": image, "mask": tmp_path / "a_seg.nii"})


DAMAGE = {
    "empty.nii": lambda data: b"",
    "short.nii": lambda data: data[:-1],
    "header.nii": lambda data: data[:40] + struct.pack("<h", 9) + data[42:],
    "short.nii.gz": lambda data: gzip.compress(data)[:-900],
    "inner.nii.gz": lambda data: gzip.compress(data[:-1]),
    "checksum.nii.gz": lambda data: gzip.compress(data)[:-8] + bytes(8),
    "huge.nii.gz": lambda data: gzip.compress(data[:42] + b"\xff\x7f" * 3 + data[48:]),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_named_and_can_be_skipped(task, name, capsys):
    sound = task / "imagesTr/case_0_0000.nii"
    (bad := task / "imagesTr" / f"a_{name}").write_bytes(DAMAGE[name](sound.read_bytes()))
    with pytest.raises(ladle.DataError, match=name):
        ladle.open(bad)[0]
    ds, crop = ladle.open(task / "imagesTr"), RandomCrop((8, 8, 8))
    with pytest.raises(ladle.DataError, match=name):
        list(ladle.Loader(ds, 5, transform=crop))
    with pytest.warns(UserWarning, match=name):
        (batch,) = ladle.Loader(ds, 5, transform=crop, skip_errors=1)
    assert batch["_index"][batch["_weight"] > 0].tolist() == [1, 2, 3, 4]
    assert main(["check", "--json", str(task / "imagesTr")]) == 1
    assert name in capsys.readouterr().out


def test_a_volume_over_the_limit_is_refused(task, monkeypatch):
    monkeypatch.setattr(nifti, "MAX_BYTES", 1000)
    with pytest.raises(ladle.DataError, match="too large"):
        ladle.open(task / "imagesTr")


def test_gzipped_files_are_unpacked_once_and_changes_are_noticed(task):
    ds = ladle.open(task / "labelsTr")
    entries = {one.path for one in cache.entries()}
    assert_equal(ladle.open(task / "labelsTr")[1]["data"], ds[1]["data"])
    assert {one.path for one in cache.entries()} == entries
    assert len(entries) == len(SHAPES)
    write(task / "labelsTr/case_1.nii.gz", np.zeros((9, 9, 9), "u1"))
    with pytest.raises(ladle.DataError, match=r"case_1.nii.gz .* since the dataset was opened"):
        patches(ds, RandomCrop((4, 4, 4)))


def test_views_concatenation_pickling_and_resume_give_the_same_patches(task):
    ds, crop = pairs(task), RandomCrop((8, 9, 10), 2, BOTH)
    expected = patches(ds, crop)
    halves = [
        ladle.open({name: sorted((task / folder).iterdir())[part] for name, folder in folders})
        for folders in [[("image", "imagesTr"), ("mask", "labelsTr")]]
        for part in (slice(1), slice(1, 4))
    ]
    for other in (pickle.loads(pickle.dumps(ds)), ladle.concat(halves), ds.select([0, 1, 2, 3])):
        assert_same(patches(other, crop), expected)
        assert_equal(other[2]["image"], ds[2]["image"])
    assert_equal(patches(ds, crop, dict, workers=1)["mask"], expected["mask"])
    first, second = (ladle.Loader(ds, 1, shuffle="block", transform=crop) for _ in range(2))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert_same(next(iter(second)), next(batches))
    views = Views({"a": [RandomCrop((8, 8, 8))], "b": [RandomCrop((4, 4, 4))]})
    batch = patches(
        ladle.concat([ladle.open(task / "imagesTr"), ladle.open(task / "labelsTr")]), views
    )
    assert (batch["a"].shape, batch["b"].shape) == ((12, 8, 8, 8), (12, 4, 4, 4))


def test_a_patch_at_a_url_downloads_only_the_pieces_that_it_needs(task, monkeypatch):
    large = write(task / "large.nii", numbered((128, 128, 256)))
    crop = RandomCrop((8, 8, 8), field=BOTH)
    with s3_server(free_port()) as server, Proxy(server) as proxy:
        set_environment(monkeypatch, proxy.endpoint)
        server.put("scans")
        for path in task.rglob("*.nii*"):
            server.put(f"scans/{path.relative_to(task).as_posix()}", path.read_bytes())
        remote = ladle.open({"image": "s3://scans/imagesTr", "mask": "s3://scans/labelsTr"})
        assert_same(patches(remote, crop), patches(pairs(task), crop))
        each = [ladle.open(one) for one in ("s3://scans/large.nii", large)]
        assert_same(*(patches(one, RandomCrop((8, 8, 8)), length=1) for one in each))
        assert proxy.downloaded() < large.stat().st_size / 4


def test_the_commands_take_volumes(task, capsys):
    fields = [f"image={task / 'imagesTr'}", f"mask={task / 'labelsTr'}"]
    assert main(["inspect", "--json", *fields]) == 0
    assert json.loads(capsys.readouterr().out)["fields"]["mask"]["shape"] == [None] * 3
    assert not cache.entries()
    assert main(["check", *fields]) == 0
    assert main(["preview", *fields, "-o", str(task / "slices.png")]) == 0
    assert main(["bench", *fields, "--seconds", "0.01"]) == 0
    assert "RandomCrop((17, 17, 17))" in capsys.readouterr().out


def test_the_commands_count_the_rows_of_arrays_beside_volumes(tmp_path, capsys):
    write(tmp_path / "a.nii", np.ones((3, 3, 3), "i2"))
    rows = np.ones((50, 3, 3, 3), "i2")
    rows[40] = 500
    np.save(tmp_path / "b.npy", rows)
    paths = [str(tmp_path / "a.nii"), str(tmp_path / "b.npy")]
    assert main(["check", "--json", *paths]) == 0
    assert json.loads(capsys.readouterr().out)["ranges"]["data"]["max"]["row"] == 41
    assert main(["inspect", "--json", *paths]) == 0
    assert json.loads(capsys.readouterr().out)["fields"]["data"]["bytes"] == 51 * 27 * 2


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("given", [lambda source: source, ladle.open], ids=["paths", "datasets"])
def test_volumes_are_not_joined_with_a_table_in_another_order(tmp_path, suffix, given):
    for folder in BOTH:
        for n in range(3):
            write(tmp_path / folder / f"case_{n}{suffix}", np.full((2, 2, 2), n, "i2"))

    def joined(images, order, **options):
        table = tmp_path / f"{order[0]}.csv"
        table.write_text("id,y\n" + "".join(f"case_{n},{n}\n" for n in order))
        sources = {"image": given(images), "mask": given(tmp_path / "mask"), "y": table}
        return ladle.open(sources, **options)[:]

    with pytest.raises(ladle.DataError, match="Row 0 of the manifest is about 'case_2'"):
        joined(tmp_path / "image", [2, 0, 1], fields={"x": "image", "y": "y"})
    listed = [tmp_path / "image" / f"case_{n}{suffix}" for n in (1, 2, 0)]
    for images, order in (tmp_path / "image", [0, 1, 2]), (listed, [1, 2, 0]):
        rows = joined(images, order)
        assert [rows[name].reshape(3, -1)[:, 0].tolist() for name in rows] == [order] * 3
