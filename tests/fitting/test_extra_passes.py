"""Where rounding would break the promised accuracy, a fit takes another pass or more digits."""

import json
import re
from fractions import Fraction

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import streampca
from streampca.core.prepare.column_steps import RegressOut
from streampca.engine.runner import Runner
from tests.core.test_small_variances import collinear, true_variances, worst_share
from tests.fitting.test_regression import residuals
from tests.helpers import (
    assert_close,
    assert_exact,
    before_call,
    bits,
    doubting,
    invoke,
    noting,
    sample,
    slow,
    spawn,
    succeed,
)

TIME = np.arange(600) + 0.5
SECOND = "read a second time"


def steep(slope, time=TIME, columns=4):
    """Return rows with a trend, and exactly what they hold besides it."""
    slopes, exact = slope * np.linspace(0.5, 1, columns), np.vectorize(Fraction)
    data = sample(len(time), columns) + np.outer(time, slopes)
    return data, (exact(data) - np.outer(exact(time), exact(slopes))).astype("f8")


def table(data, **labels):
    return pd.DataFrame(data).add_prefix("c").assign(**labels)


@pytest.mark.parametrize("slope", [1, 1e3, 1e6, 1e9])
@pytest.mark.parametrize("held", [np.asarray, scipy.sparse.csr_array])
def test_a_steep_trend(slope, held, small_tiles):
    time = np.sqrt(TIME) * 25
    data, noise = steep(slope, time)
    labels = {"t": time, "batch": np.array(list("abc"))[np.arange(600) % 3]}
    with noting(SECOND):
        model = streampca.fit(held(data), regress_out=labels)
    assert_exact(model, left := residuals(noise, labels))
    scores = model.transform(held(data), regress_out=labels)
    assert_close(scores, left @ model.components.T, atol=1e-15 * data.max())


@pytest.mark.parametrize("door", ["csv", "stream", slow("dask")])
def test_a_steep_trend_by_other_doors(door):
    data, noise = steep(1e6)
    table(data, t=TIME).to_csv("t.csv", index=False)
    given = iter([data[:200], data[200:]]) if door == "stream" else "t.csv"
    where = {"scheduler": "local", "workers": 2} if door == "dask" else {}
    model = streampca.fit(given, "m.h5", regress_out=TIME if door == "stream" else "t", **where)
    assert_exact(model, residuals(noise, {"t": TIME}))
    assert [SECOND in each for each in streampca.load("m.h5").summary["notes"]] == [True]


def test_a_steep_trend_with_weights_and_gaps():
    (data, noise), weights = steep(1e6), np.arange(600) % 3
    data[::50, 1] = np.nan
    gappy = np.column_stack([data, np.full(600, np.nan)])
    model = streampca.fit(gappy, regress_out=TIME, weights=weights, missing="drop")
    rows = np.arange(600).repeat(weights * ~np.isnan(data[:, 1]))
    expected = np.linalg.eigvalsh(np.cov(residuals(noise[rows], {"t": TIME[rows]}).T))[::-1]
    assert_close(model.explained_variance, expected, rtol=1e-12)


def test_reduce_scores_a_steep_trend_quietly():
    data, noise = steep(1e3)
    table(data, t=TIME).to_parquet("t.parquet")
    result = invoke("reduce t.parquet -k 2 --regress-out t -o s.npy --quiet")
    assert (result.exit_code, result.stderr) == (0, "")
    expected = residuals(noise, {"t": TIME}) @ streampca.load("s.model.h5").components.T
    assert_close(np.load("s.npy"), expected, atol=1e-9)


def test_an_ordinary_trend_takes_one_pass(monkeypatch):
    monkeypatch.delattr(RegressOut, "write_residuals")
    assert streampca.fit(steep(0.01)[0], regress_out=TIME).summary["notes"] == []


@pytest.mark.parametrize("case", ["regression", "variances"])
def test_the_second_pass_resumes_without_the_first(case, small_tiles):
    def interrupt():
        raise KeyboardInterrupt

    frame = table(steep(1e6)[0], t=TIME) if case == "regression" else table(collinear(decades=7))
    frame.to_parquet("t.parquet")
    options = {"regress_out": "t"} if case == "regression" else {}
    whole = streampca.fit("t.parquet", workers=2, **options)
    with before_call(Runner, "sum_into", 2, interrupt), pytest.raises(KeyboardInterrupt):
        streampca.fit("t.parquet", "m.h5", **options)
    resumed = streampca.fit("t.parquet", "m.h5", workers=1, **options)
    assert (resumed.summary["rows_read"], resumed.id, bits(resumed)) == (0, whole.id, bits(whole))


