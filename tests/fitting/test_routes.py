"""Every route and every way with gaps, against an SVD of data prepared by NumPy."""

import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import streampca
from streampca import InputError
from streampca.engine.passes import summing
from streampca.fitting import wide
from streampca.io.readers.hdf5 import Hdf5Source
from streampca.sizes import SIZES
from tests.helpers import (
    assert_close,
    assert_exact,
    before_call,
    centred,
    contents,
    doubting,
    invoke,
    noting,
    reference,
    sample,
    succeed,
    write_hdf5,
    write_npy,
)

ROUTES = ["covariance", "wide", "iterative"]
STORES = {
    "array": lambda data: data,
    "sparse": scipy.sparse.csr_array,
    "two arrays": lambda data: [data[:7], np.asfortranarray(data[7:])],
    "mixed": lambda data: [scipy.sparse.csc_array(data[:7]), data[7:]],
}


def planted(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    factors = random.standard_normal((rows, 4)) * [8, 4, 2, 1]
    return factors @ random.standard_normal((4, columns)) + random.standard_normal((rows, columns))


def prepared(data, missing, center, standardize):
    """The kept rows and columns, and their values as they enter the covariance."""
    gaps = np.isnan(data)
    columns = ~gaps.any(axis=0) if missing == "drop-columns" else ~gaps.all(axis=0)
    rows = ~gaps[:, columns].any(axis=1) if missing == "drop" else np.ones(len(data), bool)
    values = data[rows][:, columns]
    if center:  # before filling, since at a large offset a mean is rounded
        values = values - np.nanmean(values, axis=0)
    values = np.where(np.isnan(values), np.nanmean(values, axis=0), values)
    values = centred(values) if center else values
    if standardize:
        values = values / np.sqrt((values**2).sum(axis=0) / (len(values) - 1))
    return rows, columns, values


@pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("missing", ["error", "drop", "drop-columns", "mean"])
@settings(max_examples=12)
@given(
    st.integers(0, 999),
    st.sampled_from(list(STORES)),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 1e9]),
)
def test_every_route_gives_the_svd(by, route, missing, seed, store, center, standardize, offset):
    random, data = np.random.default_rng(seed), planted(30, 120, seed)
    data[:, :60] *= random.random((30, 60)) < 0.3
    data[:2, :60] += 1
    data[:, 60:] += offset
    data[:, [0, 77]] = np.nan
    if missing != "error":
        data[random.integers(2, 30, 6), random.integers(0, 120, 6)] = np.nan
    options = {"center": center, "standardize": standardize, "missing": missing} | by(route)
    model = streampca.fit(STORES[store](data), n_components=3, **options)

    rows, columns, values = prepared(data, missing, center, standardize)
    assert (model.options["route"], model.rows_dropped) == (route, (~rows).sum())
    np.testing.assert_array_equal(model.column_index, np.flatnonzero(columns))
    covariance = values.T @ values / (len(values) - 1)
    expected = np.linalg.svd(values, compute_uv=False)[:3] ** 2 / (len(values) - 1)
    bound, vectors = 1e-12 * expected[0], model.components
    assert np.abs(model.explained_variance - expected).max() <= bound
    assert np.abs(vectors @ covariance - expected[:, None] * vectors).max() <= bound
    assert_close(model.total_variance, covariance.trace(), rtol=1e-12)

    scores = model.transform(scipy.sparse.csr_array(data) if store == "sparse" else data)
    assert np.isnan(scores[~rows]).all()
    assert_close(scores[rows], values @ vectors.T, atol=1e-12 * expected[0] ** 0.5)


@pytest.mark.parametrize("route", ROUTES)
def test_a_stray_gap_is_named_where_it_lies(by, route):
    data = planted(12, 20).reshape(12, 4, 5)
    data[:, 0, :2] = data[11, 2, 3] = np.nan
    inputs = [write_npy("a.npy", data[:5]), write_npy("b.npy", data[5:])]
    with pytest.raises(InputError, match=r"b\.npy: row 6, column 13 \[2, 3\] .* missing"):
        streampca.fit(inputs, n_components=2, **by(route))


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("blank", [slice(0, 650), slice(400, 800), slice(1200, None)])
def test_a_column_that_is_missing_for_whole_segments_drops_just_those_rows(blank):
    data = sample(2000, 4, offset=1e6)
    data[blank, 1] = data[1000, 3] = np.nan
    assert_exact(streampca.fit(data, missing="drop"), data[~np.isnan(data).any(axis=1)])


