"""The jobs that the release 8fb3884 ran for its fixtures, and checks of its pickles."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd

import streampca
from tests.released.cases import (
    GENES,
    assert_close,
    assert_same_file,
    assert_solves,
    rows_in,
    stored,
)

ON_TABLE = {"id_column": "id", "columns": GENES}

# For each model: its input, with a number for the braces, and the options of `reduce`.
# The model is fitted on input 0, and then scores input 1 with no option given.
FITS = {
    "wide": ("wide-{}.npy", {"standardize": True}),
    "sparse": ("cells-{}.h5ad", {"normalize_total": "median", "log1p": True, "top_variable": 5}),
    "regressed": ("doses-{}.csv", ON_TABLE | {"regress_out": ["dose", "batch"]}),
    "clipped": ("doses-{}.csv", ON_TABLE | {"regress_out": "dose", "standardize": True, "clip": 2}),
    "varimax": ("doses-{}.csv", ON_TABLE | {"rotate": "varimax"}),
    "calibrated": ("doses-{}.csv", ON_TABLE),
    "unit": ("vectors-{}.parquet", {"normalize_l2": True, "normalize_scores": True}),
    "snv": ("cells-{}.h5ad", {"normalize": "snv", "center_by": "batch"}),
    "poisson": ("cells-{}.h5ad", {"normalize": "poisson", "column_mask": "chosen"}),
    "pearson": ("cells-{}.h5ad", {"normalize": "pearson", "where": ["row_total>30"]}),
    "estimated": ("marked-{}.csv", {"na_values": [-999], "missing": "em", "max_passes": 3}),
    "absent": (["marked-{}.csv", "narrow.csv"], {"absent_columns": "mean", "columns": GENES[1:]}),
    "variables": ("wind-{}.nc", {"variables": ["u", "v"], "where": ["lat>0"]}),
    "turned": ("turned-{}.csv", {"sample_axes": [1], "exclude": ["g2"]}),
    "conditions": ("cells-{}.h5ad", {"where": ["column!=g1", "batch=a"], "normalize_total": 100}),
    "carried": ("doses-{}.csv", {"carry": ["dose"], "normalize_total": 100}),
    "axes": ("cube-{}.nc", {"sample_axes": ["x", "y"]}),
    "vectors": ("vectors-{}.parquet", {"id_column": "id"}),
    "dialect": ("commas-{}.csv", {"delimiter": ";", "decimal": ",", "encoding": "cp1252"}),
}
# For each nightly job in a bucket: its keys.
NIGHTLY = {"plain": ON_TABLE, "regressed": ON_TABLE | {"regress_out": ["dose"], "rescore": True}}


def input_of(name, number):
    paths = FITS[name][0]
    return paths.format(number) if isinstance(paths, str) else [p.format(number) for p in paths]


def fit(name, output):
    """Run a job, and return its model, which is also saved beside the scores."""
    model = streampca.reduce(input_of(name, 0), output, n_components=3, **FITS[name][1])
    if name == "calibrated":
        path = Path(output).with_suffix(".model.h5")
        model = streampca.calibrate(model, "doses-2.csv", path, confidence=0.9, overwrite=True)
    return model


def score(model, name, output):
    return streampca.transform(model, input_of(name, 1), output, dtype="float64", diagnostics=True)


def assert_same_scores(path, released):
    """Compare all that two files hold, with their labels, ids and limits."""
    found, expected = stored(path), stored(released)
    np.testing.assert_array_equal(found["component"], expected["pc"])  # where 0.1 had no labels
    for each in (found, expected):
        for key in [key for key in each if key.partition("@")[0] == "component"]:
            del each[key]
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        if values.dtype.kind == "f":
            scale = max(np.nanmax(np.abs(values), initial=0), 1)
            np.testing.assert_allclose(
                found[key], values, rtol=0, atol=1e-11 * scale, err_msg=key, strict=True
            )
        elif not key.endswith(("_LIST", "@streampca_version", "@_NCProperties")):
            np.testing.assert_array_equal(found[key], values, err_msg=key, strict=True)


def model(loaded, name):
    assert type(loaded) is streampca.Model
    assert loaded.id == stored(f"{name}.model.h5")["@model_id"].astype(str)
    score(loaded, name, "now.h5")
    assert_same_scores("now.h5", f"{name}.later.h5")
    loaded.save("again.h5")
    assert_same_file("again.h5", f"{name}.model.h5")


def moments(loaded):
    assert type(loaded) is streampca.Moments
    assert (loaded.count, loaded.weight) == (24, 48)
    pooled = streampca.fit(loaded + streampca.Moments.of(rows_in("doses-1.csv")), n_components=3)
    weights = np.append(1 + np.arange(24) % 3, np.ones(24))
    assert_solves(pooled, rows_in("doses-0.csv", "doses-1.csv"), weights)


def regressed_moments(loaded):
    now = streampca.load("regressed.model.h5").moments
    assert type(loaded) is type(now)
    assert (loaded + loaded).count == 48
    np.testing.assert_array_equal((loaded + loaded).gram, (now + now).gram)
    np.testing.assert_array_equal(loaded.mean, now.mean)


def pca(loaded):
    assert type(loaded) is streampca.PCA
    rows, more = rows_in("doses-0.csv"), pd.DataFrame(rows_in("doses-1.csv"), columns=GENES)
    assert_solves(loaded.model_, rows)
    assert loaded.feature_names_in_.tolist() == GENES
    along = (more.to_numpy() - rows.mean(axis=0)) @ loaded.components_.T
    assert_close(loaded.transform(more), along / np.sqrt(loaded.explained_variance_))
    assert_solves(loaded.partial_fit(more).model_, np.vstack([rows, more]))


def incremental(loaded):
    assert type(loaded) is streampca.IncrementalPCA
    seen, more = rows_in(*["doses-0.csv"] * 50, "doses-1.csv"), rows_in("doses-2.csv")
    assert loaded.partial_fit(more).n_samples_seen_ == len(seen) + len(more)
    assert_solves(loaded.model_, np.vstack([seen, more]))


def diagnostics(loaded):
    now = streampca.load("calibrated.model.h5").diagnostics(rows_in("doses-1.csv"))
    assert type(loaded) is type(now)
    released = stored("calibrated.later.h5")
    assert_close([loaded.t2, loaded.spe], [released["t2"], released["spe"]])
    assert_close([loaded.t2_limit, loaded.spe_limit], [now.t2_limit, now.spe_limit])
    assert (loaded.confidence, loaded.outliers.tolist()) == (0.99, now.outliers.tolist())


def contributions(loaded):
    now = streampca.load("calibrated.model.h5").contributions(rows_in("doses-1.csv"))
    assert type(loaded) is type(now)
    assert_close([loaded.t2, loaded.spe], [now.t2, now.spe])


CHECKS = {f"model-{name}": lambda loaded, name=name: model(loaded, name) for name in FITS} | {
    "moments": moments,
    "regressed-moments": regressed_moments,
    "pca": pca,
    "incremental": incremental,
    "diagnostics": diagnostics,
    "contributions": contributions,
}


def load(name):
    return pickle.loads(Path(f"{name}.pickle").read_bytes())
