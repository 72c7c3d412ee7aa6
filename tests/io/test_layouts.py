"""Arrays whose axes, coordinates or levels leave open what the rows and the columns are."""

import re
from dataclasses import replace

import h5py
import numpy as np
import pytest
import xarray

import streampca
from streampca import InputError
from streampca.bind.spec import Spec
from tests.helpers import assert_close, assert_exact, sample, succeed

DATA = sample(24, 20)
MAP = {"lat": [-30.0, 0, 30, 60], "lon": 72.0 * np.arange(5)}


def fit(data, **options):
    return streampca.fit(data, n_components=2, quiet=True, **options)


def refusal(data, name, **options):
    """Return the message of the one doubt, which must have this name."""
    with pytest.raises(InputError) as caught:
        fit(data, **options)
    assert [each["name"] for each in caught.value.doubts] == [name]
    return str(caught.value)


def field(values=DATA, **coordinates):
    cube = values.reshape(-1, 4, 5)
    return xarray.DataArray(cube, MAP | coordinates, ("time", "lat", "lon"), name="v")


def saved(array, path="v.nc"):
    array.to_netcdf(path)
    return path


def as_it_is(array, path=None):
    return array


def write_spectra(path, values, offset=1.0, units="keV"):
    with h5py.File(path, "w") as file:
        file["Experiments/e/data"] = values
        group = file["Experiments/e"]
        group.create_group("axis-0").attrs.update(name="x", navigate=True, scale=1.0)
        energy = {"name": "Energy", "scale": 0.1, "offset": offset, "units": units}
        group.create_group("axis-1").attrs.update(energy)
    return path


@pytest.mark.parametrize(
    ("other", "said"),
    [({"offset": 1.003}, "1.003 to 2.903 keV"), ({"offset": 9}, "9 to"), ({"units": "eV"}, "9 eV")],
)
def test_spectra_on_another_axis_are_a_doubt(other, said):
    paths = [write_spectra("a.hspy", DATA[:12]), write_spectra("b.hspy", DATA[12:], **other)]
    assert said in refusal(paths, "coordinates")
    assert_exact(fit(paths, allow=["coordinates"]), DATA)
    fit(paths[0]).save("m.h5")
    with pytest.raises(InputError, match=said):
        streampca.load("m.h5").transform(xarray.DataArray(DATA, {"Energy": axis(**other)}, AXES))


AXES = ("x", "Energy")


def axis(offset=1.0, units="keV"):
    return "Energy", offset + 0.1 * np.arange(20), {"units": units}


def test_two_spellings_of_a_coordinate_s_unit_are_one():
    paths = [
        write_spectra("a.hspy", DATA[:12], units="µm"),
        write_spectra("b.hspy", DATA[12:], units="microns"),
    ]
    assert_exact(fit(paths), DATA)


@pytest.mark.parametrize("door", [saved, as_it_is])
def test_fields_at_different_levels_are_a_doubt(door):
    def halves(name, first, second):
        one, other = field(DATA[:12], **{name: first}), field(DATA[12:], **{name: second})
        return [door(one, "a.nc"), door(other, "b.nc")]

    assert "level 500" in refusal(halves("plev", 850.0, 500.0), "coordinates")
    assert_exact(fit(halves("plev", 850.0, 500.0), allow=["coordinates"]), DATA)
    assert_exact(fit(halves("plev", 850.0, 850)), DATA)
    assert_exact(fit(halves("realization", 1, 2)), DATA)
    with pytest.raises(InputError, match="level 500"):
        fit(door(field(plev=850))).transform(field(plev=500))


def test_a_model_of_0_1_restores_scores_whose_times_it_took_as_numbers(monkeypatch):
    months = np.arange(24.0)
    path = saved(field(time=("time", months, {"units": "months since 2000-01-01"})))
    with monkeypatch.context() as patch:
        patch.setattr(Spec, "revision", 1)
        model = streampca.fit(path, n_components=20, regress_out=["time"], quiet=True)
    replace(model, version="0.1.0").save("old.h5")
    succeed(f"transform old.h5 {path} -o scores.nc")
    succeed("inverse old.h5 scores.nc -o restored.nc")
    restored = xarray.load_dataset("restored.nc", decode_times=False)["data"]
    assert_close(restored.values.reshape(24, 20), DATA, atol=1e-4)


def advised(data, **options):
    """Return the axes that a refusal gives for `--sample-axes`."""
    with pytest.raises(InputError) as caught:
        fit(data, **options)
    return re.findall(r"\w+", re.search(r"sample.axes[ =]([^.]+)\.", str(caught.value))[1])


@pytest.mark.parametrize("door", [saved, as_it_is])
@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("time", None),
        ("time", (np.arange(1950, 1974), {})),
        ("year", (np.arange(1950, 1974), {})),
        ("step", (np.arange(24) / 10, {"units": "years since 2000-01-01"})),
        ("step", (np.arange(24.0), {"axis": "T"})),
    ],
)
def test_time_last_is_a_doubt_without_dates_too(name, times, door):
    array = field().rename(time=name).transpose("lat", "lon", name)
    data = door(array.assign_coords({name: (name, *times)} if times else {}))
    assert_exact(fit(data, sample_axes=advised(data)), DATA)


@pytest.mark.parametrize(
    "names",
    [
        "energy y x",
        "wavenumber y x",
        "band row col",
        "band line sample",
        "channel height width",
        "y x energy",
        "rows columns depth",
    ],
)
def test_an_image_s_bands_are_a_doubt_by_their_other_names(names):
    names = names.split()
    is_last = names[0] in ("y", "rows")
    values = DATA.reshape(4, 6, 20) if is_last else DATA.T.reshape(20, 4, 6)
    image = xarray.DataArray(values, dims=names)
    assert_exact(fit(image, sample_axes=advised(image)), DATA)


@pytest.mark.parametrize(
    "names",
    [
        "trial channel time",
        "year month station",
        "year lat lon",
        "sample height width",
        "image y x",
        "time y energy",
        "sample time height",
    ],
)
def test_ordinary_layouts_raise_no_doubt(names):
    assert_exact(fit(xarray.DataArray(DATA.reshape(24, 4, 5), dims=names.split())), DATA)


@pytest.mark.parametrize("picked", [0, [0]])
def test_the_remedy_for_a_lone_moment_works(picked):
    days = np.arange(24).astype("M8[D]").astype("M8[ns]")
    path = saved(field(time=days).isel(time=picked))
    assert_exact(fit(path, sample_axes=advised(path)), DATA[0].reshape(4, 5))
