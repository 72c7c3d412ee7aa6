"""A condition on a computed label of the columns acts as if they had been cut beforehand."""

import numpy as np
import pandas as pd
import pytest

import streampca
from streampca import InputError
from tests import makers
from tests.helpers import assert_close, succeed
from tests.nightly.nights import configure, current, deliver, night

COMMON = "column_nonzero>=12"


def counts(seed=0, rows=50):
    rates = np.geomspace(0.02, 3, 70)[np.random.default_rng(0).permutation(70)]
    return np.random.default_rng(seed).poisson(rates, (rows, 70)).astype("f4")


def assert_same(model, expected, columns):
    np.testing.assert_array_equal(
        model.column_index, np.flatnonzero(columns)[expected.column_index]
    )
    assert_close(model.explained_variance, expected.explained_variance, rtol=1e-11)
    assert_close(model.components, expected.components, atol=1e-9)


@pytest.mark.parametrize("route", ["covariance", "wide", "iterative"])
@pytest.mark.parametrize("make", [np.asarray, makers.h5ad, makers.parquet])
@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"standardize": True, "clip": 2},
        {"normalize_total": "median", "log1p": True, "top_variable": 20},
        {"normalize_l2": True},
    ],
)
def test_the_fit_and_later_scores_are_those_of_the_cut_columns(by, route, make, steps):
    data, new, job = counts(), counts(1), {"n_components": 3} | steps | by(route)
    common = (data > 0).sum(axis=0) >= 12
    streampca.fit(make(data), "model.h5", where=COMMON, **job)
    model, expected = streampca.load("model.h5"), streampca.fit(data[:, common], **job)
    assert_same(model, expected, common)
    assert_close(model.transform(make(new)), expected.transform(new[:, common]), atol=1e-8)


@pytest.mark.parametrize(
    ("condition", "keeps"),
    [
        ("column_mean=0.2..1", lambda frame: frame.mean().between(0.2, 1)),
        ("column_missing<=0.1", lambda frame: frame.isna().sum() <= 3),
        ("column_maf>=0.1", lambda frame: (frame.mean() - 1).abs().round(9) <= 0.8),
        ("column_nonzero<9", lambda frame: (frame.abs() > 0).sum() < 9),
    ],
)
@pytest.mark.filterwarnings("ignore:Means fill")
def test_each_label_goes_by_the_selected_rows(condition, keeps):
    frame = pd.DataFrame(counts(rows=60).clip(max=2), dtype="f8").add_prefix("g")
    frame = frame.mask(np.random.default_rng(2).random(frame.shape) < 0.1)
    table = frame.assign(site=["north", "south"] * 30)
    model = streampca.fit(table, where=[condition, "site=north"], missing="mean", n_components=2)
    assert model.column_names == tuple(frame.columns[keeps(frame[::2])])


def test_the_census_is_the_survey_too():
    line = f"fit {makers.h5ad(counts())} --where {COMMON} -k 2 -o m.h5 --dry-run"
    assert len(succeed(line)["passes"]) == len(succeed(f"{line} --top-variable 9")["passes"]) == 2


def test_a_nightly_job_takes_the_census_of_all_its_rows():
    configure(where=[COMMON], hold_on_alert=False)
    days = []
    for day in (1, 2):
        days.append(deliver(day, counts(day, 40).astype("f8")))
        night()
        common = (np.vstack(days) > 0).sum(axis=0) >= 12
        assert_same(current(), streampca.fit(np.vstack(days)[:, common], n_components=3), common)


def test_refusals():
    with pytest.raises(InputError, match="selects none"):
        streampca.fit(counts(), where="column_nonzero>50")
    with pytest.raises(InputError, match="the model has chosen its own"):
        streampca.fit(counts(), n_components=2).transform(counts(), where=COMMON)
