"""Inputs are combined as people have them: by file, by variable, by day and on reordered grids."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca import InputError, StreamPCAWarning
from tests.helpers import assert_close, assert_exact, sample, succeed, write_hdf5


def field(seed=0, rows=40, start="2000", name="u"):
    axes = {
        "time": pd.date_range(start, periods=rows),
        "lat": [-30.0, 0, 45],
        "lon": [0.0, 90, 180, 270],
    }
    return xr.DataArray(sample(rows, 12, seed=seed).reshape(rows, 3, 4), axes, name=name)


def flat(*fields):
    return np.hstack([each.values.reshape(len(each), -1) for each in fields])


def test_files_are_labelled_by_their_paths_where_stems_clash():
    parts = [sample(30, 3, seed=n, offset=5 * n) for n in range(2)]
    for folder, part in zip("ab", parts, strict=True):
        Path(folder).mkdir()
        write_hdf5(f"{folder}/x.h5", part)
    model = streampca.reduce("*/x.h5", "s.parquet", n_components=2, center_by="file")
    assert_exact(model, np.concatenate([part - part.mean(axis=0) for part in parts]))
    assert pd.read_parquet("s.parquet")["file"].tolist() == ["a/x.h5"] * 30 + ["b/x.h5"] * 30


def test_an_inputs_own_label_called_file_wins():
    table = pd.DataFrame(sample(20, 2), columns=["a", "b"]).assign(file=["p", "q"] * 10)
    table.to_parquet("p.parquet")
    assert streampca.fit("p.parquet", where="file=q", columns="a,b").rows == 10


def test_only_the_columns_that_every_input_has():
    table = pd.DataFrame(sample(60, 4), columns=list("abcd"))
    parts = [table[:20], table[20:40][["d", "c", "a"]], table[40:][["a", "b", "c"]]]
    with pytest.warns(StreamPCAWarning, match="some input lacks them: 2 columns"):
        model = streampca.fit(parts, absent_columns="drop-columns")
    assert_exact(model, table[["a", "c"]])
    with pytest.raises(InputError, match="lacks 1 column"):
        model.transform(table[["a"]])


REORDERINGS = {
    "flipped": lambda z: z.isel(lat=slice(None, None, -1)),
    "from -180": lambda z: z.assign_coords(lon=(z.lon + 180) % 360 - 180).sortby("lon"),
    "transposed": lambda z: z.transpose("time", "lon", "lat"),
    "renamed and flipped": lambda z: z[:, ::-1].rename(lat="latitude", lon="longitude"),
}


@pytest.mark.parametrize("reorder", REORDERINGS.values(), ids=REORDERINGS)
def test_the_same_points_in_another_order_are_matched(reorder):
    first, second = field(), field(1, start="2001")
    first.to_netcdf("a.nc")
    reorder(second).to_netcdf("b.nc")
    model = streampca.fit(["a.nc", "b.nc"], where="lat>=0", n_components=3)
    assert_exact(model, flat(xr.concat([first, second], "time")[:, 1:]))
    assert_close(model.transform("b.nc"), model.transform(second), atol=1e-14)


def test_other_points_are_still_refused():
    with pytest.raises(InputError, match="on another grid"):
        streampca.fit([field(), field(1, start="2001").assign_coords(lat=[45, 0, -31])])


def test_a_file_a_day_is_a_row_a_day():
    whole = field(rows=9)
    for day in range(9):
        whole[day].to_netcdf(f"day-{day}.nc")
    succeed("reduce day-*.nc -k 2 --where time>2000-01-02 -o pcs.nc")
    model, pcs = streampca.load("pcs.model.h5"), xr.load_dataset("pcs.nc")
    assert_exact(model, flat(whole[2:]))
    np.testing.assert_array_equal(pcs["time"], whole["time"][2:])
    assert_close(model.transform("day-5.nc"), pcs["scores"][3:4], atol=1e-12)
    assert_close(model.transform(whole[2:]), pcs["scores"], atol=1e-12)


def test_variables_side_by_side():
    both = xr.Dataset({"u": field(), "v": field(1), "w": field(2)})
    both.to_netcdf("uv.nc", encoding={"v": {"chunksizes": (7, 3, 2), "zlib": True}})
    for data, options in (("uv.nc", {"variables": "u,v"}), (both[["u", "v"]], {})):
        model = streampca.fit(data, **options)
        assert_exact(model, flat(both.u, both.v))
        assert_close(model.transform("uv.nc"), model.transform(both), atol=1e-14)
    maps = model.to_xarray()
    assert maps.dims == ("component", "variable", "lat", "lon")
    assert_close(maps.sel(variable="v")[0].values.ravel(), model.components[0, 12:])

    succeed("reduce uv.nc --variables u,v -k 24 -o pcs.nc --report r.html")
    assert all(f"at variable {name}" in Path("r.html").read_text("utf-8") for name in "uv")
    succeed("inverse pcs.model.h5 pcs.nc -o back.nc")
    assert_close(xr.load_dataset("back.nc")["data"].sel(variable="v"), both.v, atol=1e-12)


def test_variables_on_different_grids():
    both = xr.Dataset({"u": field(), "p": field(1)[:, :2].rename(lat="y", lon="x")})
    model = streampca.fit(both, where="lat>=0")
    assert_exact(model, flat(both.u[:, 1:], both.p))


def test_variables_in_different_units_get_a_warning():
    both = xr.Dataset(
        {"u": field().assign_attrs(units="m/s"), "p": field(1).assign_attrs(units="Pa")}
    )
    with pytest.warns(StreamPCAWarning, match="differ in their units"):
        streampca.fit(both)
    streampca.fit(both, standardize=True)


def test_variables_must_share_their_rows():
    xr.Dataset({"u": field(), "v": field(rows=9).rename(time="step")}).to_netcdf("uv.nc")
    with pytest.raises(InputError, match="share their sample axes"):
        streampca.fit("uv.nc", variables="u,v")
