"""`--regress-out` gives the components of least-squares residuals, however the job is run."""

import pickle
from contextlib import nullcontext

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca import InputError, StreamPCAWarning
from streampca.core.prepare.column_steps import RegressOut
from tests import makers
from tests.helpers import (
    assert_close,
    assert_exact,
    assert_same_up_to_signs,
    bits,
    centred,
    doubting,
    noting,
    read_output,
    reference,
    sample,
    scores_of,
    succeed,
    write_hdf5,
)
from tests.nightly.nights import configure, current, deliver, night


def terms_of(labels):
    terms = pd.get_dummies(pd.DataFrame(labels)).astype("f8")
    return centred(terms) / np.maximum(terms.std().to_numpy(), 1e-300)


def residuals(data, labels):
    terms, values = terms_of(labels), centred(data)
    return values - terms @ np.linalg.lstsq(terms, values, rcond=1e-10)[0]


def case(rows=900, columns=7, seed=0, offset=0.0):
    random = np.random.default_rng(seed)
    labels = {
        "depth": 1e6 + random.standard_normal(rows),
        "batch": np.sort(random.choice(["p", "q", "r"], rows)),
    }
    effects = terms_of(labels) @ random.standard_normal((len(terms_of(labels).T), columns))
    return sample(rows, columns, seed=seed, offset=offset) + effects / 3, labels


def stored(data, labels, path="d.h5"):
    write_hdf5(path, data, chunks=(min(len(data), 100), data.shape[1]))
    for name, values in labels.items():
        write_hdf5(path, values.astype("S") if values.dtype.kind == "U" else values, name)
    return path


@pytest.mark.usefixtures("small_tiles")
@given(st.integers(0, 99), st.sampled_from([0, 1e9]), st.booleans(), st.booleans())
def test_against_least_squares(seed, offset, refine, sparse):
    data, labels = case(500 + seed, seed=seed, offset=offset)
    data[:, :3] *= np.random.default_rng(seed).random((len(data), 3)) < (1 if offset else 0.2)
    held = scipy.sparse.csr_array(data) if sparse else data
    model = streampca.fit(held, regress_out=labels, refine=refine)
    assert ("regressed" in model.options) != refine
    assert_exact(model, residuals(data, labels))
    expected = residuals(data, labels) @ model.components.T
    assert_close(model.transform(held, regress_out=labels), expected, atol=1e-11 + offset * 1e-15)


def test_it_takes_no_pass_of_its_own_and_sparse_rows_stay_sparse(monkeypatch):
    data, labels = case()
    data *= data > 0.5
    cells = makers.annotated(data)
    cells.obs = cells.obs.assign(**labels)
    cells.write_h5ad("cells.h5ad")
    line = "reduce cells.h5ad -k 3 --regress-out depth,batch --standardize -o s.zarr"
    assert len(succeed(f"{line} --dry-run")["passes"]) == 2
    monkeypatch.delattr(RegressOut, "_fit_beyond_shift")
    succeed(line)
    succeed("transform s.model.h5 cells.h5ad -o again.zarr")
    left = residuals(data, labels)
    assert_same_up_to_signs(
        read_output("s.zarr"), scores_of(left / left.std(axis=0, ddof=1), 3), 1e-11
    )
    np.testing.assert_array_equal(read_output("again.zarr"), read_output("s.zarr"))


@pytest.mark.parametrize("sparse", [False, True])
def test_diagnostics_are_those_of_the_residuals(sparse):
    data, labels = case()
    held = scipy.sparse.csr_array(data) if sparse else data
    model, left = streampca.fit(held, regress_out=labels, n_components=2), residuals(data, labels)
    plain = streampca.fit(left, n_components=2)
    assert_close(
        model.diagnostics(held, regress_out=labels).spe, plain.diagnostics(left).spe, atol=1e-11
    )
    assert_close(
        model.contributions(held, regress_out=labels).t2, plain.contributions(left).t2, atol=1e-11
    )


@pytest.mark.parametrize("route", ["wide", "iterative"])
def test_the_other_routes_learn_it_first(route, by):
    data, labels = case(60, 90)
    model = streampca.fit(
        stored(data, labels), n_components=3, regress_out="depth,batch", **by(route)
    )
    assert model.options["route"] == route
    assert_exact(model, residuals(data, labels), 1e-11)


