import h5py
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca import InputError
from streampca.sizes import SIZES
from tests.helpers import assert_close, assert_exact, centred
from tests.makers import h5ad

pytestmark = pytest.mark.filterwarnings("ignore:The data has")


def counts(rows, columns, seed=0):
    """Columns from empty to full."""
    random = np.random.default_rng(seed)
    present = random.random((rows, columns)) < np.linspace(0, 1, columns) ** 3
    return (1.0 + random.poisson(2, (rows, columns))) * present


def test_dense_csr_and_csc_give_one_centred_answer():
    data = np.random.default_rng(0).integers(1, 9, (20, 5)) * (np.arange(100) % 2).reshape(20, 5)
    dense = streampca.fit(data)
    for kind in (scipy.sparse.csr_array, scipy.sparse.csc_array):
        model = streampca.fit(kind(data))
        assert_exact(model, data)
        assert_close(model.components, dense.components, atol=1e-13)
        assert_close(model.transform(kind(data)), centred(data) @ dense.components.T, atol=1e-12)


@given(
    st.integers(0, 999),
    st.sampled_from([2, 50, 9000]),
    st.sampled_from([0, 1e4, 1e9]),
    st.booleans(),
)
def test_full_columns_at_any_offset_beside_sparse_ones(seed, rows, offset, drifts):
    data = counts(rows, 12, seed)
    data[:, 11] += offset
    data[rows // 2 * drifts :, 3] += offset  # sparse in some tiles, and full in others
    model = streampca.fit(scipy.sparse.csr_array(data), n_components=2)
    assert_exact(model, data)
    expected = centred(data) @ model.components.T
    scores = model.transform(scipy.sparse.csr_array(data))
    assert_close(scores, expected, atol=1e-12 * np.abs(expected).max())


def test_panels_make_up_the_whole_gram_matrix():
    data = counts(300, 1100)
    gram = streampca.Moments.of(scipy.sparse.csr_array(data)).gram
    assert_close(gram, np.triu(centred(data).T @ centred(data)), atol=1e-10)


def test_sparse_and_dense_inputs_stack():
    data = counts(6000, 8)
    parts = [
        scipy.sparse.csr_array(data[:5000]),
        data[5000:5900],
        scipy.sparse.csc_array(data[5900:]),
    ]
    model = streampca.reduce(parts, "scores.npy", n_components=3, standardize=True)
    assert_close(
        model.components,
        streampca.fit(data, n_components=3, standardize=True).components,
        atol=1e-11,
    )
    assert_close(np.load("scores.npy"), model.transform(data), atol=1e-12)


def test_duplicates_add_up_without_wrapping_and_the_matrix_is_left_as_it_is():
    vectors = np.int8([100, 3, 100, 5, 1]), [1, 0, 1, 0, 1], [0, 3, 4, 5]
    matrix = scipy.sparse.csr_array(vectors, shape=(3, 2))
    for each in (matrix, matrix.tocoo()):
        assert_exact(streampca.fit(each), np.array([[3, 200], [5, 0], [0, 1]]))
    assert (matrix.data.tolist(), matrix.indices.tolist()) == (vectors[0].tolist(), vectors[1])


def test_a_csc_matrix_larger_than_one_bucket(monkeypatch):
    monkeypatch.setattr(SIZES, "sparse_values_sorted_at_once", 500)
    data = counts(3000, 10)
    data[1000:1700] = 0
    model = streampca.reduce(scipy.sparse.csc_array(data), "scores.npy", n_components=3)
    assert_close(np.load("scores.npy"), centred(data) @ model.components.T, atol=1e-12)


@pytest.mark.parametrize(
    ("vector", "at", "value", "message"),
    [
        ("indptr", -1, -(2**31) + 5, r"pointers \(`indptr`\) fall from .* overflow int32"),
        ("indptr", -1, 2**20, r"pointers \(`indptr`\) end at"),
        ("indices", 7, 10, "`indices` outside 0 to 9"),
        ("indices", 7, -1, "`indices` outside 0 to 9"),
        ("data", -1, np.inf, "row 49, column 'g9' .* is inf"),
    ],
)
def test_a_damaged_file_is_refused(vector, at, value, message):
    with h5py.File(h5ad(counts(50, 10)), "a") as file:
        file["X"][vector][at] = value
    with pytest.raises(InputError, match=rf"/X in data\.h5ad.*{message}"):
        streampca.fit("data.h5ad")
