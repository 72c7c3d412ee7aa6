"""The same data means the same by every door, and what xarray and netCDF4 make of it."""

import io
import shutil
from pathlib import Path

import dask.dataframe as dd
import fsspec
import h5py
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
import zarr

import streampca
from streampca import InputError
from tests.helpers import assert_close, assert_exact, doubting, sample

pytestmark = pytest.mark.filterwarnings("ignore:Left out for gaps")

STORED = np.rint(100 * sample(60, 6)).astype("i2").reshape(60, 2, 3)
STORED[3, 0, 1], STORED[9, 1, 2], STORED[20, 0, 0] = -32768, 2510, -2510
ROWS = np.delete(STORED, [3, 9, 20], axis=0).reshape(-1, 6) * 0.01 + 280
PACKING = {"scale_factor": 0.01, "add_offset": 280.0, "valid_range": np.int16([-999, 999])}


def field(values=STORED, hours=None, **attributes):
    hours = np.arange(len(values)) if hours is None else hours
    coordinates = {
        "time": ("time", hours, {"units": "hours since 2000-01-01"}),
        "lat": ("lat", [10.0, 60.0], {"units": "degrees_north"}),
        "lon": ("lon", [0.0, 5.0, 10.0]),
    }
    return xr.Dataset({"v": (("time", "lat", "lon"), values, attributes)}, coordinates)


def packed(units="K"):
    return field(units=units, _FillValue=np.int16(-32768), **PACKING)


def as_netcdf(data, engine="h5netcdf", name="a.nc"):
    Path(name).unlink(missing_ok=True)  # which may still be open
    data.to_netcdf(name, engine=engine)
    return name


def as_zarr(data, store="a.zarr", version=2):
    data["v"].attrs["valid_range"] = [-999, 999]
    data.to_zarr(store, zarr_format=version, consolidated=False, mode="w")
    return store


def in_a_zip(data):
    store = zarr.storage.ZipStore(shutil.make_archive("a", "zip", as_zarr(data)), mode="r")
    return zarr.open(store, mode="r")["v"]


def at_a_url(data):
    fsspec.filesystem("memory").pipe("/doors/a.nc", Path(as_netcdf(data)).read_bytes())
    return "memory://doors/a.nc"


def opened(data, **options):
    with xr.open_dataset(as_netcdf(data), engine="h5netcdf", **options) as dataset:
        return dataset["v"].load()


DOORS = {
    "NetCDF 3": lambda data: as_netcdf(data, "scipy"),
    "NetCDF 4": as_netcdf,
    "a URL": at_a_url,
    "Zarr 2": as_zarr,
    "Zarr 3": lambda data: as_zarr(data, version=3),
    "h5py in memory": lambda data: h5py.File(io.BytesIO(Path(as_netcdf(data)).read_bytes()))["v"],
    "netCDF4": lambda data: netCDF4.Dataset(as_netcdf(data, "scipy"))["v"],
    "zarr in a zip": in_a_zip,
    "zarr in memory": lambda data: zarr.open(as_zarr(data, zarr.storage.MemoryStore(), 3))["v"],
    "zarr at a URL": lambda data: zarr.open(as_zarr(data, "memory://doors/a.zarr"), mode="r")["v"],
    "xarray": opened,
    "xarray, not decoded": lambda data: opened(data, mask_and_scale=False),
    "xarray on Dask": lambda data: opened(data).chunk(time=25),
    "a stream": lambda data: iter([(whole := opened(data))[:25], whole[25:]]),
}


@pytest.mark.parametrize("door", DOORS)
def test_every_door_keeps_packing_gaps_units_axes_and_times(door):
    model = streampca.reduce(DOORS[door](packed()), "s.nc", n_components=6, missing="drop")
    assert_exact(model, ROWS)
    np.testing.assert_array_equal(model.to_xarray()["lat"], [10, 60])
    if door != "a stream":  # which has no row labels
        with xr.open_dataset("s.nc", engine="h5netcdf") as scores:
            assert scores["time"][25] == np.datetime64("2000-01-02T01")
    with doubting("K for the model, degC for"):
        streampca.load("s.model.h5").transform(DOORS[door](packed("degC")))


