"""What attributes and the arrays beside the data say of gaps, weights, times and logarithms."""

import re

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse
import xarray
import zarr

from tests.helpers import assert_close, assert_exact, invoke, succeed
from tests.io.test_layouts import DATA, MAP, as_it_is, field, fit, refusal, saved

LEAST = np.finfo("f4").min


def reopened(array, path="v.nc"):
    return xarray.open_dataset(saved(array, path))


def with_a_marked_row(marker, **attributes):
    values = DATA.astype("f4")
    values[0, 3] = marker
    with h5py.File("v.h5", "w") as file:
        file["v"] = values
        file["v"].attrs.update(attributes)
    return "v.h5"


@pytest.mark.parametrize(
    ("marker", "attributes", "options"),
    [
        (LEAST, {"nodata": -3.40282e38}, {}),
        (-LEAST, {"nodata": "3.402823e+38"}, {}),
        (LEAST, {"_FillValue": np.float32(-3.4e38)}, {}),
        (LEAST, {}, {"na_values": ["-3.40282e38"]}),
        (-9999, {"GDAL_NODATA": "-9999"}, {}),
        (-9999, {"missing": -9999}, {}),
        (-9999, {"fmissing_value": -9999.0}, {}),
    ],
)
def test_markers_in_other_spellings(marker, attributes, options):
    model = fit(with_a_marked_row(marker, **attributes), missing="drop", **options)
    assert_exact(model, DATA.astype("f4")[1:])


def test_a_rounded_marker_that_xarray_has_passed_over():
    array = field(DATA.astype("f4"))
    array[0, 0, 3], array.encoding["_FillValue"] = LEAST, np.float32(-3.40282e38)
    assert_exact(fit(reopened(array).v, missing="drop"), DATA.astype("f4")[1:])


def test_a_missing_that_may_be_a_count_is_a_doubt():
    path = with_a_marked_row(7, missing=7)
    assert "missing = 7" in refusal(path, "gap-markers")
    assert_exact(fit(path, na_values=[7], missing="drop"), DATA.astype("f4")[1:])


def test_areas_from_python_are_a_doubt_and_their_roots_are_not():
    cosines = np.cos(np.radians(MAP["lat"]))
    areas = xarray.DataArray(9 * cosines, {"lat": MAP["lat"]}, name="areacella")
    areas.attrs["units"] = "m2"
    weighted = DATA * np.repeat(3 * np.sqrt(cosines), 5)
    expected = np.linalg.eigvalsh(np.cov(weighted.T))[::-1][:2]
    for given in (areas, areas.rename(None)):
        assert ".rename('root')" in refusal(field(), "areas", column_weights=given)
    for roots in (np.sqrt(areas), np.sqrt(areas).rename("root")):
        found = fit(field(), column_weights=roots).explained_variance
        assert_close(found, expected, rtol=1e-12)
    bare = field().drop_vars("lat")
    assert fit(bare, column_weights=np.sqrt(areas).rename("root")).rows == len(DATA)


@pytest.mark.parametrize("chunk_rows", [48, 24, 4])
def test_a_lost_chunk_of_columns_is_a_doubt_among_zeros(chunk_rows):
    rain = np.maximum(np.random.default_rng(0).normal(size=(48, 20)), 0)
    store = zarr.create_array("rain.zarr", shape=rain.shape, chunks=(chunk_rows, 5), dtype="f8")
    store[:, :15] = rain[:, :15]
    refusal("rain.zarr", "missing-chunks")
    rain[:, 15:] = 0
    assert_exact(fit("rain.zarr", allow_missing_chunks=True), rain)


