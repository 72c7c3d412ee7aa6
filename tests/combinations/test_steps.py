"""Formats, routes, steps and ways with gaps are tried together, against plain NumPy.

Every format meets every route and every way with gaps. Each case draws its steps from a seed.
"""

from functools import partial
from itertools import product
from zlib import crc32

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import streampca
from tests import makers
from tests.helpers import assert_close, read_output, sample, write_hdf5, write_npy, write_zarr

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")

ROWS, COLUMNS, KEPT = 30, 48, 3
ROUTES = ["covariance", "wide", "iterative"]
POLICIES = ["error", "drop", "drop-columns", "mean"]


def netcdf3(data):
    encoding = {"X": {"dtype": "i2", "scale_factor": 0.5, "add_offset": 10.0, "_FillValue": -999}}
    makers.gridded(data).to_netcdf("data.nc", format="NETCDF3_CLASSIC", encoding=encoding)
    return "data.nc"


def three_files(data):
    return [
        write_npy("a.npy", np.asfortranarray(data[:7])),
        write_hdf5("b.h5", data[7:8].astype("f8")),
        write_zarr("c.zarr", data[8:], chunks=(9, 20)),
    ]


FORMATS = {
    "HDF5": partial(write_hdf5, "data.h5", chunks=(7, 9), **makers.GZIP),
    "Zarr": partial(write_zarr, "data.zarr", chunks=(8, 12), shards=(16, 24)),
    "NetCDF 3 packed": netcdf3,
    "h5ad CSR": makers.h5ad,
    "h5ad CSC": partial(makers.h5ad, kind=scipy.sparse.csc_matrix),
    "loom": makers.loom,
    "MATLAB sparse": partial(makers.matlab, sparse=True),
    "Parquet": makers.parquet,
    "CSV": partial(makers.text, index=False),
    "three files": three_files,
    "DataFrame": makers.frame,
    "masked array": lambda data: np.ma.array(np.nan_to_num(data, nan=7), mask=np.isnan(data)),
    "Dask array": partial(da.from_array, chunks=(11, 20)),
}
CASES = [
    (kind, route, missing)
    for (i, kind), (j, route), (k, missing) in product(*map(enumerate, (FORMATS, ROUTES, POLICIES)))
    if (i + j + k) % 2 == 0  # half of them, in which every pair still meets
]


def draw_counts(random, missing):
    """Whole numbers, which every format holds exactly, with a column that is never there."""
    rates = np.exp(sample(ROWS, COLUMNS, seed=random.integers(999)) + random.normal(1, 1, COLUMNS))
    data = random.poisson(rates).astype("f8")
    data[:3] += random.permuted(np.tile([[1], [2], [4]], COLUMNS), axis=0)  # so that all vary
    data[20] = 0
    data[:, random.integers(COLUMNS)] = np.nan
    if missing != "error":
        data[random.integers(6, 12, 5), random.integers(0, COLUMNS, 5)] = np.nan
    return data


def draw_options(random):
    """The first 12 rows, which have the gaps, are always fitted."""
    mask, weights = random.random(ROWS) < 0.8, random.integers(0, 4, ROWS)
    mask[:12], weights[:12] = True, np.maximum(weights[:12], 1)
    choices = [
        {"row_mask": mask},
        {"weights": weights},
        {"normalize_total": [100, "median"][random.integers(2)]},
        {"log1p": True},
        {"normalize_l2": True},
        {"columns": "3:"},
        {"center_by": np.arange(ROWS) % 2},
        {"standardize": True},
        {"standardize": True, "clip": 1.5},
        {"column_weights": random.uniform(0.5, 2, COLUMNS)},
        {"whiten": True},
        {"ddof": 0},
    ]
    chosen = [choice for choice in choices if random.random() < 0.35]
    return {name: value for choice in chosen for name, value in choice.items()}


