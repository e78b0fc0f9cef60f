import json

import numpy as np
import pytest
from making import assert_same, numbered

import ladle

ROWS = numbered(6, 4, dtype="uint16")


@pytest.fixture
def raw(tmp_path):
    ROWS.tofile(tmp_path / "a.bin")
    return tmp_path / "a.bin"


def describe(path, encoding="utf-8", **keys):
    text = json.dumps({"shape": [6, 4], "dtype": "uint16"} | keys, indent=2)
    path.with_name(path.name + ".conf").write_bytes(text.replace("\n", "\r\n").encode(encoding))


def test_dtype_and_shape_describe_a_headerless_file(raw):
    assert_same(ladle.open(raw, dtype="uint16", shape=(4,))[:], {"data": ROWS})
    assert_same(ladle.open(raw.parent, dtype=np.uint16, shape=4)[:], {"data": ROWS})
    assert_same(ladle.open(raw, dtype="uint16")[:], {"data": ROWS.ravel()})
    assert_same(ladle.open(raw, dtype=">u2", shape=4)[:], {"data": ROWS.byteswap()})
    assert_same(ladle.open(raw, dtype="u2", shape=(6, 4), row_per_file=True)[0], {"data": ROWS})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sidecar_is_read_as_windows_editors_save_it(raw, encoding):
    describe(raw, encoding)
    assert_same(ladle.open(raw.parent)[:], {"data": ROWS})


def test_a_file_that_has_lost_its_sidecar_or_its_data_is_not_passed_over(raw):
    describe(raw)
    ROWS.tofile(other := raw.with_name("b.bin"))
    with pytest.raises(ladle.DataError, match=r"b\.bin\.conf"):
        ladle.open(raw.parent)
    describe(other)
    other.unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.bin"):
        ladle.open(raw.parent)


def test_a_sidecar_may_give_an_order_and_an_offset(raw):
    raw.write_bytes(b"head" + ROWS.tobytes("F"))
    describe(raw, order="F", offset=4)
    assert_same(ladle.open(raw)[:], {"data": ROWS})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"shape": [7, 4]}, "its sidecar promises 7 rows"),
        ({"shape": [5, 4]}, "holds 48 bytes, but its sidecar describes 40"),
        ({"shape": [6.5, 4]}, "does not describe an array"),
        ({"dtype": "object"}, "no fixed size"),
        ({"dtype": None}, "is missing"),
        ({"order": "K"}, '"order"'),
    ],
)
def test_a_sidecar_that_does_not_fit_is_refused(raw, keys, cause):
    describe(raw, **keys)
    with pytest.raises(ladle.DataError, match=rf"a\.bin.*{cause}"):
        ladle.open(raw)


def test_a_headerless_file_needs_a_description_that_divides_it(raw):
    with pytest.raises(ladle.DataError, match=r"pass dtype= and shape="):
        ladle.open(raw)
    with pytest.raises(ladle.DataError, match=r"a\.bin holds 48 bytes: 4 rows .* 8 bytes over"):
        ladle.open(raw, dtype="uint16", shape=(5,))


def test_a_real_header_is_never_read_as_data(raw):
    with open(raw, "wb") as file:
        np.save(file, ROWS)
    assert_same(ladle.open(raw, dtype="uint16", shape=(4,))[:], {"data": ROWS})
    with pytest.raises(ladle.DataError, match="dtype= says uint8"):
        ladle.open(raw, dtype="uint8", shape=(4,))
    with pytest.raises(ladle.DataError, match="shape= says"):
        ladle.open(raw, dtype="uint16", shape=(2,))
    describe(raw, shape=[12, 2])
    with pytest.raises(ladle.DataError, match="its sidecar says"):
        ladle.open(raw)


def test_a_memmap_named_npy_and_values_that_begin_like_a_zip_are_raw(tmp_path):
    values = np.frombuffer(b"PK\3\4" * 9, np.uint16)
    values.tofile(tmp_path / "a.npy")
    assert_same(ladle.open(tmp_path, dtype="uint16")[:], {"data": values})
