"""A few components that need no moments come by iteration, where that is cheaper, and exactly."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca.fitting import fit
from tests.helpers import (
    assert_close,
    assert_exact,
    assert_same_up_to_signs,
    reference,
    sample,
    write_hdf5,
)

DATA = sample(900, 300, offset=1e4)
FEW = {"n_components": 4, "moments": False}


@pytest.fixture
def worth(monkeypatch):
    """Call it with the passes that a search is to be worth, as it is for far larger data."""
    return lambda passes: monkeypatch.setattr(fit, "passes_worth_searching", lambda *_: passes)


def route_for(shape, density=None, **options):
    if density:
        rows = scipy.sparse.random_array(shape, density=density, format="csr", random_state=0)
    else:
        rows = np.broadcast_to(np.float32(1), shape)
    return streampca.fit(rows, dry_run=True, **FEW | options)["route"]


@pytest.mark.slow
def test_shape_type_and_count_choose_the_route():
    assert route_for((8000, 6000)) == route_for((20_000, 8000), 0.001) == "iterative"
    assert route_for((8000, 6000), workers=1, memory="900MB") == "iterative"
    assert route_for((100_000, 200)) == route_for((8000, 6000), n_components=1000) == "covariance"
    assert route_for((300, 50_000)) == "wide"


@pytest.mark.parametrize(
    "options", [{"moments": True}, {"solver": "exact"}, {"n_components": 0.5}, {"refine": True}]
)
def test_a_job_that_wants_the_covariance_gets_it(options, worth):
    worth(100)
    assert route_for((900, 300), **options) == "covariance"


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array, lambda x: write_hdf5("x", x)])
def test_a_search_keeps_the_exact_promise(kind, worth, each_kernel):
    worth(100)
    rows = np.maximum(DATA - 1e4, 0) if kind is scipy.sparse.csr_array else DATA
    model = streampca.fit(given := kind(rows), **FEW)
    assert model.options["route"] == "iterative"
    assert_exact(model, rows)
    assert streampca.fit(given, workers=1, **FEW).id == model.id


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-11, 1e-9, 1e-7, 1e-5])
@pytest.mark.parametrize("copies", [3, 5, 6, 9])
def test_a_search_in_memory_finds_every_copy_of_a_variance(gap, copies, worth):
    worth(100)
    tied, rest = 2 + gap * np.arange(copies)[::-1], np.linspace(0.5, 0.01, 297 - copies)
    variances = np.r_[2.1, tied, 1.99, 1.98, rest]
    random = np.random.default_rng(copies)
    noise = random.standard_normal((400, 300))
    left, right = (np.linalg.qr(each)[0] for each in (noise - noise.mean(axis=0), noise[:300].T))
    rows = left * np.sqrt(399 * variances) @ right
    model = streampca.fit(scipy.sparse.csr_array(rows), n_components=copies + 1, moments=False)
    assert model.options["route"] == "iterative"
    assert_close(model.explained_variance, variances[: copies + 1], atol=2e-12)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_a_search_in_memory_takes_rows_of_a_low_rank(count, worth):
    worth(100)
    few = scipy.sparse.random_array((count + 2, 300), density=0.1, format="csr", random_state=0)
    rows = few[np.arange(900) % (count + 2)]
    model = streampca.fit(rows, n_components=count, moments=False, allow="repeats")
    assert model.options["route"] == "iterative"
    assert_close(model.explained_variance, reference(rows.toarray())[0][:count], rtol=1e-12)


def test_a_search_that_does_not_converge_gives_way(worth):
    worth(2)
    model = streampca.reduce(write_hdf5("x", DATA), "scores.npy", **FEW)
    assert model.id == streampca.fit(DATA, solver="exact", **FEW).id
    assert np.array_equal(np.load("scores.npy"), model.transform(DATA))


@pytest.mark.parametrize(("factor", "route"), [(100, "iterative"), (3000, "covariance")])
def test_one_large_column_costs_the_other_components_no_digits(factor, route, worth):
    worth(100)
    rows, passes = DATA * np.r_[factor, np.ones(299)], set()
    model = streampca.fit(rows, progress=lambda name, *_: passes.add(name), **FEW)
    assert model.options["route"] == route
    assert_same_up_to_signs(model.components.T, reference(rows)[1][:4].T, atol=1e-10)
    assert route == "iterative" or len(passes) <= 5


@pytest.mark.parametrize("solver", ["arpack", "randomized"])
def test_the_estimator_searches_when_scikit_learn_would(solver, worth):
    worth(100)
    rows = sample(1100, 1001, offset=1e4)
    estimator = streampca.PCA(4, svd_solver=solver).fit(rows)
    assert estimator.model_.options["route"] == "iterative"
    assert_exact(estimator.model_, rows)
    left = np.linalg.eigvalsh(np.cov(rows.T))[:-4]
    assert_close(estimator.noise_variance_, left.mean(), rtol=1e-10)
    with pytest.raises(ValueError, match="Give all the rows to partial_fit"):
        estimator.partial_fit(rows)
    assert streampca.PCA(4, svd_solver=solver).fit(DATA).partial_fit(DATA).n_samples_seen_ == 1800
