"""Outputs keep their meaning: their sample axes, their units, and as many components as asked."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca.engine.passes.mapping import OutputCollector
from streampca.sizes import SIZES
from tests.helpers import (
    assert_close,
    before_call,
    contents,
    doubting,
    invoke,
    read_output,
    sample,
    succeed,
)

CUBE = "cube.nc --sample-axes y,x"


def cube(height=6, width=5, seed=0):
    axes = {"y": np.arange(height) * 0.5, "x": np.arange(width) * 2, "energy": [1.0, 2, 3, 4]}
    values = sample(height * width, 4, seed=seed).reshape(height, width, 4)
    attributes = {"units": "K", "standard_name": "air_temperature"}
    data = xr.DataArray(values, axes, name="t", attrs=attributes)
    data["x"].attrs["units"] = "nm"
    return data.assign_coords(phase=(("y", "x"), np.where(values[..., 0] > 0, "a", "b")))


def assert_same_cube(found, expected):
    xr.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize("scores_flag", ["--unfold", ""])
def test_a_cube_comes_back_as_it_was(suffix, scores_flag):
    (data := cube()).transpose("energy", "y", "x").to_netcdf("cube.nc")
    succeed(f"reduce {CUBE} -k 4 {scores_flag} --diagnostics -o s.{suffix} --model m.h5")
    assert succeed(f"inverse m.h5 s.{suffix} --unfold -o back.{suffix}")["warnings"] == []
    restored = xr.load_dataset(f"back.{suffix}")["data"]
    assert_same_cube(restored, data)
    assert data.attrs.items() <= restored.attrs.items()
    assert restored["x"].attrs == {"units": "nm"}
    if scores_flag:
        scores = xr.load_dataset(f"s.{suffix}")
        assert (scores["scores"].dims, scores["t2"].dims) == (("y", "x", "component"), ("y", "x"))
        succeed(f"inverse m.h5 s.{suffix} -o flat.npy")
        assert_close(np.load("flat.npy"), data.values.reshape(30, 4), atol=1e-12)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "npy"])
def test_flat_scores_that_cannot_record_their_axes_take_the_models_and_say_so(suffix):
    (data := cube()).to_netcdf("cube.nc")
    succeed(f"reduce {CUBE} -k 4 -o s.{suffix}")
    with doubting("those of the fit are taken") if suffix == "npy" else nullcontext():
        succeed(f"inverse s.model.h5 s.{suffix} --unfold -o back.npy")
    assert_close(np.load("back.npy"), data, atol=1e-12)


@given(st.lists(st.sampled_from([1, 2, 4, 6, 37]), min_size=2, max_size=3), st.integers(1, 80))
def test_any_shape_and_chunk_size_give_the_flat_scores(shape, chunk_rows):
    data = sample(np.prod(shape[-2:]) * 3, 3)
    model, axes = streampca.fit(data, n_components=2), range(len(shape))
    data = np.resize(data, (*[min(shape[0], 6), *shape[1:]], 3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SIZES, "output_chunk_bytes", 16 * chunk_rows * max(data.size // 3000, 1))
        streampca.transform(model, data, "s.zarr", sample_axes=axes, unfold=True, overwrite=True)
    expected = model.transform(data.reshape(-1, 3)).reshape(*data.shape[:-1], 2)
    assert_close(read_output("s.zarr"), expected, atol=1e-14)


def test_scores_that_other_tools_have_saved_are_unfolded_unless_they_are_out_of_order():
    (data := cube().drop_vars("phase")).to_netcdf("cube.nc")
    succeed(f"reduce {CUBE} -k 4 --unfold -o s.nc")
    xr.load_dataset("s.nc").transpose("component", ...).to_netcdf("saved.nc")
    succeed("transform s.model.h5 cube.nc -o s.csv")
    for name in ("saved.nc", "s.csv"):
        succeed(f"inverse s.model.h5 {name} --unfold -o back.nc --overwrite")
        assert_same_cube(xr.load_dataset("back.nc")["data"], data)
    pd.read_csv("s.csv").sort_values("PC1").to_csv("sorted.csv", index=False)
    with doubting("sort them back"):
        succeed("inverse s.model.h5 sorted.csv --unfold -o b.npy")
    assert np.load("b.npy").shape == (30, 4)


def test_conditions_may_keep_a_box_and_masks_anything():
    data = cube().assign_coords(ok=lambda each: each["phase"] == "a")
    data.to_netcdf("cube.nc")
    succeed(f"reduce {CUBE} -k 4 --unfold --where y>=1 --where x=0,4,8 -o box.nc")
    succeed("inverse box.model.h5 box.nc --unfold -o back.nc")
    assert_same_cube(xr.load_dataset("back.nc")["data"], data.sel(y=slice(1, None), x=[0, 4, 8]))
    assert (
        "do not fill a box" in invoke(f"reduce {CUBE} -k 2 --unfold --where phase=a -o s.nc").stderr
    )
    succeed(f"reduce {CUBE} -k 2 --unfold --row-mask ok -o s.nc")
    assert (xr.load_dataset("s.nc")["scores"].notnull() == data["ok"]).all()


def test_several_inputs_stack_along_the_first_axis_or_have_an_output_each():
    data = cube(8)
    data[:3].to_netcdf("a-1.nc")
    data[3:].to_netcdf("a-2.nc")
    cube(2, 7).to_netcdf("b.nc")
    succeed("reduce a-*.nc --sample-axes y,x -k 4 --unfold --carry file -o s.zarr")
    scores = xr.load_dataset("s.zarr")
    assert (scores["file"].dims, scores["y"].values.tolist()) == (("y",), data["y"].values.tolist())
    line = "transform s.model.h5 a-1.nc b.nc --unfold -o"
    assert "they differ in the others" in invoke(f"{line} both.nc").stderr
    assert [succeed(f"{line} {{stem}}.zarr")["outputs_skipped"] for _ in range(2)] == [0, 2]
    assert read_output("b.zarr").shape == (2, 7, 4)
    data[3:].assign_coords(x=range(5)).to_netcdf("c.nc")
    (warning,) = succeed("transform s.model.h5 a-1.nc c.nc --unfold -o c.zarr")["warnings"]
    assert ("differ in x" in warning, xr.load_dataset("c.zarr")["x_"].shape) == (True, (8, 5))


@pytest.mark.usefixtures("small_tiles")
def test_an_interrupted_job_gives_the_same_bytes():
    cube(60, 50).to_netcdf("cube.nc")
    line = f"reduce {CUBE} -k 2 --unfold --checkpoint-every 0 --workers 1"
    succeed(f"{line} -o whole.zarr")

    def interrupt():
        raise KeyboardInterrupt

    with before_call(OutputCollector, "take", 3, interrupt):
        assert invoke(f"{line} -o s.zarr").exit_code == 130
    assert 0 < succeed(f"{line} -o s.zarr")["rows_written"] < 3000
    assert contents("s.zarr") == contents("whole.zarr")


def test_unfold_is_refused_for_tables_and_idle_for_one_axis():
    cube().to_netcdf("cube.nc")
    assert "is a table" in invoke(f"reduce {CUBE} -k 2 --unfold -o s.csv").stderr
    assert (
        "does nothing"
        in succeed("reduce cube.nc --sample-axes y -k 2 --unfold -o s.nc")["warnings"][0]
    )


@pytest.mark.parametrize(
    ("flags", "scores", "kept"),
    [
        ("--standardize --log1p", "s.nc", {"units", "standard_name"}),
        ("--center-by phase", "s.npy", {"units"}),  # anomalies, since the labels are lost
        ("--normalize-l2", "s.nc", set()),
    ],
)
def test_a_reconstruction_has_only_the_attributes_that_still_hold(flags, scores, kept):
    np.abs(cube()).assign_attrs(cube().attrs).to_netcdf("cube.nc")
    succeed(f"reduce {CUBE} -k 2 {flags} -o {scores}")
    succeed(f"inverse s.model.h5 {scores} -o back.nc")
    assert xr.load_dataset("back.nc")["data"].attrs.keys() == kept


def test_variables_in_different_units_share_none():
    xr.Dataset({"a": cube(), "b": cube().assign_attrs(units="Pa")}).to_netcdf("ab.nc")
    succeed("reduce ab.nc --variables a,b --sample-axes y --standardize -k 2 -o s.nc")
    succeed("inverse s.model.h5 s.nc -o back.nc")
    assert "units" not in xr.load_dataset("back.nc")["data"].attrs


def test_inverse_with_fewer_components_is_that_of_a_smaller_model():
    np.save("data.npy", data := sample(80, 6))
    model = streampca.reduce(data, "s.h5", n_components=5, whiten=True)
    smaller = streampca.fit(data, n_components=2)
    expected = smaller.inverse_transform(smaller.transform(data))
    share = smaller.explained_variance_ratio.sum() - 0.01
    for count in (2, share):
        assert succeed(f"inverse s.model.h5 s.h5 -k {count} -o back.npy")["components_used"] == 2
        assert_close(np.load("back.npy"), expected, atol=1e-12)
        Path("back.npy").unlink()
    assert_close(
        model.inverse_transform(model.transform(data), n_components=2), expected, atol=1e-12
    )
    for count in (6, 0.9999, "mle"):
        assert "within that" in invoke(f"inverse s.model.h5 s.h5 -k {count} -o back.npy").stderr
    succeed("inverse s.model.h5 s.h5 -k 2 -o {stem}.zarr")
    assert "already exists" in invoke("inverse s.model.h5 s.h5 -k 3 -o {stem}.zarr").stderr
