"""CF times: their bounds, their rarer units and their other names, in files and in xarray."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.core.labels.times import CalendarClock
from tests.helpers import assert_close, assert_exact, doubting, noting, sample

MONTH = np.arange(48) % 12
DATA = sample(48, 5) + 3 * np.cos(MONTH)[:, None]
ANOMALIES = DATA - np.tile(DATA.reshape(4, 12, 5).mean(axis=0), (4, 1))
WINTER = np.isin(MONTH, (11, 0, 1))
STARTS = pd.date_range("2000-01-01", periods=49, freq="MS")
EDGES = np.asarray((STARTS - STARTS[0]).days, float)


def monthly(stamps=EDGES[1:], rows=slice(None), **attributes):
    """Monthly means from January 2000, with their bounds, before any decoding."""
    time = "time", stamps, {"units": "days since 2000-01-01", "bounds": "edges"}
    arrays = {
        "v": (("time", "cell"), DATA, attributes),
        "edges": (("time", "end"), np.c_[EDGES[:-1], EDGES[1:]]),
    }
    return xr.Dataset(arrays, {"time": time}).isel(time=rows)


def counted(values, **attributes):
    return xr.Dataset({"v": (("time", "cell"), DATA)}, {"time": ("time", values, attributes)})


def saved(data, name="a.nc", **options):
    data.to_netcdf(name, **options)
    return name


def as_zarr(data):
    data.to_zarr("a.zarr", zarr_format=2)
    return "a.zarr"


UNDECODED = {
    "netcdf4": saved,
    "netcdf3": lambda data: saved(data, engine="scipy"),
    "zarr": as_zarr,
    "undecoded": lambda data: data,
}
DOORS = UNDECODED | {
    "xarray": xr.decode_cf,
    "bounds as coordinates": lambda data: xr.decode_cf(data, decode_coords="all"),
    "cftime on dask": lambda data: xr.decode_cf(
        data, decode_times=xr.coders.CFDatetimeCoder(use_cftime=True), decode_coords="all"
    ).chunk(time=20),
}


@pytest.mark.parametrize("door", DOORS)
def test_conditions_and_parts_go_by_the_middle_of_the_bounds(door):
    data = DOORS[door](monthly())
    assert_exact(streampca.fit(data, where="time.season=DJF"), DATA[WINTER])
    assert_exact(streampca.fit(data, where="time=2001"), DATA[12:24])
    model = streampca.fit(data, center_by="time.month")
    expected = ANOMALIES @ model.components.T
    assert_close(np.asarray(model.transform(data)), expected, atol=1e-12)
    start_stamped = saved(monthly(EDGES[:-1]).drop_vars("edges"), "b.nc")
    with doubting("turn of a month"):
        assert_close(model.transform(start_stamped), expected, atol=1e-12)


@pytest.mark.parametrize("name", ["s.nc", "s.zarr", "s.parquet", "s.csv"])
@pytest.mark.parametrize("step", [{"center_by": "time.month"}, {"regress_out": "time.season"}])
def test_scores_keep_their_stamps_and_tell_inverse_their_months(name, step):
    early, late = monthly(EDGES[:-1] + 14, slice(24)), monthly(rows=slice(24, None))
    model = streampca.reduce([saved(early), saved(late, "b.nc")], name, n_components=5, **step)
    streampca.inverse(model, name, "back.nc")
    back = xr.load_dataset("back.nc")
    assert_close(back["data"].values, DATA, atol=1e-12)
    assert list(pd.to_datetime(back["time"].values[24:])) == list(STARTS[25:])


@pytest.mark.parametrize("door", ["xarray", "cftime on dask"])
def test_labelled_scores_tell_inverse_their_months(door):
    model = streampca.fit(data := DOORS[door](monthly()), center_by="time.month")
    back = model.inverse_transform(model.transform(data, labelled=True))
    assert_close(np.asarray(back), DATA, atol=1e-12)


def test_bounds_that_change_no_month_add_no_label():
    streampca.reduce(
        saved(monthly(EDGES[:-1])), "s.parquet", n_components=2, center_by="time.month"
    )
    assert [each for each in pd.read_parquet("s.parquet") if "time" in each] == ["time"]


def test_a_file_for_each_month_and_times_as_columns():
    files = [saved(monthly(rows=at), f"{at}.nc") for at in range(6)]
    for at, name in enumerate(files):  # each a map of 5 x 1, with a scalar time
        data = monthly(rows=at)
        saved(data.assign(v=data["v"].expand_dims(x=[0], axis=1), cell=range(5)), name)
    assert_exact(streampca.fit(files, where="time.month=1..4", n_components=2), DATA[:4])
    model = streampca.fit(saved(monthly()), sample_axes="cell", where="time=2001", n_components=2)
    assert list(model.column_index) == list(range(12, 24))


def test_stamps_hold_for_point_values_and_beyond_their_bounds():
    by_stamp = DATA[np.isin(MONTH, (10, 11, 0))]
    for data in (monthly(cell_methods="time: point"), monthly(EDGES[1:] + 5)):
        assert_exact(streampca.fit(saved(data), where="time.season=DJF"), by_stamp)


def test_a_released_model_goes_by_the_stamps():
    stamped = saved(counted(EDGES[1:], units="days since 2000-01-01"), "b.nc")
    model = replace(streampca.fit(stamped, center_by="time.month"), version="0.1.0")
    assert_close(model.transform(saved(monthly())), ANOMALIES @ model.components.T, atol=1e-12)
    raw = saved(counted(np.arange(48), units="months since 2000-01-01"), "c.nc")
    model = replace(streampca.fit(raw), version="0.1.0")
    assert len(model.transform(raw, where="time=0..9")) == 10


def test_an_array_without_its_bounds_is_a_doubt():
    data = xr.decode_cf(monthly())
    data["time"].attrs["bounds"] = "edges"
    with pytest.raises(streampca.InputError, match="Give the file or the Dataset that has them"):
        streampca.fit(data["v"], where="time.season=DJF")
    assert_exact(streampca.fit(data, where="time.season=DJF"), DATA[WINTER])
    assert_exact(streampca.fit(data["v"]), DATA)
    middles = xr.decode_cf(monthly(EDGES[:-1] + 14))["v"]
    assert_exact(streampca.fit(middles, where="time.season=DJF"), DATA[WINTER])


YYYYMM = np.asarray(100 * STARTS.year + STARTS.month)[:48]
RECKONINGS = {
    "months": (np.arange(48) + 1800, {"units": "months since 1850-01-01"}),
    "half months": (np.arange(48) + 480.5, {"units": "months since 1960-01-01", "calendar": "360"}),
    "month ends": (np.arange(48), {"units": "month since 2000-1-31", "calendar": "noleap"}),
    "years": (np.float32(2000 + np.arange(48) / 12), {"units": "years since 0000-01-01"}),
    "CDO's days": (100 * YYYYMM + 28.75, {"units": "day as %Y%m%d.%f"}),
    "CDO's months": (YYYYMM + 0.5, {"units": "month as %Y%m.%f"}),
    "360": (30 * np.arange(48), {"units": "days since 2000-01-01", "calendar": "360"}),
    "utc": (EDGES[:48], {"units": "days since 2000-01-01", "calendar": "UTC"}),
}


@pytest.mark.parametrize("door", ["netcdf4", "undecoded"])
@pytest.mark.parametrize("kind", RECKONINGS)
def test_rarer_units_and_calendars(kind, door):
    values, attributes = RECKONINGS[kind]
    data = UNDECODED[door](counted(values, **attributes))
    model = streampca.fit(data, where=["time=2001..2003", "time.season=DJF"], n_components=3)
    assert_exact(model, DATA[12:][WINTER[12:]])


@pytest.mark.parametrize(
    ("units", "number", "date"),
    [
        ("months since 2000-01-31 06:00", 1, "2000-02-29T06"),
        ("months since 2000-01-01", -1.5, "1999-11-16T00"),
        ("years since 1990-07-01", 2, "1992-07-01T00"),
        ("day as %Y%m%d.%f", 20011231.75, "2001-12-31T18"),
        ("year as %Y.%f", 2001, "2001-01-01T00"),
    ],
)
def test_the_date_that_a_number_names(units, number, date):
    decoded = CalendarClock.of(units, "standard").decode(np.array([number, np.nan]))
    assert decoded.astype("M8[h]").astype(str).tolist() == [date, "NaT"]


@pytest.mark.parametrize("door", ["netcdf4", "undecoded"])
@pytest.mark.parametrize(
    "attributes",
    [{"units": "years since 2000-01-01"}, {"units": "days since 2000-01-01", "calendar": "mars"}],
)
def test_a_condition_on_times_that_name_no_dates(attributes, door):
    data = UNDECODED[door](counted(numbers := EDGES[:48] / 365, **attributes))
    assert_exact(streampca.fit(data), DATA)
    with pytest.raises(streampca.InputError, match="units such as 'days since 2000-01-01'"):
        streampca.fit(data, where="time<2002")
    assert_exact(streampca.fit(data, where="time<2", allow="time-units"), DATA[numbers < 2])
    mended = UNDECODED[door](counted(EDGES[:48], units="days since 2000-01-01"))
    assert_exact(streampca.fit(mended, where="time<2002"), DATA[:24])


def test_a_zone_that_is_not_understood():
    path = saved(counted(np.arange(48), units="hours since 2000-01-01 00:00 CET"))
    with noting("end in 'CET'"):
        streampca.fit(path)
    with pytest.raises(streampca.InputError, match=r"an offset such as \+01:00"):
        streampca.fit(path, where="time=2000-01-01")
    path = saved(counted(np.arange(48), units="hours since 2000-01-01 00:00 +01:00"))
    assert_exact(streampca.fit(path, where="time=2000-01-01"), DATA[1:25])


@pytest.mark.parametrize("door", [saved, lambda data, name: xr.decode_cf(data)])
@pytest.mark.parametrize("name", ["time", "valid_time"])
def test_time_and_valid_time_are_one_label(name, door):
    data = counted(EDGES[:48], units="days since 2000-01-01")
    newer = data.isel(time=slice(24, None)).rename(time="valid_time")
    newer["valid_time"].attrs["standard_name"] = "time"
    both = door(data.isel(time=slice(24)), "a.nc"), door(newer, "b.nc")
    model = streampca.reduce(
        both, "s.nc", n_components=5, center_by=f"{name}.month", sample_axes=name
    )
    assert_exact(model, ANOMALIES)
    assert list(xr.load_dataset("s.nc").indexes["time"]) == list(STARTS[:48])
    assert_exact(streampca.fit(both, where=f"{name}=2001..2002"), DATA[12:36])


def test_the_time_of_a_forecast_s_start_is_another_label():
    data = counted(EDGES[:48], units="days since 2000-01-01")
    data["time"].attrs["standard_name"] = "forecast_reference_time"
    with pytest.raises(streampca.InputError, match="no label 'valid_time'"):
        streampca.fit(saved(data), where="valid_time=2001")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("first", "span"), [(-1800, "280.1..281.1"), (0, "-79.9..-78.9")])
def test_wrapped_longitudes_keep_their_ends(first, span, dtype):
    lon = (np.arange(first, first + 3600) / 10).astype(dtype)
    array = xr.DataArray(sample(3600, 6).T, {"lon": lon}, ("time", "lon"))
    model = streampca.fit(array, where=f"lon={span}", n_components=2)
    assert list(model.column_index) == list(range(2801 % 3600 + first, 2812 + first))
