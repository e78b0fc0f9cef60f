"""What each operating system and processor must do alike."""

import hashlib
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from making import numbered, python_command, run_python, write_shards

import ladle
from ladle import _platform
from ladle.transforms import Cast, ChannelsFirst, Normalize, RandomCrop, RandomFlip


def test_locks_exclude_other_descriptors_but_not_reading(tmp_path):
    (path := tmp_path / "lock").write_bytes(b"a\r\n\x1az")
    with _platform.locked(str(path)) as descriptor:
        assert _platform.read_at(descriptor, 9, 1) == path.read_bytes()[1:] == b"\r\n\x1az"
        with pytest.raises(BlockingIOError), _platform.locked(str(path), wait=False):
            pass
    with path.open() as one, path.open() as other:
        for reader in (one, other):
            _platform.lock_file(reader.fileno(), shared=True, wait=False)
        with pytest.raises(BlockingIOError), _platform.locked(str(path), wait=False):
            pass


def test_locks_are_released_when_their_holder_is_killed(tmp_path):
    code = """
        import sys, time
        from ladle import _platform
        with _platform.locked(sys.argv[1]), _platform.locked(sys.argv[1] + "2") as descriptor:
            print(_platform.try_lock_range(descriptor, 2**59, 10), flush=True)
            time.sleep(600)
    """
    path = str(tmp_path / "lock")
    with (
        subprocess.Popen(python_command(code, path), stdout=subprocess.PIPE, text=True) as holder,
        open(f"{path}2", "ab") as ranges,
    ):
        assert holder.stdout.readline() == "True\n"
        is_free = [_platform.try_lock_range(ranges.fileno(), 2**59 + at, 1) for at in (9, 10)]
        holder.kill()
    assert is_free == [False, True]
    with _platform.locked(path):
        pass


def test_some_but_not_all_memory_is_available():
    assert 2**24 < _platform.available_memory() < 2**44


@pytest.mark.parametrize("stuck", ["transform", "lock"])
def test_ctrl_c_interrupts_a_wait(tmp_path, stuck):
    code = """
        import ladle, numpy, signal, sys, threading, time
        from ladle import _platform
        signal.signal(signal.SIGINT, signal.default_int_handler)
        main = threading.get_ident()
        # Windows runs the handler of a real Ctrl-C on a thread of its own, too.
        send = getattr(signal, "pthread_kill", lambda _, number: signal.raise_signal(number))
        threading.Timer(1, send, [main, signal.SIGINT]).start()
        if sys.argv[1] == "lock":
            with _platform.locked(sys.argv[2]), _platform.locked(sys.argv[2]):
                pass
        stuck = lambda batch: time.sleep(600)
        list(ladle.Loader(ladle.open(numpy.arange(9)), 1, transform=stuck, workers=1))
    """
    done = run_python(code, stuck, tmp_path / "lock", check=False)
    assert done.stderr.rstrip().endswith("KeyboardInterrupt")


def test_names_in_any_script_are_mapped(tmp_path):
    rows = write_shards(tmp_path / "données 数据 🙂", [5, 6], 3, name="ü{}.npy")
    for mmap in (True, False):
        np.testing.assert_array_equal(ladle.open(tmp_path, mmap=mmap)["data"], rows)


@pytest.mark.windows
def test_paths_and_globs_take_either_separator_and_any_letter_case(tmp_path, monkeypatch):
    rows = np.concatenate(
        [write_shards(tmp_path / n, [2, 3], 3, name="X{}.npy") for n in ("a", "a b")]
    )
    root = str(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert root[1:3] == ":\\"
    sources = [
        root,
        f"{root}\\",
        f"{root}\\*\\x*.NPY",
        f"{tmp_path.as_posix()}/**/*.npy",
        "*\\*.npy",
    ]
    sources += [f"\\\\?\\{root}", f"file:///{tmp_path.as_posix()}", ["a\\x?.npy", "a\\..\\a b"]]
    for source in sources:
        np.testing.assert_array_equal(ladle.open(source)["data"], rows, err_msg=str(source))
    with pytest.raises(FileNotFoundError):
        ladle.open("Q:\\absent\\*.npy")


@pytest.mark.windows
def test_a_mapped_file_is_locked_until_its_dataset_is_gone(tmp_path):
    np.save(path := tmp_path / "x.npy", rows := numbered(100, 100))
    np.testing.assert_array_equal((ds := ladle.open(path))["data"], rows)
    with pytest.raises(OSError, match=r"x\.npy"):
        np.save(path, rows[:1])
    del ds
    np.save(path, rows[:1])


@pytest.mark.windows
@pytest.mark.skipif("WINEPREFIX" not in os.environ, reason="only Linux can cut a mapped file")
def test_a_mapped_page_that_cannot_be_read_is_an_error_and_no_crash(tmp_path):
    np.save(path := tmp_path / "x.npy", rows := numbered(1000, 1000))
    np.testing.assert_array_equal((ds := ladle.open(path))[999]["data"], rows[999])
    on_linux = subprocess.check_output(["winepath", "-u", path], text=True).strip()
    os.system(f"start /unix /usr/bin/truncate -s 4096 {on_linux}")
    while path.stat().st_size > 4096:
        time.sleep(0.05)
    for _ in range(2):
        with pytest.raises(ladle.DataError, match="has shrunk"):
            ds[500:]


@pytest.mark.parametrize("reserved", ["aux", "NUL", "com1"])
def test_a_saved_field_is_not_named_like_a_windows_device(tmp_path, reserved):
    ladle.open({reserved: np.arange(3)}).save(tmp_path / "saved")
    assert sorted(os.listdir(tmp_path)) == ["saved"]
    assert sorted(os.listdir(tmp_path / "saved")) == ["field.0.npy", "ladle.json"]
    assert ladle.open(tmp_path / "saved")[reserved].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("dtype", "on_x86"),
    [("u1", "d073be2e1ea085fe"), ("i2", "b0826cdc5ca0bcd8"), ("f4", "a4d50431d3f23a7b")],
)
def test_shuffles_and_fused_transforms_give_the_same_bits_on_every_processor(dtype, on_x86):
    values = (np.arange(1500 * 32 * 32 * 3) * 7 % 251).astype(dtype).reshape(-1, 32, 32, 3)
    # The digests were taken with these numbers, which for uint8 are multiplied by 255.
    mean, std = np.array([[123.7, 116.3, 103.5], [58.4, 57.1, 57.4]]) * (
        255 if dtype == "u1" else 1
    )
    normalize = [Cast("float32"), Normalize(mean, std, channels_last=True)]
    geometry = [RandomCrop(32, padding=4, channels_last=True), RandomFlip(channels_last=True)]
    digest = hashlib.sha256()
    for transform in [], [Cast("float64")], normalize, [*geometry, *normalize, ChannelsFirst()]:
        for batch in ladle.Loader(ladle.open(values), 750, shuffle=True, transform=transform):
            digest.update(batch["_index"].tobytes() + batch["data"].tobytes())
    assert digest.hexdigest()[:16] == on_x86


@pytest.mark.posix
def test_macos_counts_free_and_inactive_pages_as_available(monkeypatch):
    class System:
        def host_statistics(self, host, flavor, pages, count):
            pages[:4] = 10, 500, 20, 7000  # free, active, inactive, wired
            return 0

        def host_page_size(self, host, size):
            size._obj.value = 16384

    monkeypatch.setattr("ladle._platform.posix._mach", lambda: (System(), 1))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert _platform.available_memory() == 30 * 16384
