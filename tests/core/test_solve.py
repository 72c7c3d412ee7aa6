import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

import streampca
from streampca import InputError, StreamPCAWarning
from streampca.sizes import SIZES
from tests.helpers import (
    assert_close,
    assert_exact,
    before_call,
    centred,
    noting,
    reference,
    sample,
)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("n_components", [1, 5, 0.5, 0.95, None])
def test_matches_scikit_learn_with_its_signs(n_components, whiten):
    data = sample(300, 12, offset=5)
    ours = streampca.fit(data, n_components=n_components, whiten=whiten)
    theirs = PCA(n_components, whiten=whiten, svd_solver="full").fit(data)
    for name in ("components", "explained_variance", "explained_variance_ratio", "mean"):
        assert_close(getattr(ours, name), getattr(theirs, f"{name}_"), atol=1e-11)
    scores = theirs.transform(data)
    assert_close(ours.transform(data), scores, atol=1e-10)
    assert_close(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-10)


@given(st.integers(0, 2**16), st.integers(1, 8), st.sampled_from([0, 1e4, 1e9]))
def test_the_scores_covariance_is_the_diagonal_of_variances(seed, n_components, offset):
    data = sample(400, 8, seed=seed, offset=offset)
    model = streampca.fit(data, n_components=n_components, ddof=0)
    scores = model.transform(data)
    assert_close(scores.T @ scores / len(data), np.diag(model.explained_variance), atol=1e-12)
    assert np.abs(scores.mean(axis=0)).max() < 1e-12


@pytest.mark.parametrize("ddof", [0, 1])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("center", [False, True])
def test_centring_and_scaling_follow_prcomp(center, standardize, ddof):
    data = sample(200, 5, offset=2) * [1, 10, 1e3, 1e-3, 5]
    prepared = centred(data) if center else data
    if standardize:  # R's scale() divides by the root mean square, centred or not
        prepared = prepared / np.sqrt((prepared**2).sum(axis=0) / (200 - ddof))
    left, singular, _ = np.linalg.svd(prepared, full_matrices=False)
    expected = singular**2 / (200 - ddof)

    model = streampca.fit(data, center=center, standardize=standardize, ddof=ddof)
    assert_close(model.explained_variance, expected, atol=1e-12 * expected[0])
    assert_close(model.explained_variance_ratio.sum(), 1, rtol=1e-12)
    scores = model.transform(data)
    assert_close(np.abs(scores[:, 0]), np.abs(left[:, 0]) * singular[0], atol=1e-8)
    assert_close(model.inverse_transform(scores), data, atol=1e-9)


@pytest.mark.parametrize("precision", ["float64", "mixed"])
@pytest.mark.parametrize("constant", [0, 0.1, 1e9 / 3])
def test_a_constant_column_gets_scale_one(constant, precision):
    data = sample(10_001, 4)
    data[:, 1] = constant
    blocks = [data[:7], data[7:]]
    model = streampca.fit(blocks, n_components=3, standardize=True, precision=precision)
    assert model.scale[1] == 1
    assert_close(model.total_variance, 3, rtol=1e-12)


@pytest.mark.parametrize("offset", [0, 1e3, 1e4, 1e5])
def test_the_identity_at_an_offset(offset):
    model = streampca.fit(np.eye(2, dtype="f4") + np.float32(offset), n_components=1)
    assert_close(model.explained_variance[0], 1, atol=1e-15)
    assert_close(abs(model.components[0] @ [1, -1]), np.sqrt(2), atol=1e-15)


@pytest.mark.parametrize("precision", ["float64", "mixed"])
def test_a_null_component_is_reported_and_whitens_to_zero(precision):
    data = sample(1000, 10)
    data[:, 9] = data[:, 3]
    with pytest.warns(StreamPCAWarning, match="rank 9"):
        model = streampca.fit(data, whiten=True, precision=precision)
    assert (model.explained_variance >= 0).all()
    assert model.below_floor.tolist() == [False] * 9 + [True]
    scores = model.transform(data)
    assert not scores[:, 9].any()
    assert_close(scores[:, :9].var(axis=0, ddof=1), 1, rtol=1e-5)


@pytest.mark.parametrize("n_components", [2, 0.9])
def test_no_variance_gives_zeros_and_a_warning(n_components):
    data = np.full((20, 3), 7.3)
    with pytest.warns(StreamPCAWarning, match="no variance"):
        model = streampca.fit(data, n_components=n_components, standardize=True, whiten=True)
    assert not model.explained_variance.any()
    assert not model.explained_variance_ratio.any()
    assert not model.transform(data).any()


def test_a_flat_spectrum_in_small_blocks():
    data = np.random.default_rng(0).random((500, 20))
    assert_exact(streampca.fit(iter(np.split(data, 20)), n_components=5), data)


@pytest.mark.parametrize("n_components", [1, 2, 7, 60])
@pytest.mark.parametrize("classes", [257, 300])
def test_tied_eigenvalues_all_come_back(classes, n_components):
    data = np.tile(np.eye(classes), (2, 1))
    model = streampca.fit(data, n_components=n_components)
    assert model.n_components == n_components
    assert_exact(model, data)


