"""Missing values and gains that are not CF's, and the remedy for each doubt about an array."""

import re
from dataclasses import replace

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from anndata import AnnData

import streampca
from streampca import InputError, StreamPCAWarning
from tests.helpers import assert_close, assert_exact, noting, sample, succeed

WHOLE = np.rint(100 * sample(60, 4)).astype("i2") * 2 + 1  # odd, so never 0 or -9998
COUNTS = np.abs(WHOLE).astype("f8")
GAINS = np.float32([1, 0.5, 8, 2])


def with_row(marker):
    return np.vstack([WHOLE, [marker] * 4]).astype("i2")


def in_hdf5(values, name="a.h5", beside=(), **attributes):
    with h5py.File(name, "w") as file:
        file.create_dataset("data", data=values).attrs.update(attributes)
        file.update(dict(beside))
    return name


def in_zarr(values, **attributes):
    zarr.create_array("a.zarr", data=values, attributes=attributes)
    return "a.zarr"


def as_xarray(values, **attributes):
    return xr.DataArray(values, dims=("time", "cell"), attrs=attributes, name="v")


def refusal(name, data, **options):
    """Return the message of a fit's one doubt."""
    with pytest.raises(InputError, match=f'allow="{name}"') as caught:
        streampca.fit(data, **options)
    assert len(caught.value.doubts) == 1
    return str(caught.value)


@pytest.mark.parametrize(
    "door",
    [
        in_hdf5,
        in_zarr,
        as_xarray,
        lambda values, **said: as_xarray(values, **said).chunk(time=25),
        lambda values, **said: zarr.create_array({}, data=values, attributes=said),
    ],
)
@pytest.mark.parametrize(("key", "marker"), [("Data_Ignore_Value", -9998), ("nodata", 0)])
def test_other_names_for_a_missing_value(door, key, marker):
    data = door(with_row(marker), **{key: float(marker)})
    assert_exact(model := streampca.fit(data, missing="drop"), WHOLE)
    assert np.isnan(np.asarray(model.transform(data))[:, 0]).tolist() == [False] * 60 + [True]


def test_a_marker_among_packed_values_that_xarray_has_unpacked():
    as_xarray(with_row(-9998), scale_factor=0.5, NoData=-9998).to_netcdf("a.nc")
    for data in ("a.nc", xr.load_dataset("a.nc")):
        assert_exact(streampca.fit(data, missing="drop"), WHOLE * 0.5)


def part_written(fill, kind):
    layout = {"shape": (100, 4), "dtype": "f4", "chunks": (40, 4)}
    if kind == "zarr":
        zarr.create_array("a.zarr", fill_value=fill, **layout)[:60] = WHOLE
        return "a.zarr"
    with h5py.File("a.h5", "w") as file:
        layout["chunks"] = layout["chunks"] if kind == "chunked" else None
        file.create_dataset("X", fillvalue=fill, **layout)[:60] = WHOLE
    return "a.h5"


@pytest.mark.parametrize("kind", ["zarr", "chunked", "contiguous"])
@pytest.mark.parametrize("fill", [-9999, -999.9, 1e20])
def test_the_fill_value_of_a_part_written_array(fill, kind):
    assert_exact(streampca.fit(part_written(fill, kind), missing="drop"), WHOLE)


def series(values=WHOLE, gains=GAINS):
    beside = {} if gains is None else {"channel_conversion": gains}
    return in_hdf5(values, "a.nwb", beside, conversion=0.25, offset=-3.0, unit="volts")


def test_the_gains_of_nwb():
    volts = WHOLE * 0.25 * GAINS.astype("f8") - 3
    assert_exact(streampca.fit(series()), volts)
    assert_exact(streampca.fit("a.nwb", columns="1:3"), volts[:, 1:3])
    assert_exact(streampca.fit("a.nwb", sample_axes=1, n_components=2), volts.T)
    weighted = streampca.fit("a.nwb", column_weights="channel_conversion")
    assert_close(weighted.explained_variance, streampca.fit(volts).explained_variance, rtol=1e-12)
    assert_exact(streampca.fit(series(with_row(-2)), na_values=-2, missing="drop"), volts)
    assert_exact(streampca.fit(series(gains=None)), WHOLE * 0.25 - 3)


