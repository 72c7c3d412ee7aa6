"""What an input declares, or a user asks for, is applied or reported. Each remedy is followed."""

from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse
import xarray as xr
from anndata import AnnData

import streampca
from streampca import InputError, StreamPCAWarning
from streampca.sizes import SIZES
from tests.helpers import (
    assert_close,
    assert_exact,
    doubting,
    invoke,
    noting,
    sample,
    succeed,
    write_hdf5,
    write_npy,
    write_zarr,
)

pytestmark = pytest.mark.filterwarnings("ignore:Left out for gaps")

DATA = sample(50, 4)
WHOLE = np.rint(100 * DATA).astype("i2")


def with_attributes(values, **attributes):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("X", data=values).attrs.update(attributes)
    return "a.h5"


def daily(name, days, **attributes):
    time = "time", np.asarray(days), {"units": "days since 2000-01-01"}
    values = ("time", "cell"), sample(len(days), 4), attributes
    xr.Dataset({"v": values}, {"time": time}).to_netcdf(name, engine="scipy")
    return name


@pytest.mark.parametrize("key", ["Data_Ignore_Value", "data ignore value", "NoData", "fill_value"])
def test_another_name_for_a_marker(key):
    path = with_attributes(np.vstack([WHOLE, [-9999] * 4]), **{key: -9999.0})
    with pytest.raises(InputError, match=r"row 50, .* here -9999"):
        streampca.fit(path)
    assert_exact(streampca.fit(path, missing="drop"), WHOLE)
    assert_exact(streampca.fit(path, na_values=-9999, missing="drop"), WHOLE)


def test_other_names_for_a_scale():
    with pytest.warns(StreamPCAWarning, match="Scale_Factor = 10000, which is not applied"):
        streampca.fit(with_attributes(WHOLE, Scale_Factor=1e4))
    streampca.fit("a.h5", standardize=True)
    write_hdf5(
        with_attributes(WHOLE, conversion=1.0, offset=0.0), [1, 1, 8, 8], "channel_conversion"
    )
    assert_exact(streampca.fit("a.h5"), WHOLE * [1, 1, 8, 8])
    assert_exact(streampca.fit("a.h5", column_weights="channel_conversion"), WHOLE * [1, 1, 8, 8])


def test_navigation_axes():
    with h5py.File("a.hspy", "w") as file:
        file["map/data"] = DATA.reshape(5, 10, 4)
        for axis in range(3):
            file.create_group(f"map/axis-{axis}").attrs["navigate"] = axis < 2
    with doubting("give --sample-axes 0,1"):
        streampca.fit("a.hspy", n_components=2)
    assert_exact(streampca.fit("a.hspy", sample_axes="0,1"), DATA)


@pytest.mark.parametrize(("option", "axis"), [("row_mask", 0), ("column_mask", 1)])
def test_a_mask_beside_the_data(option, axis):
    mask = np.arange(DATA.shape[axis]) > 0
    write_hdf5(with_attributes(DATA), mask, "good_mask")
    with doubting(f"give --{option.replace('_', '-')} good_mask"):
        streampca.fit("a.h5")
    assert_exact(streampca.fit("a.h5", **{option: "good_mask"}), DATA.compress(mask, axis))


def as_parquet(values):
    pd.DataFrame(values).rename(columns=str).to_parquet("a.parquet")
    return "a.parquet"


@pytest.mark.parametrize("marker", [np.int8(-1), np.float32(-9.99)])
@pytest.mark.parametrize(
    "given",
    [
        np.asarray,
        pd.DataFrame,
        scipy.sparse.csr_array,
        as_parquet,
        lambda values: write_npy("a.npy", values),
        lambda values: write_zarr("a.zarr", values),
        lambda values: iter([values]),
    ],
)
def test_na_values_in_every_format(given, marker):
    values = np.random.default_rng(0).integers(0, 9, (30, 4)).astype(marker.dtype)
    values[[4, 7], 1] = marker
    model = streampca.fit(given(values), na_values=str(marker), missing="drop", exclude=[3])
    assert_exact(model, np.delete(values, [4, 7], 0)[:, :3])
    for _ in range(2):  # the second could take the direct path
        assert np.isnan(model.transform(values)).any(axis=1).sum() == 2


def test_the_zeros_of_a_sparse_matrix_cannot_be_gaps():
    with pytest.raises(InputError, match="zeros cannot be gaps"):
        streampca.fit(scipy.sparse.csr_array(WHOLE), na_values=0)


