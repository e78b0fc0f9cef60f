import io
import os
import struct
import zipfile

import numpy as np
import pytest
from making import assert_same, npy_bytes, numbered, run_python, with_header, write_zip

import ladle

FIELDS = {"x": numbered(50, 3, dtype="f8"), "y": numbered(50, dtype="i2")}
MEMBERS = {f"{name}.npy": npy_bytes(values) for name, values in FIELDS.items()}
METHODS = pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])


def test_stored_members_are_read_in_place_even_when_misaligned(tmp_path, cache_dir, either_kernel):
    np.savez(tmp_path / "a.npz", **FIELDS)
    assert (tmp_path / "a.npz").read_bytes().index(FIELDS["x"].tobytes()) % 8
    assert_same(ladle.open(tmp_path / "a.npz")[:], FIELDS)
    assert not os.listdir(cache_dir)


@METHODS
def test_data_descriptors_are_read(tmp_path, method):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    write_zip(pipe := Pipe(), MEMBERS, method)
    (tmp_path / "a.npz").write_bytes(pipe.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz") as archive:
        assert archive.infolist()[0].flag_bits & 8
    assert_same(ladle.open(tmp_path / "a.npz")[:], FIELDS)


def test_a_member_over_4_gib_and_one_after_it_are_read(tmp_path):
    class Sparse(io.FileIO):
        def write(self, data):
            if data is not zeros:
                return super().write(data)
            self.seek(len(zeros), os.SEEK_CUR)
            return len(zeros)

    width, rows = 2**20, 4098
    zeros, last = bytes(width), np.arange(width).astype(np.uint8)
    with Sparse(tmp_path / "big.npz", "w") as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("x.npy", "w", force_zip64=True) as member:
            keys = {"descr": "|u1", "fortran_order": False, "shape": (rows, width)}
            member.write(with_header(repr(keys)))
            for _ in range(rows - 1):
                member.write(zeros)
            member.write(last.tobytes())
        archive.writestr("y.npy", npy_bytes(np.arange(rows)))
    assert_same(ladle.open(tmp_path / "big.npz")[-1], {"x": last, "y": np.int64(rows - 1)})


@METHODS
def test_0_d_and_non_array_members_are_not_fields(tmp_path, method):
    others = {
        "version.npy": npy_bytes(np.int64(3)),
        "notes.npy": npy_bytes(np.array({"a": 1})),
        "README.txt": b"hello",
        "__MACOSX/._x.npy": b"\0\5\x16\7",
        "folder/": b"",
        zipfile.ZipInfo(""): b"",
    }
    assert_same(ladle.open(write_zip(tmp_path / "a.npz", others | MEMBERS, method))[:], FIELDS)


def test_members_of_different_lengths_list_the_groups_and_the_fields_to_use(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.ones(9), y_train=np.ones(9), x_test=np.zeros(2))
    with pytest.raises(ladle.DataError, match=r"a\.npz has members of different lengths") as caught:
        ladle.open(tmp_path / "a.npz")
    assert "fields=['x_train', 'y_train'] for 9 rows" in str(caught.value)
    assert "fields=['x_test'] for 2 rows" in str(caught.value)
    assert_same(ladle.open(tmp_path / "a.npz", fields={"x": "x_test"})[:], {"x": np.zeros(2)})


def test_a_bad_member_matters_only_if_it_is_wanted(tmp_path):
    path = write_zip(tmp_path / "a.npz", MEMBERS | {"o.npy": npy_bytes(np.array([None] * 50))})
    with pytest.raises(ladle.DataError, match=r"member 'o'.*fields=\['x', 'y'\]"):
        ladle.open(path)
    assert_same(ladle.open(path, fields=["x", "y"])[:], FIELDS)
    with pytest.raises(ladle.DataError, match=r"no field 'z'.*'x', 'y'"):
        ladle.open(path, fields="z")


def test_a_folder_of_archives_with_the_same_member_names_keeps_them_apart(tmp_path):
    np.savez_compressed(tmp_path / "1.npz", x=FIELDS["x"][:20], y=FIELDS["y"][:20])
    np.savez_compressed(tmp_path / "2.npz", y=FIELDS["y"][20:40], x=FIELDS["x"][20:40])
    np.savez(tmp_path / "10.npz", x=FIELDS["x"][40:], y=FIELDS["y"][40:])
    assert_same(ladle.open(tmp_path)[:], FIELDS)
    np.savez(tmp_path / "11.npz", x=FIELDS["x"])
    with pytest.raises(ladle.DataError, match=r"11\.npz has the fields \['x'\], but .*1\.npz"):
        ladle.open(tmp_path)


@pytest.mark.posix
def test_member_names_never_become_paths(tmp_path, cache_dir):
    names = ["../../escaped", str(tmp_path / "absolute"), "a/b"]
    members = {f"{name}.npy": MEMBERS["y.npy"] for name in names}
    ds = ladle.open(write_zip(tmp_path / "a.npz", members, zipfile.ZIP_DEFLATED))
    ds.save(tmp_path / "saved")
    assert_same(ladle.open(tmp_path / "saved")[:], dict.fromkeys(names, FIELDS["y"]))
    assert sorted(os.listdir(tmp_path)) == ["a.npz", "saved"]
    assert not list(cache_dir.parent.glob("**/escaped*"))


def test_a_bad_crc_is_reported_and_nothing_is_cached(tmp_path, cache_dir):
    values = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)
    np.savez_compressed(tmp_path / "a.npz", x=values)
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[50_000] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(ladle.DataError, match=r"a\.npz, member 'x', is damaged.*CRC"):
        ladle.open(tmp_path / "a.npz")
    assert not [path for path in cache_dir.glob("*/*") if path.stat().st_size > 1000]