@pytest.mark.parametrize("door", DOORS)
def test_every_door_compares_na_values_with_the_stored_ones(door):
    marker = int(STORED[0, 0, 0])
    kept = ~np.isin(STORED, [marker, -32768, 2510, -2510]).any(axis=(1, 2))
    model = streampca.fit(DOORS[door](packed()), missing="drop", na_values=marker)
    assert_exact(model, STORED[kept].reshape(-1, 6) * 0.01 + 280)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i2", {"valid_min": np.int16(-120)}),
        ("i2", {"valid_max": np.int16(120), "missing_value": np.int16([3, 4])}),
        ("f4", {"valid_range": np.float32([-100, 100]), "scale_factor": 2.0}),
        ("i2", {"_Unsigned": "true", "valid_range": np.int16([0, -20])}),
    ],
)
def test_gaps_are_where_netcdf4_masks(dtype, attributes):
    as_netcdf(field(STORED.clip(-150, 150).astype(dtype), **attributes))
    with netCDF4.Dataset("a.nc") as file:
        values = file["v"][...].reshape(60, 6)
    assert 0 < np.ma.count_masked(values) < 100
    assert_exact(streampca.fit("a.nc", missing="drop"), np.ma.compress_rows(values))


def test_bytes_that_are_said_to_be_signed_are_as_xarray_reads_them():
    as_netcdf(field(STORED.astype("u1"), _Unsigned="false"))
    values = xr.load_dataset("a.nc", engine="h5netcdf")["v"].values
    assert values.min() < 0
    assert_exact(streampca.fit("a.nc"), values.reshape(60, 6))


def test_the_error_for_a_gap_says_what_marks_one():
    with pytest.raises(InputError, match="here -32768, under -999 or over 999, by its valid range"):
        streampca.fit(as_netcdf(packed()))


def test_a_valid_range_that_may_not_be_of_these_values_is_only_reported():
    values = STORED.clip(-999, 999)
    as_netcdf(field(values, scale_factor=0.01, add_offset=280.0, valid_range=[150.0, 400.0]))
    with doubting("valid range of /v in a.nc is not applied"):
        assert streampca.fit("a.nc").rows == 60
    array = opened(field(values + 1000.0, valid_min=0.0))
    with doubting("may have been changed"):
        assert streampca.fit((array - 1000).assign_attrs(array.attrs)).rows == 60


@pytest.mark.parametrize(
    "moment",
    [
        "2000-01-01 12",
        "2000-01-01T12Z",
        "2000-01-01  12:30",
        "2000-1-1 6:0:0 -6:00",
        "2000-01-01T12:00:00.5+01",
        "2000-01-01 00:00:00 UTC",
        "20000101",
        "2000-03",
    ],
)
def test_times_are_as_xarray_reads_them(moment):
    data = field(sample(60, 6).reshape(60, 2, 3))
    data["time"].attrs["units"] = f"hours since {moment}"
    streampca.reduce(as_netcdf(data), "s.nc", n_components=1)
    expected = pd.Timestamp(" ".join(moment.split()), tz="UTC").tz_localize(None)
    assert xr.load_dataset("s.nc", engine="h5netcdf")["time"][0] == expected


@pytest.mark.parametrize("written", [0, 40])
def test_times_that_were_never_written_are_absent_or_reported(written):
    with netCDF4.Dataset("short.nc", "w") as short, netCDF4.Dataset("full.nc", "w") as full:
        for file, length in ((short, None), (full, 60)):
            file.createDimension("time", length), file.createDimension("cell", 6)
            file.createVariable("v", "f8", ("time", "cell"))[:] = sample(60, 6)
            time = file.createVariable("time", "f8", ("time",))
            time.units, time[:written] = "days since 2000-01-01", np.arange(written)
    with doubting(f"time has {written} values where .* needs 60"):
        streampca.fit("short.nc")
    streampca.reduce("full.nc", "s.parquet", n_components=1)
    assert pd.read_parquet("s.parquet")["time"].count() == written


