"""Every step, on every route, against the same steps written plainly in NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import streampca
from streampca import InputError, StreamPCAWarning
from streampca.sizes import SIZES
from tests.helpers import assert_close, assert_exact, centred, read_output, sample, write_npy
from tests.makers import annotated

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")

ROUTES = ["covariance", "wide", "iterative"]
CHOICES = ["log1p", "normalize_l2", "row_mask", "weights", "center_by", "column_weights"]
CHOICES += ["columns", "gaps"]
STORES = {
    "array": lambda data: data,
    "sparse": scipy.sparse.csr_array,
    "mixed": lambda data: [scipy.sparse.csr_array(data[:7]), np.asfortranarray(data[7:])],
}


def counts(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    rates = np.exp(sample(rows, columns, seed=seed) + random.normal(-1, 1.5, columns))
    return random.poisson(rates).astype("f8")


def by_hand(data, groups, fitted, options):
    """All rows as they are projected, and the columns used. `fitted` lists rows, with repeats."""
    values, total = data.copy(), options.get("normalize_total")
    if total:
        totals = np.nansum(values, axis=1)
        total = np.median(totals[fitted][totals[fitted] > 0]) if total == "median" else total
        values *= (total / np.where(totals > 0, totals, 1))[:, None]
    if options.get("log1p"):
        values = np.log1p(values)
    if options.get("normalize_l2"):
        lengths = np.sqrt(np.nansum(values**2, axis=1))
        values /= np.where(lengths > 0, lengths, 1)[:, None]
    columns = np.arange(data.shape[1])
    columns = columns[3:] if "columns" in options else columns
    values = values[:, columns]
    if "center_by" in options:
        for group in np.unique(groups):
            values[groups == group] -= np.nanmean(values[fitted][groups[fitted] == group], axis=0)

    def completed(values):
        return np.where(np.isnan(values), np.nanmean(values[fitted], axis=0), values)

    if options.get("standardize"):
        spread = completed(values)[fitted].std(axis=0, ddof=1)
        values = (values - np.nanmean(values[fitted], axis=0)) / np.where(spread > 1e-9, spread, 1)
        values = values.clip(-options["clip"], options["clip"]) if "clip" in options else values
    values = completed(values)
    values -= values[fitted].mean(axis=0)
    return values * options.get("column_weights", np.ones(data.shape[1]))[columns], columns


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=50)
@given(
    st.integers(0, 999),
    st.sampled_from(list(STORES)),
    st.sampled_from([None, 100, "median"]),
    st.sampled_from([None, "standardize", 1.5, 0.5]),
    st.sets(st.sampled_from(CHOICES)),
)
def test_any_steps_give_the_svd_of_the_prepared_rows(by, route, seed, store, total, scale, chosen):
    random, data = np.random.default_rng(seed), counts(40, 90, seed)
    data[:, 5:15] += 20 * (random.random((40, 10)) < 0.9)  # whose zeros clipping moves
    data[30] = 0
    groups, mask, weights = np.arange(40) % 3, random.random(40) < 0.8, random.integers(0, 4, 40)
    mask[:12], weights[:12] = True, np.maximum(weights[:12], 1)
    settings = {
        "log1p": {"log1p": True},
        "normalize_l2": {"normalize_l2": True},
        "row_mask": {"row_mask": mask},
        "weights": {"weights": weights},
        "center_by": {"center_by": groups},
        "column_weights": {"column_weights": random.random(90) * (random.random(90) < 0.9)},
        "columns": {"columns": "3:"},
        "gaps": {"missing": "mean"},
    }
    options = {key: value for name in chosen for key, value in settings[name].items()}
    options |= {"normalize_total": total, "standardize": bool(scale)}
    options |= {"clip": scale} if isinstance(scale, float) else {}
    if "gaps" in chosen:
        data[random.integers(6, 40, 9), random.integers(0, 90, 9)] = np.nan
    mask = mask | ("row_mask" not in chosen)
    if "row_mask" in chosen:
        data[~mask, 0] = -np.inf  # which must not matter
    times = mask * (weights if "weights" in chosen else 1)
    fitted = np.repeat(np.arange(40), times)
    model = streampca.reduce(
        STORES[store](data), "s.npy", n_components=3, overwrite=True, **options, **by(route)
    )

    values, columns = by_hand(np.where(mask[:, None], data, 0), groups, fitted, options)
    assert (model.options["route"], model.rows) == (route, np.count_nonzero(times))
    assert model.rows_masked == 40 - model.rows
    np.testing.assert_array_equal(model.column_index, columns)
    covariance = values[fitted].T @ values[fitted] / (len(fitted) - 1)
    expected, vectors = np.linalg.eigvalsh(covariance)[::-1][:3], model.components
    assert np.abs(model.explained_variance - expected).max() <= 1e-12 * expected[0]
    assert np.abs(vectors @ covariance - expected[:, None] * vectors).max() <= 1e-12 * expected[0]
    assert_close(model.total_variance, covariance.trace(), rtol=1e-12)

    scores = np.where(mask[:, None], values @ vectors.T, np.nan)
    assert_close(read_output("s.npy"), scores, atol=1e-11 * expected[0] ** 0.5)
    loaded = streampca.load("s.model.h5")
    marks = {key: options[key] for key in options.keys() & {"row_mask", "center_by"}}
    assert loaded.id == model.id
    assert_close(loaded.transform(data, **marks), scores, atol=1e-11 * expected[0] ** 0.5)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("store", ["array", "sparse"])
@pytest.mark.parametrize("missing", ["error", "drop", "mean"])
def test_group_means_and_weights_stay_exact_at_large_offsets(store, missing):
    random = np.random.default_rng(0)
    groups, weights = random.integers(0, 5, 2000), random.integers(0, 3, 2000)
    groups[:700], weights[900:1400] = 5, 0  # so that segments lack groups, or have no rows
    data = sample(2000, 6) + 1e9 * groups[:, None]
    if missing != "error":
        data[random.integers(0, 2000, 200), random.integers(0, 6, 200)] = np.nan
    model = streampca.fit(STORES[store](data), center_by=groups, weights=weights, missing=missing)

    rows = np.repeat(np.arange(2000), weights * ~(np.isnan(data).any(axis=1) & (missing == "drop")))
    values = (data - 1e9 * groups[:, None])[rows]
    for group in range(6):
        values[groups[rows] == group] -= np.nanmean(values[groups[rows] == group], axis=0)
    assert_exact(replace(model, rows=len(values)), np.nan_to_num(values))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("store", ["array", "sparse"])
def test_weights_of_very_different_sizes(store):
    data, weights = counts(1000, 8), np.ones(1000)
    data[::100, :4], weights[::100] = 1e6 + sample(10, 4), 1e18
    model = streampca.fit(STORES[store](data), weights=weights, ddof=0)
    for _ in range(2):
        data = data - np.average(data, axis=0, weights=weights)
    expected = np.linalg.svd(data * np.sqrt(weights / weights.sum())[:, None])[1] ** 2
    assert np.abs(model.explained_variance - expected).max() <= 1e-12 * expected[0]


@pytest.mark.parametrize("store", ["array", "sparse"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_constant_column_has_scale_1_under_any_weights(by, route, store):
    data = sample(20, 30)
    data[:, 0] = 0.1
    options = {"weights": np.random.default_rng(0).random(20) * 3, "standardize": True}
    for clip in (None, 3):
        model = streampca.fit(
            STORES[store](data), n_components=2, clip=clip, **options, **by(route)
        )
        assert model.scale[0] == 1


@pytest.mark.usefixtures("small_tiles")
@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(600, 603), st.sampled_from([1e-9, 1, 30]))
def test_the_median_is_exact_however_many_totals_differ(monkeypatch, seed, rows, spread):
    monkeypatch.setattr(SIZES, "most_median_bins", 64)
    data = np.exp(np.random.default_rng(seed).normal(0, spread, (rows, 1))) * [1, 0]
    data[:5] = [0, 0]
    model = streampca.fit(data, normalize_total="median")
    assert model.steps.stored()["total"] == np.median(data[5:, 0])


@pytest.mark.parametrize("route", ROUTES)
def test_top_variable_goes_by_variance_within_groups(by, route):
    groups = np.arange(30) % 2
    data = sample(30, 100) * np.random.default_rng(0).random(100)
    data[:, :10] += 100 * groups[:, None]
    data[:, 11] = np.nan
    model = streampca.fit(data, n_components=2, top_variable=50, center_by=groups, **by(route))
    for group in (0, 1):
        data[groups == group] = centred(data[groups == group])
    expected = np.sort(np.argsort(-data.var(axis=0))[:50])
    np.testing.assert_array_equal(model.column_index, expected)
    assert model.options["route"] == route
    assert_exact(model, data[:, expected])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("store", ["array", "sparse"])
@pytest.mark.parametrize(
    ("value", "column", "options", "cause"),
    [
        (np.nan, 4, {}, "is missing"),
        (np.inf, 4, {"standardize": True, "clip": 3}, "is inf"),
        (-2, 4, {"log1p": True}, "is -2, and log1p"),
        (-2, 1, {"normalize_total": 10}, "is -2, and normalize_total"),
        (-2, 4, {"normalize_total": "median"}, "is -2, and normalize_total"),
        (1e200, 1, {"normalize_l2": True}, r"is 1e\+200, so float64"),
    ],
)
def test_a_bad_value_is_named_where_it_lies(by, route, store, value, column, options, cause):
    data = counts(20, 40)
    data[13, column] = value
    options = options | {"row_mask": np.arange(20) % 3 > 0, "columns": "2:", **by(route)}
    with pytest.raises(InputError, match=rf"row 13, column {column} \(counting from 0\) {cause}"):
        streampca.fit(STORES[store](data), n_components=2, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 1, -1, 1]}, "in row 2 .* weights is -1. For weights"),
        ({"weights": [1, np.inf, 1, 1]}, "in row 1 .* is inf"),
        ({"weights": [1, np.nan, 1, 1]}, "in row 1 .* is missing"),
        ({"weights": [0.25] * 4}, "add up to 1. .* ddof=0"),
        ({"weights": [1, 1]}, "has the shape 2, and the input has 4 rows"),
        ({"weights": "w"}, "there is no 'w' for weights"),
        ({"row_mask": [0, 1, 2, 3]}, "in row 2 .* true or false"),
        ({"row_mask": [0, 0, 0, 1]}, "without its masked rows, has 1 row"),
        ({"center_by": ["a", None, "b", "b"]}, "in row 1 .* is missing"),
        ({"column_weights": [1, -1, 1]}, "holds -1, at 1"),
        ({"column_weights": [1, np.nan, 1]}, "column 1 has data"),
        ({"column_weights": [1, 1]}, "one weight for each"),
        ({"column_weights": "coslat"}, "has no latitudes"),
        ({"clip": 3}, "Give standardize=True too"),
        ({"normalize_total": 0}, "a positive number"),
        ({"top_variable": 2, "n_components": 3}, "top_variable has 2 columns"),
        ({"top_variable": 2, "missing": "drop", "center_by": [0, 0, 1, 1]}, "must know which"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        streampca.fit(sample(4, 3), **options)


def test_a_model_with_groups_needs_them_and_knows_only_its_own():
    data = sample(30, 4)
    model = streampca.fit(data, center_by=np.arange(30) % 2)
    with pytest.raises(InputError, match="has no labels for it"):
        model.transform(data)
    with pytest.raises(InputError, match=r"row 2 .* the group '2', .* only for 0, 1"):
        model.transform(data, center_by=np.arange(30) % 3)
    as_floats, as_text = np.arange(30) % 2.0, ["0", "1"] * 15
    np.testing.assert_array_equal(
        model.transform(data, center_by=as_floats), model.transform(data, center_by=as_text)
    )


def test_a_model_that_normalises_refuses_rows_cut_to_its_columns():
    data = counts(50, 20)
    model = streampca.fit(data, normalize_total=10, top_variable=5)
    with pytest.raises(InputError, match="normalises each row over all 20"):
        model.transform(data[:, model.column_index])


def test_inverse_undoes_what_can_be_undone_and_says_what_cannot():
    data, groups = counts(50, 6), np.arange(50) % 2
    weights = [1, 2, 0.5, 3, 1, 0]
    model = streampca.fit(data, log1p=True, center_by=groups, column_weights=weights)
    scores = model.transform(data, center_by=groups)
    restored = model.inverse_transform(scores, center_by=groups)
    assert_close(restored[:, :5], data[:, :5], atol=1e-11)
    assert np.isnan(restored[:, 5]).all()
    with pytest.warns(StreamPCAWarning, match="as they were after --log1p and --center-by"):
        anomalies = model.inverse_transform(scores)
    assert_close(anomalies[::2, :5], centred(np.log1p(data[::2, :5])), atol=1e-12)


def test_affine_takes_in_weights_and_refuses_other_steps():
    data = counts(50, 6)
    model = streampca.fit(data, standardize=True, column_weights=range(6), top_variable=4)
    matrix, bias = model.affine()
    assert_close(data @ matrix + bias, model.transform(data), atol=1e-12)
    for flag, options in {
        "with log1p=True": {"log1p": True},
        "with normalize_l2=True": {"normalize_l2": True},
        "with normalize_total,": {"normalize_total": 5},
        "with clip,": {"clip": 2, "standardize": True},
        "with center_by,": {"center_by": np.arange(50) % 2},
    }.items():
        with pytest.raises(InputError, match=flag):
            streampca.fit(data, **options).affine()


def test_a_stream_goes_through_the_steps_too():
    data = counts(60, 5) + 1
    unit = data / np.linalg.norm(data, axis=1, keepdims=True)
    assert_exact(streampca.fit(iter(np.split(data, 3)), normalize_l2=True), unit)
    assert_exact(streampca.fit(iter(np.split(data, 3)), row_mask=np.arange(60) < 50), data[:50])


def test_shards_learn_alike_and_merge_but_separate_fits_do_not():
    data = counts(400, 30)
    path, groups = write_npy("data.npy", data), np.arange(400) % 2
    options = {"normalize_total": "median", "log1p": True, "top_variable": 10, "center_by": groups}
    options |= {"standardize": True, "clip": 2, "column_weights": np.arange(30) + 1}
    options |= {"weights": np.arange(400) % 3}
    whole = streampca.fit(path, **options)
    merged = streampca.merge([streampca.fit(path, shard=(i, 3), **options) for i in range(3)])
    assert merged.rows_masked == whole.rows_masked == 134
    assert_close(
        merged.transform(data, center_by=groups), whole.transform(data, center_by=groups), atol=1e-9
    )
    with pytest.raises(InputError, match="limits that depend on standardize"):
        streampca.merge(whole, standardize=False)

    def halves(first, second):
        return [streampca.fit(data[:200], **first), streampca.fit(data[200:], **second)]

    assert_exact(streampca.merge(halves({"log1p": True}, {"log1p": True})), np.log1p(data))
    clipped = {"standardize": True, "clip": 2}
    for first, second, message in [
        ({"log1p": True}, {}, "differ in log1p"),
        (clipped, clipped, "each learnt their steps"),
        ({"column_weights": np.arange(30)}, {}, "differ in their column_weights"),
    ]:
        with pytest.raises(InputError, match=message):
            streampca.merge(halves(first, second))


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_matrix])
def test_an_absent_column_is_the_mean_of_the_prepared_ones(kind):
    data = counts(60, 6)
    whole, lacking = annotated(data[:40], kind), annotated(data[40:, :5], kind)
    options = {"log1p": True, "absent_columns": "mean"}
    model = streampca.reduce([whole, lacking], "s.npy", n_components=6, **options)
    values = np.log1p(data)
    values[40:, 5] = values[:40, 5].mean()
    assert_exact(model, values)
    scores = centred(values) @ model.components.T
    assert_close(read_output("s.npy"), scores, atol=1e-12)
    assert_close(model.transform(lacking), scores[40:], atol=1e-12)


def test_a_light_first_row_far_from_its_group_costs_the_others_no_digits():
    rows, groups = np.random.default_rng(0).standard_normal((60, 30)), np.arange(60) % 4
    weights = np.r_[1e-30, np.ones(59)]
    rows[0] += 1e14
    means = [np.average(rows[groups == g], 0, weights[groups == g]) for g in range(4)]
    left = (rows - np.array(means)[groups]) * np.sqrt(weights)[:, None]
    expected = np.linalg.svd(left, compute_uv=False)[:5] ** 2 / (left**2).sum()
    model = streampca.fit(rows, n_components=5, weights=weights, center_by=groups, ddof=0)
    assert_close(model.explained_variance_ratio, expected, rtol=1e-12)
