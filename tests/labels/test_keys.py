import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ladle._labels import keys

UUID_FORMATS = [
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
    *(st.uuids().map(to_text) for to_text in UUID_FORMATS),
]


@pytest.mark.parametrize("kind", [*KINDS, st.one_of(KINDS)], ids=lambda _: "")
@given(data=st.data())
def test_a_key_serializes_the_same_in_any_batch_and_round_trips(kind, data):
    batch = data.draw(st.lists(kind, max_size=4))
    serialized = keys.serialize(batch)
    assert serialized == [keys.serialize([key, 0])[0] for key in batch]
    assert list(map(repr, map(keys.deserialize, serialized))) == list(map(repr, batch))


@pytest.mark.parametrize("to_text", UUID_FORMATS)
def test_a_uuid_string_takes_17_bytes(to_text):
    assert len(keys.serialize([to_text(uuid.UUID(int=2**127 + 0xABC))])[0]) == 17


def test_uuids_of_wrong_lengths_that_add_up_are_not_cut_apart():
    text = str(uuid.UUID(int=1)) * 2
    batch = [text[:35], text[35:]]
    assert list(map(keys.deserialize, keys.serialize(batch))) == batch