FRAME = pd.DataFrame(sample(40, 4), columns=list("abcd"))
REORDERED = FRAME[list("dcba")]
FRAMES = {
    "pandas": lambda: REORDERED,
    "Dask": lambda: dd.from_pandas(REORDERED, 3),
    "series": lambda: [row for _, row in REORDERED.iterrows()],
    "a stream of pandas frames": lambda: iter([FRAME[:10], REORDERED[10:]]),
    "a stream of Polars frames": lambda: map(pl.from_pandas, [REORDERED[:10], FRAME[10:]]),
}


@pytest.mark.parametrize("make", FRAMES.values(), ids=FRAMES)
def test_whatever_has_column_names_is_matched_by_them(make):
    model = streampca.fit(FRAME)
    assert_close(model.transform(make()), model.transform(FRAME), atol=1e-14)


@pytest.mark.parametrize("door", ["frame", "stream", "Parquet"])
def test_categories_and_periods_are_no_data(door):
    months = pd.period_range("2000-01", periods=40, freq="M")
    frame = FRAME.assign(site=pd.Categorical([101, 990] * 20), month=months)
    frame.to_parquet("a.parquet")
    model = streampca.fit({"frame": frame, "stream": iter([frame]), "Parquet": "a.parquet"}[door])
    told = " ".join(model.summary["notes"])
    assert ("'site'" in told, "'month'" in told) == (True, True)
    assert_exact(model, FRAME.to_numpy())


@pytest.mark.parametrize("packing", [{}, {"scale_factor": np.float32(0.01), "add_offset": 280.0}])
def test_the_default_fill_of_integers_is_a_gap_by_way_of_xarray_too(packing):
    stored = STORED.clip(-999, 999)
    stored[3, 0, 1] = -32767
    model = streampca.fit(opened(field(stored, **packing)), missing="drop")
    assert model.rows == streampca.fit("a.nc", missing="drop").rows == 59


def test_a_marker_of_another_type_is_a_gap_by_way_of_xarray_too():
    stored = STORED.astype("f4")
    stored[3, 0, 1] = -999.9
    with h5py.File(as_netcdf(field(stored)), "a") as file:
        del file["v"].attrs["_FillValue"]
        file["v"].attrs["missing_value"] = -999.9
    with xr.open_dataset("a.nc", engine="h5netcdf") as data:
        assert streampca.fit(data["v"], missing="drop").rows == 59


def test_a_netcdf_variable_in_memory_is_not_taken_for_the_file_of_its_name():
    as_netcdf(field())
    with netCDF4.Dataset("a.nc", "w", diskless=True) as data:
        data.createDimension("t", len(ROWS)), data.createDimension("x", 6)
        data.createVariable("v", "f8", ("t", "x"))[:] = ROWS
        with doubting("coordinates are not read"):
            assert_exact(streampca.fit(data["v"], workers=1), ROWS)


def test_names_that_are_numbers_are_matched_with_a_coordinate():
    frame = pd.DataFrame(sample(30, 3), columns=[400.1, 500, 600])
    turned = xr.DataArray(frame.values, {"nm": np.float32(frame.columns)}, ("row", "nm"))[:, ::-1]
    for one, other in ((frame, turned), (turned, frame)):
        model = streampca.fit(one)
        assert_close(model.transform(other), model.transform(one), atol=1e-13)
    with doubting("labelled 7, 8, 9 are taken by place for 600, 500"):
        model.transform(frame.set_axis([7, 8, 9], axis=1))
    assert_close(model.transform(pd.DataFrame(turned.values)), model.transform(turned), atol=1e-13)


def test_a_list_of_masked_rows_keeps_its_mask():
    rows = np.ma.masked_outside(STORED.reshape(60, 6), -999, 999)
    assert_exact(streampca.fit(list(rows), missing="drop"), np.ma.compress_rows(rows))
