"""`--missing em` recovers what the complete data would have given."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca import InputError
from streampca.fitting.routes import ExpectationMaximization
from tests.helpers import (
    assert_close,
    before_call,
    doubting,
    invoke,
    noting,
    reference,
    succeed,
    write_hdf5,
)
from tests.nightly.nights import assert_the_manifest_is_true, configure, deliver, night

pytestmark = pytest.mark.filterwarnings("ignore:Filled from the rest of the row")


def of_rank_4(rows=4000, columns=30, noise=0.1):
    random = np.random.default_rng(0)
    signal = random.standard_normal((rows, 4)) * [4, 3, 2, 1] @ random.standard_normal((4, columns))
    return 50 + signal + noise * random.standard_normal((rows, columns))


def with_gaps(data, share):
    return np.where(np.random.default_rng(1).random(data.shape) < share, np.nan, data)


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("standardize", [False, True])
def test_variances_and_scores_are_those_of_the_complete_data(noise, standardize):
    data = of_rank_4(noise=noise)
    options = {"n_components": 4, "standardize": standardize}
    model = streampca.fit(with_gaps(data, 0.2), missing="em", **options)
    assert model.options["iterations"] < 25
    assert_close(
        model.explained_variance, streampca.fit(data, **options).explained_variance, rtol=0.02
    )
    complete, half = model.transform(data), model.transform(with_gaps(data, 0.5))
    assert_close((half * complete).sum(axis=0) / (complete**2).sum(axis=0), 1, atol=0.03)


def by_the_textbook(data, weights, count, iterations):
    """Condition each row on a full covariance matrix, one at a time."""
    gaps, mean = np.isnan(data), np.nanmean(data, axis=0)
    covariance = np.diag(np.nanvar(data, axis=0)) + 0.1
    for _ in range(iterations):
        values, vectors = np.linalg.eigh(covariance)
        values[:-count] = values[:-count].mean()
        model, filled, extra = vectors * values @ vectors.T, data.copy(), 0 * covariance
        for row, m, weight in zip(filled, gaps, weights, strict=True):
            gain = np.linalg.solve(model[~m][:, ~m], model[~m][:, m]).T
            row[m] = mean[m] + gain @ (row[~m] - mean[~m])
            extra[np.ix_(m, m)] += weight * (model[m][:, m] - gain @ model[~m][:, m])
        mean = np.average(filled, axis=0, weights=weights)
        covariance = np.cov(filled.T, fweights=weights) + extra / (weights.sum() - 1)
    return np.linalg.eigvalsh(covariance)[::-1], filled


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_against_gaussian_conditioning(kind):
    data, weights = with_gaps(of_rank_4(80, 7, noise=2), 0.15), np.arange(80) % 3 + 1
    data[3] = np.nan
    variances, filled = by_the_textbook(data, weights, 2, 60)
    padded = np.column_stack([data, np.full(80, np.nan), np.where(np.isnan(data[:, 0]), np.nan, 7)])
    with noting("missing in every row"):
        model = streampca.fit(
            kind(padded), n_components=2, missing="em", weights=weights, tolerance=1e-12
        )
    assert_close(model.spectrum[:2], variances[:2], rtol=1e-9)
    assert_close(model.total_variance, variances.sum(), rtol=1e-9)
    expected = (filled - model.mean[:7]) @ model.components[:, :7].T
    assert_close(model.transform(kind(padded)), expected, atol=1e-8)


def test_data_without_gaps_takes_no_iteration():
    model = streampca.fit(of_rank_4(), n_components=2, missing="em")
    assert model.options["iterations"] == 0
    assert_close(model.explained_variance, reference(of_rank_4())[0][:2], rtol=1e-12)


def test_it_reports_how_it_converged():
    write_hdf5("d.h5", data := with_gaps(of_rank_4(500), 0.2))
    summary = succeed("reduce d.h5 -k 4 --missing em --tolerance 1e-4 -o s.npy")
    assert 0 < summary["last_change"] <= 1e-4
    assert summary["values_imputed"] == np.isnan(data).sum()
    assert "filled by EM" in invoke("inspect s.model.h5").stdout
    assert_close(np.load("s.npy"), streampca.load("s.model.h5").transform(data), atol=1e-12)
    short = succeed("fit d.h5 -k 4 --missing em --max-passes 2 --allow unconverged -o m.h5")
    assert short["iterations"] == 2
    assert any("has not converged" in each for each in short["notes"])


@pytest.mark.usefixtures("small_tiles")
def test_an_interrupted_fit_carries_on_to_the_same_bits():
    write_hdf5("d.h5", with_gaps(of_rank_4(900, 8), 0.2))
    options = {"n_components": 4, "missing": "em", "checkpoint_every": 0, "tolerance": 1e-4}

    def interrupt():
        raise KeyboardInterrupt

    with (
        before_call(ExpectationMaximization, "_solved", 3, interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        streampca.fit("d.h5", "m.h5", **options)
    whole = streampca.fit("d.h5", workers=1, **options)
    left = whole.options["iterations"] - 2
    with before_call(ExpectationMaximization, "_solved", left + 1, pytest.fail, optional=True):
        assert streampca.fit("d.h5", "m.h5", **options).id == whole.id


def test_an_infinity_is_named():
    model = streampca.fit(with_gaps(of_rank_4(200), 0.2), n_components=4, missing="em")
    rows = of_rank_4(3)
    rows[1, :2] = np.nan, np.inf
    with pytest.raises(InputError, match=r"row 1, column 1 .* is inf"):
        model.transform(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 0.9}, "a count"),
        ({"shard": "0/2"}, "cannot go with shard"),
        ({"solver": "iterative"}, "cannot go with solver"),
        ({"refine": True}, "cannot go with refine"),
        ({"sample_axes": 1}, "far more columns than rows"),
    ],
)
def test_refusals(options, message):
    path = write_hdf5("d.h5", of_rank_4(5000, 6))
    with pytest.raises(InputError, match=message):
        streampca.fit(path, **{"n_components": 2, "missing": "em"} | options)


def test_merge_and_nightly_refits_refuse_it_but_a_frozen_job_scores_with_it():
    data = deliver(1, with_gaps(of_rank_4(300, 12), 0.1))
    model = streampca.fit(data, "model.h5", n_components=4, missing="em")
    with pytest.raises(InputError, match="cannot be merged"):
        streampca.merge([model])
    configure(missing="em")
    assert "many times each night" in night(2)["error"]
    configure(model="model.h5", n_components=None)
    night()
    assert_the_manifest_is_true({"day-1": data})


@pytest.mark.parametrize(("share", "warns"), [(0.02, False), (0.2, True)])
def test_filling_much_with_means_gets_a_warning(share, warns):
    write_hdf5("d.h5", with_gaps(of_rank_4(200), share))
    for line in ("fit d.h5 -k 2 --missing mean -o m.h5", "transform m.h5 d.h5 -o s.npy"):
        assert any("--missing em does not" in each for each in succeed(line)["warnings"]) == warns


def test_steps_learn_the_spread_of_the_values_that_are_there():
    data, options = of_rank_4(), {"n_components": 4, "standardize": True}
    model = streampca.fit(with_gaps(data, 0.2), missing="em", clip=1e6, **options)
    expected = streampca.fit(data, **options).explained_variance
    assert_close(model.explained_variance, expected, rtol=0.02)
    data = np.random.default_rng(0).normal(size=(4000, 4)) * [1, 2, 1.5, 3]
    data[200:, 3] = np.nan
    model = streampca.fit(data, missing="em", top_variable=2, n_components=1, tolerance=0.1)
    assert model.column_index.tolist() == [1, 3]


def test_totals_that_lack_the_gaps_are_reported():
    options = {"missing": "em", "n_components": 1, "tolerance": 0.1}
    with doubting("counts gaps as zeros"):
        streampca.fit(with_gaps(np.abs(of_rank_4(200)), 0.2), normalize_total=1, **options)
