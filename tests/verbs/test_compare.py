"""Drift between two models, against SciPy and NumPy."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg

import streampca
from tests.helpers import assert_close, invoke, succeed
from tests.nightly.nights import AXES, rows_of


def test_the_measures_are_those_of_the_data():
    turn = np.radians(30)
    turned = np.array([AXES[0], np.cos(turn) * AXES[1] + np.sin(turn) * AXES[6], AXES[2]])
    first, second = rows_of(1, 50_000), rows_of(2, 50_000, axes=turned)
    second[:, 4] += 6
    frames = [pd.DataFrame(data).add_prefix("c") for data in (first, second)]
    old = streampca.fit(frames[0], "old.h5", n_components=5)
    new = streampca.fit(frames[1].iloc[:, ::-1], "new.h5", n_components=5)
    drift = succeed("compare old.h5 new.h5")
    angles = scipy.linalg.subspace_angles(old.components.T, new.components[:, ::-1].T)
    assert_close(drift["principal_angles"], np.degrees(angles)[::-1], atol=1e-5)
    assert_close(drift["max_angle"], 30, atol=1)
    assert drift["separated_components"] == 3
    shift = np.linalg.norm(second.mean(axis=0) - first.mean(axis=0))
    # NumPy adds these 50,000 values of about 1,000 one by one, which costs it a few digits.
    assert_close(drift["mean_shift"], shift / np.sqrt(old.total_variance), rtol=1e-11)
    along = (second @ old.components.T).var(axis=0).sum() / second.var(axis=0).sum()
    assert_close(drift["explained_by_old"], along, rtol=1e-12)
    assert drift["columns"][0]["column"] == "c4"
    assert "30." in invoke("compare old.h5 new.h5").stdout.splitlines()[0]


def test_noise_alone_has_no_angle_to_speak_of():
    for seed in range(40):
        pair = np.random.default_rng(seed).standard_normal((2, 400, 2 + seed % 5))
        assert streampca.compare(*map(streampca.fit, pair))["max_angle"] is None


def test_models_of_other_columns_are_refused():
    with pytest.raises(streampca.InputError, match="no columns in common"):
        streampca.compare(streampca.fit(rows_of(1)), streampca.fit(rows_of(1)[:, :5]))
