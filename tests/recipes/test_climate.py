"""From yearly files to EOF maps, against xarray's group-by and an SVD."""

import numpy as np
import pytest
import xarray as xr

import streampca
from streampca import InputError
from tests.helpers import SAMPLES, assert_close, invoke, sample, succeed

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")


def field(calendar="standard", frequency="MS", years=3):
    time = xr.date_range("1999", f"{1998 + years}-12-30", freq=frequency, calendar=calendar)
    latitudes = np.float32([-90, -45, 0, 20, 60, 90])
    values = sample(len(time), 24).reshape(-1, 6, 4)
    array = xr.DataArray(values, {"time": time, "lat": latitudes, "lon": [0, 90, 180, 270]})
    array += 280 + 20 * np.cos(array.time.dt.dayofyear / 58) * array.lat / 90
    array[:, 2, 1] = np.nan
    return array.rename("tas")


def yearly_files(array):
    for year, part in array.groupby("time.year"):
        part.to_netcdf(f"tas-{year}.nc")
    return "tas-*.nc"


def eofs(array, label, latitudes):
    """Variances, maps without their weights, and scores."""
    anomalies = (array.groupby(label) - array.groupby(label).mean()).transpose(*array.dims)
    cosines = np.cos(np.radians(latitudes.astype("f8"))).where(abs(latitudes) < 90, 0)
    weights = np.sqrt(cosines).broadcast_like(array[0]).transpose(*array.dims[1:]).values.ravel()
    values = anomalies.values.reshape(len(array), -1) * weights
    _, singular, right = np.linalg.svd(np.nan_to_num(values), full_matrices=False)
    right = right[:3] * np.sign(right[range(3), np.abs(right[:3]).argmax(axis=1)])[:, None]
    maps = right / np.where(np.isnan(values[0]) | (weights == 0), np.nan, weights)
    scores = np.nan_to_num(values) @ right.T
    return singular[:3] ** 2 / (len(array) - 1), maps.reshape(3, *array.shape[1:]), scores


def check_job(paths, array, label, latitudes):
    summary = succeed(f"reduce {paths} --center-by {label} --column-weights coslat -k 3 -o pcs.nc")
    variances, maps, scores = eofs(array, label, latitudes)
    assert_close(summary["explained_variance"], variances, rtol=1e-12)
    model = streampca.load("pcs.model.h5")
    found = model.to_xarray()
    assert_close(found, maps, atol=1e-10)
    np.testing.assert_array_equal(found[latitudes.name], latitudes)
    assert_close(xr.load_dataset("pcs.nc")["scores"], scores, atol=1e-9)
    assert_close(model.transform(array[5:9]), scores[5:9], atol=1e-9)


@pytest.mark.parametrize(
    ("calendar", "frequency", "label"),
    [
        ("standard", "MS", "time.month"),
        ("standard", "D", "time.dayofyear"),
        ("noleap", "D", "time.dayofyear"),
        ("360_day", "D", "time.dayofyear"),
        ("julian", "5D", "time.month"),
        ("all_leap", "5D", "time.season"),
        ("noleap", "126h", "time.hour"),
    ],
)
def test_yearly_files_to_maps(calendar, frequency, label):
    array = field(calendar, frequency)
    check_job(yearly_files(array), array, label, array.lat)


def test_latitudes_on_a_curved_grid():
    array = field().rename(lat="y", lon="x").drop_vars(["y", "x"])
    array["yc"] = ("x", "y"), 80 * np.sin(np.arange(24.0)).reshape(4, 6), {"units": "degrees_north"}
    check_job(yearly_files(array), array, "time.month", array.yc)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are absent")
def test_a_public_file():
    array = xr.load_dataset(path := SAMPLES / "nc4_xeofs_fill.nc")["Tair"]
    check_job(path, array, "time.month", array.yc)


@pytest.mark.parametrize(
    ("scores", "output"), [("s.nc", "r.nc"), ("s.zarr", "r.zarr"), ("s.csv", "r.h5")]
)
def test_inverse_gives_the_field_back(scores, output):
    array = field("360_day")
    array["area"] = ("lat", "lon"), np.arange(24.0).reshape(6, 4)
    paths = yearly_files(array)
    succeed(f"reduce {paths} --center-by time.month --column-weights coslat -k 23 -o {scores}")
    succeed(f"inverse s.model.h5 {scores} -o {output}")
    restored = xr.load_dataset(output, engine="zarr" if "zarr" in output else "h5netcdf")["data"]
    assert restored.dims[1:] == ("lat", "lon")
    np.testing.assert_array_equal(restored.area, array.area)
    assert_close(restored, array.where(abs(array.lat) < 90), atol=1e-9)
    if scores != "s.csv":
        np.testing.assert_array_equal(restored.time, array.time)


def test_inverse_gives_images_their_shape_and_knows_finished_ones():
    np.save("images.npy", images := sample(20, 12).reshape(20, 3, 4))
    succeed("reduce images.npy -k 12 -o s.npy")
    for suffix in ("npy", "zarr", "h5"):
        for skipped in (0, 1):
            summary = succeed(f"inverse s.model.h5 s.npy -o {{stem}}-back.{suffix}")
            assert summary["outputs_skipped"] == skipped
    assert_close(np.load("s-back.npy"), images, atol=1e-12)


@pytest.mark.filterwarnings("ignore:Degrees of freedom")  # by an old xarray, for the land
def test_weights_by_name_spread_over_the_grid():
    array = field()
    xr.Dataset(
        {"tas": array, "gw": array.lat * 0 + np.arange(6), "area": array[0] * 0 + 2}
    ).to_netcdf("d.nc")
    by_latitude = streampca.fit("d.nc", dataset="tas", column_weights="gw")
    np.testing.assert_array_equal(by_latitude.column_weights, np.delete(np.arange(24) // 4, 9))
    doubled = streampca.fit("d.nc", column_weights="area", allow="areas")
    assert_close(doubled.total_variance, 4 * float(array.var("time", ddof=1).sum()), rtol=1e-12)
    square = array[:, :4]
    flipped = streampca.fit(square, column_weights=(square.lat + 90 + 0 * square.lon).T)
    expected = np.repeat(square.lat.values + 90, 4)[flipped.column_index]
    np.testing.assert_array_equal(flipped.column_weights, expected)


def test_days_of_other_calendars_or_unseen_days_are_refused():
    model = streampca.fit(field("noleap", "D"), center_by="time.dayofyear", n_components=1)
    with pytest.raises(InputError, match="calendar 360_day"):
        model.transform(field("360_day", "D"))
    model = streampca.fit(field()[:6], center_by="time.season", n_components=1)
    with pytest.raises(InputError, match=r"row 8 .* 'SON'"):
        model.transform(field())
    result = invoke(f"fit {yearly_files(field())} --center-by time.moth -o m.h5")
    assert (result.exit_code, ".month" in result.stderr) == (2, True)