def test_what_was_done_about_gaps_is_counted_and_planned():
    data = sample(100, 5)
    data[:, 0] = data[[3, 9], 2] = data[9, 4] = np.nan
    write_npy("data.npy", data)
    keys = "rows", "rows_dropped", "values_imputed", "columns_left_out"
    for missing, counts, passes in [
        ("drop", [98, 2, 0, 1], 2),
        ("mean", [100, 0, 3, 1], 3),
        ("drop-columns", [100, 0, 0, 3], 2),
    ]:
        line = f"reduce data.npy -k 2 --missing {missing} -o {missing}.npy"
        plan = invoke(f"{line} --dry-run").stdout
        assert (plan.count("Pass "), "an extra pass" in plan) == (passes, passes == 3)
        assert list(map(succeed(line).get, keys)) == counts
        again = succeed(f"transform {missing}.model.h5 data.npy -o again.npy --overwrite")
        assert list(map(again.get, keys)) == [100, *counts[1:]]
        np.testing.assert_array_equal(np.load("again.npy"), np.load(f"{missing}.npy"))
    data[50, 1] = np.nan
    with pytest.raises(InputError, match=r"row 50, column 1 .* missing=.drop., .mean. or .em."):
        streampca.load("drop-columns.model.h5").transform(data)


@pytest.mark.filterwarnings("ignore:Filled")
def test_imputed_models_merge_only_where_their_means_agree():
    data = sample(200, 4) + np.arange(200)[:, None] / 50
    data[::7, 1] = np.nan
    paths = [write_npy("a.npy", data[:80]), write_npy("b.npy", data[80:])]
    shards = [streampca.fit(paths, missing="mean", shard=(index, 3)) for index in range(3)]
    assert_exact(streampca.merge(shards), np.where(np.isnan(data), np.nanmean(data, axis=0), data))
    assert_exact(
        streampca.fit(iter(np.split(data, 4)), missing="mean"),
        prepared(data, "mean", True, False)[2],
    )
    with pytest.raises(InputError, match="did not fill their gaps with the same means"):
        streampca.merge([streampca.fit(path, missing="mean") for path in paths])
    with pytest.raises(
        InputError, match='missing="mean", and model 1 of the list with missing="error"'
    ):
        streampca.merge([streampca.fit(paths[0], missing="mean"), streampca.fit(sample(9, 4))])


def test_ten_rows_of_200_000_columns_are_solved_through_the_small_side():
    data = planted(10, 200_000) + 1e9
    with noting("rank 9"):
        model = streampca.fit(write_npy("data.npy", data), output="model.h5", memory="300MB")
    assert_exact(model, data)
    assert "the wide route makes none" in invoke("merge model.h5 -o merged.h5").stderr


def test_the_shape_chooses_the_route():
    def route(rows, columns, **options):
        path = write_npy("data.npy", np.zeros((rows, columns), "u1"))
        return streampca.fit(path, n_components=2, dry_run=True, **options)["route"]

    assert (route(9, 4096), route(9, 4097), route(4097, 4097)) == (
        "covariance",
        "wide",
        "covariance",
    )
    assert route(9, 4097, shard="0/2") == "covariance"


def test_a_fraction_of_the_variance_on_the_wide_route(by):
    data = planted(40, 300)
    expected = streampca.fit(data, n_components=0.95, whiten=True)
    model = streampca.reduce(data, "scores.npy", n_components=0.95, whiten=True, **by("wide"))
    assert_close(model.components, expected.components, atol=1e-12)
    assert_close(np.load("scores.npy"), expected.transform(data), atol=1e-11)


