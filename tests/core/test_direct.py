"""A small plain array skips being opened as an input, and must not be able to tell."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import streampca
from streampca import InputError
from streampca.core.kernels.compiled import is_compiled
from streampca.estimator import solving
from streampca.verbs import in_memory
from tests.helpers import assert_close, assert_exact, bits, noting, sample

DATA = sample(300, 9, offset=1e3)


def the_long_way(model, rows):
    return pickle.loads(pickle.dumps(model)).transform(rows)


@pytest.mark.parametrize(
    "options", [{}, {"whiten": True, "standardize": True}, {"column_weights": range(1, 10)}]
)
@pytest.mark.parametrize("dtype", ["f8", "f4", ">i2"])
@pytest.mark.skipif(not is_compiled(), reason="only a compiled kernel has the short way")
def test_later_rows_go_straight_to_the_kernel_for_the_same_bits(options, dtype, monkeypatch):
    model, rows = streampca.fit(DATA, n_components=4, **options), DATA.astype(dtype)
    scores = model.transform(rows)
    monkeypatch.delattr(in_memory, "bind")
    for some in (slice(7, 8), slice(0, 30, 3)):
        assert np.array_equal(model.transform(rows[some]), scores[some])


@pytest.mark.parametrize(
    "options",
    [{"exclude": [2]}, {"log1p": True}, {"standardize": True, "clip": 1}, {"sample_axes": [1]}],
)
def test_a_model_that_does_more_than_project_still_does(options, each_kernel):
    model = streampca.fit(DATA[:9], n_components=2, **options)
    model.transform(DATA[:9])
    assert np.array_equal(model.transform(DATA[9:18]), the_long_way(model, DATA[9:18]))


@pytest.mark.parametrize("name", ["components", "mean", "scale", "explained_variance"])
def test_a_change_to_the_models_arrays_counts(name):
    model = streampca.fit(DATA, n_components=4, whiten=True)
    before = model.transform(DATA[:1])
    getattr(model, name)[-1] *= 2
    assert np.array_equal(model.transform(DATA[:1]), the_long_way(model, DATA[:1]))
    assert not np.array_equal(model.transform(DATA[:1]), before)


def test_bad_rows_are_still_refused_and_gaps_still_filled():
    model, gappy = streampca.fit(DATA, n_components=4), np.where(np.eye(1, 9, 5), np.nan, DATA[:1])
    model.transform(DATA[:1])
    with pytest.raises(InputError, match="column 5"):
        model.transform(gappy)
    with pytest.raises(InputError, match="has 8 columns"):
        model.transform(DATA[:1, :8])
    with noting("Filled"):
        model = streampca.fit(np.vstack([DATA, gappy]), n_components=4, missing="mean")
    model.transform(DATA[:1])
    filled = np.where(np.isnan(gappy), model.mean, gappy)
    assert_close(model.transform(gappy), model.transform(filled), atol=1e-12)
    assert_close(
        model.transform(np.ma.masked_equal(np.nan_to_num(gappy), 0)), model.transform(gappy)
    )


def test_a_rotation_of_any_type(each_kernel):
    model, swap = streampca.fit(DATA, n_components=2), np.array([[0, 1], [1, 0]])
    assert_close(replace(model, rotation=swap).transform(DATA), model.transform(DATA) @ swap)


@pytest.mark.parametrize(
    "options", [{}, {"n_components": 3, "whiten": True}, {"n_components": 0.9}]
)
@pytest.mark.parametrize("rows", [DATA, DATA.astype("f4"), DATA.T.copy().T, DATA[:12], DATA[::-2]])
def test_a_small_fit_binds_nothing_and_gives_the_same_model(
    options, rows, monkeypatch, each_kernel
):
    with monkeypatch.context() as patch:
        patch.delattr(solving, "_by_verb")
        short = streampca.PCA(**options).fit(rows)
    monkeypatch.setattr(solving, "fitted_directly", lambda *_: None)
    long = streampca.PCA(**options).fit(rows)
    assert_exact(short.model_, rows)
    assert (bits(short.model_), short.model_.id) == (bits(long.model_), long.model_.id)
    assert np.array_equal(short.transform(rows), long.transform(rows))


@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (np.inf, "inf")])
def test_the_short_ways_refuse_what_is_not_finite(bad, word):
    spoilt, fitted = DATA.copy(), streampca.PCA(2).fit(DATA)
    spoilt[200, 4] = bad
    fitted.transform(DATA)
    for call in (fitted.transform, streampca.PCA(2).fit, streampca.PCA(2).partial_fit):
        with pytest.raises(ValueError, match=word):
            call(spoilt)
