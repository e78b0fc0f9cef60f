"""netCDF, and the Zarr stores that xarray writes, against xarray."""

import pickle

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from making import assert_same, column

import ladle
from ladle._cli import main

pytestmark = pytest.mark.filterwarnings(
    "ignore::xarray.SerializationWarning", "ignore::zarr.errors.ZarrUserWarning"
)
KELVIN = np.linspace(260, 280, 36).reshape(4, 3, 3)
KELVIN[1, 1, 1] = np.nan


def write(path, dataset, **encoding):
    if path.suffix == ".nc":
        dataset.to_netcdf(path, encoding=encoding)
    else:
        version = 2 + ("3" in path.name)
        dataset.to_zarr(path, zarr_format=version, encoding=encoding, consolidated=False)
    return path


def expected(path, names, **options):
    more = {} if path.suffix == ".nc" else {"engine": "zarr", "consolidated": False}
    with xr.open_dataset(path, **options, **more) as dataset:
        return {name: dataset[name].values for name in names}


def weather(start="2020-01-01", step="D"):
    times = np.datetime64(start, "ns") + np.arange(4) * np.timedelta64(1, step)
    grid = {"time": times, "lat": [10.0, 20, 30], "lon": [1.0, 2, 3]}
    return xr.Dataset({"t": (("time", "lat", "lon"), KELVIN)}, grid)