@pytest.mark.parametrize("axes", [(0,), (0, 1), (0, 2)])
def test_the_gains_of_waveforms(axes):
    volts = (waves := WHOLE.reshape(20, 4, 3)) * 0.25 * GAINS.astype("f8")[:, None] - 3
    rows = np.moveaxis(volts, axes, range(len(axes))).reshape(np.take(waves.shape, axes).prod(), -1)
    assert_exact(streampca.fit(series(waves), sample_axes=axes, n_components=3), rows)


@pytest.mark.filterwarnings("ignore:.*stored units")
@pytest.mark.parametrize(
    ("write", "stored"),
    [
        (series, WHOLE),
        (lambda: iter([as_xarray(with_row(-9998), nodata=-9998)]), with_row(-9998)),
        (lambda: in_hdf5(with_row(-9998), Data_Ignore_Value=-9998), with_row(-9998)),
        (lambda: part_written(-9999, "contiguous"), np.vstack([WHOLE, np.full((40, 4), -9999)])),
    ],
)
def test_a_released_model_takes_the_stored_values(write, stored):
    model = replace(streampca.fit(stored), version="0.1.0")
    assert_close(model.transform(write()), model.transform(stored), atol=1e-10)


@pytest.mark.parametrize(
    ("write", "marker"),
    [
        (lambda: in_hdf5(with_row(0), fill_value=0), "0"),
        (lambda: part_written(-2, "contiguous"), "-2"),
    ],
)
def test_a_marker_that_may_be_data(write, marker):
    path = write()
    assert f"na_values={marker}" in refusal("gap-markers", path).replace('"', "")
    assert_exact(streampca.fit(path, na_values=marker, missing="drop"), WHOLE)


def test_zarr_s_default_fill():
    said = {"zarr_format": 2, "attributes": {"_ARRAY_DIMENSIONS": ["x", "y"]}, "overwrite": True}
    zarr.create_array("a.zarr", data=with_row(0), **said)
    assert "fill_value=None" in refusal("gap-markers", "a.zarr", missing="drop")
    zarr.create_array("a.zarr", data=with_row(0), fill_value=None, **said)
    assert_exact(streampca.fit("a.zarr"), with_row(0))


@pytest.mark.parametrize("door", [in_hdf5, as_xarray])
@pytest.mark.parametrize(
    "said", [{"Valid_Max": 9000}, {"scale_factor": 0.5, "valid_range": [-4e3, 4e3]}]
)
def test_a_valid_range_that_is_not_applied(said, door):
    data = door(with_row(30_000), **said)
    assert "give those to na_values" in refusal("valid-range", data)
    model = streampca.fit(data, na_values=30_000, missing="drop")
    assert_exact(model, WHOLE * said.get("scale_factor", 1))


def test_a_factor_for_each_column():
    path = in_hdf5(WHOLE, beside={"factors": GAINS}, Slope=GAINS)
    assert "give column_weights an array" in refusal("gains", path)
    expected = streampca.fit(WHOLE * GAINS).explained_variance
    found = streampca.fit(path, column_weights="factors").explained_variance
    assert_close(found, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("said", "as_cf", "options", "right"),
    [
        ({"Slope": 0.5}, {"scale_factor": 0.5}, {"log1p": True}, np.log1p(COUNTS / 2)),
        ({"Offset": 5}, {"add_offset": 5}, {"center": False}, COUNTS + 5),
    ],
)
def test_a_scale_that_changes_more_than_the_units(said, as_cf, options, right):
    with pytest.warns(StreamPCAWarning, match="in the stored units"):
        streampca.fit(in_hdf5(COUNTS, **said))
    assert "scale_factor and add_offset" in refusal("scale", "a.h5", **options)
    model = streampca.fit(in_hdf5(COUNTS, **as_cf), **options)
    centred = right - right.mean(axis=0) * options.get("center", True)
    assert_close(model.explained_variance, np.linalg.svdvals(centred) ** 2 / 59, rtol=1e-10)


