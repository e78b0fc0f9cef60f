import collections

import numpy as np
import pytest

import ladle

KEYS = [number if number % 2 else f"class {number}" for number in range(100)]
UNKNOWN = [0, 2, 4, "class 1", "class 3"]  # each is one bit from a key


def written(path):
    vocab = ladle.Vocab(path)
    for end in (40, 95, 96, 100):  # the last commits only append, so either could be the latest
        vocab.add(KEYS[:end])
    return path


def outcomes(path, damaged, flips):
    """Counts the right answers and the DataErrors, and fails on anything else."""
    data, counts = damaged.read_bytes(), collections.Counter()
    calls = [
        (lambda vocab: vocab.encode(KEYS + UNKNOWN, -1).tolist(), [*range(100), *[-1] * 5]),
        (lambda vocab: vocab.decode(range(100)), KEYS),
    ]
    for at, bit in flips:
        damaged.unlink()
        damaged.write_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
        for call, expected in calls:
            try:
                assert call(ladle.Vocab(path)) == expected, (at, bit)
                counts["right"] += 1
            except ladle.DataError:
                counts["refused"] += 1
    return counts


def random_flips(file, count):
    is_used = np.convolve(np.frombuffer(file.read_bytes(), np.uint8) != 0, np.ones(7), "same")
    random = np.random.default_rng(0)
    places = random.choice(np.flatnonzero(is_used), count).tolist()
    return list(zip(places, random.integers(8, size=count).tolist(), strict=True))


@pytest.mark.parametrize("lookup", ["log", "index", "entries"])
def test_a_flipped_bit_in_the_file_gives_the_right_answer_or_an_error(tmp_path, request, lookup):
    if lookup == "index":
        request.getfixturevalue("early_index")
    path = written(tmp_path / "labels.db")
    if lookup == "entries":  # as when too many labels are unindexed to hold them
        request.getfixturevalue("monkeypatch").setattr("ladle._labels.embedded._HELD_LABELS", 0)
        data, entry = path.read_bytes(), b"\x01class 8" + (8).to_bytes(4, "little")
        ends = [at + len(entry) for at in range(len(data)) if data.startswith(entry, at)]
        flips = [(end - byte, bit) for end in ends for byte in (1, 4) for bit in range(8)]
    else:
        flips = random_flips(path, 200)
    assert outcomes(path, path, flips)["refused"]


def test_a_flipped_bit_in_the_index_changes_no_answer(tmp_path, early_index):
    path, index = written(tmp_path / "labels.db"), tmp_path / "labels.db-index"
    flips = [(at, 1) for at in range(68)] + random_flips(index, 100)  # the header, then anywhere
    assert outcomes(path, index, flips) == {"right": 2 * len(flips)}


def test_a_flipped_commit_number_does_not_bring_back_an_earlier_state(tmp_path):
    path = written(tmp_path / "labels.db")
    page_size = int.from_bytes(path.read_bytes()[40:44], "little")
    flips = [(start + 144, bit) for start in (0, page_size) for bit in range(8)]
    assert outcomes(path, path, flips)["refused"]


def test_a_key_whose_entry_is_damaged_is_not_added_again(tmp_path):
    path = written(tmp_path / "labels.db")
    path.write_bytes(path.read_bytes().replace(b"class 8\x08\0\0\0", b"clasr 8\x08\0\0\0"))
    assert ladle.Vocab(path).add(["class 8", "new"]).tolist() == [8, 100]


def test_damage_to_the_newest_keys_is_not_written_on(tmp_path):
    path = written(tmp_path / "labels.db")
    path.write_bytes(path.read_bytes().replace(b"class 98\x02\0", b"clasr 98\x02\0"))
    with pytest.raises(ladle.DataError, match=r"labels\.db is damaged: .* from id 96 on"):
        ladle.Vocab(path).add(range(1000, 1100))


def test_scattered_ids_are_not_decoded_to_a_damaged_key(tmp_path, early_index):
    path, keys = tmp_path / "labels.db", [f"class {number}" for number in range(1000)]
    ladle.Vocab(path).add(keys[:950])
    ladle.Vocab(path).add(keys)  # too few to be indexed
    assert ladle.Vocab(path).decode(range(0, 1000, 40)) == keys[::40]
    path.write_bytes(path.read_bytes().replace(b"class 400\x0a\0", b"class 401\x0a\0"))
    with pytest.raises(ladle.DataError, match="from id 384 on have changed"):
        ladle.Vocab(path).decode(range(0, 1000, 40))
