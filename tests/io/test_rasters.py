"""Images and spectra: their axes, their bands and their projections."""

import re
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import streampca
from streampca import InputError
from tests.helpers import assert_close, assert_exact, invoke, sample, succeed

PIXELS = sample(42, 3)
BANDS = PIXELS.T.reshape(3, 6, 7)
PLACES = {"y": -30.0 * np.arange(6), "x": 30.0 * np.arange(7)}
CRS = {
    "grid_mapping_name": "lambert_conformal_conic",
    "standard_parallel": np.array([33.0, 45.0]),
    "false_easting": 5e5,
    "GeoTransform": "-15 30 0 15 0 -30",
}


def scene(first="band"):
    arrays = {"r": ((first, "y", "x"), BANDS, {"grid_mapping": "crs"}), "crs": ((), 0, CRS)}
    return xr.Dataset(arrays, PLACES)


def by_band():
    attributes = {"grid_mapping": "crs"}
    arrays = {f"B{at}": (("y", "x"), each, attributes) for at, each in enumerate(BANDS)}
    return xr.Dataset(arrays | {"crs": ((), 0, CRS)}, PLACES)


def saved(data, name="a.nc", **options):
    (data.to_zarr if name.endswith(".zarr") else data.to_netcdf)(name, **options)
    return name


def loaded(name):
    return xr.load_dataset(name, engine="zarr" if name.endswith(".zarr") else "netcdf4")


def remedy(data, **options):
    """Return the sample axes that the refusal of a fit names."""
    with pytest.raises(InputError, match='allow="sample-axes"') as caught:
        streampca.fit(data, **options)
    (axes,) = re.findall(r"give sample_axes\W+([\w,]+)", str(caught.value))
    return axes


def assert_projected(array, beside=None, attributes=CRS):
    found = (array if beside is None else beside)[array.attrs["grid_mapping"]].attrs
    assert {key: np.ravel(each).tolist() for key, each in found.items()} == {
        key: np.ravel(each).tolist() for key, each in attributes.items()
    }


@pytest.mark.parametrize("door", [saved, lambda data: data["r"]])
@pytest.mark.parametrize("order", [("band", "y", "x"), ("y", "x", "band")])
def test_an_image_with_bands_is_a_doubt(order, door):
    data = door(scene().transpose(*order))
    assert_exact(streampca.fit(data, sample_axes=remedy(data)), PIXELS)


def test_maps_and_series_of_scenes_are_no_doubt():
    assert streampca.fit(saved(scene("time"))).rows == 3
    series = xr.DataArray(PIXELS.reshape(7, 3, 3, 2), dims=("time", "band", "y", "x"))
    assert streampca.fit(series).rows == 7
    assert streampca.fit(scene()["r"][0]).rows == 6


@pytest.mark.parametrize(
    "door",
    [
        saved,
        lambda data: saved(data, engine="scipy"),
        lambda data: saved(data, encoding={"B1": {"zlib": True, "chunksizes": (4, 3)}}),
        lambda data: saved(data.chunk(y=4, x=3), "a.zarr", zarr_format=2),
        lambda data: data,
        lambda data: data.chunk(y=4),
    ],
)
@pytest.mark.parametrize("axes", ["y,x", "0,1"])
def test_a_variable_for_each_band(door, axes):
    data = door(by_band())
    named = {"variables": "B0,B1,B2"} if isinstance(data, str) else {}
    assert remedy(data, **named) == "y,x"
    model = streampca.fit(data, sample_axes=axes, **named)
    assert_exact(model, PIXELS)
    assert model.column_names == ("B0", "B1", "B2")
    expected = (PIXELS - PIXELS.mean(axis=0)) @ model.components.T
    assert_close(np.asarray(model.transform(data)), expected, atol=1e-12)
    some = streampca.fit(data, sample_axes="x,y", where=["variable!=B1", "y<-30"], **named)
    assert_exact(some, PIXELS[14:, ::2])


def test_one_array_needs_an_axis_for_its_columns():
    with pytest.raises(InputError, match="leave at least one for the columns"):
        streampca.fit(saved(by_band()), dataset="B0", sample_axes="y,x")


