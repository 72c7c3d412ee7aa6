"""NetCDF and xarray: coordinates, times, and inputs that must share a grid."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import streampca
from streampca import InputError
from tests.helpers import assert_close, assert_exact, doubting, noting, sample, succeed

DATA = sample(12, 12, offset=280)


def field(values=DATA, units="days since 2000-01-01", calendar="noleap"):
    steps = len(values)
    time = xr.Variable(
        "time", np.arange(steps) * 30.5, {"units": units, "calendar": calendar, "bounds": "span"}
    )
    variables = {
        "tas": (("time", "lat", "lon"), values.reshape(steps, 3, 4)),
        "span": (("time", "ends"), np.zeros((steps, 2))),
    }
    area = (("lat", "lon"), np.ones((3, 4)))
    return xr.Dataset(
        variables, {"time": time, "lat": [-10.1, 0, 10.1], "lon": range(4), "area": area}
    )


WRITERS = {
    "NetCDF 3": lambda dataset, path, **options: dataset.to_netcdf(
        path, format="NETCDF3_64BIT", **options
    ),
    "NetCDF 4": xr.Dataset.to_netcdf,
    "Zarr": lambda dataset, path, **options: dataset.to_zarr(path, consolidated=False, **options),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_land_mask_a_stray_gap_and_a_fill_value(write):
    data, encoding = DATA.copy(), {"tas": {"_FillValue": 1e20}}
    data[:, [1, 6]] = np.nan
    write(field(data), "masked", encoding=encoding)
    summary = succeed("fit masked -k 3 -o model.h5")
    assert summary["layout"] == "rows are time (12); columns are lat x lon (3 x 4)"
    assert summary["columns_left_out"] == 2
    assert_exact(streampca.load("model.h5"), np.delete(DATA, [1, 6], axis=1))
    data[11, 9] = np.nan
    write(field(data), "stray", encoding=encoding)
    with pytest.raises(InputError, match=r"row 11, column 9 \[lat 2, lon 1\] .* missing"):
        streampca.fit("stray")


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize("calendar", ["noleap", "360_day", "standard"])
def test_times_are_decoded_file_by_file(calendar, suffix):
    field(DATA[:5], "days since 2000-01-01", calendar).to_netcdf("a.nc", format="NETCDF3_64BIT")
    field(DATA[5:], "hours since 2001-03-01 06:00", calendar).to_netcdf("b.nc")
    streampca.reduce(["a.nc", "b.nc"], f"scores.{suffix}", n_components=2)
    expected = np.concatenate([xr.load_dataset(name)["time"] for name in ("a.nc", "b.nc")])
    scores = xr.load_dataset(f"scores.{suffix}")["scores"]
    assert scores.dims == ("time", "component")
    np.testing.assert_array_equal(scores["time"], expected)


def flipped(grid):
    return grid.isel(lat=slice(None, None, -1))


@pytest.mark.filterwarnings("ignore:.* overlap")
@pytest.mark.parametrize(
    "change",
    [
        flipped,
        lambda each: flipped(each).rename(lat="y"),
        lambda each: (
            flipped(each)
            .rename(lat="latitude", lon="longitude")
            .drop_vars("span")
            .expand_dims("level", 1)
        ),
        lambda each: each.transpose("time", "lon", "lat", ...),
    ],
)
def test_a_grid_in_another_order_is_matched_but_does_not_merge(change):
    later = DATA[::-1] ** 2
    field().to_netcdf("a.nc")
    change(field(later)).to_netcdf("b.nc")
    both = np.concatenate([DATA, later])
    assert_exact(streampca.fit(["a.nc", "b.nc"], n_components=2), both)

    model, other = (streampca.fit(name, n_components=2) for name in ("a.nc", "b.nc"))
    streampca.transform(model, "b.nc", "scores.nc", dtype="float64")
    assert_close(xr.load_dataset("scores.nc")["scores"], model.transform(later), atol=1e-9)
    assert_close(model.transform(change(field(later))["tas"]), model.transform(later), atol=1e-9)
    with pytest.raises(InputError, match="same columns"):
        streampca.merge([model, other])


def test_another_grid_is_refused():
    moved = field(DATA + 1).assign_coords(lon=field().lon + 0.5)
    field().to_netcdf("a.nc")
    moved.to_netcdf("b.nc")
    model, other = (streampca.fit(name, n_components=2) for name in ("a.nc", "b.nc"))
    for attempt in (
        lambda: streampca.fit(["a.nc", "b.nc"]),
        lambda: streampca.transform(model, "b.nc", "scores.nc"),
        lambda: model.transform(moved["tas"]),
        lambda: streampca.merge([model, other]),
    ):
        with pytest.raises(InputError, match=r"another grid .*its lon has other values"):
            attempt()


@pytest.mark.filterwarnings("ignore:.* overlap")
def test_one_grid_in_two_precisions_and_two_units():
    field(DATA[:6]).assign(tas=lambda each: each.tas.assign_attrs(units="K")).to_netcdf("a.nc")
    later = field(DATA[6:]).assign(tas=lambda each: each.tas.assign_attrs(units="degC"))
    later.to_netcdf("b.nc", encoding={"lat": {"dtype": "f4"}})
    with doubting("differ in their units"):
        assert_exact(streampca.fit(["a.nc", "b.nc"], n_components=3), DATA)


def test_sample_axes_by_name_are_recorded_and_label_the_rows():
    field().to_netcdf("a.nc")
    field().transpose("lat", "time", "lon", ...).to_netcdf("b.nc")
    model = streampca.fit("a.nc", sample_axes="lat,lon", n_components=2)
    assert_exact(model, DATA.T)
    streampca.transform(model, "b.nc", "scores.nc")
    scores = xr.load_dataset("scores.nc")["scores"]
    assert_close(scores, model.transform(DATA.T), atol=1e-12)
    assert scores["lon"].values.tolist() == [0, 1, 2, 3] * 3


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_unsigned_packed_bytes(kind):
    stored = np.random.default_rng(0).integers(0, 255, (30, 3), "u1")
    stored[7, 1] = 255
    with netCDF4.Dataset("data.nc", "w", format=kind) as file:
        values = file.createVariable(
            "X", "i1", (file.createDimension("t", 30), file.createDimension("x", 3)), fill_value=-1
        )
        values.set_auto_maskandscale(False)
        values[:] = stored.view("i1")
        values.setncatts({"_Unsigned": "true", "scale_factor": 0.25})
    with noting("1 of 30 rows"):
        assert_exact(streampca.fit("data.nc", missing="drop"), np.delete(stored, 7, 0) / 4)


def test_a_truncated_netcdf_3_file_is_refused(tmp_path):
    field().to_netcdf("a.nc", format="NETCDF3_CLASSIC", unlimited_dims="time")
    (tmp_path / "a.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:-40])
    with pytest.raises(InputError, match=r"a\.nc is truncated"):
        streampca.fit("a.nc")


def test_latitudes_stored_for_every_time_are_compared():
    def written(path, sign):
        latitudes = np.broadcast_to(sign * np.arange(-1, 2)[:, None], (12, 3, 4))
        xr.DataArray(
            DATA.reshape(12, 3, 4), {"XLAT": (("t", "y", "x"), latitudes)}, ("t", "y", "x"), "T2"
        ).to_netcdf(path)
        return path

    with pytest.raises(InputError, match="its XLAT runs the other way"):
        streampca.fit([written("a.nc", 1), written("b.nc", -1)])


def test_a_stacked_grid_is_the_same_grid():
    model = streampca.fit(field()["tas"], n_components=2)
    assert_close(
        model.transform(field()["tas"].stack(cell=("lat", "lon"))),
        model.transform(DATA),
        rtol=1e-12,
    )


def test_a_text_coordinate_does_not_hide_the_one_that_identifies_columns():
    coordinates = {"station": [1, 2, 3, 4], "country": ("station", ["DE", "DE", "FR", "FR"])}
    stations = xr.DataArray(DATA[:, :4], coordinates, ("time", "station"))
    model = streampca.fit([stations, stations.isel(station=[1, 0, 3, 2])], n_components=2)
    assert_exact(model, np.tile(DATA[:, :4], (2, 1)))


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_the_default_fill_is_a_gap_even_with_filling_off(dtype):
    with netCDF4.Dataset("data.nc", "w") as file:
        axes = file.createDimension("t", 12), file.createDimension("x", 12)
        file.createVariable("X", dtype, axes, fill_value=False)[:] = np.ma.array(
            DATA, mask=np.arange(144) == 17
        )
    for data in ["data.nc", xr.load_dataarray("data.nc")][: 1 + (dtype == "f4")]:
        with pytest.raises(InputError, match=r"row 1, column 5 .* missing"):
            streampca.fit(data)


def test_variables_of_different_names_and_times_that_name_no_dates_are_pointed_out():
    field(DATA[:6], "moons since 2000-01-01", "standard").to_netcdf("a.nc")
    field(DATA[6:], "moons since 2001-01-01", "standard").rename(tas="pr").to_netcdf("b.nc")
    with doubting("/tas, /pr"):
        summary = succeed("reduce a.nc b.nc -k 2 -o scores.nc")
    (names,), (times,) = summary["notes"], summary["warnings"]
    assert ("/tas, /pr" in names, "name no dates" in times) == (True, True)


@pytest.mark.filterwarnings("ignore:The model leaves out")
def test_components_come_back_on_the_grid():
    data = DATA.copy()
    data[:, 6] = np.nan
    field(data).to_netcdf("a.nc")
    tas = xr.load_dataset("a.nc")["tas"]
    streampca.fit("a.nc", n_components=2, output="model.h5")
    model = streampca.load("model.h5")
    maps = model.to_xarray()
    xr.testing.assert_equal(maps.isnull().all("component"), tas.isnull().all("time"))
    scores = ((tas - tas.mean("time")) * maps).sum(["lat", "lon"])
    assert_close(scores, model.transform(data), atol=1e-12)

    field().to_netcdf("b.nc")
    in_time = streampca.fit("b.nc", sample_axes="lat,lon", n_components=2)
    np.testing.assert_array_equal(in_time.to_xarray()["time"], tas["time"])
