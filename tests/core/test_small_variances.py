"""Small variances are right to their own size, against arithmetic of sixty digits."""

import mpmath
import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca import InputError, StreamPCAWarning
from streampca.engine.passes.summing import MergeTree
from streampca.engine.runner import Runner
from streampca.sizes import SIZES
from tests.helpers import assert_close, assert_exact, before_call, centred, doubting, sample, slow


def true_variances(rows, weights=None, center=True):
    with mpmath.workdps(60):
        values = np.vectorize(mpmath.mpf)(rows)
        times = np.ones((len(rows), 1), int) if weights is None else weights[:, None]
        values = values - center * (times * values).sum(axis=0) / int(times.sum())
        covariance = mpmath.matrix((values.T @ (times * values)).tolist()) / (int(times.sum()) - 1)
        found = mpmath.eigsy(covariance, eigvals_only=True)
    return np.array(sorted(map(float, found), reverse=True))


def scaled(seed=0, columns=10):
    scales = np.random.default_rng(seed).permutation(np.logspace(-6, 6, columns))
    return (sample(200, columns, seed=seed) + 3) * scales


def collinear(seed=0, decades=10):
    """Variances that fall by twice as many decades, along axes that mix all the columns."""
    random = np.random.default_rng(seed)
    axes = np.linalg.qr(random.standard_normal((8, 8)))[0]
    return random.standard_normal((300, 8)) * np.logspace(0, -decades, 8) @ axes


def worst_share(found, true):
    return np.abs(found / true - 1).max()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("center", [True, False])
def test_columns_that_differ_in_scale(seed, center, small_tiles):
    rows = scaled(seed)
    model = streampca.fit(rows, center=center)
    assert worst_share(model.explained_variance, true_variances(rows, center=center)) < 1e-12
    assert_close(model.components @ model.components.T, np.eye(10), atol=1e-14)


def test_whitening_and_the_floor_follow():
    rows = scaled()
    model = streampca.fit(rows, "model.h5", whiten=True)
    assert not model.below_floor.any()
    assert_close(np.cov(streampca.load("model.h5").transform(rows).T), np.eye(10), atol=1e-9)
    measures = model.diagnostics(rows)
    assert_close(measures.t2.sum(), 10 * 199, rtol=1e-9)
    assert (measures.spe <= measures.spe_limit).all()


def test_merged_models_are_solved_alike():
    rows = scaled()
    model = streampca.merge(
        [streampca.fit(half, n_components=1) for half in np.split(rows, 2)], n_components=10
    )
    assert worst_share(model.explained_variance, true_variances(rows)) < 1e-12


@pytest.mark.filterwarnings("ignore:Rounding leaves")
def test_rounding_in_large_columns_does_not_pass_for_a_small_component():
    rows = scaled()
    large = np.argsort(-rows.std(axis=0))[:2]
    totals = np.random.default_rng(0).dirichlet(np.ones(7), 200).sum(axis=1)
    extra = np.column_stack([rows, rows[:, large] @ [0.3, 0.7], np.full(200, 5.0), totals])
    with pytest.warns(StreamPCAWarning, match="has rank 10 "):
        model = streampca.fit(extra, whiten=True)
    assert not model.transform(extra)[:, 10:].any()
    assert_close(np.cov(model.transform(extra)[:, :10].T), np.eye(10), atol=1e-6)


def test_the_ordinary_solve_stays_where_it_does_no_harm():
    assert "solved" not in streampca.fit(scaled(), n_components=2).options
    assert "solved" not in streampca.fit(collinear(decades=4), standardize=True).options


def test_past_the_limit_only_refine_asks_for_it(monkeypatch):
    monkeypatch.setattr(SIZES, "most_graded_columns", 9)
    rows = scaled()
    with pytest.warns(StreamPCAWarning, match="--refine"):
        streampca.fit(rows)
    model = streampca.fit(rows, refine=True)
    assert worst_share(model.explained_variance, true_variances(rows)) < 1e-12


@pytest.mark.parametrize("where", [{}, slow({"scheduler": "local", "workers": 2})])
def test_refine_is_as_good_as_an_svd(where):
    rows = collinear()
    true, model = true_variances(rows), streampca.fit(rows, refine=True, **where)
    by_svd = np.linalg.svd(centred(rows), compute_uv=False) ** 2 / 299
    assert worst_share(model.explained_variance, true) <= 10 * worst_share(by_svd, true)
    assert_exact(model, rows)
    rows = scaled()
    model = streampca.fit(rows, **where)
    assert worst_share(model.explained_variance, true_variances(rows)) < 1e-12


