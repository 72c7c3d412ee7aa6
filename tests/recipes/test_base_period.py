"""Anomalies against a base period, and other rows recentred, against xarray, eofs and NumPy."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from eofs.standard import Eof

import streampca
from streampca import InputError
from tests import makers
from tests.helpers import assert_close, assert_same_up_to_signs, sample, scores_of, succeed

BASE, BASELINE = slice("1961", "1964"), "time=1961..1964"


def field(seed, bias=0.0):
    axes = {"time": pd.date_range("1960", periods=96, freq="MS"), "lat": range(0, 90, 9)}
    months, pattern = np.arange(96)[:, None], np.random.default_rng(seed).random(120)
    values = sample(96, 120, seed=seed) + pattern * (
        bias + months / 50 + np.cos(months * np.pi / 6)
    )
    values[:, 19] = np.nan  # land
    return xr.DataArray(280 + values.reshape(96, 10, 12), axes | {"lon": range(12)}, name="tas")


def anomalies(array, base=BASE):
    return array.groupby("time.month") - array.sel(time=base).groupby("time.month").mean()


def flat(array):
    return np.nan_to_num(np.reshape(array.values, (len(array), -1)))


@pytest.mark.parametrize("route", ["covariance", "wide", "iterative"])
def test_anomalies_against_a_base_period(by, route):
    (observed := field(0)).to_netcdf("tas.nc")
    job = {"center_by": "time.month", "baseline": BASELINE, "n_components": 3} | by(route)
    model = streampca.reduce("tas.nc", "pcs.nc", **job)
    expected = scores_of(flat(anomalies(observed)), 3)
    assert (model.rows, model.summary["route"]) == (96, route)
    assert_same_up_to_signs(xr.load_dataset("pcs.nc")["scores"], expected, 1e-9)
    late = streampca.load("pcs.model.h5").transform(observed[-20:])  # with no row of the base
    assert_same_up_to_signs(late, expected[-20:], 1e-9)


def test_a_regression_is_learnt_from_the_baseline():
    dose, treated = np.linspace(0, 9, 80) ** 1.5, np.arange(80) % 4 == 0
    values = sample(80, 6) + np.outer(dose * (1 + treated), range(6))
    table = pd.DataFrame(values).add_prefix("x").assign(dose=dose, arm=np.where(treated, "b", "a"))
    model = streampca.fit(table, regress_out="dose", baseline="arm=a", n_components=2)
    design = np.column_stack([np.ones(80), dose])
    residuals = values - design @ np.linalg.lstsq(design[~treated], values[~treated])[0]
    assert_same_up_to_signs(model.transform(table), scores_of(residuals, 2), 1e-9)


@pytest.mark.parametrize("base", [BASE, slice(None)])
def test_a_model_run_is_projected_about_its_own_climatology(base):
    observed, run = field(0), field(1, bias=5)
    for name, array in {"observed.nc": observed, "run.nc": run}.items():
        array.to_netcdf(name)
    flags = "--center-by time.month --column-weights coslat"
    flags += f" --baseline {BASELINE}" * (base == BASE)
    succeed(f"fit observed.nc -k 3 {flags} -o eofs.h5")
    succeed("transform eofs.h5 run.nc --recenter -o run-pcs.nc")

    weights = np.sqrt(np.cos(np.radians(observed.lat.values)))[:, None]
    solver, own = Eof(anomalies(observed, base).values, weights), anomalies(run, base)
    expected = solver.projectField((own - own.mean("time")).values, neofs=3)
    assert_same_up_to_signs(xr.load_dataset("run-pcs.nc")["scores"], expected, 1e-9)
    in_memory = streampca.load("eofs.h5").transform(run, recenter=True)
    assert_same_up_to_signs(in_memory, expected, 1e-9)


def test_a_new_batch_is_projected_after_batches_were_regressed_out():
    counts = np.random.default_rng(0).poisson(
        np.exp(sample(150, 12)) + np.arange(150)[:, None] // 50
    )
    for number, part in enumerate(np.split(counts, 3)):
        makers.annotated(part.astype("f4")).write_h5ad(f"donor-{number}.h5ad")
    job = {"log1p": True, "regress_out": "row_total,file", "standardize": True, "n_components": 3}
    model = streampca.fit("donor-[01].h5ad", **job)
    with pytest.raises(InputError, match="recenter"):
        model.transform("donor-2.h5ad")
    design, logs = np.column_stack([np.ones(50), counts[100:].sum(axis=1)]), np.log1p(counts[100:])
    residuals = logs - design @ np.linalg.lstsq(design, logs)[0]
    expected = residuals / model.scale @ model.components.T
    assert_close(model.transform("donor-2.h5ad", recenter=True), expected, atol=1e-10)


def test_without_steps_recentring_learns_the_mean():
    model, rows = streampca.fit(sample(50, 5), n_components=2), sample(30, 5, seed=1, offset=7)
    expected = (rows - rows.mean(axis=0)) @ model.components.T
    assert_close(model.transform(rows, recenter=True), expected, atol=1e-12)


@pytest.mark.parametrize("steps", [{}, {"center_by": "time.month", "baseline": BASELINE}])
def test_the_limits_of_clipping_move_with_the_mean(steps):
    observed = field(0)
    model = streampca.fit(observed, n_components=3, standardize=True, clip=1.5, **steps)
    assert_close(
        model.transform(observed + 20, recenter=True), model.transform(observed), atol=1e-9
    )


def test_a_run_after_the_models_baseline_is_told_how_to_go_on():
    model = streampca.fit(field(0), n_components=2, center_by="time.month", baseline=BASELINE)
    with pytest.raises(InputError, match=r"time=\*"):
        model.transform(field(1)[-24:], recenter=True)
    scores = model.transform(field(1)[-24:], recenter=True, baseline="time=*")
    assert_close(scores[:12], -scores[12:], atol=1e-10)


def test_the_groups_of_several_labels_are_their_combinations():
    labels = {"site": np.resize(["a", "b", "a,b"], 60), "arm": np.resize(["b", "c"], 60)}
    table = pd.DataFrame(sample(60, 4)).add_prefix("x").assign(**labels)
    table.to_csv("table.csv", index=False)
    succeed("reduce table.csv --center-by site,arm -k 4 --dtype float64 -o s.parquet")
    values = table.iloc[:, :4]
    expected = scores_of(values - table.groupby(["site", "arm"]).transform("mean"), 4)
    assert_same_up_to_signs(pd.read_parquet("s.parquet").filter(like="PC"), expected, 1e-12)
    succeed("inverse s.model.h5 s.parquet -o back.npy")
    assert_close(np.load("back.npy"), values, atol=1e-12)
    with pytest.raises(InputError, match="has means only for"):
        streampca.load("s.model.h5").transform(table.assign(site="a,b", arm="d"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": BASELINE}, "is for center_by and regress_out"),
        ({"baseline": "time=1900..1910", "center_by": "time.month"}, "selects none"),
        ({"baseline": "time=1961-01..1961-06", "center_by": "time.month"}, "baseline"),
    ],
)
def test_a_baseline_that_cannot_serve_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        streampca.fit(field(0), n_components=2, **options)


def test_recentring_needs_means_to_learn():
    model = streampca.fit(sample(50, 5), n_components=2, center=False)
    with pytest.raises(InputError, match="subtracts no means"):
        model.transform(sample(9, 5), recenter=True)
