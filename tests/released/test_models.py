"""The release's model files keep their ids, their scores and their layout."""

import numpy as np
import pytest
import xarray as xr

import streampca
from tests.helpers import invoke, succeed
from tests.released.cases import (
    FITS,
    SHARDED,
    ByTheFile,
    array,
    assert_close,
    assert_same_file,
    assert_same_fit,
    assert_solves,
    batches_in,
    days_in,
    rows_in,
    stored,
    unpack,
    uploaded,
)

# For each model: its format, its id, and an input to score.
MODELS = {
    "named": (1, "580009599df6af7f", "later.csv"),
    "lagged": (1, "2dc376ff40079ef6", "members.nc"),
    "iterative": (1, "77a6c92d133dd71c", "counts-1.h5"),
    "cells": (2, "0c204a15bd401aba", "later.csv"),
    "unit": (2, "4b1cffe4475660e4", "counts-1.h5"),
    "filled": (2, "494519896685cd27", "narrow.csv"),
    "climate": (2, "ac1a4d98e90972a8", "grid-1.nc"),
    "everything": (3, "5222bfc5a92c2b3a", "stations-0.nc"),
}


@pytest.fixture(autouse=True)
def _released_files(_in_a_scratch_folder):
    unpack("models")


def groups_in(name, *paths):
    labels = {"cells": batches_in, "climate": days_in, "everything": days_in}.get(name)
    return labels and labels(*paths)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_its_id_and_is_saved_as_it_was(name):
    format_version, model_id, _ = MODELS[name]
    model = streampca.load(f"{name}.h5")
    assert model.id == model_id
    model.save("again.h5")
    assert stored("again.h5")["@format_version"] == format_version
    assert_same_file("again.h5", f"{name}.h5")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_scores_that_its_file_stands_for(name):
    path, file = MODELS[name][2], ByTheFile(f"{name}.h5")
    dataset = {"h5": "-d X", "nc": "-d tas", "csv": ""}[path.split(".")[1]]
    succeed(f"transform {name}.h5 {path} {dataset} --dtype float64 -o scores.npy")
    expected = file.scores(rows_in(path), groups_in(name, path))
    if name == "unit":
        expected[~array(path, "keep")] = np.nan
    assert_close(np.load("scores.npy"), expected)


@pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")  # of steps with no way back
@pytest.mark.parametrize("name", MODELS)
def test_a_model_restores_rows(name):
    model, groups = streampca.load(f"{name}.h5"), groups_in(name, MODELS[name][2])
    scores = np.random.default_rng(0).uniform(-1, 1, (24, 3))
    restored = model.inverse_transform(scores, center_by=groups)
    used = restored[:, ~np.isnan(restored).all(axis=0)]
    assert_close(used, ByTheFile(f"{name}.h5").restored(scores, groups))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("named", ["table-0.csv"]),
        ("lagged", ["members.nc"]),
        ("cells", ["table-0.csv"]),
        ("filled", ["table-0.csv", "narrow.csv"]),
        ("climate", ["grid-0.nc"]),
        ("everything", ["stations-0.nc", "stations-1.nc"]),
    ],
)
def test_a_model_is_solved_again_from_its_moments(name, inputs):
    succeed(f"merge {name}.h5 -k 4 -o merged.h5")
    model, file = streampca.load("merged.h5"), ByTheFile(f"{name}.h5")
    rows = file.entering(rows_in(*inputs), groups_in(name, *inputs))
    assert model.n_components == 4
    assert_solves(model, rows, ddof=file.options["ddof"], center=file.options["center"])


def test_a_model_merges_with_one_that_is_fitted_now():
    succeed(f"fit {FITS['unit'].replace('counts-0', 'counts-1')} -k 3 -o new.h5")
    succeed("merge unit.h5 new.h5 -o merged.h5")
    inputs = "counts-0.h5", "counts-1.h5"
    weights = np.concatenate([array(path, "times") * array(path, "keep") for path in inputs])
    rows = ByTheFile("unit.h5").prepared(rows_in(*inputs))
    assert_solves(streampca.load("merged.h5"), rows, weights)


@pytest.mark.parametrize("name", FITS)
def test_the_same_fit_writes_what_the_release_wrote(name):
    succeed(f"fit {FITS[name]} -k 3 -o new.h5")
    assert_same_fit("new.h5", f"{name}.h5")


def test_a_model_knows_its_names_and_its_grid():
    assert streampca.load("named.h5").column_names == ("g0", "g2", "g3", "g4", "g5")
    for name, path in {"lagged": "members.nc", "climate": "grid-0.nc"}.items():
        maps = streampca.load(f"{name}.h5").to_xarray()
        with xr.open_dataset(path, engine="h5netcdf") as dataset:
            assert maps.dims[1:] == dataset["tas"].dims[1:]
            for axis in maps.dims[1:]:
                np.testing.assert_array_equal(maps[axis], dataset[axis])
                assert maps[axis].attrs == dataset[axis].attrs


def test_a_model_knows_the_calendar_of_its_days():
    with xr.open_dataset("grid-1.nc", engine="h5netcdf", decode_times=False) as dataset:
        dataset["time"].attrs["calendar"] = "360_day"
        dataset.to_netcdf("other.nc", engine="h5netcdf")
    result = invoke("transform climate.h5 other.nc -d tas -o scores.npy")
    assert result.exit_code == 2
    assert "noleap" in result.stderr


def test_a_shard_that_is_fitted_now_completes_the_release_s():
    with uploaded():
        succeed(f"{SHARDED} --shard 1/2 -o new.h5")
    shard = {"index": 1, "count": 2, "job": "9dd5802e11a4e1c0", "version": "e27ae3ca2cbb00d1"}
    assert streampca.load("shard-1.h5").options["shard"] == shard
    assert streampca.load("new.h5").options["shard"] == shard
    model = streampca.merge(["shard-0.h5", "new.h5"])
    assert_solves(model, np.log1p(rows_in("counts-0.h5", "counts-1.h5")))