@pytest.mark.filterwarnings("ignore:Left out", "ignore:The model leaves out")
@pytest.mark.parametrize("center", [True, False])
def test_refine_takes_the_rows_as_the_first_pass_did(center, small_tiles):
    rows, weights = collinear(decades=8), np.arange(300) % 3
    gappy = np.column_stack([np.full(300, np.nan), rows])
    gappy[[1, 250], 3] = np.nan
    options = {"missing": "drop", "weights": weights, "center": center, "refine": True}
    true = true_variances(np.delete(rows, [1, 250], 0), np.delete(weights, [1, 250]), center)
    assert worst_share(streampca.fit(gappy, **options).explained_variance, true) < 1e-7


@pytest.mark.parametrize("given", [scipy.sparse.csr_array, lambda rows: iter(np.split(rows, 3))])
def test_refine_on_sparse_rows_and_streams(given):
    rows = collinear(decades=8)
    model = streampca.fit(given(rows), refine=True)
    assert worst_share(model.explained_variance, true_variances(rows)) < 1e-7


def test_refine_resumes_with_the_same_bits(small_tiles):
    def interrupt():
        raise KeyboardInterrupt

    np.save("data.npy", np.vstack([collinear(seed) for seed in (0, 0, 0)]))
    options = {"refine": True, "checkpoint_every": 0, "workers": 1}
    whole = streampca.fit("data.npy", **options)
    with before_call(MergeTree, "add", 8, interrupt), pytest.raises(KeyboardInterrupt):
        streampca.fit("data.npy", "model.h5", **options)
    with before_call(Runner, "sum_into", 2, pytest.fail, optional=True):  # the first pass is done
        assert streampca.fit("data.npy", "model.h5", **options).id == whole.id


def test_few_good_digits_of_a_stream_are_pointed_out():
    with pytest.warns(
        StreamPCAWarning, match="under 3 good digits in the variance of PC8.*--refine"
    ):
        streampca.fit(iter([collinear(decades=7)]))


@pytest.mark.parametrize(
    "other", [{"precision": "mixed"}, {"solver": "iterative"}, {"shard": "0/2"}]
)
def test_refine_is_refused_where_it_cannot_be_done(other):
    with pytest.raises(InputError, match=f"refine cannot go with {next(iter(other))}"):
        streampca.fit(collinear(), n_components=2, refine=True, **other)
    with pytest.raises(InputError, match="far more columns than rows"):
        streampca.fit(np.eye(3, 5000), refine=True)


@pytest.mark.parametrize("route", ["covariance", "wide", "iterative"])
@pytest.mark.parametrize("steps", [{}, {"clip": 100}, {"center_by": np.zeros(20)}])
def test_totals_that_are_equal_but_for_rounding_are_not_standardised(route, steps, by):
    rows = sample(20, 30)
    totals = np.random.default_rng(1).dirichlet(np.ones(7), 20).sum(axis=1)
    options = {"n_components": 3, "standardize": True, **steps, **by(route)}
    with pytest.warns(StreamPCAWarning, match=r"count as constant and are not standardised: 30 "):
        model = streampca.fit(np.column_stack([rows, totals]), **options)
    expected = np.linalg.eigvalsh(np.corrcoef(rows.T))[::-1][:3]
    assert_close(model.explained_variance, expected, rtol=1e-12)


@pytest.mark.filterwarnings("ignore:Rounding leaves")
def test_the_iterative_solver_names_the_components_that_it_could_not_finish():
    rows = np.random.default_rng(0).standard_normal((2000, 200))
    rows[:, 0] *= 3e6
    with doubting("not converged for PC2, PC3, .*--solver exact"):
        streampca.fit(rows, n_components=5, solver="iterative")


def test_integers_that_float64_cannot_tell_apart_are_pointed_out():
    rows = np.random.default_rng(0).integers(0, 300, (50, 3))
    rows[:, 1] += 2**62
    with doubting(r"over 2\^53 .*: 1 \(counting"):
        streampca.fit(rows, n_components=1)
