"""Beside `--center-by`, a regression is one fit with the groups, and ranks go within them."""

import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import streampca
from streampca import InputError
from tests.fitting.test_regression import residuals, stored
from tests.helpers import (
    ROOT,
    assert_close,
    assert_exact,
    at_the_least_budget,
    bits,
    doubting,
    reference,
    sample,
    slow,
    succeed,
)

BOTH = {"center_by": "site", "regress_out": "age,kind"}


def case(rows=900, columns=6, groups=7, offset=0.0):
    """Return rows, and labels whose covariates differ between the groups."""
    random = np.random.default_rng(0)
    site = random.permutation(rows) % groups
    age = 1e6 + site % 11 + random.standard_normal(rows)
    kind = np.where(random.random(rows) < 0.2 + site % 3 / 4, "x", "y")
    effects = np.column_stack([age - 1e6, kind == "x", site % 5]) @ random.normal(size=(3, columns))
    labels = {"site": site.astype(str), "age": age, "kind": kind}
    return sample(rows, columns, offset=offset) + effects, labels


def given(labels):
    return {"center_by": labels["site"], "regress_out": {k: labels[k] for k in ("age", "kind")}}


def among(labels, rows):
    return {name: each[rows] for name, each in labels.items()}


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("held", [np.asarray, scipy.sparse.csr_array])
def test_against_least_squares_with_indicators(offset, held, small_tiles):
    data, labels = case(offset=offset)
    model = streampca.fit(held(data), **given(labels))
    assert_exact(model, left := residuals(data, labels))
    scores = model.transform(held(data), **given(labels))
    assert_close(scores, left @ model.components.T, atol=1e-11 + offset * 1e-15)
    assert_close(
        model.inverse_transform(scores, **given(labels)), data, atol=1e-11 + offset * 1e-15
    )


@pytest.mark.parametrize("route", ["wide", "iterative"])
def test_the_other_routes(route, by):
    data, labels = case(60, 90, 4)
    model = streampca.fit(stored(data, labels), n_components=3, **BOTH, **by(route))
    assert_exact(model, residuals(data, labels), 1e-11)


@pytest.mark.parametrize("where", [{"workers": 2}, slow({"scheduler": "local", "workers": 2})])
def test_the_bits_do_not_depend_on_the_workers(where, small_tiles):
    path = stored(*case())
    one, other = (streampca.fit(path, **BOTH, **each) for each in ({"workers": 1}, where))
    assert (bits(one), one.id) == (bits(other), other.id)


def test_far_more_groups_than_a_regression_has_terms():
    data, labels = case(60_000, 3, 20_000)
    both = pd.DataFrame(data).assign(age=labels["age"] - 1e6, kind=1.0 * (labels["kind"] == "x"))
    within = (both - both.groupby(labels["site"]).transform("mean")).to_numpy()
    left = within[:, :3] - within[:, 3:] @ np.linalg.lstsq(within[:, 3:], within[:, :3])[0]
    assert_exact(streampca.fit(data, **given(labels)), left)


@pytest.mark.slow
def test_many_groups_with_gaps_keep_to_the_budget():
    data, labels = case(40_000, 100, 5000)
    data[::97, 3] = np.nan
    flags = "--center-by site --regress-out age,kind --missing mean -d X"
    at_the_least_budget(f"fit {stored(data, labels)} {flags} -o m.h5")


def test_weights_and_dropped_rows(small_tiles):
    (data, labels), weights = case(), np.arange(900) % 3
    data[::50, 2] = data[:300, 4] = np.nan
    model = streampca.fit(data, weights=weights, missing="drop", **given(labels))
    rows = np.arange(900).repeat(weights * ~np.isnan(data).any(axis=1))
    expected = reference(residuals(data[rows], among(labels, rows)))[0]
    assert_close(model.explained_variance, expected, rtol=1e-12)


def test_filled_gaps_lie_on_each_columns_own_fit(small_tiles):
    data, labels = case(groups=12)
    data[np.random.default_rng(1).random(data.shape) < 0.02] = np.nan
    data[labels["site"] == "3", 1] = np.nan
    left = np.zeros_like(data)
    for at, present in enumerate(~np.isnan(data.T)):
        left[present, at] = residuals(data[present, at : at + 1], among(labels, present))[:, 0]
    assert_exact(streampca.fit(data, missing="mean", **given(labels)), left)


def test_a_covariate_that_the_groups_explain_is_passed_over():
    data, labels = case()
    covariates = {"age": labels["age"], "height": np.sqrt(labels["site"].astype(int) + 0.1)}
    with doubting("passes over height"):
        model = streampca.fit(data, center_by=labels["site"], regress_out=covariates)
    assert_exact(model, residuals(data, {"site": labels["site"], "age": labels["age"]}))


@pytest.mark.filterwarnings("ignore:Rebuilding the")
def test_shards_merge_and_a_nightly_job_agrees():
    data, labels = case()
    for at, rows in enumerate([slice(250), slice(250, None)]):
        pd.DataFrame(data).add_prefix("c").assign(**labels)[rows].to_parquet(f"part-{at}.parquet")
        streampca.run({"inputs": ["part-*.parquet"], "output": "out", "n_components": 3, **BOTH})
    assert_exact(streampca.load("out/model.h5"), residuals(data, labels))
    shards = [streampca.fit("part-*.parquet", shard=f"{at}/2", **BOTH) for at in (0, 1)]
    assert_exact(streampca.merge(shards), residuals(data, labels))


def test_a_released_model_that_was_fitted_in_turn():
    """Version 0.1 fitted m.h5 by the groups g and the times t, which are a millisecond apart."""
    zipfile.ZipFile(ROOT / "tests/released/fixtures/8fb3884/in-turn.zip").extractall()
    succeed("transform m.h5 t.parquet -o again.npy --dtype float64")
    assert_close(np.load("again.npy"), np.load("s.npy"), atol=1e-13)
    pd.read_parquet("t.parquet").to_parquet("copy.parquet")
    with pytest.raises(InputError, match="not prepared alike"):
        streampca.merge(["m.h5", streampca.fit("copy.parquet", center_by="g", regress_out="t")])


@pytest.mark.parametrize(
    "options",
    [
        {"top_variable_by": np.arange(400) // 200},
        {"normalize": "pearson"},
        {"normalize": "poisson"},
        {"normalize": "poisson", "top_variable_by": np.arange(400) // 200},
    ],
)
def test_columns_are_ranked_within_the_groups(options):
    random, groups = np.random.default_rng(0), np.arange(400) % 2
    rates = np.full((400, 12), 40.0)
    rates[:, [2, 7]] *= random.gamma(10, 0.1, (400, 2))  # these vary within the groups,
    rates[:, 4] += 80 * groups  # and this only between them
    counts = random.poisson(rates).astype("f8")
    assert 4 in streampca.fit(counts, top_variable=2, **options).column_index
    model = streampca.fit(counts, top_variable=2, center_by=groups, n_components=1, **options)
    assert model.column_index.tolist() == [2, 7]
    of_those = streampca.fit(
        counts[:, [2, 7]], center_by=groups, n_components=1, normalize=options.get("normalize")
    )
    assert_close(model.explained_variance, of_those.explained_variance, rtol=1e-12)