@pytest.mark.slow
def test_a_budget_too_small_for_the_second_pass_loses_nothing():
    time = np.arange(20_000) + 0.5
    table(sample(20_000, 600) + 1e3 * time[:, None], t=time).to_parquet("t.parquet")
    line, budget = "fit t.parquet -k 5 --regress-out t -o m.h5", "10MB"
    for _ in ("before the first pass", "before the second"):
        budget = re.search(r"--memory to (\d+MB)", spawn(f"{line} --memory {budget}").stderr)[1]
    summary = json.loads(spawn(f"{line} --memory {budget} --json").stdout)
    assert summary["rows_read"] == 0
    assert summary["peak_memory_bytes"] <= summary["predicted_peak_memory_bytes"]


@pytest.mark.filterwarnings("ignore:The data has no variance")
@pytest.mark.parametrize(("slope", "says"), [(1e2, "removes far more"), (1e6, "count as constant")])
@pytest.mark.parametrize("verb", ["merge", "run"])
def test_sums_that_cannot_be_made_again_are_a_doubt(verb, slope, says):
    data, noise = steep(slope)
    for at, rows in enumerate([slice(250), slice(250, None)]):
        table(data, t=TIME)[rows].to_parquet(f"part-{at}.parquet")
        streampca.fit(f"part-{at}.parquet", f"model-{at}.h5", regress_out="t")
    job = {"inputs": ["part-*.parquet"], "output": "out", "n_components": 2, "regress_out": "t"}
    with pytest.raises(streampca.InputError, match=f"{says}.*all the inputs to one fit") as raised:
        streampca.merge(["model-*.h5"]) if verb == "merge" else streampca.run(job)
    assert_exact(streampca.fit("part-*.parquet", regress_out="t"), residuals(noise, {"t": TIME}))
    if share := re.search(r"up to (\S+)", str(raised.value)):
        merged = streampca.merge(["model-*.h5"], allow="rounding")
        assert_exact(merged, residuals(noise, {"t": TIME}), float(share[1]))


@pytest.mark.parametrize("door", ["memory", "csv", "dask"])
def test_variances_with_few_digits_are_refined(door):
    table(rows := collinear(decades=7)).to_csv("t.csv", index=False)
    lazy = dask.dataframe.from_pandas(table(rows), 3)
    with noting(SECOND):
        model = streampca.fit({"memory": rows, "csv": "t.csv", "dask": lazy}[door])
    assert worst_share(model.explained_variance, true_variances(rows)) < 1e-8


STEPS = np.random.default_rng(0).permutation(600)
START = np.datetime64("2026-03-01T12:00:00.123")
FINE = {
    "ms": START + STEPS.astype("m8[ms]"),
    "us": START + STEPS.astype("m8[us]"),
    "ns": START + STEPS.astype("m8[ns]"),
    "text": (START + STEPS.astype("m8[ms]")).astype(str),
    "integers": 2**62 + STEPS,
    "unsigned": np.uint64(2**64 - 600) + STEPS.astype("u8"),
}


@pytest.mark.parametrize("kind", FINE)
@pytest.mark.parametrize("refine", [False, True])
def test_covariates_with_more_digits_than_a_float(kind, refine, small_tiles):
    data = sample(600, 4) + STEPS[:, None] / 100
    table(data, t=FINE[kind]).to_parquet("t.parquet")
    model = streampca.reduce("t.parquet", "s.h5", n_components=4, regress_out="t", refine=refine)
    assert_exact(model, left := residuals(data, {"t": STEPS}))
    assert_close(model.transform("t.parquet"), left @ model.components.T, atol=1e-12)
    succeed("inverse s.model.h5 s.h5 -o back.npy")
    assert_close(np.load("back.npy"), data, atol=1e-12)


@pytest.mark.parametrize("kind", ["ms", "integers"])
def test_such_covariates_merge_from_text(kind):
    data = sample(600, 4) + STEPS[:, None] / 100
    for at, rows in enumerate([slice(250), slice(250, None)]):
        table(data, t=FINE[kind])[rows].to_csv(f"{at}.csv", index=False)
        streampca.fit(f"{at}.csv", f"model-{at}.h5", regress_out="t")
    assert_exact(streampca.merge(["model-*.h5"]), residuals(data, {"t": STEPS}))


@pytest.mark.parametrize("steps", [{}, {"center_by": np.arange(600) % 2}, {"regress_out": TIME}])
def test_integers_that_float64_blurs_are_a_doubt_behind_any_step(steps):
    small = np.round(2000 * sample(600, 3)).astype("i8")
    with doubting("Values over 2\\^53"):
        streampca.fit(small + 2**62, quiet=True, **steps)
    assert streampca.fit(small * 2**40 + 2**62, **steps).notes == ()


def test_the_means_of_many_like_groups_need_no_second_pass():
    rows = np.random.default_rng(0).normal(size=(8000, 300))
    model = streampca.fit(rows, n_components=5, regress_out=(np.arange(8000) % 400).astype(str))
    assert "second_pass" not in model.options
    assert_exact(model, rows - np.tile(rows.reshape(20, 400, 300).mean(axis=0), (20, 1)))