@pytest.mark.parametrize(("width", "decodes"), [(20_000, 1), (5000, 2)])
def test_chunks_of_whole_rows_are_decoded_only_once(monkeypatch, width, decodes):
    data = planted(24, 20_000).astype("f4")
    path = write_hdf5("data.h5", data, chunks=(1, width), shuffle=True)
    decoded, real = [], Hdf5Source._decode_here
    monkeypatch.setattr(Hdf5Source, "_decode_here", lambda *each: decoded.append(1) or real(*each))
    assert_exact(streampca.fit(path, n_components=3, output="model.h5"), data)
    assert len(decoded) == decodes * data.size // width
    assert set(contents()) == {"data.h5", "model.h5"}


def test_the_iterative_solver_reports_its_true_residuals():
    data = np.random.default_rng(0).random((300, 200))  # a flat spectrum, which takes restarts
    covariance = np.cov(data, rowvar=False)
    with doubting("has not converged: after 3 iterations"):
        early = streampca.fit(data, n_components=3, solver="iterative", max_passes=3)
    model = streampca.fit(data, n_components=3, solver="iterative")
    assert model.options["iterations"] > 6
    assert model.residuals.max() <= 1e-8 < early.residuals.max()
    for each in (early, model):
        errors = each.components @ covariance - each.explained_variance[:, None] * each.components
        residuals = np.linalg.norm(errors, axis=1) / each.explained_variance[0]
        assert_close(each.residuals, residuals, atol=1e-13)
    assert_exact(model, data, tolerance=1e-8)


@pytest.mark.filterwarnings("ignore:The data has")
@pytest.mark.parametrize(
    "data", [np.tile(np.eye(90), (2, 1)), planted(4, 90), np.ones((9, 90)), planted(50, 4)]
)
def test_the_iterative_solver_with_ties_and_low_rank(data):
    assert_exact(streampca.fit(data, n_components=4, solver="iterative", tolerance=1e-13), data)


def test_the_iterative_solver_goes_on_beside_a_vast_first_variance():
    data = np.random.default_rng(0).standard_normal((400, 300)) * np.r_[1e5, np.ones(299)]
    model = streampca.fit(data, n_components=4, solver="iterative")
    assert_close(model.explained_variance, reference(data)[0][:4], rtol=1e-4)


STOPS = {
    "copy": ("", summing.MergeTree, 2),
    "gaps": ("", summing.MergeTree, 5),
    "gram": ("", summing.MergeTree, 8),
    "loadings": ("", wide._LoadingsCollector, 2),
    "survey": ("--solver iterative", summing.MergeTree, 2),
    "products": ("--solver iterative", summing.MergeTree, 6),
    "means": ("--columns 0:50 --missing mean", summing.MergeTree, 1),
}


@pytest.fixture
def stopped(monkeypatch):
    monkeypatch.setattr(SIZES, "segment_values", 1)
    monkeypatch.setattr(SIZES, "longest_wide_segment", 1)
    monkeypatch.setattr(SIZES, "tile_rows_cap", 32)
    data = planted(190, 9000).astype("f4")
    data[100, 10] = np.nan
    write_hdf5("data.h5", data, chunks=(1, 9000))

    def stop_at(stage):
        flags, owner, calls = STOPS[stage]
        line = f"reduce data.h5 -k 2 --missing drop {flags} --workers 2 -o out/scores.npy"
        for folder in ("out", "whole"):
            Path(folder).mkdir()
        succeed(line.replace("out/", "whole/").replace("--workers 2", "--workers 1"))
        with before_call(owner, "add", calls, partial(signal.raise_signal, signal.SIGINT)):
            assert invoke(line).exit_code == 130
        return line

    return stop_at


@pytest.mark.parametrize("stage", STOPS)
def test_each_pass_resumes_to_the_same_bytes(stopped, stage):
    result = invoke(stopped(stage))
    assert ("Resuming" in result.stderr, "set aside" in result.stderr) == (True, False)
    assert contents("out") == contents("whole")


def test_a_damaged_scratch_copy_is_made_again(stopped):
    line = stopped("gram")
    with min(Path("out").glob(".*/fitting/*")).open("r+b") as copy:
        copy.write(b"flip")
    assert "damaged, so it was set aside" in invoke(line).stderr
    assert contents("out") == contents("whole")