@pytest.mark.parametrize("name", ["s.nc", "s.zarr"])
@pytest.mark.parametrize("flat", ["f.nc", "f.parquet", "f.csv"])
def test_score_images_and_their_inverse_keep_the_projection(name, flat):
    succeed(f"reduce {saved(scene())} -k 3 --sample-axes y,x --unfold -o {name} --model m.h5")
    assert_projected(loaded(name)["scores"])
    succeed(f"transform m.h5 a.nc -o {flat}")
    for scores in (name, flat):
        succeed(f"inverse m.h5 {scores} --unfold -o back-{name} --overwrite")
        assert_projected(back := loaded(f"back-{name}")["data"])
        assert_close(back.values, BANDS.transpose(1, 2, 0), atol=1e-12)


def test_a_cut_image_loses_only_the_place_of_its_corner():
    succeed(f"reduce {saved(scene())} -k 2 --sample-axes y,x --where x>0 --unfold -o s.nc")
    assert_projected(loaded("s.nc")["scores"], None, {k: CRS[k] for k in list(CRS)[:3]})


@pytest.mark.parametrize("name", ["b.nc", "b.zarr"])
def test_maps_keep_the_projection(name):
    succeed(f"reduce {saved(scene('time'))} -k 2 -o s.nc --model m.h5")
    assert "grid_mapping" not in loaded("s.nc")["scores"].attrs
    succeed(f"export m.h5 -o {name}")
    assert_projected(loaded(name)["loadings"])
    succeed(f"inverse m.h5 s.nc -o back-{name}")
    assert_projected(loaded(f"back-{name}")["data"])
    assert_projected(streampca.load("m.h5").to_xarray())


@pytest.mark.parametrize("lazily", [lambda data: data, lambda data: data.chunk(y=4)])
def test_xarray_s_results_keep_the_projection(lazily):
    model = streampca.fit(data := lazily(by_band()), sample_axes="y,x")
    assert_projected(scores := model.transform(data, labelled=True).compute())
    assert_projected(model.inverse_transform(scores, labelled=True))
    model = streampca.fit(data := lazily(scene("time")), n_components=2)
    assert_projected(model.inverse_transform(model.transform(data, labelled=True), labelled=True))


def ome(version):
    """An image of two levels, whose pixels lie 0.1 µm apart from x = 2."""
    group = zarr.open_group("i.zarr", mode="w", zarr_format=3 if version == "0.5" else 2)
    group["0"], group["1"] = BANDS[None].copy(), BANDS[None, :, ::2, ::2].copy()
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    steps = [{"scale": [1, 1, 0.1, 0.1]}, {"translation": [0, 0, 0, 2]}]
    levels = [{"path": "0", "coordinateTransformations": steps}, {"path": "1"}]
    said = {
        "multiscales": [{"axes": axes, "datasets": levels}],
        "omero": {"channels": [{"label": each} for each in ("DAPI", "CD3", "CD8")]},
    }
    group.attrs.update({"ome": said} if version == "0.5" else said)
    return "i.zarr"


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr(version):
    assert remedy(ome(version)) == "t,y,x"
    model = streampca.reduce("i.zarr", "s.nc", n_components=3, sample_axes="t,y,x", unfold=True)
    assert_exact(model, PIXELS)
    assert model.column_names == ("DAPI", "CD3", "CD8")
    x = loaded("s.nc")["x"]
    assert (x.values.tolist(), x.units) == ([2, 2.1, 2.2, 2.3, 2.4, 2.5, 2.6], "micrometer")
    assert_exact(streampca.fit("i.zarr", sample_axes="t,y,x", where="y=0..0.3"), PIXELS[:28])
    assert streampca.fit("i.zarr", dataset="1", sample_axes="t,y,x").rows == 12


