import json

import numpy as np
import pytest
from making import assert_same, free_port, numbered
from s3_server import s3_server, set_environment
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

import ladle
from ladle._cli import main
from ladle._formats import FORMATS

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]


def by_hand(path, header, data=bytes(16)):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(first, last, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


def test_every_dtype_gives_the_librarys_values(tmp_path):
    tensors = {dtype: numbered(5, 3, 2, dtype=dtype) for dtype in DTYPES}
    tensors |= {"no values": np.ones((5, 0)), "étiquette": np.arange(5), "scalar": np.array(1.5)}
    save_file(tensors, path := tmp_path / "any name", metadata={"made": "here"})
    rows, expected = ladle.open(path)[:], load_file(path)
    assert rows.keys() == expected.keys() - {"scalar"}
    assert_same(rows, {name: expected[name] for name in rows})


def test_a_folder_gives_its_safetensors_only_if_it_has_no_numpy_data(tmp_path):
    for number in (10, 2):
        save_file({"x": np.full(3, number)}, tmp_path / f"{number}.safetensors")
    assert ladle.open(tmp_path)[:]["x"].tolist() == [2, 2, 2, 10, 10, 10]
    np.save(tmp_path / "data.npy", np.arange(4))
    assert_same(ladle.open(tmp_path)[:], {"data": np.arange(4)})
    assert len(ladle.open(tmp_path / "*.safetensors")) == 6


def test_urls_and_commands_need_nothing_else(tmp_path, monkeypatch, capsys):
    tensors = {"x": numbered(50, 4)}
    tensors["x"][7, 1] = np.nan
    save_file(tensors, path := tmp_path / "a.safetensors")
    with s3_server(free_port()) as server:
        set_environment(monkeypatch, server.endpoint)
        server.put("bucket")
        server.put("bucket/rows/a.safetensors", path.read_bytes())
        for source in (str(tmp_path), "s3://bucket/rows/"):
            assert_same(ladle.open(source)[:], tensors)
            assert main(["inspect", source]) == main(["check", source]) == 0
            printed = capsys.readouterr().out
            assert "50 rows in 1 file" in printed
            assert "1 NaN, 0 infinite in 'x'" in printed


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(0, 8), "b": entry(4, 16, [3])}, "overlap"),
        ({"a": entry(0, 4, [1]), "b": entry(8, 16)}, "gap"),
        ({"a": entry(0, 24, [6])}, "header says"),
        ({"a": entry(0, 8)}, "header says"),
        ({"a": entry(0, 16, [5])}, "does not match its shape"),
        ({"a": entry(0, 16, [-4])}, "not a list of sizes"),
        ({"a": entry(0, 16, [2**62, 2**62])}, "impossibly large"),
        ({"a": entry(0.0, 16.0, [4])}, "overlap"),
        ({"a": 1}, "damaged"),
        ("[1, 2]", "damaged"),
        ('{"a": ' + "[" * 100_000, "damaged"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_the_library_refuses_is_refused_by_name(tmp_path, header, cause):
    path = by_hand(tmp_path / "bad.safetensors", header)
    with pytest.raises(SafetensorError):
        load_file(path)
    with pytest.raises(ladle.DataError, match=rf"bad\.safetensors.*{cause}"):
        ladle.open(path)


def test_a_name_given_twice_is_refused(tmp_path):
    one, other = json.dumps(entry(0, 16, [4])), json.dumps(entry(0, 16, [4], "I32"))
    with pytest.raises(ladle.DataError, match="twice"):
        ladle.open(by_hand(tmp_path / "a.safetensors", f'{{"a": {one}, "a": {other}}}'))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    save_file({"x": numbered(3, 2)}, path := tmp_path / "a.safetensors")
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ladle.DataError, match=r"a\.safetensors"):
            ladle.open(path)


def test_an_unknown_dtype_spoils_only_its_own_tensor(tmp_path):
    path = by_hand(tmp_path / "a.safetensors", {"a": entry(0, 8), "b": entry(8, 16, [16], "F4")})
    assert len(ladle.open(path, fields=["a"])) == 2
    with pytest.raises(ladle.DataError, match="'b', is of the dtype F4"):
        ladle.open(path, fields=["b"])


@pytest.mark.parametrize("module", FORMATS, ids=lambda module: module.__name__)
def test_every_format_follows_the_protocol(module):
    assert all(suffix == suffix.lower() for suffix in module.LISTING.suffixes)
    assert all(callable(getattr(module, name)) for name in ("sniff", "describe", "verify"))
