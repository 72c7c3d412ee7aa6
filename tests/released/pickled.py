"""These check that the release's pickles work, and are run in the folder that holds them."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd

import streampca
from tests.released.cases import (
    GENES,
    ByTheFile,
    array,
    assert_close,
    assert_same_file,
    assert_solves,
    days_in,
    rows_in,
)


def model(loaded):
    assert type(loaded) is streampca.Model
    assert type(loaded.moments) is streampca.Moments
    file, inputs = ByTheFile("everything.h5"), ("stations-0.nc", "stations-1.nc")
    assert loaded.id == "5222bfc5a92c2b3a"
    assert [origin.path for origin in loaded.inputs] == [f"/data/{name}" for name in inputs]
    rows, days = rows_in(inputs[0]), days_in(inputs[0])
    assert_close(loaded.transform(rows, center_by=days), file.scores(rows, days))
    loaded.save("again.h5")
    assert_same_file("again.h5", "everything.h5")
    merged = streampca.merge(loaded, n_components=4)
    assert_solves(merged, file.entering(rows_in(*inputs), days_in(*inputs)))


def model_on_a_grid(loaded):
    assert type(loaded) is streampca.Model
    assert loaded.id == "2dc376ff40079ef6"
    assert loaded.to_xarray().identical(streampca.load("lagged.h5").to_xarray())
    loaded.save("again.h5")
    assert_same_file("again.h5", "lagged.h5")


def moments(loaded):
    assert type(loaded) is streampca.Moments
    assert (loaded.count, loaded.dropped, loaded.weight, loaded.mixed) == (24, 0, 48, False)
    pooled = streampca.fit(loaded + streampca.Moments.of(array("counts-1.h5")), n_components=3)
    weights = np.append(array("counts-0.h5", "times"), np.ones(24))
    assert_solves(pooled, rows_in("counts-0.h5", "counts-1.h5"), weights)


def pca(loaded):
    assert type(loaded) is streampca.PCA
    rows, more = rows_in("counts-0.h5"), pd.DataFrame(rows_in("counts-1.h5"), columns=GENES)
    assert_solves(loaded.model_, rows)
    assert loaded.model_.column_names == tuple(GENES)
    along = (more.to_numpy() - rows.mean(axis=0)) @ loaded.components_.T
    assert_close(loaded.transform(more), along / np.sqrt(loaded.explained_variance_))
    assert_solves(loaded.partial_fit(more).model_, np.vstack([rows, more]))


def incremental(loaded):
    assert type(loaded) is streampca.IncrementalPCA
    seen, more = rows_in(*["counts-0.h5"] * 50, "counts-1.h5"), rows_in("later.csv")
    assert_solves(loaded.model_, seen)
    assert loaded.partial_fit(more).n_samples_seen_ == len(seen) + len(more)
    assert_solves(loaded.model_, np.vstack([seen, more]))


def diagnostics(loaded):
    now = _judged("diagnostics", confidence=0.9)
    _assert_measures(loaded, now, loaded.t2, loaded.spe)
    assert loaded.confidence == 0.9
    assert_close([loaded.t2_limit, loaded.spe_limit], [now.t2_limit, now.spe_limit])
    np.testing.assert_array_equal(loaded.outliers, now.outliers)


def contributions(loaded):
    now = _judged("contributions")
    _assert_measures(loaded, now, loaded.t2.sum(axis=1), loaded.spe.sum(axis=1))
    assert_close([loaded.t2, loaded.spe], [now.t2, now.spe])


def _judged(method, **options):
    judge = getattr(streampca.load("everything.h5"), method)
    return judge(rows_in("stations-0.nc"), center_by=days_in("stations-0.nc"), **options)


def _assert_measures(loaded, now, t2, spe):
    assert type(loaded) is type(now)
    file = ByTheFile("everything.h5")
    rows = file.entering(rows_in("stations-0.nc"), days_in("stations-0.nc"))
    squares = (rows @ file.file["components"].T) ** 2
    assert_close(t2, (squares / file.file["explained_variance"]).sum(axis=1))
    assert_close(spe, (rows**2).sum(axis=1) - squares.sum(axis=1))


CHECKS = {
    "model": model,
    "model-protocol-0": model,
    "model-with-id": model,
    "model-on-a-grid": model_on_a_grid,
    "moments": moments,
    "pca": pca,
    "incremental": incremental,
    "diagnostics": diagnostics,
    "contributions": contributions,
}


def load(name):
    return pickle.loads(Path(f"{name}.pickle").read_bytes())