@pytest.mark.parametrize(
    ("members", "method", "cause"),
    [
        ({}, zipfile.ZIP_STORED, "holds no array"),
        ({"x.npy": MEMBERS["x.npy"][:-8]}, zipfile.ZIP_STORED, "cut short"),
        ({"x.npy": MEMBERS["x.npy"] * 2}, zipfile.ZIP_DEFLATED, "longer than its header says"),
        ({"x.npy": b"rubbish"}, zipfile.ZIP_STORED, "no .npy header"),
        ({"x.npy": MEMBERS["x.npy"], "x": MEMBERS["x.npy"]}, zipfile.ZIP_STORED, "twice"),
        (MEMBERS, zipfile.ZIP_BZIP2, "other than deflate"),
    ],
)
def test_a_bad_archive_is_refused_by_name_and_cause(tmp_path, members, method, cause):
    with pytest.raises(ladle.DataError, match=rf"a\.npz.*{cause}"):
        ladle.open(write_zip(tmp_path / "a.npz", members, method))


def test_an_archive_that_is_cut_short_says_so(tmp_path):
    os.truncate(write_zip(tmp_path / "a.npz", MEMBERS), 700)
    with pytest.raises(ladle.DataError, match=r"a\.npz is damaged or cut short"):
        ladle.open(tmp_path / "a.npz")


def end_of_directory(size):
    return b"PK\5\6" + struct.pack("<4H2LH", 0, 0, 1, 1, size, 4, 0)


@pytest.mark.linux
@pytest.mark.native
def test_outsize_archives_are_refused_under_a_memory_cap(tmp_path):
    entry = b"PK\1\2" + bytes(42)
    (tmp_path / "many.npz").write_bytes(b"PK\3\4" + entry * 50_001 + end_of_directory(46 * 50_001))
    with open(tmp_path / "huge.npz", "wb") as file:
        file.write(b"PK\3\4")
        file.seek(4 + 2**31)
        file.write(end_of_directory(2**31))
    header = with_header(repr({"descr": "|u1", "fortran_order": False, "shape": (10**12,)}))
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header + bytes(10**6))
        archive.filelist[0].file_size = len(header) + 10**12
    done = run_python(
        """
        import ladle, resource, sys
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, used + 2**26))
        for name in ("many", "huge", "bomb"):
            try:
                ladle.open(f"{sys.argv[1]}/{name}.npz")
            except ladle.DataError as error:
                print(error)
        """,
        tmp_path,
    )
    many, huge, bomb = done.stdout.splitlines()
    assert "over the limit of 50,000 members" in many
    assert "16 MiB" in huge
    assert "cannot unpack to 1.0 TB" in bomb


@pytest.mark.parametrize("options", [{}, {"dtype": "u1"}])
def test_a_zip_that_spans_several_disks_is_refused(tmp_path, options):
    whole = write_zip(tmp_path / "a.zip", {"x.npy": npy_bytes(np.ones(3))}).read_bytes()
    locator = b"PK\6\7" + (1).to_bytes(4, "little") + bytes(8) + (2).to_bytes(4, "little")
    (tmp_path / "a.zip").write_bytes(whole[:-22] + locator + whole[-22:])
    with pytest.raises(ladle.DataError, match=r"a\.zip .*multiple disks"):
        ladle.open(tmp_path / "a.zip", **options)