def hyperspy(offset=0.25):
    with h5py.File("a.hspy", "w") as file:
        signal = file.create_group("Experiments/map")
        signal["data"] = PIXELS.reshape(6, 7, 3)
        axes = [("y", 0, 2, "nm"), ("x", 10, 2, "nm"), ("Energy loss", offset, 0.5, "eV")]
        for at, each in enumerate(axes):
            said = dict(zip(("name", "offset", "scale", "units"), each, strict=True))
            signal.create_group(f"axis-{at}").attrs.update(said, navigate=at < 2)
    return "a.hspy"


def test_hyperspy():
    axes = remedy(hyperspy())
    model = streampca.reduce("a.hspy", "s.parquet", n_components=3, sample_axes=axes)
    assert_exact(model, PIXELS)
    assert pd.read_parquet("s.parquet")["x"].tolist() == list(range(10, 24, 2)) * 6
    energy = model.to_xarray()["Energy loss"]
    assert (energy.values.tolist(), energy.units) == ([0.25, 0.75, 1.25], "eV")
    assert_exact(streampca.fit("a.hspy", sample_axes=axes, where="column>0.5"), PIXELS[:, 1:])
    with pytest.raises(InputError, match="Energy loss = 100 to 101 eV are taken by place"):
        model.transform(hyperspy(offset=100))


def test_a_released_model_sees_no_scales():
    model = replace(streampca.fit(hyperspy(), sample_axes="0,1"), version="0.1.0")
    streampca.transform(model, hyperspy(offset=100), "s.parquet")
    assert list(pd.read_parquet("s.parquet")) == ["PC1", "PC2", "PC3"]


@pytest.mark.parametrize("door", [saved, lambda data: data["t2m"]])
@pytest.mark.parametrize("axis", ["expver", "source"])
def test_an_axis_along_which_each_time_has_one_slice(axis, door):
    values, maps = np.full((21, 2, 3, 2), np.nan), PIXELS.reshape(21, 3, 2).copy()
    maps[:, 0, 0] = np.nan  # land
    values[:18, 0], values[18:, 1] = maps[:18], maps[18:]
    data = door(xr.Dataset({"t2m": (("time", axis, "lat", "lon"), values)}))
    assert remedy(data, missing="mean") == f"time,{axis}"
    with pytest.raises(InputError, match=f"only one slice along {axis}.* missing=.drop"):
        streampca.fit(data)
    model = streampca.fit(data, sample_axes=f"time,{axis}", missing="drop")
    assert_exact(model, maps.reshape(21, 6)[:, 1:])


def test_only_the_latest_file_has_expver():
    maps, latest = PIXELS.reshape(21, 3, 2), np.full((4, 2, 3, 2), np.nan)
    latest[:2, 0], latest[2:, 1] = maps[17:19], maps[19:]
    files = [
        saved(xr.Dataset({"t2m": (("time", "lat", "lon"), maps[:17])})),
        saved(xr.Dataset({"t2m": (("time", "expver", "lat", "lon"), latest)}), "b.nc"),
    ]
    axes = remedy(files)
    model = streampca.reduce(files, "s.nc", n_components=6, sample_axes=axes, missing="drop")
    assert_exact(model, maps.reshape(21, 6))
    expected = (maps[:17].reshape(17, 6) - model.mean) @ model.components.T
    assert_close(model.transform(files[0]), expected, atol=1e-12)


def test_a_level_that_is_always_missing_is_no_doubt():
    values = np.stack([PIXELS, np.full_like(PIXELS, np.nan)], axis=1)
    assert_exact(streampca.fit(xr.DataArray(values, dims=("time", "level", "cell"))), PIXELS)


@pytest.mark.parametrize("groups", [["assays/RNA/counts"], ["observation/matrix", "sample/matrix"]])
def test_sparse_groups_without_a_shape(groups):
    with h5py.File("a.h5", "w") as file:
        for name in groups:
            file.create_group(name).update(data=[1.0, 2.0], indices=[0, 1], indptr=[0, 1, 2])
    assert re.search(
        r"\? x \? +sparse, in a layout that is not read", invoke("inspect a.h5").stdout
    )
    for dataset in (None, groups[-1]):
        with pytest.raises(InputError, match="a layout that streampca does not read"):
            streampca.fit("a.h5", dataset=dataset)