@pytest.mark.parametrize("dataset", ["raw/X", "layers/kept"])
@pytest.mark.parametrize("stored", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_matrix_beside_a_logged_x_goes_by_its_values(dataset, stored, in_file):
    counts = np.random.default_rng(0).poisson(3, (30, 8)).astype("f8")

    def cells(kept):
        data = anndata.AnnData(stored(np.log1p(counts)), uns={"log1p": {"base": 2.7}})
        data.raw, data.layers["kept"] = anndata.AnnData(stored(kept)), stored(kept)
        data.write_h5ad("cells.h5ad")
        return "cells.h5ad" if in_file else data

    refusal(cells(np.log1p(counts)), "logged", dataset=dataset, log1p=True)
    for kept in (counts, counts * 10.3):
        assert_exact(fit(cells(kept), dataset=dataset, log1p=True), np.log1p(kept))


@pytest.mark.parametrize("door", [saved, reopened, as_it_is])
@pytest.mark.parametrize("name", ["time_bnds", "time_bounds"])
def test_bounds_that_no_attribute_names(name, door):
    turns = np.arange("2000-01", "2002-02", dtype="M8[M]").astype("M8[ns]")
    data = field(time=turns[1:]).to_dataset()
    data[name] = ("time", "ends"), np.column_stack([turns[:-1], turns[1:]])
    assert_exact(fit(door(data), where=["time.season=DJF"]), DATA[[0, 1, 11, 12, 13, 23]])


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_unnamed_bounds_hold_on_dask_too(calendar):
    turns = xarray.date_range("2000", periods=25, freq="MS", calendar=calendar).values
    data = field(time=turns[1:]).to_dataset()
    data["time_bnds"] = ("time", "ends"), np.column_stack([turns[:-1], turns[1:]])
    model = fit(data, center_by="time.month")
    anomalies = DATA - np.tile(DATA.reshape(2, 12, 20).mean(axis=0), (2, 1))
    scores = np.asarray(model.transform(data.chunk(time=7)))
    assert_close(scores, anomalies @ model.components.T, atol=1e-10)


@pytest.mark.parametrize("flag", ["--columns", "--exclude"])
def test_a_list_of_places_that_look_like_wavelengths(flag):
    saved(xarray.DataArray(DATA, {"nm": 4.0 + np.arange(20)}, ("sample", "nm"), name="v"))
    result = invoke(f"fit v.nc -k 2 -o m.h5 {flag} 5,9,12")
    assert "it means 9, 13" in result.stderr
    condition = re.search(r"--where '(.*?)'", result.stderr)[1]
    kept = np.isin(np.arange(20), [1, 5, 8]) == (flag == "--columns")
    assert_exact(fit("v.nc", where=condition), DATA[:, kept])
    succeed(f"fit v.nc -k 2 -o m.h5 {flag} 0,1,9")


@pytest.mark.parametrize("door", [saved, reopened, as_it_is])
def test_a_valid_range_that_was_left_unset(door):
    assert_exact(fit(door(field().assign_attrs(valid_min=1e20, valid_max=-1e20))), DATA)


@pytest.mark.parametrize("door", [saved, reopened])
def test_a_range_of_floats_that_leaves_out_no_unpacked_value(door):
    packed = np.round(100 * DATA).astype("i2")

    def array(path, factor, offset, ends, **more):
        said = {"scale_factor": factor, "add_offset": offset, "valid_range": ends, **more}
        return door(field(packed).assign_attrs(said), path)

    assert_exact(fit(array("a.nc", 2**-10, 280.0, [150.0, 400.0])), packed / 2**10 + 280)
    narrow = array("b.nc", 2**-7, 280.0, [150.0, 400.0], actual_range=[200.0, 350.0])
    assert_exact(fit(narrow), packed / 2**7 + 280)
    refusal(array("c.nc", 1e-4, 0.0, [-2000.0, 10_000.0]), "valid-range")  # for the packed ones


def test_a_mask_of_fractions_is_none():
    shares = np.linspace(0, 1, 20).reshape(4, 5)
    for door in (saved, as_it_is):
        assert_exact(fit(door(field(mask=(("lat", "lon"), shares)))), DATA)
        refusal(door(field(mask=(("lat", "lon"), shares.round()))), "masks")


def test_salinity_in_either_case():
    halves = field(DATA[:12]).assign_attrs(units="psu"), field(DATA[12:]).assign_attrs(units="PSU")
    assert_exact(fit(list(halves)), DATA)