def write_raw(path, variables, **options):
    """Each is its stored values and its attributes."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("row", len(next(iter(variables.values()))[0]))
        for name, (values, attributes) in variables.items():
            attributes = dict(attributes)
            fill = attributes.pop("_FillValue", None)
            endian = "big" if values.dtype.byteorder == ">" else "native"
            variable = file.createVariable(
                name, values.dtype, ("row",), fill_value=fill, endian=endian, **options
            )
            variable.set_auto_maskandscale(False)
            variable.setncatts(attributes)
            variable[:] = values
    return path


@pytest.mark.parametrize("kind", ["{}.nc", "v2-{}.zarr", "v3-{}.zarr"])
def test_each_file_is_unpacked_by_its_own_scale_and_time_units(tmp_path, kind):
    packings = [(0.01, 280.0, -32768), (0.002, 250.0, 32767)]
    paths = [
        write(
            tmp_path / kind.format(name),
            dataset,
            t={"dtype": "i2", "scale_factor": scale, "add_offset": offset, "_FillValue": fill},
        )
        for name, dataset, (scale, offset, fill) in zip(
            "ab", [weather(), weather("2021-06-01", "h")], packings, strict=True
        )
    ]

    def joined(**options):
        each = [expected(path, ["t", "time"], **options) for path in paths]
        return {name: np.concatenate([one[name] for one in each]) for name in each[0]}

    ds, values = pickle.loads(pickle.dumps(ladle.open(tmp_path))), joined()
    assert_same(dict(sorted(ds[:].items())), values)
    assert np.allclose(ds["t"][4:], KELVIN, equal_nan=True, atol=0.002)
    batches = list(ladle.Loader(ds, 3, shuffle=True))
    np.testing.assert_array_equal(column(batches, "t"), values["t"][column(batches)])
    stored = ladle.open(paths, fields=["t", "time"], format_options={"decode_cf": False})
    assert_same(stored[:], joined(decode_cf=False))
    assert main(["check", str(paths[0])]) == 0


@pytest.mark.parametrize("options", [{}, {"zlib": True}])
def test_packing_gives_xarrays_values_and_dtype(tmp_path, options):
    single, variables = np.float32, {}
    packings = {
        "none": {},
        "scale": {"scale_factor": single(0.1)},
        "offset": {"add_offset": single(3.3)},
        "singles": {"scale_factor": single(0.1), "add_offset": single(3.3)},
        "mixed": {"scale_factor": single(0.1), "add_offset": 3.3},
    }
    for dtype in ("i1", "u1", "i2", ">u2", "i4", "i8", "f4", "f8"):
        values = np.array([0, 1, 100, 7, -2]).astype(dtype)
        masks = {
            "none": {},
            "fill": {"_FillValue": values[4]},
            "several": {"_FillValue": values[0], "missing_value": values[2:4].astype(dtype[-2:])},
        }
        if dtype.startswith("i"):
            masks["unsigned"] = {"_Unsigned": "true"}
            masks["unsigned_fill"] = {"_Unsigned": "true", "_FillValue": values[4]}
        if dtype == "u1":
            masks["signed"] = {"_Unsigned": "false"}
        for packing, ours in packings.items():
            for mask, theirs in masks.items():
                variables[f"{dtype[-2:]}_{packing}_{mask}"] = values, ours | theirs
    path = write_raw(tmp_path / "a.nc", variables, **options)
    assert_same(ladle.open(path, fields=list(variables))[:], expected(path, variables))


def test_times_are_xarrays_in_any_units(tmp_path):
    whole, parts = np.array([0, 1, -5, 40_000], "i4"), np.array([0.25, 1.1, np.nan, 30_000.7])
    variables = {
        f"{number}{values.dtype}": (values, {"units": units})
        for number, units in enumerate(
            [
                "days since 1900-01-01",
                "hours since 1900-1-1 00:00:0.0",
                "seconds since 1970-01-01T00:00:00Z",
                "minutes since 2000-02-29 12:30:15.5 -06:00",
                "milliseconds since 2020-01-01 06:00 UTC",
                "Days since 1950-01-01 00:00:00 +0530",
            ]
        )
        for values in (whole, parts, parts.astype("f4"))
    }
    ncep = {"units": "hours since 1-1-1 00:00:0.0"}
    variables |= {
        "julian": (np.array([17_067_072, 17_067_078.5, 17_500_000, 17_600_000]), ncep),
        "proleptic": (whole + 17_067_072, ncep | {"calendar": "proleptic_gregorian"}),
        "far": (whole + 120_000, {"units": "days since 1700-01-01"}),
        "filled": (whole, {"units": "days since 2000-01-01", "_FillValue": whole[2]}),
        "packed": (whole, {"units": "days since 2000-01-01", "scale_factor": 0.5}),
        "duration": (whole, {"units": "hours"}),
    }
    path = write_raw(tmp_path / "a.nc", variables)
    assert_same(ladle.open(path, fields=list(variables))[:], expected(path, variables))


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"units": "days since 2000-01-01", "calendar": "360_day"}, "calendar, '360_day'"),
        ({"units": "months since 2000-01-01"}, "'months', is no fixed length"),
        ({"units": "days since 0001-01-01"}, "out of the range of datetime64"),
        ({"scale_factor": "2"}, "not a number"),
    ],
)
def test_what_cannot_be_decoded_is_never_served_as_stored(tmp_path, attributes, words):
    path = write_raw(tmp_path / "a.nc", {"x": (np.ones(3), {}), "y": (np.ones(3), attributes)})
    with pytest.warns(UserWarning, match=words):
        assert list(ladle.open(path).fields) == ["x"]
    with pytest.raises(ladle.DataError, match=rf"{words}.*'decode_cf': False"):
        ladle.open(path, fields=["y"])


@pytest.mark.parametrize("name", ["a.nc", "v2.zarr", "v3.zarr"])
def test_booleans_durations_and_missing_floats_come_back(tmp_path, name):
    values = {
        "flag": np.array([True, False, True]),
        "lead": np.array([3600, "NaT", 7200], "m8[s]"),
        "depth": np.array([1.5, np.nan, 3], "f4"),
        "count": np.array([0, 1, 2]),
    }
    dataset = xr.Dataset({key: ("row", one) for key, one in values.items()})
    path = write(tmp_path / name, dataset, depth={"_FillValue": -9999.9})
    assert_same(ladle.open(path, fields=list(values))[:], values)
    if name != "a.nc":
        assert_same(ladle.open(path / "depth")[:], {"data": values["depth"]})


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_characters_are_joined_and_bare_dimensions_are_no_fields(tmp_path, engine):
    values = {"code": np.array([b"a", b"bcd", b""]), "name": np.array(["é", "", "xy"], object)}
    dataset = xr.Dataset({key: ("row", one) for key, one in values.items()})
    dataset["x"] = ("row", "band"), np.ones((3, 2))
    dataset.to_netcdf(path := tmp_path / "a.h5", engine=engine, encoding={"name": {"dtype": "S1"}})
    assert_same(dict(sorted(ladle.open(path)[:].items())), values | {"x": np.ones((3, 2))})


@pytest.mark.parametrize("name", ["a.nc", "v2.zarr"])
def test_rows_follow_the_datas_first_dimension_though_lengths_agree(tmp_path, name):
    dataset = weather().isel(time=slice(3))
    dataset["lat_bnds"] = ("lat", "side"), np.ones((3, 2))
    dataset["lat"].attrs["bounds"] = "lat_bnds"
    dataset.coords["area"] = ("lat", "lon"), np.ones((3, 3))
    path = write(tmp_path / name, dataset)
    assert sorted(ladle.open(path).fields) == ["t", "time"]
    assert ladle.open(path, fields=["lat"])["lat"].tolist() == [10, 20, 30]
    dataset["land"] = ("lat", "lon"), np.ones((3, 3))
    with pytest.warns(UserWarning, match=r"'land', does not vary with 'time'"):
        assert "land" not in ladle.open(write(tmp_path / f"static-{name}", dataset)).fields
    dataset["swapped"] = dataset["t"].transpose("lon", "time", "lat")
    with pytest.raises(ladle.DataError, match=r"fields=\['t', 'time'\] for 3 rows along 'time'"):
        ladle.open(write(tmp_path / f"unclear-{name}", dataset))


def test_time_bounds_take_the_units_of_their_time(tmp_path):
    path = write_raw(
        tmp_path / "a.nc",
        {
            "time": (np.arange(3), {"units": "days since 2000-01-01", "bounds": "ends"}),
            "ends": (np.arange(1, 4), {}),
        },
    )
    assert_same(ladle.open(path, fields=["ends"])[:], expected(path, ["ends"]))


def test_each_packed_file_can_be_a_row(tmp_path):
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "zlib": True}
    paths = [write(tmp_path / f"{n}.nc", weather().isel(time=n), t=packing) for n in range(2)]
    ds, names = ladle.open(tmp_path, row_per_file=True), ["t", "time", "lat"]
    for row, path in enumerate(paths):
        assert_same({name: ds[row][name] for name in names}, expected(path, names))


def test_plain_hdf5_and_zarr_are_not_decoded(tmp_path):
    values, attributes = np.array([0, 1, 2], "i2"), {"scale_factor": 2.0, "_FillValue": 1}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=values).attrs.update(attributes)
    for version in (2, 3):
        path = tmp_path / f"{version}.zarr"
        zarr.create_array(path, data=values, attributes=attributes, zarr_format=version)
    for path in tmp_path.iterdir():
        assert_same(ladle.open(path)[:], {"data": values})


def levels():
    return weather().expand_dims(level=[500, 850], axis=1).assign_coords(lon=[0.0, 120, 240])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.sortby("lat", ascending=False), r"'lat' at \[30.0, 20.0, 10.0\]"),
        (lambda data: data.assign_coords(lon=[-120.0, 0, 120]), "'lon' at"),
        (lambda data: data.assign_coords(level=[200, 850]), "'level' at"),
        (lambda data: data.transpose(..., "lon", "lat"), "transpose"),
    ],
)
@pytest.mark.parametrize(
    ("kind", "encoding"),
    [("{}.nc", {}), ("{}.nc", {"zlib": True, "scale_factor": 0.5}), ("{}.zarr", {})],
)
def test_grids_that_do_not_line_up_are_refused(tmp_path, change, words, kind, encoding):
    first = write(tmp_path / kind.format("a"), levels(), t=encoding)
    other = write(tmp_path / kind.format("b"), change(levels()))
    with pytest.raises(ladle.DataError, match=words):
        ladle.open([first, other], fields=["t"])
    with pytest.raises(ladle.DataError, match=words):
        ladle.concat([ladle.open([first, first]), ladle.open(other)])


@pytest.mark.parametrize("stations", [[10_000_001, 10_000_002], [1.0, 2.0, np.inf]])
def test_large_coordinates_do_not_hide_another_order(tmp_path, stations):
    for name, order in {"a.nc": stations, "b.nc": [*stations[1::-1], *stations[2:]]}.items():
        write(tmp_path / name, weather().expand_dims(station=order, axis=1))
    with pytest.raises(ladle.DataError, match="'station' at"):
        ladle.open(tmp_path, fields=["t"])


def test_labels_stored_as_characters_are_compared_and_check_says_how(tmp_path, capsys):
    for name, bands in {"a.nc": ["red", "nir"], "b.nc": ["nir", "red"]}.items():
        write(tmp_path / name, weather().expand_dims(band=bands, axis=1), band={"dtype": "S1"})
    assert list(ladle.open(tmp_path / "a.nc").fields) == ["t", "time"]
    assert main(["check", str(tmp_path)]) == 1
    assert "b.nc has 'band' at [nir, red]" in capsys.readouterr().out


def test_other_places_units_and_times_are_warned_of(tmp_path):
    first, other = tmp_path / "a.nc", tmp_path / "b.nc"
    data = weather().assign_coords(lat=[0.1, 0.2, 0.3])
    data.t.attrs["units"] = "m s**-1"
    write(first, data)
    data.t.attrs["units"] = "m s-1"
    assert len(ladle.open([first, write(other, data, lat={"dtype": "f4"})])) == 8
    data.t.attrs["units"] = "knots"
    with pytest.warns(UserWarning, match="'knots'"):
        ladle.open([first, write(other, data)])
    with pytest.warns(UserWarning, match="one grid"):
        ladle.open([first, write(other, weather("2021-01-01"))])
    assert len(ladle.open([first, other], row_per_file=True)) == 2
    with pytest.warns(UserWarning, match=r"2020-01-01.*2021-01-01"):
        ladle.open({"t": first, "time": other})


@pytest.mark.parametrize(
    ("name", "calendar"), [("a.nc", "standard"), ("a.nc", "noleap"), ("a.zarr", "standard")]
)
def test_windows_end_at_gaps_in_time(tmp_path, name, calendar):
    steps = np.r_[0:8, 11:19, 18:24]  # three are missing, and one is repeated
    time = "time", 6 * steps, {"units": "hours since 2020-01-01", "calendar": calendar}
    path = write(tmp_path / name, xr.Dataset({"step": ("time", steps)}, {"time": time}))
    ds = pickle.loads(pickle.dumps(ladle.open([path, path], fields=["step"])))
    every = np.lib.stride_tricks.sliding_window_view(np.tile(steps, 2)[2:], 4)
    unbroken = every[(np.diff(every) == 1).all(axis=1)].tolist()
    ds.save(tmp_path / "saved")
    for one in (ds, ladle.open(tmp_path / "saved"), ladle.open({"step": ds})):
        for view in (one.select(slice(2, None)), one.select(np.arange(2, len(ds)))):
            assert view.windows(4, stride=1)["step"].tolist() == unbroken


def write_days(folder, spans, values):
    """A file for each span of days. `values` takes the file's number and its days."""
    paths = []
    for number, days in enumerate(np.arange(*span) for span in spans):
        data = {"t": (("time", "lat"), values(number, days)[:, None] * [1.0, 2.0])}
        times = np.datetime64("2020-01-01", "ns") + days * np.timedelta64(1, "D")
        paths.append(write(folder / f"{number}.nc", xr.Dataset(data, {"time": times})))
    return paths