def test_clipping_goes_by_the_residuals_of_the_chosen_columns():
    data, labels = case()
    options = {"standardize": True, "clip": 1.5, "top_variable": 4}
    model = streampca.fit(stored(data, labels), regress_out="depth,batch", **options)
    left = residuals(data[:, np.sort(data.var(axis=0).argsort()[-4:])], labels)
    expected = reference(np.clip(left / left.std(axis=0, ddof=1), -1.5, 1.5))[0]
    assert_close(model.explained_variance, expected, rtol=1e-12)


@pytest.mark.parametrize("refine", [False, True])
def test_collinear_covariates_weights_and_gaps(refine):
    data, labels = case()
    labels |= {"twice": 2 * (labels["depth"] - 1e6), "same": labels["batch"], "one": np.ones(900)}
    weights, data[::50, 2] = np.arange(900) % 3, np.nan
    with doubting("passes over twice, one"):
        model = streampca.fit(
            data, regress_out=labels, weights=weights, missing="drop", refine=refine
        )
    assert any("Left out for gaps" in each for each in model.summary["notes"])
    rows = np.arange(900).repeat(weights * ~np.isnan(data[:, 2]))
    expected = reference(residuals(data[rows], {key: each[rows] for key, each in labels.items()}))[
        0
    ]
    assert_close(model.explained_variance, expected, rtol=1e-12)


def test_filled_gaps_lie_on_each_columns_own_fit():
    data, labels = case()
    data[np.random.default_rng(0).random(data.shape) < 0.03] = np.nan
    left = np.zeros_like(data)
    for at, present in enumerate(~np.isnan(data.T)):
        own = {key: each[present] for key, each in labels.items()}
        left[present, at] = residuals(data[present, at : at + 1], own)[:, 0]
    with noting("Filled"):
        assert_exact(streampca.fit(data, regress_out=labels, missing="mean"), left)


@pytest.mark.filterwarnings("ignore:The data has", "ignore:These columns vary only")
@pytest.mark.parametrize("refine", [False, True])
def test_a_column_that_is_fully_explained_is_constant(refine):
    data, labels = case()
    data[:, 0] = 3.7 * (labels["depth"] - 1e6) + (labels["batch"] == "q")
    with nullcontext() if refine else noting("read a second time"):
        model = streampca.fit(data, regress_out=labels, standardize=True, refine=refine)
    assert model.scale[0] == 1
    assert_close(model.total_variance, 6, rtol=1e-12)


def test_a_trend_that_dwarfs_the_rest_takes_a_second_pass():
    time, noise = np.arange(5000.0), sample(5000, 6)
    data = noise + np.outer(time - 2500, np.linspace(0.5, 1, 6))
    expected = residuals(noise, {"time": time})
    with noting("read a second time"):
        assert_exact(streampca.fit(data, regress_out=time), expected)
    assert_exact(streampca.fit(data, regress_out=time, refine=True), expected)


@pytest.mark.parametrize("suffix", ["h5", "zarr", "parquet", "csv"])
def test_inverse_puts_the_fit_back(suffix):
    data, labels = case(200)
    times = pd.date_range("1990", periods=200, freq="17h")
    table = pd.DataFrame(data).add_prefix("c").assign(time=times, **labels)
    table.to_csv("t.csv", index=False)
    succeed(f"reduce t.csv -k 7 --regress-out time,depth,batch,time.month -o s.{suffix}")
    model, seconds = streampca.load("s.model.h5"), np.arange(200) * 17.0
    assert_exact(model, residuals(data, labels | {"t": seconds, "month": times.month_name()}))
    assert succeed(f"inverse s.model.h5 s.{suffix} -o back.npy")["warnings"] == []
    assert_close(np.load("back.npy"), data, atol=1e-11)


def test_scores_without_the_labels_give_the_residuals_and_say_so():
    data, labels = case()
    model = streampca.fit(data, regress_out=pd.DataFrame(labels))
    scores = model.transform(data, regress_out=dict(reversed(labels.items())))
    assert_close(model.inverse_transform(scores, regress_out=labels), data, atol=1e-12)
    with pytest.warns(StreamPCAWarning, match="no labels for --regress-out"):
        assert_close(model.inverse_transform(scores), residuals(data, labels), atol=1e-12)


