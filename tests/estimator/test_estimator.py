"""The estimator, against scikit-learn's own."""

import os
import pickle
import subprocess
import sys

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.sparse
import sklearn.decomposition
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import streampca
from streampca import PCA, IncrementalPCA, InputError
from streampca.estimator import pca
from tests.helpers import assert_close, assert_exact, sample, write_hdf5, write_zarr

DATA = sample(300, 12, offset=3)


def close(ours, theirs):
    assert_close(ours, theirs, rtol=1e-9, atol=1e-9 * np.abs(theirs).max(initial=0))


def test_every_check_of_scikit_learn_passes_and_none_is_skipped():
    program = """
import sys, streampca
assert "sklearn" not in sys.modules and streampca.fit and "sklearn" not in sys.modules
from sklearn.utils.estimator_checks import check_estimator
results = check_estimator(streampca.PCA()) + check_estimator(streampca.TruncatedSVD())
assert {result["status"] for result in results} == {"passed"}
"""
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}  # or one check skips itself
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    ("shape", "count", "route"),
    [
        *(((300, 12), count, "covariance") for count in (None, 0, 4, 0.8, "mle")),
        ((15, 40), 5, "covariance"),
        ((15, 40), 0.9, "wide"),
    ],
)
def test_every_attribute_and_method_matches(shape, count, route, whiten, by):
    by(route)
    data, new = (pd.DataFrame(sample(*shape, seed=n, offset=3)).add_prefix("c") for n in (0, 1))
    ours = PCA(count, whiten=whiten).fit(data)
    theirs = sklearn.decomposition.PCA(count, whiten=whiten, svd_solver="full").fit(data)
    assert ours.model_.options["route"] == route
    assert ours.get_params().keys() >= theirs.get_params().keys()
    assert list(ours.feature_names_in_) == list(theirs.feature_names_in_)
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())
    for estimator in (ours, pickle.loads(pickle.dumps(ours)), ours.to_sklearn()):
        for name in set(vars(theirs)) - {"feature_names_in_"}:
            if name.endswith("_"):
                close(getattr(estimator, name), getattr(theirs, name))
        for method in ("transform", "score_samples", "score"):
            close(getattr(estimator, method)(new), getattr(theirs, method)(new))
        close(estimator.get_covariance(), theirs.get_covariance())
        close(estimator.get_precision(), theirs.get_precision())
        if count != 0:
            scores = theirs.transform(new)
            close(estimator.inverse_transform(scores), theirs.inverse_transform(scores))


def test_the_attributes_of_incremental_pca_match():
    ours, theirs = IncrementalPCA().fit(DATA), sklearn.decomposition.IncrementalPCA().fit(DATA)
    for estimator in (ours, theirs):
        estimator.partial_fit(DATA[:50] ** 2)
    for name in (name for name in vars(theirs) if name.endswith("_")):
        close(getattr(ours, name), getattr(theirs, name))
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())


@given(st.lists(st.sampled_from([1, 1, 2, 700, 1500]), min_size=4, max_size=6), st.booleans())
def test_partial_fit_is_exact_for_any_batches(lengths, some_sparse):
    data, estimator = sample(sum(lengths), 5, offset=1e9), PCA(3)
    for number, batch in enumerate(np.split(data, np.cumsum(lengths)[:-1])):
        reused = batch.copy()
        estimator.partial_fit(scipy.sparse.csr_array(batch) if some_sparse * number % 2 else reused)
        reused[...] = 0
    assert_exact(estimator.model_, data)


def test_partial_fit_solves_only_when_asked_and_survives_a_bad_batch(monkeypatch):
    solves, real = [], pca.solved
    monkeypatch.setattr(pca, "solved", lambda *given: solves.append(1) or real(*given))
    estimator = PCA(2)
    for row in DATA:
        estimator.partial_fit(row[None])
    for bad in (DATA * np.nan, DATA[:, 1:]):
        with pytest.raises(ValueError, match=r"NaN|features"):
            estimator.partial_fit(bad)
    assert (solves, estimator.n_samples_seen_) == ([], 300)
    assert_exact(estimator.model_, DATA)
    estimator.transform(DATA)
    assert solves == [1]
    assert_exact(estimator.partial_fit(DATA[:9]).model_, np.vstack([DATA, DATA[:9]]))