@pytest.mark.parametrize("fault", ["short", "error"])
def test_a_subset_that_comes_back_short_is_solved_again(monkeypatch, fault):
    real = scipy.linalg.eigh_tridiagonal

    def faulty(*arguments, **options):
        if fault == "error":
            raise np.linalg.LinAlgError
        values, vectors = real(*arguments, **options)
        return values[1:], vectors[:, 1:]

    monkeypatch.setattr(scipy.linalg, "eigh_tridiagonal", faulty)
    data = sample(400, 300)
    with before_call(scipy.linalg, "eigh_tridiagonal", 1):
        model = streampca.fit(data, n_components=5)
    assert model.n_components == 5
    assert_exact(model, data)


@pytest.mark.parametrize("scale", [1e-130, 1e150])
def test_extreme_scales_are_exact(scale):
    data = sample(400, 300)
    expected = streampca.fit(data, n_components=3).explained_variance
    variances = streampca.fit(data * scale, n_components=3).explained_variance
    assert_close(variances / scale**2, expected, rtol=1e-12)


def test_squares_that_underflow_are_refused_only_where_they_matter():
    data = sample(100, 3)
    with pytest.raises(InputError, match="underflow"):
        streampca.fit(data * 1e-170)
    data[:, 1] *= 1e-170
    with pytest.raises(InputError, match=r"column 1 .* underflow"):
        streampca.fit(data, standardize=True)
    assert_exact(streampca.fit(data, n_components=2), data)


def test_squares_that_overflow_only_without_centring_are_refused():
    with pytest.raises(InputError, match="overflow"):
        streampca.fit(np.full((5, 2), 1e200), center=False)


def test_more_columns_than_rows():
    data = sample(5, 30)
    with noting("rank 4"):
        model = streampca.fit(data)
    assert model.n_components == 5
    assert_exact(model, data)


def test_columns_missing_in_every_row_are_left_out():
    data = sample(9000, 6)
    data[:, [0, 4]] = np.nan
    present = data[:, [1, 2, 3, 5]]
    with noting(r"2 columns missing in every row .*: 0, 4"):
        model = streampca.fit(data)
    assert model.column_index.tolist() == [1, 2, 3, 5]
    assert_exact(model, present)
    assert_close(model.inverse_transform(model.transform(data)), data, atol=1e-12)


def test_transform_changes_neither_its_input_nor_the_model():
    data = sample(100, 4)
    np.save("data.npy", data)
    mapped = np.load("data.npy", mmap_mode="r")
    model = streampca.fit(mapped, whiten=True)
    components = model.components.copy()
    np.testing.assert_array_equal(model.transform(mapped), model.transform(mapped))
    np.testing.assert_array_equal(model.components, components)
    np.testing.assert_array_equal(mapped, data)


def test_transform_refuses_the_wrong_width_and_gaps():
    model = streampca.fit(sample(20, 4), n_components=2)
    with pytest.raises(InputError, match="3 columns, but the model has 4"):
        model.transform(sample(5, 3))
    with pytest.raises(InputError, match="3 columns, but a row of the model's scores has 2"):
        model.inverse_transform(sample(5, 3))
    rows = sample(6000, 4)
    rows[5000, 3] = np.nan
    with pytest.raises(InputError, match="row 5000, column 3"):
        model.transform(rows)


@pytest.mark.parametrize("named", [False, True])
def test_the_model_as_a_matrix_and_a_bias(named):
    data = sample(100, 6, offset=5)
    given = pd.DataFrame(data, columns=list("abcdef")) if named else data
    model = streampca.fit(given, n_components=3, exclude=[1], standardize=True, whiten=True)
    matrix, bias = model.affine()
    kept = np.delete(data, 1, axis=1)
    expected = PCA(3, whiten=True).fit_transform(kept / kept.std(axis=0, ddof=1))
    assert_close((kept if named else data) @ matrix + bias, expected, atol=1e-11)


@pytest.mark.parametrize("spectrum", ["falling", "tied", "flat", "short"])
def test_the_search_for_a_few_of_many_components_is_as_exact(spectrum, monkeypatch):
    monkeypatch.setattr(SIZES, "most_graded_columns", 0)  # as at the widths that are searched
    random, size = np.random.default_rng(0), 800
    spreads = {
        "falling": 1 / np.arange(1, size + 1),
        "tied": np.r_[np.full(3, 9), np.full(5, 4), np.full(size - 8, 0.1)],
        "flat": np.linspace(1, 0.999, size),  # which it hands over to the direct solve
        "short": np.r_[3, 2, np.zeros(size - 2)],
    }[spectrum]
    basis = np.linalg.qr(centred(random.standard_normal((900, size))))[0] * spreads
    data = basis @ np.linalg.qr(random.standard_normal((size, size)))[0]
    with warnings.catch_warnings(action="ignore"):  # of the rank
        direct = streampca.fit(data, n_components=5)
        monkeypatch.setattr(SIZES, "largest_direct_solve", 0)
        model = streampca.fit(data, n_components=5)
        limits = [each.diagnostics(data[:1]).spe_limit for each in (model, direct)]
    assert_exact(model, data)
    assert len(model.spectrum) == (size if spectrum == "flat" else 6)
    assert_close(limits[0], limits[1], rtol=0.1)


def test_a_constant_column_near_the_largest_float_has_no_variance():
    data = sample(100, 3)
    model = streampca.fit(np.insert(data, 1, 1e308, axis=1), n_components=3)
    assert_close(model.explained_variance, reference(data)[0], rtol=1e-12)