@pytest.mark.parametrize("shared", [1, 5])
def test_files_that_repeat_some_times_are_not_split(tmp_path, shared):
    spans = [(40, 60), (0, 20), (20, 40 + shared)]
    paths = write_days(tmp_path, spans, lambda _, days: days)
    ds = pickle.loads(pickle.dumps(ladle.open(paths)))
    for view in (ds, ds.windows(4), ladle.concat([ds[["t"]], ladle.open(paths[1], fields="t")])):
        for by in ("row", "file"):
            with pytest.raises(ValueError, match=r"2\.nc and .*0\.nc both have .* 2020-02-10"):
                view.split([0.5, 0.5], by=by)
    ds.save(tmp_path / "saved")
    with pytest.raises(ValueError, match="some rows repeated"):
        ladle.open(tmp_path / "saved").split([0.5, 0.5])
    assert sum(map(len, ds.split([0.5, 0.5], key="time"))) == 60 + shared
    once = ladle.concat([ladle.open(path).select(slice(20)) for path in paths])
    assert list(map(len, once.split([0.5, 0.5]))) == [30, 30]


@pytest.mark.parametrize("values", [lambda n, days: n + days, lambda _, days: 0 * days])
def test_stations_whose_times_overlap_are_split(tmp_path, values):
    ds = ladle.open(write_days(tmp_path, [(0, 20), (10, 30)], values))
    assert list(map(len, ds.split([0.5, 0.5], by="file"))) == [20, 20]


