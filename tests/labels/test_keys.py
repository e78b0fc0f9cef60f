import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ladle._labels import keys

SPELLINGS = [
    str,
    lambda value: str(value).upper(),
    lambda value: value.hex,
    lambda value: value.hex.upper(),
    lambda value: str(value).encode(),
    lambda value: value.hex.upper().encode(),
]


@st.composite
def near_uuids(draw):
    text, at = str(draw(st.uuids())), draw(st.integers(0, 35))
    return text[:at] + draw(st.sampled_from("-aAg0 \né?\0")) + text[at + 1 :]


KINDS = [
    st.text(st.characters(), max_size=40),
    st.binary(max_size=40),
    st.integers(),
    st.uuids(),
    near_uuids(),
    near_uuids().map(str.encode),
    *(st.uuids().map(spell) for spell in SPELLINGS),
]


@pytest.mark.parametrize("kind", [*KINDS, st.one_of(KINDS)], ids=lambda _: "")
@given(data=st.data())
def test_a_key_packs_the_same_in_any_company_and_comes_back(kind, data):
    batch = data.draw(st.lists(kind, max_size=4))
    packed = keys.pack(batch)
    assert packed == [keys.pack([key, 0])[0] for key in batch]
    assert [(type(key), key) for key in map(keys.unpack, packed)] == [(type(k), k) for k in batch]


@pytest.mark.parametrize("spell", SPELLINGS)
def test_a_spelt_uuid_takes_17_bytes(spell):
    assert len(keys.pack([spell(uuid.UUID(int=2**127 + 0xABC))])[0]) == 17


def test_uuids_of_wrong_lengths_that_add_up_are_not_cut_apart():
    text = str(uuid.UUID(int=1)) * 2
    batch = [text[:35], text[35:]]
    assert list(map(keys.unpack, keys.pack(batch))) == batch