def test_a_dimension_scale_does_not_make_saturated_pixels_gaps():
    pixels = (64_000 + 900 * DATA).clip(0, 65_535).astype("u2")
    with h5py.File(with_attributes(pixels), "a") as file:
        file["t"] = np.arange(50.0)
        file["t"].make_scale("t")
        file["X"].dims[0].attach_scale(file["t"])
    assert pixels.max() == 65_535
    assert_exact(streampca.fit("a.h5"), pixels)


def test_zeros_that_zarr_s_fill_makes_gaps_are_named():
    values = np.vstack([WHOLE + 1000, [0, 1, 2, 3]])
    write_zarr("a.zarr", values, zarr_format=2, attributes={"_ARRAY_DIMENSIONS": ["x", "y"]})
    with doubting("Zarr's fill value of 0"), pytest.raises(InputError, match="fill value: here 0"):
        streampca.fit("a.zarr")


def test_models_in_different_units_are_merged_with_a_warning():
    models = [
        streampca.fit(daily(f"{units}.nc", range(9 + len(units)), units=units))
        for units in ("K", "degC")
    ]
    with doubting("differ in their units"):
        streampca.merge(models)


def test_files_that_overlap_in_time():
    paths = daily("a.nc", range(30)), daily("b.nc", range(30, 60)), daily("c.nc", range(58, 70))
    streampca.fit(paths[:2])
    with doubting("b.nc, /v in c.nc overlap: the time of 2 rows .* starting with 2000-02-28"):
        streampca.fit(paths)


@pytest.mark.parametrize("first", [900, 999])
def test_repeated_ids_are_found_from_a_sample_and_at_the_ends(first, monkeypatch):
    monkeypatch.setattr(SIZES, "most_label_hashes", 200)
    frames = [
        pd.DataFrame(sample(1000, 2)).assign(key=[f"k{n + start}" for n in range(1000)])
        for start in (0, first)
    ]
    with noting(r"the key of at least \d+ rows?, .* starting with k9"):
        streampca.fit(frames, id_column="key")


@pytest.mark.parametrize("said", [{"units": "km"}, {"standard_name": "projection_y_coordinate"}])
def test_an_axis_that_is_only_named_lat_is_no_latitude(said):
    array = xr.DataArray(DATA, {"lat": ("lat", [0, 10, 20, 30], said)}, ("time", "lat"))
    with pytest.raises(InputError, match="has no latitudes"):
        streampca.fit(array, column_weights="coslat")
    array = array.assign_coords(phi=("lat", [0, 60, 0, 60], {"units": "degrees_north"}))
    assert_close(
        streampca.fit(array, column_weights="coslat").column_weights ** 2, [1, 0.5] * 2, rtol=1e-15
    )


@pytest.mark.parametrize("name", ["s.zarr", "s.nc"])
def test_pc_counts_from_one_in_the_maps_and_the_scores(name):
    maps = streampca.reduce(DATA, name, n_components=3).to_xarray()
    scores = xr.load_dataset(name, engine="zarr" if name == "s.zarr" else "h5netcdf")["scores"]
    assert maps["pc"].values.tolist() == scores["pc"].values.tolist() == [1, 2, 3]
    assert (maps.sel(component=1)["pc"], scores.sel(component=1)["pc"]) == (1, 1)


def cells(values, names, ids=None):
    var = pd.DataFrame({"gene_ids": list(ids)} if ids else None, list(names))
    return AnnData(np.asarray(values), var=var)


def test_annotate_rotates_the_axes_with_the_scores():
    data, turn = cells(DATA, "abcd"), np.array([[0.6, 0.8], [-0.8, 0.6]])
    model = replace(streampca.fit(data, n_components=2), rotation=turn)
    streampca.annotate(data, model, model.transform(data))
    assert_close((DATA - DATA.mean(axis=0)) @ data.varm["PCs"], data.obsm["X_pca"], atol=1e-14)
    assert_close(data.uns["pca"]["variance"], data.obsm["X_pca"].var(axis=0, ddof=1), rtol=1e-12)


@pytest.mark.filterwarnings("ignore:The rows of")
def test_extra_genes_are_counted_where_rows_are_normalised():
    counts = np.abs(WHOLE) + 1.0
    cells(counts[:, :3], "abc").write_h5ad("a.h5ad")
    more = cells(counts, "abcd")
    more.obs_names += "-2"
    more.write_h5ad("b.h5ad")
    summary = succeed(
        "fit a.h5ad b.h5ad --normalize-total 100 --top-variable 2 --allow row-totals -o m.h5"
    )
    assert summary["columns_ignored"] == 1
    assert any("1 extra column" in each and "'d'" in each for each in summary["warnings"])


