"""Inputs are combined as people have them: by file, by variable, by day and on reordered grids."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca import InputError, StreamPCAWarning
from tests.helpers import assert_close, assert_exact, doubting, noting, sample, succeed, write_hdf5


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
    with noting("some input lacks them: 2 columns"):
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
    assert all(f"%) of {name}" in Path("r.html").read_text("utf-8") for name in "uv")
    succeed("inverse pcs.model.h5 pcs.nc -o back.nc")
    assert_close(xr.load_dataset("back.nc")["data"].sel(variable="v"), both.v, atol=1e-12)


def test_variables_on_different_grids():
    both = xr.Dataset({"u": field(), "p": field(1)[:, :2].rename(lat="y", lon="x")})
    with pytest.warns(StreamPCAWarning, match="lat is no label of p"):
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


def alike_named_files():
    parts = [sample(30, 3, seed=n, offset=5 * n) for n in range(2)]
    for folder in "ab":
        Path(folder).mkdir()
    return parts, [
        write_hdf5(f"{folder}/x.h5", part) for folder, part in zip("ab", parts, strict=True)
    ]


@pytest.mark.parametrize("option", ["center_by", "regress_out"])
def test_an_input_keeps_its_group_when_it_is_scored_alone(option):
    parts, paths = alike_named_files()
    model = streampca.fit(paths, **{option: "file"})
    expected = (parts[1] - parts[1].mean(axis=0)) @ model.components.T
    assert_close(model.transform(paths[1]), expected, atol=1e-12)
    model = streampca.fit(parts, **{option: "file"})
    assert_close(model.transform(parts)[30:], expected, atol=1e-12)
    with pytest.raises(InputError, match="'0 of 1'"):
        model.transform(parts[1])


def test_different_files_of_one_name_are_not_merged_into_one_group():
    models = [streampca.fit(path, regress_out="file") for path in alike_named_files()[1]]
    with pytest.raises(InputError, match="would become one group"):
        streampca.merge(models)


def test_a_condition_on_a_position_holds_for_variables_that_name_it_otherwise():
    u, v = field(), field(1).rename(lat="latitude", lon="longitude")
    data = xr.Dataset({"u": u, "v": v})
    assert_exact(streampca.fit(data, where="lat>10"), flat(u[:, 2:], v[:, 2:]))


def test_a_model_of_the_common_columns_scores_its_shortest_input():
    table = pd.DataFrame(np.abs(sample(40, 4)), columns=list("abcd"))
    parts = [table[:20], table[20:][["a", "b", "c"]]]
    model = streampca.fit(
        parts, absent_columns="drop-columns", normalize_total=1, allow="row-totals"
    )
    shares = parts[1].div(parts[1].sum(axis=1), axis=0).to_numpy()
    assert_close(model.transform(parts[1]), (shares - model.mean) @ model.components.T, atol=1e-13)


@pytest.mark.filterwarnings("ignore:.*extra column")
def test_rows_that_are_measured_over_other_columns_are_reported():
    table = pd.DataFrame(np.abs(sample(40, 4)), columns=list("abcd"))
    options = {"columns": "a,b", "regress_out": "row_total,row_share(a,c)"}
    model = streampca.fit(table, **options)
    with doubting("goes by its 3 columns, and for the model it went by 4"):
        model.transform(table[["a", "b", "c"]])
    with doubting("measured over different numbers of columns"):
        streampca.merge([model, streampca.fit(table[:20][["a", "b", "c"]], **options)])


def test_models_of_reordered_grids_are_compared_cell_by_cell():
    one, other = (streampca.fit(each, n_components=2) for each in (field(), field()[:, ::-1]))
    assert max(streampca.compare(one, other)["principal_angles"]) < 1e-4


def test_a_carried_column_stays_out_of_the_rows_in_transform():
    table = pd.DataFrame(sample(30, 6), columns=[*"abcde", "protein"])
    model = streampca.reduce(table, "s.parquet", n_components=2, normalize="snv", carry="protein")
    assert_close(model.transform(table), pd.read_parquet("s.parquet")[["PC1", "PC2"]], atol=1e-13)


@pytest.mark.parametrize("options", [{"where": "step>30"}, {"regress_out": "step"}])
def test_durations_are_refused_until_they_have_a_unit(options):
    data = field().assign_coords(step=("time", pd.to_timedelta(np.arange(40), "D")))
    table = data[:, 0].to_pandas().rename(columns=str).assign(step=data.step.values)
    table.to_parquet("table.parquet")
    for each in (data, table, "table.parquet"):
        with pytest.raises(InputError, match="step holds durations"):
            streampca.fit(each, **options)


@pytest.mark.parametrize("verb", [streampca.fit, streampca.reduce])
def test_an_output_in_the_way_is_refused_before_many_inputs_are_opened(verb):
    for day in range(30):
        Path(f"day-{day}.h5").write_text("damaged")
    Path("out.h5").write_text("mine")
    with pytest.raises(InputError, match=r"out\.h5 already exists"):
        verb("day-*.h5", "out.h5", n_components=2)
