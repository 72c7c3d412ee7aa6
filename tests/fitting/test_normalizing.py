"""Each way of `--normalize` matches its published formula, and so does ranking within batches."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

import streampca
from streampca import InputError
from tests.helpers import assert_close, assert_exact, noting, sample, write_hdf5
from tests.nightly.nights import configure, current, deliver, night

COUNTS = np.random.default_rng(0).poisson(np.exp(2 * sample(300, 20))).astype("f8")
COUNTS[7], COUNTS[:, 11] = 0, 0


def snv(data):
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(
            (data - data.mean(axis=1)[:, None]) / data.std(axis=1, ddof=1)[:, None]
        )


@np.errstate(invalid="ignore")
def poisson(data):
    """G^(-1/2) D H^(-1/2), from Keenan and Kotula (2004), with the sums that HyperSpy takes."""
    return np.nan_to_num(data / np.sqrt(np.outer(data.sum(axis=1), data.sum(axis=0))))


@np.errstate(invalid="ignore")
def pearson(data):
    means = np.outer(data.sum(axis=1), data.sum(axis=0)) / data.sum()
    limit = len(data) ** 0.5
    return np.nan_to_num((data - means) / np.sqrt(means + means**2 / 100)).clip(-limit, limit)


@pytest.mark.parametrize("formula", [snv, poisson, pearson])
@pytest.mark.parametrize("kind", [np.uint16, scipy.sparse.csr_array])
@pytest.mark.parametrize("route", ["covariance", "wide", "iterative"])
def test_against_the_formula(formula, kind, route, by):
    data = COUNTS[:15] if route == "wide" else COUNTS
    model = streampca.fit(kind(data), n_components=4, normalize=formula.__name__, **by(route))
    assert_exact(model, formula(data), 1e-11 if route == "iterative" else 1e-12)
    expected = (formula(data) - model.mean) @ model.components.T
    assert_close(model.transform(kind(data[:9])), expected[:9], atol=1e-12)


@pytest.mark.parametrize(("value", "lacking"), [(1.7e308, "mean"), (1e200, "length")])
def test_snv_refuses_a_row_that_overflows_and_never_takes_it_for_missing(value, lacking):
    rows = np.random.default_rng(0).random((100, 40))
    rows[3, 5], rows[45, 17:19] = np.nan, value
    with pytest.raises(streampca.InputError, match=f"row 45, column 17 .* row's {lacking}") as info:
        streampca.fit(rows, n_components=2, normalize="snv", missing="mean")
    assert f"is {value:.6g}," in str(info.value)


def test_snv_far_from_zero_with_gaps_and_a_flat_row():
    data = sample(50, 9, offset=1e9)
    data[3], data[5, 2] = 0.1, np.nan
    expected = scipy.stats.zscore(np.delete(data, 3, 0) - 1e9, axis=1, ddof=1, nan_policy="omit")
    with noting("leaves out 1 column"):
        model = streampca.fit(data, n_components=3, normalize="snv", missing="drop-columns")
    assert_exact(model, np.delete(np.insert(expected, 3, 0, axis=0), 2, 1))


def test_poisson_scaling_is_undone_as_hyperspy_does():
    model = streampca.fit(COUNTS, n_components=3, normalize="poisson", center=False)
    left, singular, right = np.linalg.svd(poisson(COUNTS), full_matrices=False)
    roots = np.sqrt(np.outer(COUNTS.sum(axis=1), COUNTS.sum(axis=0)))
    expected = (left * singular)[:, :3] @ right[:3] * roots
    assert_close(model.inverse_transform(model.transform(COUNTS)), expected, atol=1e-10)


def test_columns_are_ranked_by_their_residuals_which_are_then_taken_again():
    chosen = np.sort(pearson(COUNTS).var(axis=0).argsort()[-8:])
    groups = np.arange(300) % 2
    model = streampca.fit(
        COUNTS, normalize="pearson", top_variable=8, center_by=groups, n_components=3
    )
    np.testing.assert_array_equal(model.column_index, chosen)
    values = pd.DataFrame(pearson(COUNTS[:, chosen]))
    assert_exact(model, values - values.groupby(groups).transform("mean"))


def test_a_column_that_varies_only_between_batches_is_not_chosen():
    data, batches = sample(300, 4) * [1, 3, 5, 0.1], np.arange(300) % 3
    data[:, 3] += 100 * batches
    assert streampca.fit(data, top_variable=2).column_index.tolist() == [2, 3]
    model = streampca.fit(data, top_variable=2, top_variable_by=batches, standardize=True, clip=99)
    assert model.column_index.tolist() == [1, 2]
    assert_close(model.scale, data[:, 1:3].std(axis=0, ddof=1), rtol=1e-12)


def test_a_nightly_job_learns_again_when_its_columns_change():
    configure(
        top_variable=5, top_variable_by="file", standardize=True, clip=2, regress_out=["file"]
    )
    for day, scales in enumerate([np.arange(1, 21), *[np.arange(20, 0, -1)] * 2]):
        deliver(day, sample(100, 20, seed=day) * scales)
        night()
    options = {"standardize": True, "clip": 2, "regress_out": "file", "top_variable_by": "file"}
    expected = streampca.fit("data/*.h5", n_components=3, top_variable=5, **options)
    np.testing.assert_array_equal(current().column_index, expected.column_index)
    assert_close(current().explained_variance, expected.explained_variance, rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalize": "poisson", "log1p": True}, "needs the raw counts"),
        ({"normalize": "poisson"}, r"row 2, column 3 .* is -1, and .*poisson.* is for counts"),
        ({"normalize": "pearson"}, r"row 2, column 3 .* is -1, and .*pearson.* is for counts"),
        ({"top_variable_by": "file"}, "is for top_variable"),
    ],
)
def test_refusals(options, message):
    data = COUNTS.copy()
    data[2, 3] = -1
    with pytest.raises(InputError, match=message):
        streampca.fit(write_hdf5("d.h5", data), **options)