@pytest.mark.filterwarnings("ignore:Variable names are not unique", "ignore:.*extra column")
def test_repeated_gene_names_match_those_made_unique():
    cells(DATA, "abac", "wxyz").write_h5ad("a.h5ad")
    model = streampca.fit("a.h5ad", "model.h5")
    unique, back = np.array(["a", "b", "a-1", "c"]), [3, 2, 1, 0]
    for query in (cells(DATA, unique), cells(DATA[:, back], unique[back])):
        assert_close(model.transform(query), model.transform(DATA), atol=1e-14)
    streampca.fit("a.h5ad", "second.h5", columns="1:4")  # whose "a" is the query's "a-1"
    second, query = streampca.load("second.h5"), cells(DATA[:, back], unique[back], "zyxw")
    for given in (query, cells(DATA, unique)):
        assert_close(second.transform(given), second.transform(DATA), atol=1e-14)


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("a.parquet -d nonsense", "so --dataset does nothing. Choose a table's columns"),
        ("a.npy --delimiter ;", "so --delimiter does nothing"),
        ("a.npy --na-values n.d.", "so --na-values does nothing"),
        ("a.h5 -d Y -d X", "--dataset is given more than once"),
        ("a.parquet --id-column 0 --id-column 1", "--id-column is given more than once"),
        ("a.h5 --column-weights cell_area", "counts by the square of that"),
    ],
)
def test_an_option_that_may_not_do_what_was_meant(line, told):
    as_parquet(DATA), write_npy("a.npy", DATA)
    write_hdf5(with_attributes(DATA), [1, 2, 3, 4], "cell_area")
    result = invoke(f"fit {line} -o m.h5 --quiet")
    (said,) = result.stderr.splitlines()
    is_refused = "cell_area" in line or "nonsense" in line or "more than once" in told
    assert (told in said, result.exit_code) == (True, 2 if is_refused else 0)


def test_arrays_of_different_names_are_pointed_out():
    with doubting("different names .* /u, /v"):
        streampca.fit([xr.DataArray(DATA, name=name) for name in "uv"])


def test_a_range_that_looks_like_wavelengths():
    frame = pd.DataFrame(sample(20, 600), columns=range(350, 950))
    with doubting("--columns 400:500 goes by the places .* means those from 750 to 849"):
        streampca.fit(frame, n_components=2, columns="400:500")
    assert streampca.fit(frame, n_components=2, columns="50:151").column_names[-1] == "500"


def test_a_column_that_only_counts_up():
    months = [100 * (1926 + month // 12) + month % 12 + 1 for month in range(50)]
    frame = pd.DataFrame(DATA).assign(yyyymm=months)
    with doubting("'yyyymm' only counts up.*--id-column"):
        streampca.fit(frame)
    assert_exact(streampca.fit(frame, id_column="yyyymm"), DATA)
    streampca.fit(frame.sample(frac=1, random_state=0).reset_index(drop=True))


def test_an_index_is_no_data_once_pandas_metadata_is_gone():
    table = pa.Table.from_pandas(pd.DataFrame(DATA, np.arange(50) ** 2, list("abcd")))
    pyarrow.parquet.write_table(table.replace_schema_metadata(), "a.parquet")
    assert_exact(streampca.fit("a.parquet"), DATA)


def test_read_as_describes_every_input():
    daily("a.nc", range(30)), daily("b.nc", range(30, 70)), write_npy("c.npy", DATA)
    alike = succeed("fit a.nc b.nc -o m.h5")["layout"]
    assert alike == "in all 2 inputs, rows are time; columns are cell (4)"
    assert "In c.npy, rows are axis 0; " in succeed("fit a.nc b.nc c.npy -o n.h5")["layout"]


def test_a_scale_is_reported_where_standardising_does_not_cancel_it():
    path = with_attributes(np.abs(WHOLE), Slope=[1, 10, 100, 1000])
    for data, options in (([path, DATA], {}), (path, {"log1p": True})):
        with doubting("Slope = 1,10,100,1000, which is not applied.*--column-weights"):
            streampca.fit(data, standardize=True, **options)


def test_the_markers_of_a_table_in_hdf5():
    rows = np.vstack([WHOLE, [-9999, 0, -9998, 0]]).astype("i2")
    path = with_attributes(rows.view("i2,i2,i2,i2").ravel(), missing_value=[-9999, -9998])
    assert_exact(streampca.fit(path, missing="drop"), WHOLE)
    assert_exact(streampca.fit(path, na_values="-9999,-9998", missing="drop"), WHOLE)


def test_a_column_that_only_counts_down():
    with doubting("'age' only counts down"):
        streampca.fit(pd.DataFrame(DATA).assign(age=range(50, 0, -1)))


def test_a_warning_names_the_callers_line():
    with pytest.warns(StreamPCAWarning, match="does nothing") as caught:
        streampca.fit(DATA, delimiter=";")
    assert caught[0].filename == __file__
