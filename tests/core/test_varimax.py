"""Varimax matches R and Kaiser's own method, and everything that shows the scores follows it."""

from itertools import combinations
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca import InputError
from streampca.sizes import SIZES
from tests.helpers import assert_close, assert_same_up_to_signs, invoke, sample, succeed, write_npy
from tests.makers import annotated
from tests.nightly.nights import configure, night
from tests.verbs.test_loadings import decathlon

FIXTURES = Path(__file__).parents[1] / "released/fixtures"


def by_kaiser(loadings):
    """Turn each pair of components in turn, by the angle of Kaiser (1958)."""
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    turned = loadings / lengths
    for _ in range(300):
        for pair in map(list, combinations(range(loadings.shape[1]), 2)):
            points = turned[:, pair] @ [1, 1j]
            angle = np.angle((points**4).sum() - (points**2).sum() ** 2 / len(points)) / 4
            points *= np.exp(-1j * angle)
            turned[:, pair] = np.column_stack([points.real, points.imag])
    turned *= lengths
    return turned[:, np.argsort(-(turned**2).sum(axis=0))]


def factors(rows, columns, count, seed=0):
    """Each column goes mostly with one of `count` factors."""
    random = np.random.default_rng(seed)
    pattern = np.eye(count)[np.arange(columns) % count] + 0.2 * random.normal(size=(columns, count))
    return random.normal(size=(rows, count)) @ pattern.T + 0.1 * random.normal(size=(rows, columns))


def test_the_decathlon_matches_r():
    """R 4.5's `varimax(loadings, eps = 1e-14)` gives these."""
    model = streampca.fit(decathlon(), n_components=4, standardize=True, rotate="varimax")
    assert_close(model.rotated_variance, [2.75157957, 2.16244516, 1.33951296, 1.2172659], atol=1e-6)
    rows = [
        [-0.7530987, -0.2705737, -0.1607804, -0.0665662],
        [0.8144833, 0.110567, 0.1695895, 0.0944647],
    ]
    assert_same_up_to_signs(model.loadings("correlation")[:2], rows, 1e-6)


@given(st.integers(2, 4), st.integers(0, 9), st.booleans(), st.integers(0, 99))
def test_it_matches_kaisers_method(count, extra, standardize, seed):
    data = factors(50, count + extra, count, seed)
    plain = streampca.fit(data, n_components=count, standardize=standardize)
    model = streampca.merge(plain, rotate="varimax")
    expected = by_kaiser(plain.components.T * np.sqrt(plain.explained_variance))
    ours = model.loadings("covariance")
    assert_close(ours @ ours.T, expected @ expected.T, atol=1e-11)
    if (np.diff(model.rotated_variance) < -1e-6).all():  # or their order is moot
        assert_same_up_to_signs(ours, expected, 1e-8)
    assert (ours.max(axis=0) >= -ours.min(axis=0) - 1e-12).all()


@pytest.mark.parametrize("whiten", ["--whiten", "--no-whiten"])
def test_the_scores_turn_and_nothing_else_does(whiten):
    write_npy("data.npy", data := factors(300, 9, 3) + 5)
    summary = succeed(f"reduce data.npy -k 3 {whiten} --rotate varimax --diagnostics -o s.h5")
    model, plain = streampca.load("s.model.h5"), streampca.fit(data, n_components=3, whiten=True)
    assert_close(model.components, plain.components)
    assert_close(summary["explained_variance"], plain.explained_variance)
    assert_close(
        summary["rotated_variance"], (model.loadings("covariance") ** 2).sum(0), rtol=1e-13
    )
    spreads = 1 if whiten == "--whiten" else np.sqrt(model.rotated_variance)
    expected, measures = plain.transform(data) @ model.varimax * spreads, plain.diagnostics(data)
    with h5py.File("s.h5") as file:
        assert_close(file["scores"], expected, atol=1e-12)
        assert_close(file["t2"], measures.t2, atol=1e-11)
        assert_close(file["spe"], measures.spe, atol=1e-12)
    restored = plain.inverse_transform(plain.transform(data))
    assert_close(model.inverse_transform(expected), restored, atol=1e-12)
    matrix, bias = model.affine()
    assert_close(data @ matrix + bias, expected, atol=1e-12)
    assert_close(model.to_xarray().T, model.loadings())
    streampca.annotate(cells := annotated(data), model, expected)
    assert_close(cells.varm["PCs"], model.loadings())
    assert_close(cells.uns["pca"]["variance"], model.rotated_variance)
    assert "--rotate has mixed" in invoke("inverse s.model.h5 s.h5 -k 2 -o back.h5").stderr


def test_every_route_and_a_merge_give_one_rotation():
    data = factors(40, 4200, 3)
    wide = streampca.fit(data, n_components=3, rotate="varimax")
    iterative = streampca.fit(data, n_components=3, rotate="varimax", solver="iterative")
    assert wide.options["route"] == "wide"
    assert_close(iterative.loadings(), wide.loadings(), atol=1e-7)
    options, data = {"n_components": 3, "rotate": "varimax"}, data[:, :12]
    merged = streampca.merge([streampca.fit(half, **options) for half in np.split(data, 2)])
    assert_close(merged.loadings(), streampca.fit(data, **options).loadings(), atol=1e-10)
    assert streampca.merge(merged, rotate="none").rotated_variance is None


@pytest.mark.filterwarnings("ignore:The data has rank")
def test_constant_columns_and_noise_have_no_say():
    data = factors(60, 4, 2)
    expected = streampca.fit(data, rotate="varimax")
    model = streampca.fit(np.column_stack([data, np.full(60, 0.3)]), rotate="varimax")
    assert_close(model.loadings()[:4, :4], expected.loadings(), atol=1e-9)
    assert_close(model.varimax[4], [0, 0, 0, 0, 1])


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(SIZES, "most_varimax_iterations", 2)
    with pytest.warns(streampca.StreamPCAWarning, match="varimax has not converged"):
        streampca.fit(sample(50, 9), n_components=5, rotate="varimax")


def test_format_4_is_written_and_still_opens():
    rows = np.array([[1, 2, 0], [3, 1, 1], [4, 7, 0], [0, 5, 2], [2, 2, 9]])
    options = {"n_components": 2, "rotate": "varimax", "normalize_scores": True}
    model, stored = (
        streampca.fit(rows, "model.h5", **options),
        streampca.load(FIXTURES / "model-format-4.h5"),
    )
    with h5py.File("model.h5") as file:
        assert file.attrs["format_version"] == 4
    assert_close(stored.transform(rows), model.transform(rows), atol=1e-10)


def test_a_nightly_job_keeps_the_rotated_signs_and_refuses_a_second_rotation():
    data = factors(400, 6, 2) * [1, 1, -1, -1, 1, 1]
    configure(inputs=["day-*.npy"], n_components=2, rotate="varimax", window=1)
    loadings = []
    for day, gains in enumerate(
        ([3, 3, 1, 1, 1, 1], [1, 1, 3, 3, 1, 1])
    ):  # the largest changes sign
        write_npy(f"day-{day}.npy", data * gains)
        loadings.append(streampca.load(night()["model"]).loadings())
    cosines = loadings[0].T @ loadings[1]
    assert (cosines[[0, 1], np.abs(cosines).argmax(axis=1)] > 0.5).all()
    fresh = streampca.fit(data * gains, n_components=2, rotate="varimax")
    assert_same_up_to_signs(loadings[1], fresh.loadings(), 1e-10)
    configure(inputs=["day-*.npy"], n_components=2, rotate="varimax", align="rotate")
    with pytest.raises(InputError, match="Give just one"):
        streampca.run("job.toml")