def test_times_with_no_regular_step_and_months_have_no_gaps(tmp_path):
    for times in (np.arange(9) ** 2, np.arange(9).astype("M8[M]").astype("M8[ns]")):
        data = xr.Dataset({"x": ("time", np.arange(9))}, {"time": times})
        assert len(ladle.open(write(tmp_path / "a.nc", data)).windows(9)) == 1


def test_a_map_at_one_time_is_not_served_by_latitude(tmp_path):
    path = write(tmp_path / "a.nc", weather().isel(time=0))
    with pytest.raises(ladle.DataError, match=r"single time.*row_per_file=True"):
        ladle.open(path)
    assert ladle.open(path, row_per_file=True)["t"].tolist() == KELVIN[:1].tolist()


def test_a_shift_of_metres_far_from_the_origin_is_warned_of(tmp_path):
    def at(name, places):
        return write(tmp_path / name, weather().assign_coords(lat=places))

    places = 5e6 + np.array([0.1, 10.1, 20.1])
    first = at("a.nc", places)
    for same in (places + 1e-6, places.astype("f4"), places.astype("f4").astype("f8")):
        assert len(ladle.open([first, at("b.nc", same)])) == 8
    with pytest.warns(UserWarning, match="one grid"):
        ladle.open([first, at("b.nc", places + 3)])