@pytest.mark.filterwarnings("ignore:.*stored units")
def test_another_scale_than_the_model_s_or_another_variable_s():
    model = streampca.reduce(in_hdf5(COUNTS, Slope=0.5), "s.nc", n_components=4)
    streampca.inverse(model, "s.nc", "back.nc")
    for alike in ("a.h5", "back.nc"):
        assert_close(model.transform(alike), model.transform(COUNTS), atol=1e-10)
    with pytest.raises(InputError, match=r"Slope = 0\.5 for the model, Slope = 2 for"):
        model.transform(in_hdf5(COUNTS / 4, "b.h5", Slope=2))
    both = xr.Dataset({"u": as_xarray(COUNTS, Slope=2), "v": as_xarray(COUNTS)})
    assert "Slope = 2 for u" in refusal("units", both)
    both["u"].attrs = {"scale_factor": 2}
    assert_exact(streampca.fit(both, n_components=3), np.hstack([2 * COUNTS, COUNTS]))


def test_a_mask_of_every_value():
    path = in_hdf5(with_row(0), beside={"mask": with_row(0) != 0})
    assert "as NaN in a file without it" in refusal("masks", path, dataset="data")
    path = in_hdf5(np.vstack([WHOLE, [np.nan] * 4]))
    assert_exact(streampca.fit(path, dataset="data", missing="drop"), WHOLE)


def test_a_coordinate_that_was_cut_off():
    def write(times):
        group = zarr.open_group("a.zarr", mode="w")
        group.create_array("v", data=COUNTS, dimension_names=["time", "cell"])
        group.create_array("time", data=np.arange(times), dimension_names=["time"])
        return "a.zarr"

    assert "write it again" in refusal("misfit-coordinate", write(50))
    streampca.reduce(write(60), "s.parquet", n_components=2)
    assert pd.read_parquet("s.parquet")["time"].tolist() == list(range(60))
    assert "has 3 values" in refusal("misfit-coordinate", series(gains=GAINS[:3]))


def test_one_moment():
    field = as_xarray(COUNTS).rename(time="y").assign_coords(time=np.datetime64("2000-01-01"))
    assert "give sample_axes time" in refusal("sample-axes", field).replace('="', " ")
    fields = [(field**n).assign_coords(time=np.datetime64(f"200{n}-01-01")) for n in range(3)]
    model = streampca.fit(fields, sample_axes="time", n_components=2)
    assert_exact(model, np.stack([COUNTS.ravel() ** n for n in range(3)]))


def test_a_variable_whose_file_cannot_be_opened_again():
    with netCDF4.Dataset("a.nc", "w", diskless=True, persist=True) as file:
        file.createDimension("time", 60), file.createDimension("cell", 4)
        (variable := file.createVariable("v", "f8", ("time", "cell")))[:] = COUNTS
        assert "Close the file and give its path" in refusal("attributes-unread", variable)
    assert_exact(streampca.fit("a.nc"), COUNTS)


def cells(**var):
    return AnnData(scipy.sparse.csr_matrix(COUNTS), var=pd.DataFrame(var, list("abcd")))


def test_genes_beside_antibodies():
    data = cells(feature_types=["Gene Expression"] * 3 + ["Antibody Capture"])
    (condition,) = re.findall(r"feature_types=[\w ]+", refusal("feature-types", data))
    assert_exact(streampca.fit(data, where=condition), COUNTS[:, :3])


def test_counts_that_are_logged_already():
    data = cells()
    data.layers["counts"], data.X, data.uns["log1p"] = data.X, data.X.log1p(), {"base": None}
    assert "layers/counts" in refusal("logged", data, log1p=True)
    assert_exact(streampca.fit(data, log1p=True, dataset="layers/counts"), np.log1p(COUNTS))


def test_genes_that_are_marked_as_highly_variable():
    (data := cells(highly_variable=[True, False, True, True])).write_h5ad("a.h5ad")
    with pytest.warns(StreamPCAWarning, match="marks 3 of its genes"):
        assert_exact(model := streampca.fit(data), COUNTS)
    model.transform(data)
    (warning,) = succeed("fit a.h5ad -o m.h5")["warnings"]
    (words,) = re.findall(r"--column-mask \w+", warning)
    assert succeed(f"fit a.h5ad {words} -o n.h5")["warnings"] == []
    assert_exact(streampca.load("n.h5"), COUNTS[:, [0, 2, 3]])
    data.uns["pca"] = {"variance": np.ones(2)}
    data.write_h5ad("finished.h5ad")
    for finished in (data, "finished.h5ad"):
        with noting("marks 3 of its genes"):
            streampca.fit(finished)