def test_models_of_other_rows_and_batches_merge():
    data, labels = case()
    for at, rows in enumerate([slice(250), slice(250, 700), slice(700, None)]):
        path = stored(data[rows], {key: each[rows] for key, each in labels.items()}, f"{at}.h5")
        streampca.fit(path, f"model-{at}.h5", regress_out="depth,batch")
    merged = pickle.loads(pickle.dumps(streampca.merge(["model-*.h5"])))
    assert_exact(merged, residuals(data, labels))
    assert_close(
        merged.transform("1.h5"),
        (residuals(data, labels) @ merged.components.T)[250:700],
        atol=1e-11,
    )
    assert_exact(streampca.fit(merged.moments, n_components=2), residuals(data, labels))
    with pytest.raises(InputError, match="differ in regress_out"):
        streampca.merge(["model-0.h5", streampca.fit("1.h5")])
    with pytest.raises(InputError, match="Give every input the same labels"):
        streampca.merge(["model-0.h5", streampca.fit("1.h5", regress_out="depth")])


@pytest.mark.usefixtures("small_tiles")
def test_the_bits_do_not_depend_on_the_workers():
    path = stored(*case())
    one, two = (streampca.fit(path, regress_out="depth,batch", workers=n) for n in (1, 2))
    assert (bits(one), one.id) == (bits(two), two.id)


def test_a_nightly_job_reads_only_the_new_input():
    configure(regress_out=["time"])
    days = []
    for day in range(3):
        days.append(deliver(day))
        with h5py.File(f"data/day-{day}.h5", "a") as file:
            file["time"] = 600 * day + np.arange(600)
        assert night()["inputs_read"] == [f"data/day-{day}.h5"]
    assert_exact(current(), residuals(np.concatenate(days), {"time": np.arange(1800)}))


@pytest.mark.parametrize(
    ("fitted", "given", "message"),
    [
        ([1.0, np.nan, 2, 3], None, r"in row 1 .* is missing.*'0=\*'"),
        ([1.0, np.inf, 2, 3], None, "in row 1 .* a finite number"),
        ([1.0, 2], None, "one value for each"),
        (np.array(list("aabb")), np.array(list("aabc")), "row 3 .* in the group 'c'"),
        ([1.0, 5, 2, 3], np.array(list("aabc")), "a finite number"),
        ([1.0, 5, 2, 3], np.ones((4, 2)), "has 2 labels"),
        ([1.0, 5, 2, 3], None, "fitted with regress_out, and .* has no labels"),
    ],
)
def test_labels_are_refused(fitted, given, message):
    with pytest.raises(InputError, match=message):
        streampca.fit(sample(4, 1), regress_out=fitted).transform(sample(4, 1), regress_out=given)


def test_too_many_categories_are_refused():
    with pytest.raises(InputError, match="over 1,000 terms"):
        streampca.fit(sample(2000, 2), regress_out=np.arange(2000).astype(str))


def test_batches_that_are_numbered_get_a_warning():
    with doubting("fits a straight line"):
        streampca.fit(sample(30, 2), regress_out={"batch": np.arange(30) % 3})


def test_a_power_that_is_lost_to_rounding_is_named():
    data, years = sample(100, 3), np.linspace(2000, 2010, 100)
    with doubting("passes over y3.*centre it first"):
        streampca.fit(data, regress_out={f"y{n}": years**n for n in (1, 2, 3)}, refine=True)
    centred_powers = {f"y{n}": (years - 2005) ** n for n in (1, 2, 3)}
    assert_exact(streampca.fit(data, regress_out=centred_powers), residuals(data, centred_powers))


def test_groups_and_a_line_are_fitted_together():
    data, labels = sample(100, 3), {"age": np.arange(100.0), "site": np.repeat(["a", "b"], 50)}
    table = pd.DataFrame(data).assign(**labels)
    assert_exact(streampca.fit(table, center_by="site", regress_out="age"), residuals(data, labels))
    assert_exact(streampca.fit(table, regress_out="age,C(site)"), residuals(data, labels))
