"""Winter EOFs of a detrended region match those of xarray and eofs."""

import numpy as np
import pytest
import xarray as xr
from eofs.multivariate.standard import MultivariateEof

import streampca
from tests.helpers import assert_close, assert_same_up_to_signs, sample, succeed


def field(seed):
    axes = {
        "time": xr.date_range("1980", periods=240, freq="MS", calendar="noleap", use_cftime=True),
        "lat": np.arange(85, 0, -15.0),
        "lon": np.arange(0, 360, 40.0),
    }
    months, pattern = np.arange(240)[:, None], np.random.default_rng(seed).random(54)
    values = (
        280 + sample(240, 54, seed=seed) + pattern * (months / 200 + np.cos(months * np.pi / 6))
    )
    values[:, 19] = np.nan  # land
    return xr.DataArray(values.reshape(240, 6, 9), axes)


@pytest.mark.parametrize("names", ["u", "u,v"])
def test_against_xarray_and_eofs(names):
    data = xr.Dataset({"u": field(0), "v": field(1)})
    for decade in (0, 1):
        data.isel(time=slice(120 * decade, 120 * decade + 120)).to_netcdf(f"uv-{decade}.nc")
    where = "--where lat=20..80 --where lon=-90..40 --where time.season=DJF"
    steps = "--center-by time.month --regress-out time --column-weights coslat"
    succeed(f"reduce uv-*.nc --variables {names} -k 3 {where} {steps} -o pcs.nc")

    inside = {"lat": data.lat[(data.lat >= 20) & (data.lat <= 80)], "lon": [0, 40, 280, 320]}
    winter = data[names.split(",")].sel(inside).sel(time=data.time.dt.season == "DJF")
    anomalies = winter.groupby("time.month") - winter.groupby("time.month").mean()
    days = (winter.time - winter.time[0]) / np.timedelta64(1, "D")
    days = days.groupby("time.month") - days.groupby("time.month").mean()
    slopes = (anomalies * days).sum("time") / (days**2).sum()
    fields = [each.values for each in (anomalies - slopes * days).values()]
    weights = np.sqrt(np.cos(np.radians(winter.lat.values)))[:, None]
    solver = MultivariateEof(fields, weights=[weights] * len(fields))

    model = streampca.load("pcs.model.h5")
    assert_close(model.explained_variance, solver.eigenvalues(3), rtol=1e-10)
    assert_same_up_to_signs(xr.load_dataset("pcs.nc")["scores"], solver.pcs(npcs=3), 1e-9)
    for name, theirs in zip(names.split(","), solver.eofs(neofs=3), strict=True):
        ours = model.to_xarray().sel(variable=name, **inside).values * weights
        unit = (
            np.nanstd(ours, axis=(1, 2))[:, None, None]
            / np.nanstd(theirs, axis=(1, 2))[:, None, None]
        )
        assert_same_up_to_signs((ours / unit).reshape(3, -1).T, theirs.reshape(3, -1).T, 1e-9)
