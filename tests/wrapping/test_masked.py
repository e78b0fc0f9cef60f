"""A batch has no mask, so the values beneath one must never pass for data."""

import netCDF4
import numpy as np
import pytest

import ladle

MASKED = np.ma.array(np.arange(8).reshape(4, 2), mask=[[0, 0], [0, 0], [0, 1], [0, 0]])
RECORDS = np.ma.array(np.ones(4, "i4,f4"), mask=[(0, 0), (0, 0), (0, 1), (0, 0)])
WAYS = {
    "rows": lambda: ladle.wrap(MASKED),
    "numbers": lambda: ladle.wrap(MASKED[:, 1]),
    "records": lambda: ladle.wrap(RECORDS),
    "items": lambda: ladle.wrap([(row, 0) for row in MASKED]),
    "lists": lambda: ladle.wrap([{"x": [MASKED[0], row]} for row in MASKED]),
    "padded": lambda: ladle.wrap(list(MASKED), pad_value=0),
    "map": lambda: ladle.open(np.arange(4)).map(lambda row: {"x": MASKED[row["data"]]}),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_row_with_masked_values_is_refused_and_the_others_are_served(way):
    ds = WAYS[way]()
    assert all(len(values) == 3 for values in ds[[0, 1, 3]].values())
    with pytest.raises(ladle.DataError, match=r"(?i)(?=.*row 2\b).*masked values.*filled\(\)"):
        ds[:]


def test_a_wrapped_netcdf_variable_does_not_give_its_fill_value(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("row", 4)
        file.createDimension("x", 2)
        variable = file.createVariable("v", "f8", ("row", "x"), fill_value=-999)
        variable[:] = MASKED
        assert ladle.wrap(variable)[[3, 1]]["data"].tolist() == [[6, 7], [2, 3]]
        with pytest.raises(ladle.DataError, match=r"Row 2 .* masked values"):
            ladle.wrap(variable)[:]


def test_masked_nans_are_served_as_nans():
    values = np.array([[1, 2], [3, np.nan]])
    for dataset in (np.ma.masked_invalid(values), list(np.ma.masked_invalid(values))):
        np.testing.assert_array_equal(ladle.wrap(dataset)[:]["data"], values)


def test_open_refuses_masked_records():
    with pytest.raises(ladle.DataError, match="masked"):
        ladle.open(RECORDS)