def test_wide_batches_make_no_covariance(by):
    by("wide")
    data = sample(1100, 1200)
    estimator = PCA(3).partial_fit(data[:1050]).partial_fit(data[1050:])
    assert estimator.model_.options["route"] == "wide"
    assert_exact(estimator.model_, data)
    with pytest.raises(InputError, match="Give all the rows"):
        PCA(3).fit(data[:9]).partial_fit(data[9:])


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_weights_equal_repeating_rows(method):
    data, weights = sample(5000, 4), np.arange(5000) % 4
    estimator = getattr(PCA(3), method)(data, sample_weight=weights)
    theirs = sklearn.decomposition.PCA(3, svd_solver="full").fit(data.repeat(weights, axis=0))
    for name in ("components_", "singular_values_", "noise_variance_", "mean_"):
        close(getattr(estimator, name), getattr(theirs, name))
    with pytest.raises(InputError, match=r"-1 in row 0"):
        getattr(PCA(), method)(data, sample_weight=weights - 1)


STREAMED = {
    "path": lambda: write_hdf5("data.h5", DATA),
    "paths": lambda: [write_hdf5("a.h5", DATA[:1]), write_zarr("b.zarr", DATA[1:])],
    "h5py": lambda: h5py.File(write_hdf5("data.h5", DATA))["X"],
    "zarr": lambda: zarr.open_array(write_zarr("data.zarr", DATA)),
    "dask": lambda: da.from_array(DATA, chunks=(70, 5)),
    "sparse": lambda: scipy.sparse.csc_matrix(DATA),
}


@pytest.mark.parametrize("make", STREAMED.values(), ids=STREAMED)
def test_stored_inputs_are_not_loaded(make, monkeypatch):
    data, theirs = make(), sklearn.decomposition.PCA(3, svd_solver="full").fit(DATA)
    for kind in (h5py.Dataset, zarr.Array, da.Array):
        monkeypatch.setattr(kind, "__array__", lambda *_, **__: pytest.fail("it was loaded"))
    for estimator in (PCA(3).fit(data), PCA(3).partial_fit(data)):
        scores = estimator.transform(data)
        close(scores.compute() if isinstance(data, da.Array) else scores, theirs.transform(DATA))
        close(estimator.score(data), theirs.score(DATA))
        assert estimator.n_features_in_ == 12


FRAME = pd.DataFrame(DATA, index=np.arange(300) + 1000).add_prefix("c")
TABLE = pa.Table.from_pandas(FRAME, preserve_index=False)
CUBE = da.from_array(DATA.reshape(300, 3, 4), chunks=(70, 2, 4))
LAZY = {
    "dask": (lambda: da.from_array(DATA, chunks=(70, 5)), da.Array),
    "dask-3d": (lambda: CUBE, da.Array),
    "dask-frame": (lambda: dd.from_pandas(FRAME, 3), da.Array),
    "xarray": (lambda: xr.DataArray(CUBE, dims=["time", "y", "x"]), da.Array),
    "dataset": (lambda: xr.Dataset({"a": (["time", "y", "x"], CUBE)}), da.Array),
    "polars": (lambda: pl.from_arrow(TABLE).lazy(), pl.LazyFrame),
    "arrow": (lambda: pyarrow.dataset.dataset(TABLE), pa.RecordBatchReader),
}


def collected(result):
    if isinstance(result, pa.RecordBatchReader):
        return result.read_pandas()
    return result.collect() if isinstance(result, pl.LazyFrame) else dask.compute(result)[0]


@pytest.mark.parametrize("kind", [PCA, IncrementalPCA])
@pytest.mark.parametrize(("make", "lazy"), LAZY.values(), ids=LAZY)
def test_a_lazy_input_gives_a_lazy_result(make, lazy, kind):
    theirs, ours = sklearn.decomposition.PCA(3, svd_solver="full").fit(DATA), kind(3)
    scores = theirs.transform(DATA)
    for result, expected in (
        (ours.fit_transform(make()), scores),
        (ours.transform(make()), scores),
        (make_pipeline(ours).fit(make()).transform(make()), scores),
        (ours.inverse_transform(ours.transform(make())), theirs.inverse_transform(scores)),
    ):
        assert isinstance(result, lazy)
        close(np.asarray(collected(result)), expected)