def prepare(data, missing, options):
    """The rows as they are projected, the rows fitted (with repeats) and the columns used."""
    scored = options.get("row_mask", np.ones(ROWS, bool))
    fitted = np.repeat(np.arange(ROWS), scored * options.get("weights", 1))
    values = data.copy()
    if total := options.get("normalize_total"):
        sums = np.nansum(values, axis=1)
        total = np.median(sums[fitted][sums[fitted] > 0]) if total == "median" else total
        values *= (total / np.where(sums > 0, sums, 1))[:, None]
    if "log1p" in options:
        values = np.log1p(values)
    if "normalize_l2" in options:
        lengths = np.sqrt(np.nansum(values**2, axis=1))
        values /= np.where(lengths > 0, lengths, 1)[:, None]

    gaps = np.isnan(data[fitted])
    columns = np.flatnonzero(~(gaps.any(axis=0) if missing == "drop-columns" else gaps.all(axis=0)))
    columns = columns[columns >= 3] if "columns" in options else columns
    values = values[:, columns]
    if missing == "drop":
        scored = scored & ~np.isnan(values).any(axis=1)
        fitted = fitted[scored[fitted]]

    def centred(values):
        return np.nan_to_num(values - np.nanmean(values[fitted], axis=0))

    if (groups := options.get("center_by")) is not None:
        for group in np.unique(groups):
            values[groups == group] -= np.nanmean(values[fitted[groups[fitted] == group]], axis=0)
    if "standardize" in options:
        spread = centred(values)[fitted].std(axis=0, ddof=options.get("ddof", 1))
        values = (values - np.nanmean(values[fitted], axis=0)) / spread
    if "clip" in options:
        values = values.clip(-options["clip"], options["clip"])
    values = centred(values) * options.get("column_weights", np.ones(COLUMNS))[columns]
    return np.where(scored[:, None], values, np.nan), fitted, columns


@pytest.mark.parametrize(("kind", "route", "missing"), CASES)
def test_a_job_gives_the_svd_of_the_prepared_rows(by, kind, route, missing):
    random = np.random.default_rng(crc32(f"{kind} {route} {missing}".encode()))
    data, options = draw_counts(random, missing), draw_options(random)
    stored = FORMATS[kind](data.astype("f4"))
    job = {"n_components": KEPT, "missing": missing, "dtype": "float64"} | by(route)
    job["allow"] = "row-totals"  # which take in the columns that are not selected
    model = streampca.reduce(stored, "scores.npy", **job, **options)

    values, fitted, columns = prepare(data, missing, options)
    assert (model.options["route"], model.rows) == (route, len(set(fitted)))
    np.testing.assert_array_equal(model.column_index, columns)
    _, singular, vectors = np.linalg.svd(values[fitted], full_matrices=False)
    variances = singular**2 / (len(fitted) - options.get("ddof", 1))
    assert_close(model.explained_variance, variances[:KEPT], atol=1e-12 * variances[0])
    assert_close(model.total_variance, variances.sum(), rtol=1e-12)

    # An error in the covariance turns a component by that much over the gap to its neighbours.
    turn = 1e-12 * variances[0] / -np.diff(variances[: KEPT + 1]).max()
    assert turn < 1e-9
    vectors = vectors[:KEPT] * np.sign((vectors[:KEPT] * model.components).sum(axis=1))[:, None]
    assert_close(model.components, vectors, atol=turn)
    scores = values @ vectors.T / (np.sqrt(variances[:KEPT]) if "whiten" in options else 1)
    bound = turn * np.nanmax(np.abs(scores))
    assert_close(read_output("scores.npy"), scores, atol=bound)
    marks = {name: options[name] for name in ("row_mask", "center_by") if name in options}
    assert_close(model.transform(data, **marks), scores, atol=bound)

    model.save("saved.h5")
    loaded = streampca.load("saved.h5")
    assert loaded.id == model.id == streampca.load("scores.model.h5").id
    np.testing.assert_array_equal(loaded.transform(data, **marks), model.transform(data, **marks))
    streampca.transform("saved.h5", stored, "again.npy", dtype="float64", **marks)
    assert_close(read_output("again.npy"), scores, atol=bound)
