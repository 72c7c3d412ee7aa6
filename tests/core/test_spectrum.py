"""The eigenvalues that are not kept, Minka's choice of k, and North's rule."""

import numpy as np
import pytest
import sklearn.decomposition
from hypothesis import given
from hypothesis import strategies as st

import streampca
from tests.helpers import (
    assert_close,
    assert_exact,
    centred,
    invoke,
    reference,
    sample,
    succeed,
    write_npy,
)


def planted(rows, spreads, seed=0):
    """With just these standard deviations."""
    noise = centred(np.random.default_rng(seed).standard_normal((rows, len(spreads))))
    return np.linalg.qr(noise)[0] * np.sqrt(rows - 1) * spreads


@pytest.mark.parametrize(("route", "shape"), [("covariance", (400, 300)), ("wide", (300, 400))])
def test_a_few_components_come_with_every_eigenvalue(route, shape, by):
    data = sample(*shape)
    streampca.fit(data, "model.h5", n_components=5, **by(route))
    model, expected = streampca.load("model.h5"), reference(data)[0]
    assert_exact(model, data)
    assert_close(model.spectrum, expected, atol=1e-12 * expected[0])


@given(st.integers(2, 14), st.integers(1, 13), st.floats(0.05, 1.5), st.integers(0, 99))
def test_mle_chooses_as_scikit_learn_does_in_any_units(columns, rank, noise, seed):
    random = np.random.default_rng(seed)
    data = random.normal(size=(80, rank)) @ random.normal(size=(rank, columns))
    data += noise * random.normal(size=data.shape)
    expected = sklearn.decomposition.PCA("mle", svd_solver="full").fit(data).n_components_
    for unit in (1, 1e-20):
        assert streampca.fit(data * unit, n_components="mle").n_components == expected


@pytest.mark.parametrize(
    ("spreads", "rank"), [([5, 3, 2, 0, 0, 0], 3), ([4, 4, 1, 1, 1], 2), ([2], 1)]
)
def test_mle_with_zeros_and_ties(spreads, rank):
    write_npy("data.npy", planted(500, spreads))
    assert succeed("reduce data.npy -k mle -o scores.npy")["n_components"] == rank
    assert succeed("merge scores.model.h5 -k mle -o again.h5")["n_components"] == rank


def test_mle_needs_more_rows_than_columns():
    with pytest.raises(streampca.InputError, match="at least as many rows"):
        streampca.fit(sample(5, 9), n_components="mle")


def test_components_within_the_sampling_error_of_a_neighbour_are_marked():
    write_npy("data.npy", planted(200, np.sqrt([10, 5, 4.9, 2, 1, 0.95])))
    summary = succeed("fit data.npy -k 5 -o model.h5")
    assert summary["separated"] == [True, False, False, True, False]
    assert_close(summary["sampling_error"], [1, 0.5, 0.49, 0.2, 0.1], rtol=1e-12)
    assert_close(streampca.load("model.h5").separation[:2], [5, 0.2], rtol=1e-12)
    lines = invoke("inspect model.h5").stdout.splitlines()[1:6]
    assert [not line.endswith("not separated") for line in lines] == summary["separated"]


def test_under_ddof_0_the_scale_of_the_weights_decides_nothing():
    data, options = sample(400, 12), {"n_components": "mle", "ddof": 0}
    one, other = (streampca.fit(data, weights=np.full(400, w), **options) for w in (1, 1000))
    assert_close(one.separation, other.separation, rtol=1e-12)