@pytest.mark.parametrize("container", ["pandas", "polars"])
@pytest.mark.parametrize("name", LAZY)
def test_set_output_gives_a_lazy_frame_where_its_library_has_one(name, container):
    make, lazy = LAZY[name]
    kinds = {("pandas", da.Array): dd.DataFrame, ("polars", pl.LazyFrame): pl.LazyFrame}
    kind = kinds.get((container, lazy), {"pandas": pd, "polars": pl}[container].DataFrame)
    pipeline = make_pipeline(PCA(5), IncrementalPCA(3)).set_output(transform=container)
    results = [pipeline.fit_transform(make()), pipeline.transform(make())]
    with sklearn.config_context(transform_output=container):
        results.append(IncrementalPCA(3).fit_transform(make()))
    scores = sklearn.decomposition.PCA(3, svd_solver="full").fit_transform(DATA)
    for result in results:
        assert isinstance(result, kind)
        frame = collected(result)
        assert list(frame.columns) == [f"incrementalpca{number}" for number in range(3)]
        close(frame.to_numpy(), scores)
        if (name, container) == ("dask-frame", "pandas"):
            assert frame.index.equals(FRAME.index)


@pytest.mark.parametrize("name", LAZY)
def test_a_lazy_input_reaches_a_regression_as_pandas(name):
    make, target = LAZY[name][0], DATA[:, 0]
    ours = make_pipeline(PCA(3).set_output(transform="pandas"), Ridge()).fit(make(), target)
    theirs = make_pipeline(sklearn.decomposition.PCA(3), Ridge()).fit(DATA, target)
    close(ours.predict(make()), theirs.predict(DATA))


def test_the_budget_holds_for_the_scores_of_a_file():
    estimator = PCA(3).fit(path := write_hdf5("data.h5", DATA)).set_params(memory="1KB")
    with pytest.raises(InputError, match="Raise memory"):
        estimator.transform(path)
    with pytest.raises(InputError, match="Raise memory"):
        estimator.inverse_transform(write_hdf5("scores.h5", DATA[:, :3]))


def test_in_a_pipeline_and_a_search_it_chooses_as_scikit_learn_does():
    data, classes = load_iris(return_X_y=True, as_frame=True)
    ours, theirs = (
        GridSearchCV(
            make_pipeline(kind().set_output(transform="pandas"), LogisticRegression(max_iter=500)),
            {"pca__n_components": [1, 3]},
            cv=3,
        ).fit(data, classes)
        for kind in (PCA, sklearn.decomposition.PCA)
    )
    close(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    frames = (search.best_estimator_[0].transform(data) for search in (ours, theirs))
    pd.testing.assert_frame_equal(*frames, rtol=0, atol=1e-12)


def test_flipping_the_components_flips_the_scores():
    estimator = PCA(2).fit(DATA)
    scores = estimator.transform(DATA)
    estimator.components_ = -estimator.components_
    close(estimator.transform(DATA), -scores)


def test_changes_between_a_batch_and_its_solve_hold():
    estimator = PCA(8).partial_fit(DATA[:5])
    assert (hasattr(estimator, "components_"), "PCA" in estimator._repr_html_()) == (False, True)
    estimator.set_params(n_components=2).mean_ = np.zeros(12)
    close(estimator.transform(DATA), DATA @ estimator.components_.T)
    close(PCA(2).fit(DATA).set_params(whiten=True).transform(DATA).std(axis=0, ddof=1), [1, 1])
    with pytest.raises(InputError, match="12 columns"):
        PCA(50).partial_fit(DATA)


def test_without_the_extras_each_names_its_install_command():
    streampca.fit(DATA, "model.h5")
    program = """
import sys
sys.modules["sklearn"] = sys.modules["matplotlib"] = None
from streampca import *
assert "<table" in load("model.h5")._repr_html_()
for call in (PCA, lambda: plot_scree("model.h5"), lambda: report("model.h5", "a.html")):
    try:
        call()
    except InputError as error:
        print(str(error).split()[-1])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ['".[sklearn]"', '".[plot]"', '".[plot]"'], done.stderr
