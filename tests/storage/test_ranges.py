import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ladle._native.interface import CHECK_ALL
from ladle._storage.local import FileVersion
from ladle._storage.reader import merged

SIZE = 700_000
RANGES = st.lists(
    st.tuples(
        st.integers(0, 2), st.integers(0, SIZE // 2), st.sampled_from([0, 1, 9, 5000, SIZE // 2])
    ),
    max_size=12,
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    data = np.random.default_rng(0).integers(0, 256, (3, SIZE), np.uint8)
    paths = [tmp_path_factory.mktemp("ranges") / "a.bin" for _ in range(2)]
    for path, values in zip(paths, data, strict=False):
        values.tofile(path)
    versions = [(*FileVersion.of(path.stat()), CHECK_ALL) for path in paths] + [(0, 0, 0, 0)]
    return data, (*map(os.fsencode, paths), data[2].data), np.array(versions)


@given(RANGES, st.booleans(), st.booleans())
def test_copy_fills_its_places_from_any_ranges(files, either_kernel, wanted, may_map, in_order):
    data, sources, versions = files
    wanted = sorted(wanted) if in_order else wanted
    places = np.cumsum([1, *(size + 1 for _, _, size in wanted)])
    ranges = np.column_stack([np.array(wanted, int).reshape(-1, 3), places[:-1]])
    out, expected = np.zeros((2, places[-1]), np.uint8)
    for file, offset, size, place in ranges:
        expected[place : place + size] = data[file, offset : offset + size]
    handle = either_kernel.open_files(sources, versions, may_map, np.zeros(3, bool))
    for hint in (True, False):  # neither may change a byte, not even of the buffer
        either_kernel.advise(handle, ranges, hint)
    either_kernel.load_huge_pages(handle, ranges)
    assert either_kernel.copy(handle, ranges, out, False) is None
    assert np.array_equal(out, expected)


@pytest.mark.parametrize(
    "wrong",
    [
        (3, 0, 1, 0),
        (-1, 0, 1, 0),
        (0, -1, 1, 0),
        (0, SIZE, 1, 0),
        (2, 0, -1, 0),
        (0, 0, 5, 5),
        (0, 0, 1, -1),
        (0, 2**63 - 1, 2, 0),
    ],
)
def test_copy_refuses_a_range_out_of_bounds_and_hints_skip_it(files, either_kernel, wrong):
    handle = either_kernel.open_files(*files[1:], True, np.zeros(3, bool))
    either_kernel.advise(handle, np.array([wrong]), True)
    either_kernel.load_huge_pages(handle, np.array([wrong]))
    assert either_kernel.copy(handle, np.array([wrong]), np.empty(9, np.uint8), False) == (-1, 0)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 60), st.integers(0, 9))),
    st.integers(0, 5),
    st.sampled_from([0, 2**62]),
)
def test_merging_covers_the_ranges_and_bridges_only_short_gaps(wanted, gap, far):
    expected = []
    for file, offset, size in sorted(one for one in wanted if one[2]):
        if expected and expected[-1][0] == file and offset <= expected[-1][2] + gap:
            expected[-1][2] = max(expected[-1][2], offset + size)
        else:
            expected.append([file, offset, offset + size])
    ranges = np.array([(f, far + at, size, 0) for f, at, size in wanted], int).reshape(-1, 4)
    got = [[f, at - far, at - far + size] for f, at, size, _ in merged(ranges, gap).tolist()]
    assert got == expected
